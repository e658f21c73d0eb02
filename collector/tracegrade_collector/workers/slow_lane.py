"""A lane for one scorer that waits, or for the judges of one provider."""

import itertools
from typing import TYPE_CHECKING

import msgspec

from tracegrade.scoring.outcome import timeout_message
from tracegrade_collector.workers.lane import Lane, Task
from tracegrade_collector.workers.process import Worker
from tracegrade_collector.workers.protocol import Batch, Job, Reply

if TYPE_CHECKING:
    from tracegrade_collector.workers.pool import Pool

Call = tuple[Task, str]
_FEW = 8
_GRACE_SECONDS = 0.5
_job_ids = itertools.count(1)


class SlowLane(Lane[Call]):
    def __init__(self, pool: "Pool", width: int) -> None:
        super().__init__(msgspec.structs.replace(pool.setup, slow=True), pool.settings.data_dir, pool.metrics)
        self._pool, self._listener, self._width = pool, pool.listener, width

    def _feed(self, worker: Worker) -> None:
        jobs = []
        while self.queue and len(worker.jobs) < self._width:
            task, name = call = self.queue.popleft()
            if name in task.rates:  # unless it was shed, or its partition has gone
                jobs.append(Job(next(_job_ids), task.traces, {name: task.rates[name]}, task.session))
                worker.jobs[jobs[-1].id] = call
        if jobs:
            worker.send(Batch(jobs, share=self._pool.share))

    def on_replies(self, worker: Worker, replies: list[Reply]) -> None:
        for reply in replies:
            task, name = call = worker.jobs.pop(reply.job)
            if reply.spent and not worker.retired:
                worker.retired = True
                self._metrics.worker_restarts["spent",] += 1
            if reply.handed_back:
                self.queue.append(call)
            for result in reply.results:
                self._pool.note_speed(name, quick=not reply.waited and not result.calls)
                self._listener.on_result(task, result, True)
                self._listener.on_progress(task)
        self.dispatch()

    def _watch(self, worker: Worker, still: float) -> None:
        if still > _GRACE_SECONDS:
            limits = [self._pool.scorers[name].timeout or float("inf") for _, name in worker.jobs.values()]
            if still > max(limits) + _GRACE_SECONDS:
                worker.kill(timeout_message(max(limits)))

    def _recover(self, worker: Worker) -> None:
        """Only a call that was alone is known to be at fault. The others run again, in less company."""
        hung = worker.cause.startswith("timed out")
        self._metrics.worker_restarts["timeout" if hung else "crash",] += 1
        calls = list(worker.jobs.values())
        if self._width == 1 or (hung and len(calls) == 1):
            self._give_up(calls[0], worker.cause if hung else f"its worker process {worker.cause}")
        else:
            for task, name in calls:
                self._pool.lane_of(name, 1 if len(calls) <= _FEW else _FEW).queue.append((task, name))

    def _give_up(self, work: Call, cause: str) -> None:
        task, name = work
        self._pool.note_speed(name, quick=False)
        self._listener.on_failure(task, name, cause)
        self._listener.on_progress(task)
