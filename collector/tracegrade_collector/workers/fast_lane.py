"""The lane that every task passes first."""

import itertools
import time
from typing import TYPE_CHECKING

from tracegrade.scoring.outcome import timeout_message
from tracegrade_collector.workers.lane import Lane, Task
from tracegrade_collector.workers.process import Worker
from tracegrade_collector.workers.protocol import JOB, RETIRED, SCORER, TRIAGE, Batch, Facts, Job, Reply

if TYPE_CHECKING:
    from tracegrade_collector.workers.pool import Pool

_BATCH_JOBS, _BATCH_BYTES = 64, 2**20
_STUCK_SECONDS = 0.5
_BUSY_SECONDS = 0.5  # of queueing, before another worker is started
_READ_SECONDS = 60  # for reading a trace, before any scorer runs
_job_ids = itertools.count(1)


class FastLane(Lane[Task]):
    def __init__(self, pool: "Pool") -> None:
        super().__init__(pool.setup, pool.settings.data_dir, pool.metrics)
        self._pool, self._listener = pool, pool.listener
        self.queued_bytes = 0
        self._queued_since = time.monotonic(), time.process_time()
        # Workers left to finish one long call, and that call's scorer.
        self._stragglers: dict[Worker, str] = {}

    def put(self, task: Task) -> None:
        self.queue.append(task)
        self.queued_bytes += task.size

    def tick(self, now: float) -> None:
        working = [worker for worker in self.workers if not worker.retired]
        if not self.queue or not all(worker.loaded for worker in working):
            self._queued_since = now, time.process_time()
        elif (waited := now - self._queued_since[0]) > _BUSY_SECONDS:
            own_cores = (time.process_time() - self._queued_since[1]) / waited
            self._queued_since = now, time.process_time()
            if self._pool.has_room_for(len(working) + 1, own_cores):
                self.start_worker()
        super().tick(now)

    def _is_spare(self, worker: Worker) -> bool:
        return worker is not self.workers[0]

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
            worker.send(Batch(jobs, list(self._pool.slow_scorers), self._pool.wants_sessions), size)

    def on_replies(self, worker: Worker, replies: list[Reply]) -> None:
        listener = self._listener
        for reply in replies:
            if reply.job not in worker.jobs:
                continue
            task, asked = worker.jobs[reply.job]
            if (scorer := self._stragglers.get(worker)) is not None:
                self._hear_straggler(worker, task, scorer, reply)
                continue
            for result in reply.results:
                listener.on_result(task, result, reply.waited)
                if reply.demote:
                    self._pool.demote(result.scorer)
            if reply.facts is not None:
                del worker.jobs[reply.job]
                task.facts = reply.facts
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
        return task, names[position] if position != TRIAGE and position < len(names) else None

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
                self._listener.on_failure(task, scorer, timeout_message(limit))
                self._listener.on_progress(task)
        elif task is not None and scorer in task.rates:
            # The call may be paid for, so it runs on. Everything else moves to another worker.
            job = worker.board[JOB]
            worker.board[RETIRED] = 1
            task.elsewhere |= {scorer}
            self._pool.demote(scorer)
            self._requeue(worker)
            worker.jobs[job] = task, {}
            self._stragglers[worker] = scorer
        elif still > _READ_SECONDS:
            worker.kill(f"was still reading the trace after {_READ_SECONDS} s")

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
                    self._give_up(task, f"its worker {worker.cause} while it read the trace", queued=False)
            self._requeue(worker)
        if task is not None and scorer is not None and scorer in task.rates:
            # Something else may have killed the worker, so the call gets one more try, alone.
            task.elsewhere |= {scorer}
            self._pool.demote(scorer)
            self._pool.call_slowly(task, scorer, alone=True)
            self._listener.on_progress(task)

    def _requeue(self, worker: Worker) -> None:
        worker.retired = True
        for task, _ in reversed(worker.jobs.values()):
            self.queue.appendleft(task)
            self.queued_bytes += task.size
        worker.jobs.clear()

    def _give_up(self, work: Task, cause: str, queued: bool = True) -> None:
        self.queued_bytes -= work.size if queued else 0
        work.facts = Facts()
        for name in [name for name in work.rates if name not in work.elsewhere]:
            self._listener.on_failure(work, name, cause)
        self._listener.on_progress(work)
