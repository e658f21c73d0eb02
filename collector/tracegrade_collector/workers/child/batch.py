"""The fast lane's worker: one call at a time, with the board saying which, so that a crash or a hang has a name."""

import resource
from collections import Counter
from time import perf_counter

from tracegrade_collector.workers.child.runtime import WorkerRuntime
from tracegrade_collector.workers.protocol import (
    HEAVY_CALL,
    JOB,
    READING,
    RETIRED,
    SCORER,
    TICKS,
    Batch,
    Habit,
    Job,
    Reply,
    Report,
)

_FLUSH_SECONDS = 0.02
_SLOW_CALL, _LONG_WAIT = 0.005, 0.1
# Any call is slow now and then, say for a first import. One that calls a server or runs a model is so often.
_STRIKE, _STRIKES_TO_DEMOTE = 10, 25


def serve(runtime: WorkerRuntime) -> None:
    BatchLoop(runtime).serve()


def _usage() -> tuple[float, int]:
    """This thread's CPU time, and how often it has gone to sleep. Being preempted on a busy machine is no sleep."""
    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_utime + usage.ru_stime, usage.ru_nvcsw


class _Retired(Exception):
    """The collector has given our other jobs to another worker."""


class BatchLoop:
    def __init__(self, runtime: WorkerRuntime) -> None:
        self._runtime = runtime
        self._replies: list[Reply] = []
        self._strikes: Counter[str] = Counter()

    def serve(self) -> None:
        runtime = self._runtime
        while True:
            batch = runtime.receive(Batch)
            slow = set(batch.slow_scorers)
            flushed = perf_counter()
            for job in batch.jobs:
                try:
                    self._run(job, slow, batch.wants_session)
                except _Retired:
                    return
                if job is batch.jobs[-1] or perf_counter() - flushed > _FLUSH_SECONDS:
                    runtime.board[JOB] = 0
                    spent = self._replies[-1].spent = runtime.leaking
                    self._flush()
                    flushed = perf_counter()
                    if spent:
                        return

    def _run(self, job: Job, slow: set[str], wants_session: bool) -> None:
        runtime, board = self._runtime, self._runtime.board
        board[SCORER], board[JOB] = READING, job.id
        board[TICKS] += 1
        case, trace = runtime.case_of(job)
        names, results, summary = runtime.applicable_scorers(job, case, trace, wants_session)
        handed_back = []
        cpu, sleeps = _usage()
        for position, name in enumerate(job.rates):
            if name not in names:
                continue
            if name in slow:
                handed_back.append(name)
                continue
            if (runner := runtime.runners.get(name)) is None:
                results.append(runtime.not_loaded(name, trace))
                continue
            if board[RETIRED]:
                raise _Retired
            board[SCORER] = position
            board[TICKS] += 1
            result = runtime.result(name, runner.score(case), trace, job.rates[name])
            if runner.seconds < _SLOW_CALL and not result.calls:
                results.append(result)
                if self._strikes and self._strikes[name]:
                    self._strikes[name] -= 1
                continue
            # Sent at once, so that it is not paid for twice if the next call brings this worker down.
            before, (cpu, sleeps) = (cpu, sleeps), _usage()
            computed = cpu - before[0]
            waited = runner.seconds - computed if sleeps > before[1] else 0
            is_heavy = computed > max(HEAVY_CALL, waited)
            self._strikes[name] += _STRIKE if is_heavy or waited > 0.8 * runner.seconds else 0
            demote = bool(result.calls) or waited > _LONG_WAIT or self._strikes[name] > _STRIKES_TO_DEMOTE
            if demote:
                slow.add(name)
                self._strikes[name] = 0
            habit = Habit.COMPUTES if is_heavy and not result.calls else Habit.WAITS
            self._replies.append(Reply(job.id, [result], habit=habit, demote=demote))
            self._flush()
        self._replies.append(Reply(job.id, results, summary, handed_back))

    def _flush(self) -> None:
        self._runtime.send(Report(self._replies))
        self._replies = []
