"""What the two kinds of lane share: workers that start when there is work, and load only what they are to run."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from tracegrade.annotation import Result
from tracegrade.otlp.groups import Packed
from tracegrade.scoring.usage import ModelCall
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.workers.process import Worker
from tracegrade_collector.workers.protocol import DialectKeys, Report, ScorerInfo, TraceSummary

if TYPE_CHECKING:
    from tracegrade_collector.workers.pool import Pool

_IDLE_SECONDS = 300
_BUSY_SECONDS = 0.5  # of queueing, before another worker is started
_SURPLUS_SECONDS = 60  # for which a worker may hold scorers that have left its lane
_START_ATTEMPTS = 3
_MOST_RETIRED = 2


@dataclass(slots=True, eq=False)
class Task:
    """One trace or session, with the scorers that sampled it."""

    traces: list[Packed]
    size: int
    session: bool
    rates: dict[str, float]  # the scorers that still owe a result
    summary: TraceSummary | None = None  # None until the fast lane has seen it
    elsewhere: frozenset[str] = frozenset()  # scorers that have left the fast lane's hands
    unreadable: int = 0  # workers that were lost while they read it


class Listener(Protocol):
    """Takes each scorer out of `task.rates` as it hears of it. A task is whatever it submitted."""

    def admit(self, task: Any, scorer: str) -> float | None:
        """The draw of a slow call that may be queued. Otherwise None, and the listener has recorded why."""

    def is_budgeted(self, info: ScorerInfo) -> bool:
        """Whether each of the scorer's calls must be admitted."""

    def is_crowding(self, scorer: str) -> bool:
        """Whether the scorer's calls hold too much memory."""

    def on_dialects(self, dialects: list[DialectKeys]) -> None: ...
    def on_result(self, task: Any, result: Result, paid: bool) -> None: ...
    def on_failure(self, task: Any, scorer: str, cause: str) -> None: ...
    def on_spent(self, task: Any, scorer: str, calls: Sequence[ModelCall]) -> None: ...
    def on_filtered(self, task: Any, scorer: str) -> None: ...
    def on_no_capacity(self, task: Any, scorer: str) -> None: ...
    def on_progress(self, task: Any) -> None: ...


class WorkerGroup:
    """Workers for one kind of call. An `elastic` lane, whose work needs cores, starts more when it is behind."""

    is_slow = False

    def __init__(self, pool: "Pool", *, elastic: bool) -> None:
        self._pool, self._listener, self._metrics, self._elastic = pool, pool.listener, pool.metrics, elastic
        self.workers: list[Worker] = []
        self.started = self.closed = False
        self.unloadable: dict[int, str] = {}  # sources that ended a worker, with the cause; the next leaves them out
        self.start_failure = ""  # why no worker starts, if no source is to blame
        self._failed_starts = 0
        self._queued_since = time.monotonic(), time.process_time()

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
        setup = self._pool.setup_for(sources - self.unloadable.keys(), slow=self.is_slow)
        try:
            self.workers.append(Worker(setup, sources, self._pool.settings.data_dir, self))
        except OSError as error:
            self.start_failure = f"could not be started ({error})"
            warn_rarely("spawn", "Cannot start a worker: %s.", error)

    def tick(self, now: float) -> None:
        for worker in list(self.workers):
            still = worker.still_for(now)
            if worker.loaded is None:
                if still > (limit := self._pool.seconds_to_load(worker.loading)):
                    worker.kill(f"was still busy after {limit:g} s")
            elif worker.jobs:
                self._watch(worker, still)
            elif worker.retired or (now - worker.last_used > _IDLE_SECONDS and self._is_spare(worker)):
                worker.kill()
        retired = [worker for worker in self.workers if worker.retired and worker.jobs]
        for worker in retired[:-_MOST_RETIRED]:
            self._dismiss(worker)
        working = [worker for worker in self.workers if not worker.retired]
        is_loaded = all(worker.loaded for worker in working)
        if working and is_loaded:
            self._renew(working, now)
        self._grow(len(working), now, behind=self._elastic and is_loaded and self._has_queue)
        self.dispatch()

    def _renew(self, working: list[Worker], now: float) -> None:
        """Replace workers whose scorers are no longer the lane's. They serve until the new one has loaded."""
        scorers = list(self._scorers())
        if self.is_slow and not scorers:
            for worker in working:  # not at once, since a scorer may come back
                worker.retired = now - worker.last_used > _SURPLUS_SECONDS
            return
        wanted = self._pool.sources_of(scorers)
        lacking = [worker for worker in working if not wanted <= worker.sources]
        stale = lacking or [
            worker
            for worker in working
            if self._pool.are_heavy(worker.sources - wanted)
            and (now - worker.started_at > _SURPLUS_SECONDS or not (self.is_slow or worker.jobs))
        ]
        if len(stale) < len(working):
            for worker in stale:
                worker.retired = True
        elif lacking or not self._failed_starts:
            self.start_worker()

    def _grow(self, working: int, now: float, *, behind: bool) -> None:
        if not behind:
            self._queued_since = now, time.process_time()
        elif (waited := now - self._queued_since[0]) > _BUSY_SECONDS:
            own_cores = (time.process_time() - self._queued_since[1]) / waited
            self._queued_since = now, time.process_time()
            if self._pool.has_room_for(working + 1, own_cores):
                self.start_worker()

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
                self._give_up_queue(f"its worker {worker.cause} while it loaded the scorers")

    def on_report(self, worker: Worker, report: Report) -> None:
        raise NotImplementedError

    @property
    def _has_queue(self) -> bool:
        raise NotImplementedError

    def _scorers(self) -> Iterable[str]:
        """Those that its workers must be able to run."""
        raise NotImplementedError

    def _feed(self, worker: Worker) -> None:
        raise NotImplementedError

    def _watch(self, worker: Worker, still: float) -> None:
        """The worker has jobs, and has not moved on for `still` seconds."""
        raise NotImplementedError

    def _recover(self, worker: Worker) -> None:
        """The worker has ended with jobs unanswered."""
        raise NotImplementedError

    def _dismiss(self, worker: Worker) -> None:
        """End a worker that has done nothing wrong, and have its jobs run again."""
        raise NotImplementedError

    def _give_up_queue(self, cause: str) -> None:
        raise NotImplementedError

    def _is_spare(self, worker: Worker) -> bool:
        return worker is not self.workers[0] or self.is_slow
