"""The workers for one version of the scorers, and which group each scorer is in."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Generic

import msgspec

from tracegrade.annotation import encode
from tracegrade.errors import ConfigError, Skip
from tracegrade.registry.spec import Source
from tracegrade.scoring.outcome import Outcome
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.workers.batch import BatchWorkers
from tracegrade_collector.workers.group import WorkerGroup
from tracegrade_collector.workers.isolated import IsolatedWorkers
from tracegrade_collector.workers.line import Call, Line
from tracegrade_collector.workers.placement import Placement
from tracegrade_collector.workers.process import Worker
from tracegrade_collector.workers.protocol import DialectKeys, Habit, ScorerInfo, Setup
from tracegrade_collector.workers.task import Submitter, T

LOAD_SECONDS = 300
_MOST_WORKERS = 8
_FEW = 8  # calls at once, when they are run again to find which of them ended a worker
_TRIES_AMONG_JUDGES = 3
_HEAVY_SOURCES = 24 * MIB
_THIN_SECONDS = 0.25
_NO_CAPACITY = Skip("overloaded: the scorer or its model cannot keep up, so it scores a random share", "overloaded")


class Pool(Generic[T]):
    """Takes tasks through `submit`, and gives their results to the `submitter`."""

    def __init__(self, sources: list[Source], settings: Settings, metrics: Metrics, submitter: Submitter[T]) -> None:
        """The first worker starts here, so that it loads while the collector does."""
        self.settings, self.metrics, self.submitter = settings, metrics, submitter
        self.setup = Setup(
            sources,
            settings.scorer_timeout_seconds,
            settings.metric_labels,
            settings.worker_memory_mb * MIB,
            settings.log_format,
            settings.log_level,
            strips_content=settings.strip_content,
            wants_traits=settings.results_days > 0,
        )
        self.is_loaded = False
        self.scorers: dict[str, ScorerInfo] = {}
        self._sizes: dict[int, int] = {}  # the bytes that loading each source takes
        self.dialects: list[DialectKeys] = []
        self.wants_sessions = False
        self.share = 1.0  # this replica's part of the providers' rate limits
        self.patient: Collection[str] = ()  # scorers whose lines may grow, because reading waits for them
        self._placements: dict[str, Placement] = {}
        self._registered_seconds: float = LOAD_SECONDS
        self._dispatching = False
        self._thinned_at = 0.0

        self._batch = BatchWorkers(self)
        self._judges = IsolatedWorkers(self)  # runs none of the user's code, so none can hold it up
        self._by_habit = {
            Habit.WAITS: IsolatedWorkers(self, protects=True),
            Habit.COMPUTES: IsolatedWorkers(self, 1, elastic=True),
            Habit.BLOCKS: IsolatedWorkers(self),
        }
        # For calls that are run again, since another call in their worker may have caused their failure
        self._few, self._alone = IsolatedWorkers(self, _FEW), IsolatedWorkers(self, 1)
        self._isolated = [self._judges, *self._by_habit.values(), self._few, self._alone]
        self._groups: list[WorkerGroup[T]] = [self._batch, *self._isolated]
        if sources:
            self._batch.start_worker()

    def submit(self, task: T) -> None:
        self._batch.put(task)
        self.dispatch_soon()

    def answer(self, task: T, *outcomes: Outcome) -> None:
        """Give skips or errors without a worker. A scorer that owes no result gets none."""
        trace = task.subject()
        results = [
            encode(outcome, trace, None, task.rates[outcome.scorer], self.scorers[outcome.scorer].version)
            for outcome in outcomes
            if outcome.scorer in task.rates
        ]
        self.submitter.on_results(task, results)

    @property
    def queued_bytes(self) -> int:
        """The size of the tasks that wait for a batch worker."""
        return self._batch.queued_bytes

    # Loading

    async def load(self, registered_seconds: float = LOAD_SECONDS) -> list[tuple[Source, str]]:
        """Wait for the first worker, and give the sources that it could not load, each with the cause.

        One that ends its worker is among them, and so is a registered one that takes over `registered_seconds`.
        """
        sources, batch = self.setup.sources, self._batch
        if not sources:
            return []
        self._registered_seconds = registered_seconds
        while not (loaded := next((worker.loaded for worker in batch.workers), None)):
            if batch.start_failure:
                raise ConfigError(f"The worker process for the scorers {batch.start_failure}.")
            if not batch.workers:
                batch.start_worker()
            await asyncio.sleep(0.005)
            batch.tick(time.monotonic())
        self.is_loaded, self._registered_seconds = True, LOAD_SECONDS
        self.scorers = {info.name: info for info in loaded.scorers}
        self._placements = {name: Placement(self._best_habit(name)) for name in self.scorers}
        self._sizes = loaded.sizes
        self.dialects = loaded.dialects
        self.wants_sessions = any(info.session for info in self.scorers.values())
        self.setup = msgspec.structs.replace(self.setup, scorers=loaded.scorers, environment=loaded.environment)
        return loaded.errors + [
            (sources[index], f"The worker {cause} while it loaded {sources[index]}. Check what that does on import.")
            for index, cause in batch.unloadable.items()
        ]

    def sources_of(self, scorers: Iterable[str]) -> frozenset[int]:
        """What a worker must load to run these. Every worker reads traces, and so needs every dialect."""
        sources = self.setup.sources
        if not self.is_loaded:
            return frozenset(range(len(sources)))
        needed = {self.scorers[name].source for name in scorers} | {dialect.source for dialect in self.dialects}
        paths = {sources[index].path for index in needed} - {""}
        return frozenset(needed | {info.source for info in self.scorers.values() if sources[info.source].path in paths})

    def are_heavy(self, sources: Iterable[int]) -> bool:
        """Whether a worker that holds these, and does not need them, is worth replacing."""
        return sum(self._sizes.get(index, 0) for index in sources) > _HEAVY_SOURCES

    def can_run(self, worker: Worker, scorer: str) -> bool:
        return self.scorers[scorer].source in worker.sources

    def seconds_to_load(self, source: int | None) -> float:
        is_registered = source is not None and self.setup.sources[source].kind == "registered"
        return self._registered_seconds if is_registered else LOAD_SECONDS

    def has_room_for(self, workers: int, own_cores: float) -> bool:
        """Unless told how many, a busy worker must have most of a core that the collector itself does not use."""
        return workers <= (self.settings.workers or min(_cores() - own_cores + 0.25, _MOST_WORKERS))

    def warm_up(self) -> None:
        """Start the workers that open traces will need, so that their first results do not wait for an import."""
        for group in self._judges, self._by_habit[Habit.WAITS]:
            if not group.started and any(self.placed_in(group)):
                group.start_worker()

    # Which scorer runs where

    def is_quick(self, scorer: str) -> bool:
        return self._placements[scorer].habit is Habit.QUICK

    def _best_habit(self, scorer: str) -> Habit:
        info = self.scorers[scorer]
        return Habit.WAITS if info.is_async or info.calls_model or self.submitter.is_budgeted(info) else Habit.QUICK

    def group_of(self, scorer: str) -> IsolatedWorkers[T]:
        """Where its slow calls go."""
        info = self.scorers[scorer]
        # Judges that share requests need one worker, which is not the judges' own if any of them has a `pass_if`.
        if info.shares_calls and (info.ours or self._placements[scorer].habit is not Habit.BLOCKS):
            are_ours = all(other.ours for other in self.scorers.values() if other.shares_calls)
            return self._judges if are_ours else self._by_habit[Habit.WAITS]
        if info.ours:
            return self._judges
        return self._by_habit[Habit.WAITS if self.is_quick(scorer) else self._placements[scorer].habit]

    def placed_in(self, group: IsolatedWorkers[T]) -> Iterator[str]:
        return (name for name in self.scorers if not self.is_quick(name) and self.group_of(name) is group)

    def move(self, scorer: str, habit: Habit) -> None:
        before = self.group_of(scorer)
        self._placements[scorer].move(habit)
        self._follow(scorer, before)

    def observe(self, scorer: str, habit: Habit) -> None:
        before = self.group_of(scorer)
        self._placements[scorer].observe(self._best_habit(scorer) if habit is Habit.QUICK else habit)
        self._follow(scorer, before)

    def _follow(self, scorer: str, before: IsolatedWorkers[T]) -> None:
        if (group := self.group_of(scorer)) is not before:
            queued = before.line_of(scorer).calls
            group.line_of(scorer).calls += queued
            queued.clear()
            self.dispatch_soon()

    # Slow calls

    def call_slowly(self, task: T, scorer: str, *, alone: bool = False) -> None:
        if (draw := self.submitter.admit(task, scorer)) is None:
            return
        line = (self._alone if alone else self.group_of(scorer)).line_of(scorer)
        line.calls.append(Call(task, scorer, draw, time.monotonic()))
        if scorer not in self.patient and self.submitter.is_crowding(scorer):
            self.give_up(line.shorten())
        self.dispatch_soon()

    def retry(self, calls: list[Call[T]], company: float) -> None:
        """These calls failed in a worker that ran `company` at once. Run them again among fewer."""
        for call in calls:
            call.returns += 1
            # A judge is unlikely to have ended its worker, so at first it keeps clear of users' code.
            is_cleared = self.scorers[call.scorer].ours and call.returns < _TRIES_AMONG_JUDGES
            group = self._judges if is_cleared else self._alone if company <= _FEW else self._few
            group.line_of(call.scorer).calls.append(call)
        self.dispatch_soon()

    def give_up(self, calls: Iterable[Call[T]]) -> None:
        message = "Scorer %s cannot keep up, so it scores a random share of its traces. Each result has the true rate."
        for call in calls:
            warn_rarely(("capacity", call.scorer), message, call.scorer)
            self.answer(call.task, Outcome(call.scorer, skip=_NO_CAPACITY))

    def shed(self) -> None:
        """Give up a part of every line."""
        for _, line in self.lines():
            self.give_up(line.shorten())

    def lines(self) -> list[tuple[str, Line[T]]]:
        return [pair for group in self._isolated for pair in group.lines.items()]

    def coverage(self, scorer: str) -> float:
        """The share of its sampled calls that a scorer has lately had the capacity for."""
        line = None if self.is_quick(scorer) else self.group_of(scorer).lines.get(scorer)
        return line.share if line else 1.0

    def dispatch_soon(self) -> None:
        """Send what is queued at the end of this turn of the event loop, so that it goes as one batch."""
        if not self._dispatching:
            self._dispatching = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatching = False
        for group in self._groups:
            group.dispatch()

    def tick(self) -> None:
        now = time.monotonic()
        for group in self._groups:
            if group.started:
                group.tick(now)
        if now - self._thinned_at >= _THIN_SECONDS:
            self._thinned_at = now
            for isolated in self._isolated:
                isolated.thin(now)

    @property
    def idle(self) -> bool:
        return all(group.idle for group in self._groups)

    def close(self) -> None:
        for group in self._groups:
            group.close()


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if it has one
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores
