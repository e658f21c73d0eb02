"""Workers for scorers that are not quick. Each scorer has a line of its own, and they share the group's workers."""

import math
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tracegrade.scoring.outcome import Outcome, timeout_message
from tracegrade_collector.workers.group import WorkerGroup, job_ids
from tracegrade_collector.workers.line import SHORTEST, Call, Line
from tracegrade_collector.workers.process import Worker
from tracegrade_collector.workers.protocol import Batch, Habit, Job, Reply, Report, Returned
from tracegrade_collector.workers.task import T

if TYPE_CHECKING:
    from tracegrade_collector.workers.pool import Pool

_GRACE_SECONDS = 0.5
_BLOCKED_SECONDS = 2
_LEAST_PATIENCE = 20


class IsolatedWorkers(WorkerGroup[T]):
    """Workers that run calls on threads and on an event loop, at most `width` at once."""

    is_isolated = True

    def __init__(
        self, pool: "Pool[T]", width: float = math.inf, *, elastic: bool = False, protects: bool = False
    ) -> None:
        """A group that `protects` its scorers from each other does not wait for one that blocks its worker."""
        super().__init__(pool, elastic=elastic)
        self.width, self._protects = width, protects
        self.lines: dict[str, Line[T]] = {}

    def line_of(self, scorer: str) -> Line[T]:
        if scorer not in self.lines:
            info, settings = self._pool.scorers[scorer], self._pool.settings
            ceiling = settings.judge_concurrency if info.ours else settings.scorer_concurrency
            self.lines[scorer] = Line(ceiling, info.timeout, max(settings.hold_seconds, _LEAST_PATIENCE))
        return self.lines[scorer]

    def thin(self, now: float) -> None:
        """Give up the calls that would not start in time, and serve first the samples that wait for a model."""
        needs = {name: {name, *self._pool.scorers[name].models} for name in self.lines}
        short = {need for name, line in self.lines.items() if line.sample_has_waited(now) for need in needs[name]}
        for name, line in list(self.lines.items()):
            line.gives_way = not short.isdisjoint(needs[name])
            is_served = any(worker.available and self._pool.can_run(worker, name) for worker in self.workers)
            excused = name in self._pool.patient or not is_served or self._submitter.is_on_trial(name)
            self._pool.give_up(line.overflow(now, excused=excused))

    @property
    def _has_queue(self) -> bool:
        return any(line.calls for line in self.lines.values())

    def _scorers(self) -> Iterable[str]:
        busy = {name for name, line in self.lines.items() if line.calls or line.in_flight}
        return busy | set(self._pool.placed_in(self))

    def _feed(self, worker: Worker) -> None:
        jobs, now = [], time.monotonic()
        queued = [(name, line) for name, line in self.lines.items() if line.calls and self._pool.can_run(worker, name)]
        for name, line in sorted(queued, key=lambda pair: pair[1].used):
            while len(worker.jobs) < self.width and line.is_ready(now) and line.advance():
                if line.in_flight and len(line.calls) <= SHORTEST and self._submitter.is_crowding(name):
                    break  # calls in flight cannot be given up, so the memory is bounded only if some stay
                if line.in_flight and self._submitter.is_on_trial(name):
                    break
                for call in self._with_company(line.take(), queued):
                    self._submitter.on_start(call.task, call.scorer)
                    if (rate := call.task.rates.get(call.scorer)) is None:  # it was cancelled or answered
                        self.lines[call.scorer].in_flight -= 1
                        continue
                    if call.share < 1 and isinstance(rate, float):
                        rate = float(f"{rate * call.share:.6g}")
                    jobs.append(Job(next(job_ids), call.task.traces, {call.scorer: rate}, call.task.session))
                    worker.jobs[jobs[-1].id] = call
        if jobs:
            worker.send(Batch(jobs, share=self._pool.share))

    def _with_company(self, call: Call[T], queued: list[tuple[str, Line[T]]]) -> list[Call[T]]:
        """Judges share a request only if they reach the worker together, whatever their own lines would allow."""
        scorers, task = self._pool.scorers, call.task
        if not scorers[call.scorer].shares_calls or self.width < math.inf:
            return [call]
        calls = [call]
        for name, line in queued:
            is_owed = name != call.scorer and name in task.rates and scorers[name].shares_calls
            if is_owed and (other := next((one for one in line.calls if one.task is task), None)):
                line.calls.remove(other)
                line.calls.appendleft(other)
                calls.append(line.take())
        return calls

    def on_report(self, worker: Worker, report: Report) -> None:
        for reply in report.replies:
            if reply.spent and not worker.retired:
                worker.retired = True
                self._metrics.worker_restarts["spent",] += 1
            if call := worker.jobs.pop(reply.job, None):
                self._hear(call, reply)
        if not worker.retired:
            for name, (running, queued) in report.loads.items():
                self.lines[name].adjust(running, queued)
        self.dispatch()

    def _hear(self, call: Call[T], reply: Reply) -> None:
        line = self.lines[call.scorer]
        if reply.returned is Returned.NO_ROOM:
            if not line.had_no_room(call, time.monotonic()):
                self._pool.give_up([call])
        elif reply.returned is Returned.UNSTARTED:
            self._run_again([call])
        elif reply.returned is Returned.CROWDED_OUT:
            line.finished(reply.seconds, reply.held)
            self._submitter.on_spent(call.task, call.scorer, reply.calls)
            self._pool.retry([call], self.width)
        else:
            line.finished(reply.seconds, reply.held)
            if reply.spent and reply.habit is Habit.BLOCKS:
                self._pool.move(call.scorer, Habit.BLOCKS)
            else:
                self._pool.observe(call.scorer, reply.habit)
            self._submitter.on_results(call.task, reply.results, paid=True)

    def _watch(self, worker: Worker, still: float) -> None:
        if still < _GRACE_SECONDS:
            return
        scorers, culprit = self._pool.scorers, worker.jobs.get(worker.status.job)
        threaded = {call.scorer for call in worker.jobs.values() if not scorers[call.scorer].is_async}
        suspects = {culprit.scorer} if culprit else threaded or {call.scorer for call in worker.jobs.values()}
        limit = max(scorers[name].timeout or math.inf for name in suspects)
        if still > limit + _GRACE_SECONDS:
            worker.hung = True
            worker.kill(timeout_message(limit))
        elif self._protects and still > _BLOCKED_SECONDS and not worker.retired and self._scorers() != suspects:
            # The suspects' calls may be paid for, so they run on. Everything else moves to another worker.
            worker.retired = True
            self._metrics.worker_restarts["spent",] += 1
            if len(suspects) == 1:
                self._pool.move(min(suspects), Habit.BLOCKS)
            others = [job for job, call in worker.jobs.items() if call.scorer not in suspects]
            self._run_again([worker.jobs.pop(job) for job in others])

    def _recover(self, worker: Worker) -> None:
        """Only a call that was alone is known to be at fault. The others run again, in less company."""
        self._metrics.worker_restarts["timeout" if worker.hung else "crash",] += 1
        calls: list[Call[T]] = list(worker.jobs.values())
        culprit = worker.jobs.get(worker.status.job)
        if worker.hung and culprit and all(self._pool.scorers[call.scorer].is_async for call in calls):
            self._run_again([call for call in calls if call is not culprit])  # no thread can have held it up
            calls = [culprit]
        for call in calls:
            self.lines[call.scorer].in_flight -= 1
        if self.width == 1 or (worker.hung and len(calls) == 1):
            [call] = calls
            self._pool.move(call.scorer, Habit.BLOCKS)
            cause = worker.cause if worker.hung else f"its worker process {worker.cause}"
            self._pool.answer(call.task, Outcome.failed(call.scorer, cause))
        else:
            self._pool.retry(calls, len(calls))

    def _dismiss(self, worker: Worker) -> None:
        self._run_again(list(worker.jobs.values()))
        worker.jobs.clear()
        worker.kill()

    def _run_again(self, calls: list[Call[T]]) -> None:
        for call in reversed(calls):
            self.lines[call.scorer].in_flight -= 1
            self._pool.group_of(call.scorer).line_of(call.scorer).calls.appendleft(call)
        self._pool.dispatch_soon()

    def _fail_queue(self, cause: str) -> None:
        for name, line in list(self.lines.items()):
            while line.calls:
                self._pool.answer(line.calls.popleft().task, Outcome.failed(name, cause))
