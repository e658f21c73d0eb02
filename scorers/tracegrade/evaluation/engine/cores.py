"""Holds back the calls of scorers that compute. More threads would only share the CPU, and starve those that wait."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Generic, TypeVar

from tracegrade.scoring.runner import Runner
from tracegrade.scoring.stopwatch import Stopwatch, Timekeeper

T = TypeVar("T")

_HEAVY = 0.02  # seconds of CPU a call


class Cores(Generic[T]):
    """Starts a held call whenever each one that computes has a core, so code that releases the GIL uses them all."""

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
