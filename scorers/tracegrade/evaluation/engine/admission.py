"""When a scorer call may start: within the run's concurrency, the machine's cores and the judges' rate limits."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

from tracegrade.environment import current_settings
from tracegrade.judges import Judge
from tracegrade.judges.failures import NoRoom
from tracegrade.judges.providers import named_model
from tracegrade.judges.settings import rate_limit
from tracegrade.scoring import Scorer
from tracegrade.scoring.outcome import Outcome
from tracegrade.scoring.runner import Runner
from tracegrade.scoring.stopwatch import Stopwatch, Timekeeper

T = TypeVar("T")

_HEAVY = 0.02  # seconds of CPU a call
_QUEUE_SHARE = 0.25  # of a judge's time limit


class Slots:
    """Bounds the calls in flight. A free slot goes to the earliest row with no call running, or else the earliest.

    So in a busy run the judges of a row follow each other directly, and each finds the row's prompt prefix in the
    provider's cache. Started together, all but one would hold a slot only to wait for that.
    """

    def __init__(self, size: int) -> None:
        self._free = size
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}
        self._running: Counter[Hashable] = Counter()

    @asynccontextmanager
    async def one_for(self, row: Hashable) -> AsyncIterator[None]:
        """A waiter is cancelled only when the whole run is, so a slot that it was just given need not come back."""
        loop = asyncio.get_running_loop()
        turn = loop.create_future()
        self._waiting.setdefault(row, deque()).append(turn)
        loop.call_soon(self._hand_out)  # not at once: the rows that are ready by then get their share
        await turn
        try:
            yield
        finally:
            self._free += 1
            self._running[row] -= 1
            if not self._running[row]:
                del self._running[row]
            self._hand_out()

    def _hand_out(self) -> None:
        while self._free and self._waiting:
            row = next((row for row in self._waiting if row not in self._running), next(iter(self._waiting)))
            turn = self._waiting[row].popleft()
            if not self._waiting[row]:
                del self._waiting[row]
            if not turn.cancelled():
                self._free -= 1
                self._running[row] += 1
                turn.set_result(None)


class Cores(Generic[T]):
    """Holds back calls that compute until a core is idle. More threads would only starve the calls that wait."""

    def __init__(self, keeper: Timekeeper, start: Callable[[T], Stopwatch]) -> None:
        self._keeper, self._start = keeper, start
        self.held: deque[tuple[Runner, T]] = deque()
        self._running: defaultdict[Runner, set[Stopwatch]] = defaultdict(set)
        self._last_cpu: dict[Runner, float] = {}

    def is_heavy(self, runner: Runner) -> bool:
        if runner in self._last_cpu:
            return self._last_cpu[runner] > _HEAVY
        return any(watch.cpu_seen > _HEAVY for watch in self._running.get(runner, ()))

    def hold(self, runner: Runner, call: T) -> None:
        self.held.append((runner, call))
        self.start_some()

    def started(self, runner: Runner, watch: Stopwatch) -> None:
        self._running[runner].add(watch)

    def ended(self, runner: Runner, watch: Stopwatch, cpu: float) -> None:
        self._running[runner].discard(watch)
        self._last_cpu[runner] = cpu
        self.start_some()

    def start_some(self) -> None:
        while self.held and not self._keeper.closed:
            runner, call = self.held[0]
            heavy = [watch for each, watches in self._running.items() if self.is_heavy(each) for watch in watches]
            if self.is_heavy(runner) and not self._keeper.has_idle_core(heavy):
                return
            self.held.popleft()
            self.started(runner, self._start(call))


def calls_at_once(scorers: Iterable[Scorer], concurrency: int) -> int:
    """No more scorer calls than the rate limit serves early in their time limit.

    A judge's time runs while it queues for the rate limit, so the other rows wait in the scheduler, where none does.
    """
    if not current_settings().judge_rate_limits:
        return concurrency
    for scorer in scorers:
        # Any other scorer may call a judge, most likely on the default model.
        model = named_model(scorer.model if isinstance(scorer, Judge) else None)
        per_minute = rate_limit(model) if model else None
        if per_minute and (seconds := Runner(scorer).timeout):
            concurrency = min(concurrency, max(1, int(per_minute / 60 * seconds * _QUEUE_SHARE)))
    return concurrency


def only_queued(outcome: Outcome) -> bool:
    """Whether to try again. Without the verdict cache, calls that were answered would be bought again for ever."""
    if not isinstance(outcome.skip, NoRoom):
        return False
    return not any(call.ok for call in outcome.calls) or current_settings().judge_cache_days > 0
