"""An isolated worker: many calls in flight, async ones on the event loop and sync ones on threads."""

import asyncio
import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from time import monotonic, perf_counter, process_time, thread_time
from typing import Any

from tracegrade.judges.failures import NoRoom
from tracegrade.scoring.case import Case
from tracegrade.scoring.outcome import Outcome
from tracegrade.scoring.runner import Runner
from tracegrade.scoring.threads import Progress, in_thread, progress, tracked
from tracegrade_collector.workers.child.runtime import WorkerRuntime
from tracegrade_collector.workers.protocol import (
    HEAVY_CALL,
    QUICK_CALL,
    Batch,
    Habit,
    Job,
    Reply,
    Report,
    Returned,
    SharedStatus,
)

_BEAT, _IDLE_BEAT = 0.05, 0.2
_LIGHT_CALL, _BLOCKING_CALL = 0.01, 0.1
_GLANCE = 0.002  # seconds of sleep, to see whether other calls are using the CPU
_LATE = 0.004  # a thread that computes gives the interpreter up after 5 ms
_QUEUED_SECONDS = 5
_MANY_CALLS = 64


def serve(runtime: WorkerRuntime) -> None:
    # Not `asyncio.run`, whose clean-up would wait for a scorer that ignores its cancellation.
    TimedLoop(runtime.status).run_until_complete(IsolatedLoop(runtime).serve())


@dataclass(slots=True)
class Cost:
    """What one call has used of the event loop so far, in seconds."""

    job: int
    scorer: str
    cpu: float = 0.0
    on_loop: float = 0.0


# Set for a call's task, and so for each task that it starts.
current_cost: ContextVar[Cost | None] = ContextVar("tracegrade_cost", default=None)


class TimedLoop(asyncio.SelectorEventLoop):
    """An event loop that knows whose code it is running, so that a scorer that holds it up has a name."""

    def __init__(self, status: SharedStatus) -> None:
        super().__init__()
        self._status = status
        self._executors: defaultdict[str, ThreadPoolExecutor] = defaultdict(ThreadPoolExecutor)

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override,unused-ignore]
        """`to_thread` and host look-ups come here. Each scorer has its own threads, so none can use up another's."""
        if executor is not None or (cost := current_cost.get()) is None:
            return super().run_in_executor(executor, func, *args)
        return super().run_in_executor(self._executors[cost.scorer], tracked, progress.get(), partial(func, *args))

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override,unused-ignore]
        """Each step of a task comes through here, with the task's context."""
        if context is None or (cost := context.get(current_cost)) is None:
            return super().call_soon(callback, *args, context=context)
        return super().call_soon(self._step, cost, callback, args, context=context)

    def _step(self, cost: Cost, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._status.job = cost.job
        self._status.ticks += 1
        wall, cpu = perf_counter(), thread_time()
        try:
            callback(*args)
        finally:
            self._status.job = 0
            cost.on_loop += perf_counter() - wall
            cost.cpu += thread_time() - cpu


@dataclass(slots=True, eq=False)
class _Call:
    cost: Cost
    progress: Progress
    started: float = 0.0  # 0 while it waits for the CPU
    had_company: bool = False
    scoring: asyncio.Task[Outcome] | None = None
    withdrawn: bool = False


@dataclass(slots=True)
class _Scorer:
    is_light: bool  # its last call left the interpreter to others
    calls: dict[asyncio.Task[None], _Call] = field(default_factory=dict)
    running: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class IsolatedLoop:
    """The main loop of an isolated worker."""

    def __init__(self, runtime: WorkerRuntime) -> None:
        self._runtime = runtime
        self._scorers: defaultdict[str, _Scorer] = defaultdict(lambda: _Scorer(is_light=False))
        self._running = self._starts = 0
        self._crowded_seconds = 0.0  # in all, for which the interpreter had no time to spare
        self._spent = self._is_full = False
        self._share = 1.0

    async def serve(self) -> None:
        loop = asyncio.get_running_loop()
        batches: asyncio.Queue[Batch | None] = asyncio.Queue()

        def read() -> None:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(batches.put_nowait, self._runtime.receive(Batch))
            loop.call_soon_threadsafe(batches.put_nowait, None)

        in_thread(read)
        self._beat(monotonic(), process_time(), 0)
        while batch := await batches.get():
            self._take_share(batch.share)
            for job in batch.jobs:
                self._accept(job)

    def _accept(self, job: Job) -> None:
        [name] = job.rates
        calls, call = self._scorers[name].calls, _Call(Cost(job.id, name), Progress(math.inf))
        task = asyncio.create_task(self._run(job, call))
        calls[task] = call
        task.add_done_callback(calls.pop)
        task.add_done_callback(_exit_if_unanswered)

    def _beat(self, last: float, last_cpu: float, interval: float) -> None:
        """The collector sends only what can be served, and kills a worker whose loop has stopped turning."""
        now, cpu = monotonic(), process_time()
        elapsed = now - last
        crowded = elapsed if cpu - last_cpu > 0.8 * elapsed else max(elapsed - interval - _LATE, 0)
        self._crowded_seconds += crowded
        self._is_full = crowded > elapsed / 3 and self._running > _MANY_CALLS
        self._runtime.status.ticks += 1
        loads = {name: self._load_of(name, now) for name, scorer in self._scorers.items() if scorer.calls}
        interval = _BEAT if loads else _IDLE_BEAT
        asyncio.get_running_loop().call_later(interval, self._beat, now, cpu, interval)
        if loads:
            self._runtime.send(Report([], loads))

    def _load_of(self, name: str, now: float) -> tuple[int, int]:
        calls = self._scorers[name].calls.values()
        queued = [call for call in calls if call.progress.queued or not call.started]
        if not self._only_asks(name):
            # With no CPU to spare, more calls at once would only take memory. This many queued stop their growth.
            return len(calls), max(len(queued), math.ceil(len(calls) / 5) if self._is_full else 0)
        # The collector's line is the place for a long wait. Two stay, to find out when the model has room.
        for call in queued[2:]:
            if call.scoring and not call.progress.accepted and now - call.started > _QUEUED_SECONDS:
                call.withdrawn |= call.scoring.cancel()
        # A call that has yet to reach its model says nothing about the room there.
        return sum(call.progress.has_asked or not call.started for call in calls), len(queued)

    def _only_asks(self, name: str) -> bool:
        """Whether its calls are paced by their model alone. Those that share a request must start and stop together."""
        info = self._runtime.infos[name]
        return info.ours or info.shares_calls

    def _take_share(self, share: float) -> None:
        if share != self._share:
            from tracegrade.judges.rate import set_rate_share

            self._share = share
            set_rate_share(share)

    async def _run(self, job: Job, call: _Call) -> None:
        [name] = job.rates
        scorer = self._scorers[name]
        if not (scorer.is_light or self._only_asks(name)):
            await self._spare_cpu(scorer)
        if self._spent:
            reply = Reply(job.id, returned=Returned.UNSTARTED)
        else:
            scorer.running += 1
            reply = await self._reply_to(job, call)
            scorer.running -= 1
            scorer.is_light = reply.held < _LIGHT_CALL
        reply.spent = self._spent
        self._runtime.send(Report([reply]))

    async def _spare_cpu(self, scorer: _Scorer) -> None:
        """More calls at once help a scorer that waits. One that computes would only share the CPU, and time out."""
        async with scorer.turn:
            while scorer.running and not (scorer.is_light or self._spent):
                wall, cpu = monotonic(), process_time()
                await asyncio.sleep(_GLANCE)
                elapsed = monotonic() - wall
                if elapsed < _GLANCE + _LATE and process_time() - cpu < 0.4 * elapsed:
                    return

    async def _reply_to(self, job: Job, call: _Call) -> Reply:
        runtime = self._runtime
        [(name, rate)] = job.rates.items()
        case, trace = runtime.case_of(job)
        if (runner := runtime.runners.get(name)) is None:
            return Reply(job.id, [runtime.not_loaded(name, trace)], habit=Habit.WAITS)
        crowded_before = self._crowded_seconds
        outcome, has_ended = await self._outcome(runner, case, call)
        seconds, cost = monotonic() - call.started, call.cost
        if call.withdrawn or (isinstance(outcome.skip, NoRoom) and not call.progress.accepted):
            return Reply(job.id, returned=Returned.NO_ROOM)

        is_ours = runtime.infos[name].ours
        overran = runner.timeout is not None and seconds >= runner.timeout
        # Only the end of the process stops a call that ignores its cancellation, or a thread that a call has left.
        is_stuck = not has_ended or bool(outcome.error and call.progress.threads)
        cost.cpu += call.progress.thread_cpu
        self._spent |= is_stuck or runtime.leaking
        reply = Reply(job.id, seconds=seconds, held=0 if is_ours else max(cost.cpu, cost.on_loop))
        crowded = self._crowded_seconds - crowded_before - cost.on_loop
        if overran and outcome.error and call.had_company and not is_ours and crowded > runner.timeout / 3:  # type: ignore[operator]
            reply.returned, reply.calls = Returned.CROWDED_OUT, outcome.calls
        else:
            reply.results = [runtime.result(name, outcome, trace, rate)]
            reply.habit = Habit.BLOCKS if is_stuck else _habit(cost, seconds, calls_model=bool(outcome.calls))
        return reply

    async def _outcome(self, runner: Runner, case: Case, call: _Call) -> tuple[Outcome, bool]:
        """The outcome, and whether the call has really ended."""
        call.started = monotonic()
        call.progress.deadline = call.started + (runner.timeout or math.inf)
        context = copy_context()
        context.run(current_cost.set, call.cost)
        context.run(progress.set, call.progress)
        scoring = call.scoring = asyncio.create_task(runner.ascore(case), context=context)
        self._running += 1
        starts = self._starts = self._starts + 1
        call.had_company = self._running > 1
        # The runner cancels a call at its time limit, but a scorer can ignore that.
        await asyncio.wait([scoring], timeout=runner.timeout and runner.timeout * runner.turns(case) + 1)
        self._running -= 1
        call.had_company |= self._starts > starts
        if not scoring.done():
            await asyncio.wait([scoring], timeout=_BEAT)  # after a blocked loop, both time limits fall due together
        if not scoring.done():
            return Outcome.timed_out(runner.name, runner.timeout or 0), False
        if scoring.cancelled() or scoring.exception():
            return Outcome.failed(runner.name, "it cancelled its own task, or raised KeyboardInterrupt"), True
        return scoring.result(), True


def _exit_if_unanswered(task: asyncio.Task[None]) -> None:
    """A scorer can break the worker itself, say by using up its files. The collector then runs its calls again."""
    if task.cancelled() or task.exception():
        os._exit(1)


def _habit(cost: Cost, seconds: float, *, calls_model: bool) -> Habit:
    if cost.cpu > max(HEAVY_CALL, seconds / 4):
        return Habit.COMPUTES
    if cost.on_loop > _BLOCKING_CALL:
        return Habit.BLOCKS
    return Habit.WAITS if calls_model or seconds - cost.cpu > QUICK_CALL else Habit.QUICK
