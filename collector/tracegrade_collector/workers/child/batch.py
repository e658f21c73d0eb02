"""A batch worker makes one call at a time, and its shared status says which. So a crash or a hang has a name."""

import resource
from time import perf_counter

from tracegrade_collector.workers.applicability import is_our_own
from tracegrade_collector.workers.child.runtime import WorkerRuntime
from tracegrade_collector.workers.placement import Placement
from tracegrade_collector.workers.protocol import HEAVY_CALL, QUICK_CALL, READING, Batch, Habit, Job, Reply, Report

_FLUSH_SECONDS = 0.02
_LONG_WAIT = 0.1


class BatchLoop:
    """The main loop of a batch worker."""

    def __init__(self, runtime: WorkerRuntime) -> None:
        self._runtime = runtime
        self._replies: list[Reply] = []
        self._watched: dict[str, Placement] = {}  # the scorers that have made a slow call here

    def serve(self) -> None:
        runtime = self._runtime
        while True:
            batch = runtime.receive(Batch)
            slow = set(batch.slow_scorers)
            flushed = perf_counter()
            for job in batch.jobs:
                self._run(job, slow, batch.wants_session)
                if job is batch.jobs[-1] or perf_counter() - flushed > _FLUSH_SECONDS:
                    runtime.status.job = 0
                    spent = self._replies[-1].spent = runtime.leaking
                    self._flush()
                    flushed = perf_counter()
                    if spent:
                        return

    def _run(self, job: Job, slow: set[str], wants_session: bool) -> None:
        runtime, status = self._runtime, self._runtime.status
        status.scorer, status.job = READING, job.id
        status.ticks += 1
        case, trace = runtime.case_of(job)
        is_ours = is_our_own(trace)
        applicable, results = ([], []) if is_ours else runtime.applicable_scorers(job, case, trace)
        reply = Reply(job.id, results, runtime.summary_of(trace, wants_session and not is_ours))
        reply.handed_back = [name for name in applicable if name in slow]
        usage = _usage()
        for position, (name, rate) in enumerate(job.rates.items()):
            if name not in applicable or name in slow:
                continue
            if (runner := runtime.runners.get(name)) is None:
                results.append(runtime.not_loaded(name, trace))
                continue
            if status.retired:
                raise EOFError  # the collector has given our other jobs to another worker
            status.scorer = position
            status.ticks += 1
            result = runtime.result(name, runner.score(case), trace, rate)
            if runner.seconds < QUICK_CALL and not result.calls:
                results.append(result)
                if name in self._watched:
                    self._watched[name].observe(Habit.QUICK)
                continue
            before, usage = usage, _usage()
            habit = Habit.WAITS if result.calls else self._placed_by(name, runner.seconds, before, usage)
            if habit is not Habit.QUICK:
                slow.add(name)
                self._watched.pop(name, None)
            # Sent at once, so that it is not paid for twice if the next call brings this worker down.
            self._replies.append(Reply(job.id, [result], habit=habit))
            self._flush()
        if len(applicable) < len(job.rates):
            answered = {*applicable, *(result.scorer for result in results)}
            reply.filtered = [name for name in job.rates if name not in answered]
        self._replies.append(reply)

    def _placed_by(
        self, name: str, seconds: float, before: resource.struct_rusage, after: resource.struct_rusage
    ) -> Habit:
        """Where a scorer belongs after a slow call. Being preempted on a busy machine does not count as waiting."""
        computed = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        has_slept = after.ru_nvcsw > before.ru_nvcsw
        waited = seconds - computed if has_slept else 0
        habit = Habit.COMPUTES if computed > max(HEAVY_CALL, waited) else Habit.WAITS
        if waited > _LONG_WAIT:
            return habit
        placement = self._watched.setdefault(name, Placement())
        if habit is Habit.COMPUTES or waited > 0.8 * seconds:
            placement.observe(habit)
        return placement.habit

    def _flush(self) -> None:
        self._runtime.send(Report(self._replies))
        self._replies = []


def _usage() -> resource.struct_rusage:
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
