"""What the two kinds of group share: workers that start when there is work, and load only what they are to run."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Generic

from msgspec.structs import replace

from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.workers.process import Worker
from tracegrade_collector.workers.protocol import Report
from tracegrade_collector.workers.task import T

if TYPE_CHECKING:
    from tracegrade_collector.workers.pool import Pool

_IDLE_SECONDS = 300
_BUSY_SECONDS = 0.5  # of queueing, before another worker is started
_SURPLUS_SECONDS = 60  # for which a worker may hold scorers that have left its group
_START_ATTEMPTS = 3
_MOST_RETIRED = 2  # workers that take no more jobs, but may finish theirs
job_ids = itertools.count(1)


class WorkerGroup(ABC, Generic[T]):
    """Workers for one kind of call. An `elastic` group, whose work needs cores, starts more when it is behind."""

    is_isolated = False

    def __init__(self, pool: "Pool[T]", *, elastic: bool) -> None:
        self._pool, self._submitter, self._metrics = pool, pool.submitter, pool.metrics
        self._elastic = elastic
        self.workers: list[Worker] = []
        self.started = self.closed = False
        self.unloadable: dict[int, str] = {}  # sources that ended a worker, with the cause; the next leaves them out
        self.start_failure = ""  # why no worker starts, if no source is to blame
        self._failed_starts = 0
        self._behind_since = time.monotonic()
        self._cpu_by_then = time.process_time()  # of the collector itself

    @property
    def idle(self) -> bool:
        return not self._has_queue and not any(worker.jobs for worker in self.workers)

    def dispatch(self) -> None:
        if self.closed or not self._has_queue:
            return
        if all(worker.retired for worker in self.workers):
            self.start_worker()
        for worker in self.workers:
            if worker.available:
                self._feed(worker)

    def start_worker(self) -> None:
        self.started = True
        sources = self._pool.sources_of(self._scorers())
        setup = replace(self._pool.setup, chosen=sorted(sources - self.unloadable.keys()), isolated=self.is_isolated)
        try:
            self.workers.append(Worker(setup, sources, self._pool.settings.data_dir, self))
        except OSError as error:
            self.start_failure = f"could not be started ({error})"
            warn_rarely("spawn", "Cannot start a worker: %s.", error)

    def tick(self, now: float) -> None:
        for worker in list(self.workers):
            still = worker.still_for(now)
            is_spare = self.is_isolated or worker is not self.workers[0]
            if worker.loaded is None:
                if still > (limit := self._pool.seconds_to_load(worker.loading)):
                    worker.kill(f"was still busy after {limit:g} s")
            elif worker.jobs:
                self._watch(worker, still)
            elif worker.retired or (now - worker.last_used > _IDLE_SECONDS and is_spare):
                worker.kill()
        retired = [worker for worker in self.workers if worker.retired and worker.jobs]
        for worker in retired[:-_MOST_RETIRED]:
            self._dismiss(worker)
        self.dispatch()  # first, since what a worker has room for is no sign of being behind
        working = [worker for worker in self.workers if not worker.retired]
        is_loaded = all(worker.loaded for worker in working)
        if working and is_loaded:
            self._renew(working, now)
        self._grow(len(working), now, behind=self._elastic and is_loaded and self._has_queue)

    def _renew(self, working: list[Worker], now: float) -> None:
        """Replace workers whose scorers are no longer the group's. They serve until the new one has loaded."""
        scorers = list(self._scorers())
        if self.is_isolated and not scorers:
            for worker in working:  # not at once, since a scorer may come back
                worker.retired = now - worker.last_used > _SURPLUS_SECONDS
            return
        wanted = self._pool.sources_of(scorers)
        lacking = [worker for worker in working if not wanted <= worker.sources]
        stale = lacking or [
            worker
            for worker in working
            if self._pool.are_heavy(worker.sources - wanted)
            and (now - worker.started_at > _SURPLUS_SECONDS or not (self.is_isolated or worker.jobs))
        ]
        if len(stale) < len(working):
            for worker in stale:
                worker.retired = True
        elif lacking or not self._failed_starts:
            self.start_worker()

    def _grow(self, working: int, now: float, *, behind: bool) -> None:
        waited, cpu = now - self._behind_since, time.process_time()
        if behind and waited <= _BUSY_SECONDS:
            return
        if behind and self._pool.has_room_for(working + 1, own_cores=(cpu - self._cpu_by_then) / waited):
            self.start_worker()
        self._behind_since, self._cpu_by_then = now, cpu

    def close(self) -> None:
        self.closed = True
        for worker in self.workers:
            worker.kill()

    def on_loaded(self, worker: Worker) -> None:
        self._failed_starts, self.start_failure = 0, ""
        if self._pool.is_loaded:
            self.unloadable.clear()
        self.dispatch()

    def on_exit(self, worker: Worker) -> None:
        self.workers.remove(worker)
        if self.closed:
            return
        if worker.loaded is None:
            self._failed_to_start(worker)
        elif worker.jobs:
            self._recover(worker)
        self.dispatch()

    def _failed_to_start(self, worker: Worker) -> None:
        if self._has_queue:
            warn_rarely("start", "A new worker %s while it loaded the scorers.", worker.cause)
        self._failed_starts += 1
        if worker.was_signalled and self._failed_starts < _START_ATTEMPTS:
            return  # something else may have killed it
        if worker.loading is not None:
            self.unloadable[worker.loading], self._failed_starts = worker.cause, 0
        elif self._failed_starts >= _START_ATTEMPTS:
            self.start_failure = worker.cause
            if not any(other.available for other in self.workers):
                self._fail_queue(f"its worker {worker.cause} while it loaded the scorers")

    @abstractmethod
    def on_report(self, worker: Worker, report: Report) -> None: ...

    @property
    @abstractmethod
    def _has_queue(self) -> bool: ...

    @abstractmethod
    def _scorers(self) -> Iterable[str]:
        """The scorers that its workers must be able to run."""

    @abstractmethod
    def _feed(self, worker: Worker) -> None:
        """Send the worker as many jobs as it has room for."""

    @abstractmethod
    def _watch(self, worker: Worker, still: float) -> None:
        """The worker has jobs, and has not moved on for `still` seconds."""

    @abstractmethod
    def _recover(self, worker: Worker) -> None:
        """The worker has ended with jobs unanswered."""

    @abstractmethod
    def _dismiss(self, worker: Worker) -> None:
        """End a worker that has done nothing wrong, and have its jobs run again."""

    @abstractmethod
    def _fail_queue(self, cause: str) -> None:
        """No worker can start, so give all that is queued an error."""
