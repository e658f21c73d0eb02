"""Runs scorer calls: quick ones in batches on one thread, and those that wait side by side.

Handing a call to a thread costs more than most code scorers do, so calls of quick scorers share one. A batch that
is held up gives its other calls back, and its thread is left to finish, or to hang, on its own. Time limits
are on a call's own time, which `Timekeeper` tells apart from the time that other calls took from it.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic, thread_time
from typing import Any

from tracegrade.evaluation.engine.admission import Cores, Slots, only_queued
from tracegrade.evaluation.engine.loops import LoopBlocked, on_shared_loop, shared_loop
from tracegrade.scoring.case import Case
from tracegrade.scoring.limits import on_blocking, timekeeper
from tracegrade.scoring.outcome import Outcome
from tracegrade.scoring.runner import Runner
from tracegrade.scoring.stopwatch import Stopwatch, Timekeeper
from tracegrade.scoring.threads import in_thread

_QUICK = 0.001  # seconds a call, as a moving average
_PATIENCE = 0.02  # seconds for which a batch may run


@dataclass(slots=True)
class _Call:
    runner: Runner
    case: Case
    deliver: Callable[[Outcome], None]
    started: float = 0.0
    seconds: float = 0.0
    cpu: float = 0.0  # measured only for a long call
    outcome: Outcome | BaseException | None = None


class Scheduler:
    """Runs the scorer calls of one run. `on_stop` gets a scorer's KeyboardInterrupt, and any fault of ours."""

    def __init__(self, concurrency: int, on_stop: Callable[[BaseException], None]) -> None:
        self._slots = Slots(concurrency)
        self._on_stop = on_stop
        self._pace: dict[Runner, float] = {}
        self._batch: deque[_Call] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._keeper = Timekeeper()
        self._cores = Cores(self._keeper, self._start_held)
        self._keeper.start(self._on_tick)
        timekeeper.set(self._keeper)  # for the tasks of this run, which are started after it

    async def score(self, work: Sequence[tuple[Runner, Case]]) -> list[Outcome]:
        """One outcome for each call, in order."""
        outcomes: dict[str, Outcome] = {}
        done = asyncio.get_running_loop().create_future()

        def deliver(outcome: Outcome) -> None:
            outcomes[outcome.scorer] = outcome
            if len(outcomes) == len(work) and not done.cancelled():
                done.set_result(None)

        together = []
        for runner, case in work:
            if runner.is_async and runner.scorer.shares_calls():
                together.append(_Call(runner, case, deliver))
            else:
                self._route(_Call(runner, case, deliver))
        if together:
            self._spawn(self._await(*together))
        if work:
            await done
        return [outcomes[runner.name] for runner, _ in work]

    def close(self) -> None:
        self._keeper.closed = True
        for task in self._tasks:
            task.cancel()

    def _route(self, call: _Call) -> None:
        if call.runner.is_async:
            self._spawn(self._await(call))
        elif self._pace.get(call.runner, 0.0) > _QUICK:
            self._spawn(self._run(deque([call])))
        elif self._batch is None:
            self._batch = deque([call])
            self._spawn(self._run(self._batch))
        else:
            self._batch.append(call)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_stop(error)

    async def _await(self, *calls: _Call) -> None:
        """Calls that share one request take one slot, and start together."""
        async with self._slots.one_for(calls[0].deliver):  # each row has one `deliver`, which so stands for the row
            while waiting := [call for call in calls if call.outcome is None]:
                with suppress(LoopBlocked):  # the calls that it held up are made again
                    outcomes = await on_shared_loop(partial(self._attempt_together, waiting))
                    for call, outcome in zip(waiting, outcomes, strict=True):
                        call.outcome = outcome
        for call in calls:
            self._deliver(call)

    async def _attempt_together(self, calls: list[_Call]) -> list[Outcome | BaseException | None]:
        return [await self._attempt(calls[0])] if len(calls) == 1 else await asyncio.gather(*map(self._attempt, calls))

    async def _attempt(self, call: _Call) -> Outcome | BaseException | None:
        """None for a call that only queued."""
        on_blocking.set(lambda watch: self._loop.call_soon_threadsafe(self._unblock, call, watch))
        try:
            outcome = await call.runner.ascore(call.case)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            return error
        return None if only_queued(outcome) else outcome

    def _unblock(self, call: _Call, watch: Stopwatch) -> None:
        """This call is out of time and holds its loop. Its scorer's other calls get threads, like a sync scorer's."""
        runner, shared = call.runner, shared_loop()
        if watch.loop is shared.loop:
            call.outcome, runner.is_async = Outcome.timed_out(runner.name, watch.limit), False
            shared.give_up(f"the async scorer {runner.name!r} blocked the event loop. Define it with a plain `def`")

    def _start_held(self, call: _Call) -> Stopwatch:
        watch = Stopwatch()
        self._spawn(self._run(deque([call]), watch))
        return watch

    def _on_tick(self) -> None:
        if self._cores.held:
            self._loop.call_soon_threadsafe(self._cores.start_some)

    async def _run(self, waiting: deque[_Call], admitted: Stopwatch | None = None) -> None:
        is_batch = waiting is self._batch
        async with self._slots.one_for(object() if is_batch else waiting[0].deliver):
            if is_batch:
                self._batch = None
            elif not admitted and self._cores.is_heavy(waiting[0].runner):
                self._cores.hold(waiting[0].runner, waiting[0])
                return
            calls, watch = list(waiting), admitted or Stopwatch()
            if not is_batch:
                self._cores.started(calls[0].runner, watch)
            expiry = self._loop.create_future()
            watch.on_expiry = partial(self._loop.call_soon_threadsafe, expiry.set_result, None)
            thread = asyncio.wrap_future(
                in_thread(partial(self._keeper.watch, watch, self._work_through, waiting, watch))
            )
            try:
                await asyncio.wait([thread], timeout=_PATIENCE)
                if running := self._break_up(calls, waiting):
                    self._cores.started(running.runner, watch)
                    await asyncio.wait([thread, expiry], return_when=asyncio.FIRST_COMPLETED)
                    self._deliver(running)
                if last := running or (None if is_batch else calls[0]):
                    self._cores.ended(last.runner, watch, max(last.cpu, watch.cpu_seen))
            finally:
                thread.cancel()

    def _break_up(self, calls: list[_Call], waiting: deque[_Call]) -> _Call | None:
        """Deliver the calls that have ended, and give back those that have not begun. Gives the one that runs."""
        # The thread takes calls from the left, so those that it has started stay a prefix.
        given_back = list(_drain(waiting.pop)) if len(calls) > 1 else []
        running = None
        for call in calls[: len(calls) - len(given_back)]:
            if call.outcome is None:
                running = call
                call.seconds = monotonic() - (call.started or monotonic())
            self._time(call)
            if call is not running:
                self._deliver(call)
        for call in reversed(given_back):
            self._route(call)
        return running

    def _work_through(self, waiting: deque[_Call], watch: Stopwatch) -> None:
        for call in _drain(waiting.popleft):
            if self._keeper.closed:
                return
            limit = call.runner.timeout
            call.started = watch.restart(limit)
            try:
                outcome = call.runner.score(call.case)
            except BaseException as error:
                call.outcome = error
                return
            seconds = call.seconds = monotonic() - call.started
            if seconds > _PATIENCE or (limit and seconds > limit):
                # A thread ends after its first long call, so nearly all of its CPU time is this call's.
                call.cpu = min(thread_time(), seconds)
                overran = limit and max(call.cpu, self._keeper.seconds_of(watch)) > limit
                call.outcome = Outcome.timed_out(call.runner.name, limit, outcome.calls) if overran else outcome
                return
            call.outcome = outcome

    def _time(self, call: _Call) -> None:
        # One long call proves little: on a busy machine any call may be held up.
        seconds = min(call.seconds, 3 * _QUICK)
        self._pace[call.runner] = 0.8 * self._pace.get(call.runner, seconds) + 0.2 * seconds

    def _deliver(self, call: _Call) -> None:
        runner, outcome = call.runner, call.outcome
        if isinstance(outcome, KeyboardInterrupt):
            self._on_stop(outcome)
        elif isinstance(outcome, BaseException):
            call.deliver(Outcome.failed(runner.name, outcome))
        else:
            call.deliver(outcome or Outcome.timed_out(runner.name, runner.timeout))


def _drain(take: Callable[[], _Call]) -> Iterator[_Call]:
    """Two threads may drain one deque: each call goes to exactly one of them."""
    try:
        while True:
            yield take()
    except IndexError:
        return
