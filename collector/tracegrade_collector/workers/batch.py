"""The lane that every task passes first."""

import itertools
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tracegrade.scoring.outcome import timeout_message
from tracegrade_collector.workers.group import Task, WorkerGroup
from tracegrade_collector.workers.process import Worker
from tracegrade_collector.workers.protocol import (
    JOB,
    READING,
    RETIRED,
    SCORER,
    Batch,
    Habit,
    Job,
    Reply,
    Report,
    TraceSummary,
)

if TYPE_CHECKING:
    from tracegrade_collector.workers.pool import Pool

_BATCH_JOBS, _BATCH_BYTES = 64, 2**20
_STUCK_SECONDS = 0.5
_READ_SECONDS = 60  # for reading a trace, before any scorer runs
_job_ids = itertools.count(1)


class BatchWorkers(WorkerGroup):
    def __init__(self, pool: "Pool") -> None:
        super().__init__(pool, elastic=True)
        self.queue: deque[Task] = deque()
        self.queued_bytes = 0
        # Workers left to finish one long call, and that call's scorer.
        self._stragglers: dict[Worker, str] = {}
        self._has_been_stuck = False

    def put(self, task: Task) -> None:
        self.queue.append(task)
        self.queued_bytes += task.size

    @property
    def _has_queue(self) -> bool:
        return bool(self.queue)

    def _scorers(self) -> Iterable[str]:
        return filter(self._pool.is_quick, self._pool.scorers)

    def _feed(self, worker: Worker) -> None:
        # Up to one batch waits at the worker behind the one that it is on, so that it never idles.
        while self.queue and len(worker.jobs) <= _BATCH_JOBS:
            if sum(task.size for task, _ in worker.jobs.values()) > _BATCH_BYTES:
                break
            jobs: list[Job] = []
            size = 0
            while self.queue and len(jobs) < _BATCH_JOBS and size < _BATCH_BYTES:
                task = self.queue.popleft()
                size += task.size
                rates = {name: rate for name, rate in task.rates.items() if name not in task.elsewhere}
                jobs.append(Job(next(_job_ids), task.traces, rates, task.session))
                worker.jobs[jobs[-1].id] = task, rates
            self.queued_bytes -= size
            pool = self._pool
            slow = [name for name in pool.scorers if not (pool.is_quick(name) and pool.can_run(worker, name))]
            worker.send(Batch(jobs, slow, pool.wants_sessions), size)

    def on_report(self, worker: Worker, report: Report) -> None:
        listener = self._listener
        for reply in report.replies:
            if reply.job not in worker.jobs:
                continue
            task, asked = worker.jobs[reply.job]
            if (scorer := self._stragglers.get(worker)) is not None:
                self._hear_straggler(worker, task, scorer, reply)
                continue
            for result in reply.results:
                listener.on_result(task, result, reply.habit is not Habit.QUICK)
                if reply.demote:
                    self._pool.move(result.scorer, reply.habit)
            if reply.summary is not None:
                del worker.jobs[reply.job]
                task.summary = reply.summary
                for name in [name for name in asked if name in task.rates] if task.rates else ():
                    if name in reply.handed_back:
                        self._pool.call_slowly(task, name)
                    else:
                        listener.on_filtered(task, name)
                listener.on_progress(task)
            if reply.spent:
                self._metrics.worker_restarts["memory",] += 1
                self._requeue(worker)
        self.dispatch()

    def _hear_straggler(self, worker: Worker, task: Task, scorer: str, reply: Reply) -> None:
        for result in reply.results:
            if result.scorer == scorer:
                worker.jobs.clear()
                del self._stragglers[worker]
                self._listener.on_result(task, result, True)
                self._listener.on_progress(task)

    def _culprit(self, worker: Worker) -> tuple[Task | None, str | None]:
        """The task and the scorer that the worker's board names."""
        job, position = worker.board[JOB], worker.board[SCORER]
        if job not in worker.jobs:
            return None, None
        task, asked = worker.jobs[job]
        names = list(asked)
        return task, names[position] if position != READING and position < len(names) else None

    def _watch(self, worker: Worker, still: float) -> None:
        if still < _STUCK_SECONDS:
            return
        task, scorer = self._culprit(worker)
        if worker in self._stragglers:
            scorer = self._stragglers[worker]
            if (limit := self._pool.scorers[scorer].timeout) and still > limit:
                [(task, _)] = worker.jobs.values()
                worker.jobs.clear()
                del self._stragglers[worker]
                worker.kill()
                self._metrics.worker_restarts["timeout",] += 1
                self._pool.move(scorer, Habit.BLOCKS)
                self._listener.on_failure(task, scorer, timeout_message(limit))
                self._listener.on_progress(task)
        elif task is not None and scorer in task.rates:
            # The call may be paid for, so it runs on. Everything else moves to another worker.
            job = worker.board[JOB]
            worker.board[RETIRED] = 1
            task.elsewhere |= {scorer}
            self._demote_stuck(scorer, list(worker.jobs[job][1]))
            self._requeue(worker)
            worker.jobs[job] = task, {}
            self._stragglers[worker] = scorer
        elif scorer is not None:  # its partition has gone, so nobody waits for this call
            self._pool.move(scorer, Habit.WAITS)
            self._requeue(worker)
        elif still > _READ_SECONDS:
            worker.kill(f"was still reading the trace after {_READ_SECONDS} s")

    def _demote_stuck(self, scorer: str, asked: list[str]) -> None:
        """Finding each scorer that waits would cost a worker. So from the second on, those behind it move too, and
        the quick ones among them earn their way back.
        """
        behind = asked[asked.index(scorer) :] if self._has_been_stuck else [scorer]
        self._has_been_stuck = True
        for name in filter(self._pool.is_quick, behind):
            if name == scorer or self._pool.setup.sources[self._pool.scorers[name].source].kind != "builtin":
                self._pool.move(name, Habit.WAITS)

    def _dismiss(self, worker: Worker) -> None:
        if (scorer := self._stragglers.pop(worker, None)) is not None:
            [(task, _)] = worker.jobs.values()
            worker.jobs.clear()
            self._pool.call_slowly(task, scorer)
            self._listener.on_progress(task)
            worker.kill()

    def _recover(self, worker: Worker) -> None:
        self._metrics.worker_restarts["crash",] += 1
        if (scorer := self._stragglers.pop(worker, None)) is not None:
            [(task, _)] = worker.jobs.values()
        else:
            task, scorer = self._culprit(worker)
            if task is not None and scorer is None:
                task.unreadable += 1
                if task.unreadable > 2:
                    del worker.jobs[worker.board[JOB]]
                    self._give_up(task, f"its worker {worker.cause} while it read the trace")
            self._requeue(worker)
        if task is not None and scorer is not None and scorer in task.rates:
            # Something else may have killed the worker, so the call gets one more try, alone.
            task.elsewhere |= {scorer}
            self._pool.move(scorer, Habit.WAITS)
            self._pool.call_slowly(task, scorer, alone=True)
            self._listener.on_progress(task)

    def _requeue(self, worker: Worker) -> None:
        worker.retired = True
        for task, _ in reversed(worker.jobs.values()):
            self.queue.appendleft(task)
            self.queued_bytes += task.size
        worker.jobs.clear()

    def _give_up_queue(self, cause: str) -> None:
        while self.queue:
            self.queued_bytes -= self.queue[0].size
            self._give_up(self.queue.popleft(), cause)

    def _give_up(self, work: Task, cause: str) -> None:
        work.summary = TraceSummary()
        for name in [name for name in work.rates if name not in work.elsewhere]:
            self._listener.on_failure(work, name, cause)
        self._listener.on_progress(work)
