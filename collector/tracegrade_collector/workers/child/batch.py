"""A batch worker makes one call at a time, and its shared status says which. So a crash or a hang has a name."""

import resource
from collections import defaultdict
from time import perf_counter
from typing import NamedTuple

from tracegrade.annotation import Result, encode
from tracegrade.scoring.case import Case
from tracegrade.scoring.outcome import Outcome
from tracegrade.traces import Trace
from tracegrade_collector.system.cpu_limit import Overrun
from tracegrade_collector.workers.applicability import is_our_own
from tracegrade_collector.workers.child.runtime import SLOW_FILTER, WorkerRuntime
from tracegrade_collector.workers.child.survey import survey
from tracegrade_collector.workers.placement import Placement
from tracegrade_collector.workers.protocol import HEAVY_CALL, QUICK_CALL, READING, Batch, Habit, Job, Reply, Report

# So many traces are read, and then given to one scorer after another. The CPU's caches make that a tenth quicker.
_JOBS_AT_ONCE = 8
_FLUSH_SECONDS = 0.02
_LONG_WAIT = 0.1


class _Call(NamedTuple):
    job: Job
    position: int  # of its scorer in `job.rates`
    case: Case
    trace: Trace
    results: list[Result]  # of the job's reply


class BatchLoop:
    """The main loop of a batch worker."""

    def __init__(self, runtime: WorkerRuntime) -> None:
        self._runtime, self._status = runtime, runtime.status
        self._replies: list[Reply] = []  # of finished jobs
        self._slow: set[str] = set()  # the scorers that are handed back
        self._watched: dict[str, Placement] = {}  # the scorers that have made a slow call here

    def serve(self) -> None:
        while True:
            batch = self._runtime.receive(Batch)
            self._slow = set(batch.slow_scorers)
            self._flushed_at, self._usage = perf_counter(), _usage()
            for start in range(0, len(batch.jobs), _JOBS_AT_ONCE):
                self._run(batch.jobs[start : start + _JOBS_AT_ONCE], batch.wants_session)
                is_last = start + _JOBS_AT_ONCE >= len(batch.jobs)
                if is_last or perf_counter() - self._flushed_at > _FLUSH_SECONDS:
                    self._flush()

    def _run(self, jobs: list[Job], wants_session: bool) -> None:
        calls: defaultdict[str, list[_Call]] = defaultdict(list)
        read = [self._read(job, calls) for job in jobs]
        for job, (reply, trace, is_ours) in zip(jobs, read, strict=True):  # in a row, like each scorer's calls
            self._begin(job, READING)
            reply.summary = self._runtime.summary_of(trace, wants_session and not is_ours)
        replies = {reply.job: reply for reply, _, _ in read}
        for name, its_calls in calls.items():
            for call in its_calls:
                if name in self._slow:
                    replies[call.job.id].handed_back += (name,)
                else:
                    self._score(name, call)
        self._replies += replies.values()

    def _read(self, job: Job, calls: defaultdict[str, list[_Call]]) -> tuple[Reply, Trace, bool]:
        """Add the job's calls to `calls`, and give the reply that they complete, its trace, and if that is ours."""
        runtime = self._runtime
        self._begin(job, READING)
        case, trace = runtime.case_of(job)
        is_ours = is_our_own(trace)
        results: list[Result] = []
        filtered = []
        for position, name in enumerate(job.rates):
            try:
                if not is_ours and runtime.applies(name, case, trace):
                    calls[name].append(_Call(job, position, case, trace, results))
                else:
                    filtered.append(name)
            except Overrun:
                results.append(encode(Outcome.failed(name, SLOW_FILTER), trace))
        found = survey(runtime, job, case, trace) if job.candidates and not is_ours else None
        return Reply(job.id, results, None, filtered, found), trace, is_ours

    def _score(self, name: str, call: _Call) -> None:
        runtime, (job, position, case, trace, results) = self._runtime, call
        if (runner := runtime.runners.get(name)) is None:
            results.append(runtime.not_loaded(name, trace))
            return
        self._begin(job, position)
        result = runtime.result(name, runner.score(case), trace, job.rates[name])
        if runner.seconds < QUICK_CALL and not result.calls:
            results.append(result)
            if (placement := self._watched.get(name)) and placement.has_strikes:
                placement.observe(Habit.QUICK)
            return
        habit = Habit.WAITS if result.calls else self._placed_by(name, runner.seconds)
        if habit is not Habit.QUICK:
            self._slow.add(name)
            self._watched.pop(name, None)
        # Sent at once, so that it is not paid for twice if the next call brings this worker down.
        self._replies.append(Reply(job.id, [result], habit=habit))
        self._flush()

    def _begin(self, job: Job, scorer: int) -> None:
        status = self._status
        if status.retired:
            raise EOFError  # the collector has given our other jobs to another worker
        status.scorer, status.job = scorer, job.id
        status.ticks += 1

    def _placed_by(self, name: str, seconds: float) -> Habit:
        """Where a scorer belongs after a slow call. Being preempted on a busy machine does not count as waiting."""
        before, after = self._usage, _usage()
        computed = min(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, seconds)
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
        self._status.job = 0
        spent = self._replies[-1].spent = self._runtime.leaking
        self._runtime.send(Report(self._replies))
        if spent:
            raise EOFError
        self._replies = []
        self._flushed_at, self._usage = perf_counter(), _usage()


def _usage() -> resource.struct_rusage:
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
