"""The workers that every task passes first."""

from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tracegrade.scoring.outcome import Outcome
from tracegrade_collector.workers.group import WorkerGroup, job_ids
from tracegrade_collector.workers.process import Worker
from tracegrade_collector.workers.protocol import READING, Batch, Habit, Job, Reply, Report, TraceSummary
from tracegrade_collector.workers.task import T

if TYPE_CHECKING:
    from tracegrade_collector.workers.pool import Pool

_BATCH_JOBS, _BATCH_BYTES = 64, 2**20
_STUCK_SECONDS = 0.5
_READ_SECONDS = 60  # for reading a trace, before any scorer runs
_READ_ATTEMPTS = 3


class BatchWorkers(WorkerGroup[T]):
    """Workers that read each trace, run its quick scorers, and hand back the others.

    A worker that is stuck in one call becomes a *straggler*. The call may be paid for, so it runs on, while the
    worker's other jobs go to a new one.
    """

    def __init__(self, pool: "Pool[T]") -> None:
        super().__init__(pool, elastic=True)
        self._queue: deque[T] = deque()
        self.queued_bytes = 0
        self._stragglers: dict[Worker, str] = {}  # each with the scorer of its call
        self._has_been_stuck = False

    def put(self, task: T) -> None:
        # One that has been read before has waited its turn already.
        (self._queue.append if task.summary is None else self._queue.appendleft)(task)
        self.queued_bytes += task.size

    @property
    def _has_queue(self) -> bool:
        return bool(self._queue)

    def _scorers(self) -> Iterable[str]:
        return filter(self._pool.is_quick, self._pool.scorers)

    def _feed(self, worker: Worker) -> None:
        # Up to one batch waits at the worker behind the one that it is on, so that it never idles.
        while self._queue and len(worker.jobs) <= _BATCH_JOBS:
            if sum(task.size for task, _ in worker.jobs.values()) > _BATCH_BYTES:
                break
            jobs: list[Job] = []
            size = 0
            while self._queue and len(jobs) < _BATCH_JOBS and size < _BATCH_BYTES:
                task = self._queue.popleft()
                size += task.size
                rates = {name: rate for name, rate in task.rates.items() if name not in task.isolated}
                jobs.append(Job(next(job_ids), task.traces, rates, task.session, task.candidates, task.wants_features))
                worker.jobs[jobs[-1].id] = task, rates
            self.queued_bytes -= size
            pool = self._pool
            slow = [name for name in pool.scorers if not (pool.is_quick(name) and pool.can_run(worker, name))]
            worker.send(Batch(jobs, slow, pool.wants_sessions), size)

    def on_report(self, worker: Worker, report: Report) -> None:
        for reply in report.replies:
            if reply.job not in worker.jobs:
                continue
            if worker not in self._stragglers:
                self._hear(worker, reply)
            elif results := [result for result in reply.results if result.scorer == self._stragglers[worker]]:
                task, _ = self._release_straggler(worker)
                self._submitter.on_results(task, results, paid=True)
        self.dispatch()

    def _hear(self, worker: Worker, reply: Reply) -> None:
        task, _ = worker.jobs[reply.job]
        if reply.habit is not Habit.QUICK:
            self._pool.move(reply.results[0].scorer, reply.habit)
        if reply.summary is None:  # the result of one slow call, sent ahead of the rest
            self._submitter.on_results(task, reply.results, paid=True)
        else:
            task.summary, task.survey = reply.summary, reply.survey or task.survey
            self._submitter.on_results(task, reply.results, reply.filtered)
            del worker.jobs[reply.job]
            for name in reply.handed_back:
                self._pool.call_slowly(task, name)
        if reply.spent:
            self._metrics.worker_restarts["memory",] += 1
            self._requeue(worker)

    def _release_straggler(self, worker: Worker) -> tuple[T, str]:
        """End the worker, and give the task and the scorer of its call."""
        _, (task, _) = worker.jobs.popitem()
        worker.kill()
        return task, self._stragglers.pop(worker)

    def _culprit(self, worker: Worker) -> tuple[T | None, str | None]:
        """The task and the scorer that the worker is on, or was when it ended."""
        job, position = worker.status.job, worker.status.scorer
        if job not in worker.jobs:
            return None, None
        task, asked = worker.jobs[job]
        return task, list(asked)[position] if READING < position < len(asked) else None

    def _watch(self, worker: Worker, still: float) -> None:
        if still < _STUCK_SECONDS:
            return
        task, scorer = self._culprit(worker)
        if worker in self._stragglers:
            if (limit := self._pool.scorers[self._stragglers[worker]].timeout) and still > limit:
                task, scorer = self._release_straggler(worker)
                self._metrics.worker_restarts["timeout",] += 1
                self._pool.move(scorer, Habit.BLOCKS)
                if self._pool.scorers[scorer].on_spans:  # only an isolated worker can give up one span's call alone
                    self._pool.call_slowly(task, scorer)
                else:
                    self._pool.answer(task, Outcome.timed_out(scorer, limit))
        elif task is not None and scorer in task.rates:
            job = worker.status.job
            worker.status.retired = True
            task.isolated |= {scorer}
            self._move_stuck(scorer, list(worker.jobs[job][1]))
            self._requeue(worker)
            worker.jobs[job] = task, {}
            self._stragglers[worker] = scorer
        elif scorer is not None:  # the task was cancelled, so nobody waits for this call
            self._pool.move(scorer, Habit.WAITS)
            self._requeue(worker)
        elif still > _READ_SECONDS:
            worker.kill(f"was still reading the trace after {_READ_SECONDS} s")

    def _move_stuck(self, scorer: str, asked: list[str]) -> None:
        """Finding each scorer that waits would cost a worker. So from the second on, those after it move too, and
        the quick ones among them earn their way back.
        """
        moved = asked[asked.index(scorer) :] if self._has_been_stuck else [scorer]
        self._has_been_stuck = True
        for name in filter(self._pool.is_quick, moved):
            if name == scorer or self._pool.setup.sources[self._pool.scorers[name].source].kind != "builtin":
                self._pool.move(name, Habit.WAITS)

    def _dismiss(self, worker: Worker) -> None:
        if worker in self._stragglers:
            self._pool.call_slowly(*self._release_straggler(worker))

    def _recover(self, worker: Worker) -> None:
        self._metrics.worker_restarts["crash",] += 1
        task, scorer = self._release_straggler(worker) if worker in self._stragglers else self._culprit(worker)
        if task is not None and scorer is None:
            task.workers_lost += 1
            if task.workers_lost >= _READ_ATTEMPTS:
                del worker.jobs[worker.status.job]
                self._fail(task, f"its worker {worker.cause} while it read the trace")
        elif task is not None and scorer in task.rates:
            # Something else may have killed the worker, so the call gets one more try, alone.
            task.isolated |= {scorer}
            self._pool.move(scorer, Habit.WAITS)
            self._pool.call_slowly(task, scorer, alone=True)
        self._requeue(worker)

    def _requeue(self, worker: Worker) -> None:
        worker.retired = True
        for task, _ in reversed(worker.jobs.values()):
            self._queue.appendleft(task)
            self.queued_bytes += task.size
        worker.jobs.clear()

    def _fail_queue(self, cause: str) -> None:
        while self._queue:
            self.queued_bytes -= self._queue[0].size
            self._fail(self._queue.popleft(), cause)

    def _fail(self, task: T, cause: str) -> None:
        task.summary = TraceSummary()
        self._pool.answer(task, *(Outcome.failed(name, cause) for name in task.rates if name not in task.isolated))
