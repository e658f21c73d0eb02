"""What the two kinds of lane share: a queue of work, and workers that start when there is some."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from tracegrade.annotation import Result
from tracegrade_collector.assembler.trace import Packed
from tracegrade_collector.logs import warn_rarely
from tracegrade_collector.metrics import Metrics
from tracegrade_collector.workers.process import LOAD_SECONDS, Worker
from tracegrade_collector.workers.protocol import Facts, Reply, Setup

T = TypeVar("T")
_IDLE_SECONDS = 300
START_ATTEMPTS = 3


@dataclass(slots=True, eq=False)
class Task:
    """One trace or session, with the scorers that sampled it."""

    traces: list[Packed]
    size: int
    session: bool
    rates: dict[str, float]  # the scorers that still owe a result
    facts: Facts | None = None  # None until the fast lane has seen it
    elsewhere: frozenset[str] = frozenset()  # scorers that have left the fast lane's hands
    unreadable: int = 0  # workers that were lost while they read it


class Listener(Protocol):
    """Takes each scorer out of `task.rates` as it hears of it. A task is whatever it submitted."""

    def admit(self, task: Any, scorer: str) -> bool:
        """Whether a slow call may be queued. If not, the listener has recorded why."""

    def on_result(self, task: Any, result: Result, paid: bool) -> None: ...
    def on_failure(self, task: Any, scorer: str, cause: str) -> None: ...
    def on_filtered(self, task: Any, scorer: str) -> None: ...
    def on_progress(self, task: Any) -> None: ...


class Lane(Generic[T]):
    def __init__(self, setup: Setup, data_dir: Path, metrics: Metrics) -> None:
        self._setup, self._data_dir, self._metrics = setup, data_dir, metrics
        self.queue: deque[T] = deque()
        self.workers: list[Worker] = []
        self.started = self.closed = False
        self._failed_starts = 0

    @property
    def idle(self) -> bool:
        return not self.queue and not any(worker.jobs for worker in self.workers)

    def dispatch(self) -> None:
        if self.closed or not self.queue:
            return
        if all(worker.retired for worker in self.workers):
            self.start_worker()
        for worker in self.workers:
            if worker.available:
                self._feed(worker)

    def start_worker(self) -> Worker | None:
        self.started = True
        try:
            self.workers.append(Worker(self._setup, self._data_dir, self))
        except OSError as error:
            warn_rarely("spawn", "Cannot start a worker: %s.", error)
            return None
        return self.workers[-1]

    def tick(self, now: float) -> None:
        for worker in list(self.workers):
            still = worker.still_for(now)
            if worker.loaded is None:
                if still > LOAD_SECONDS:
                    worker.kill(f"did not load the scorers within {LOAD_SECONDS} s")
            elif worker.jobs:
                self._watch(worker, still)
            elif worker.retired or (now - worker.last_used > _IDLE_SECONDS and self._is_spare(worker)):
                worker.kill()
        self.dispatch()

    def close(self) -> None:
        self.closed = True
        for worker in self.workers:
            worker.kill()

    def on_loaded(self, worker: Worker) -> None:
        self._failed_starts = 0
        self.dispatch()

    def on_exit(self, worker: Worker) -> None:
        self.workers.remove(worker)
        if self.closed:
            return
        if worker.loaded is None:
            self._failed_starts += 1
            if self.queue:
                warn_rarely("start", "A new worker %s while it loaded the scorers.", worker.cause)
            while self._failed_starts >= START_ATTEMPTS and self.queue:
                self._give_up(self.queue.popleft(), f"its worker {worker.cause} while it loaded the scorers")
        elif worker.jobs:
            self._recover(worker)
        self.dispatch()

    def on_replies(self, worker: Worker, replies: list[Reply]) -> None:
        raise NotImplementedError

    def _feed(self, worker: Worker) -> None:
        raise NotImplementedError

    def _watch(self, worker: Worker, still: float) -> None:
        """The worker has jobs, and has not moved on for `still` seconds."""
        raise NotImplementedError

    def _recover(self, worker: Worker) -> None:
        """The worker has ended with jobs unanswered."""
        raise NotImplementedError

    def _give_up(self, work: T, cause: str) -> None:
        raise NotImplementedError

    def _is_spare(self, worker: Worker) -> bool:
        return True
