"""The workers for one version of the scorers, and which lane each scorer is in."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import msgspec

from tracegrade.errors import ConfigError
from tracegrade.registry.spec import Source
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.workers.batch import BatchWorkers
from tracegrade_collector.workers.group import Listener, Task, WorkerGroup
from tracegrade_collector.workers.isolated import IsolatedWorkers
from tracegrade_collector.workers.line import Call, Line
from tracegrade_collector.workers.placement import Placement
from tracegrade_collector.workers.process import Worker
from tracegrade_collector.workers.protocol import Habit, ScorerInfo, Setup

LOAD_SECONDS = 300
_MOST_WORKERS = 8
_FEW = 8
_TRIES_AMONG_JUDGES = 3
_HEAVY_SOURCES = 24 * MIB
_THIN_SECONDS = 0.25


class Pool:
    def __init__(self, sources: list[Source], settings: Settings, metrics: Metrics, listener: Listener) -> None:
        """The first worker starts here, so that it loads while the collector does."""
        self.settings, self.metrics, self.listener = settings, metrics, listener
        self.setup = Setup(
            sources,
            settings.scorer_timeout_seconds,
            settings.metric_labels,
            settings.worker_memory_mb * MIB,
            settings.log_format,
            settings.log_level,
            strips_content=settings.strip_content,
        )
        self._cores = _cores()
        self.is_loaded = False
        self.scorers: dict[str, ScorerInfo] = {}
        self._sizes: dict[int, int] = {}
        self._dialect_sources: set[int] = set()
        self.wants_sessions = False
        self.share = 1.0
        self.patient: Collection[str] = ()  # scorers whose lines may grow, because reading waits for them
        self._placements: dict[str, Placement] = {}
        self._registered_seconds: float = LOAD_SECONDS
        self._dispatching = False
        self._thinned_at = 0.0

        self.fast = BatchWorkers(self)
        self._judges = IsolatedWorkers(self)  # runs none of the user's code, so none can hold it up
        self._by_habit = {
            Habit.WAITS: IsolatedWorkers(self, protects=True),
            Habit.COMPUTES: IsolatedWorkers(self, 1, elastic=True),
            Habit.BLOCKS: IsolatedWorkers(self),
        }
        # For calls that may have suffered from their company
        self._few, self._alone = IsolatedWorkers(self, _FEW), IsolatedWorkers(self, 1)
        self._slow = [self._judges, *self._by_habit.values(), self._few, self._alone]
        self._groups: list[WorkerGroup] = [self.fast, *self._slow]
        if sources:
            self.fast.start_worker()

    # Loading

    async def load(self, registered_seconds: float = LOAD_SECONDS) -> list[tuple[Source, str]]:
        """Wait for the first worker, and give the sources that it could not load, each with the cause.

        One that ends its worker is among them, and so is a registered one that takes over `registered_seconds`.
        """
        sources, fast = self.setup.sources, self.fast
        if not sources:
            return []
        self._registered_seconds = registered_seconds
        while not (loaded := next((worker.loaded for worker in fast.workers), None)):
            if fast.start_failure:
                raise ConfigError(f"The worker process for the scorers {fast.start_failure}.")
            if not fast.workers:
                fast.start_worker()
            await asyncio.sleep(0.005)
            fast.tick(time.monotonic())
        self.is_loaded, self._registered_seconds = True, LOAD_SECONDS
        self.scorers = {info.name: info for info in loaded.scorers}
        self._placements = {name: Placement(waits=self._is_never_quick(info)) for name, info in self.scorers.items()}
        self._sizes = loaded.sizes
        self._dialect_sources = {dialect.source for dialect in loaded.dialects}
        self.listener.on_dialects(loaded.dialects)
        self.wants_sessions = any(info.session for info in self.scorers.values())
        self.setup = msgspec.structs.replace(self.setup, scorers=loaded.scorers, environment=loaded.environment)
        return loaded.errors + [
            (sources[index], f"The worker {cause} while it loaded {sources[index]}. Check what that does on import.")
            for index, cause in fast.unloadable.items()
        ]

    def sources_of(self, scorers: Iterable[str]) -> frozenset[int]:
        """What a worker must load to run these. Every worker reads traces, and so needs every dialect."""
        sources = self.setup.sources
        if not self.is_loaded:
            return frozenset(range(len(sources)))
        needed = {self.scorers[name].source for name in scorers} | self._dialect_sources
        paths = {sources[index].path for index in needed} - {""}
        return frozenset(needed | {info.source for info in self.scorers.values() if sources[info.source].path in paths})

    def setup_for(self, sources: Iterable[int], *, slow: bool) -> Setup:
        return msgspec.structs.replace(self.setup, chosen=sorted(sources), slow=slow)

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
        return workers <= (self.settings.workers or min(self._cores - own_cores + 0.25, _MOST_WORKERS))

    def warm_up(self) -> None:
        """Start the workers that open traces will need, so that their first results do not wait for an import."""
        for lane in self._judges, self._by_habit[Habit.WAITS]:
            if not lane.started and any(self.placed_in(lane)):
                lane.start_worker()

    # Which scorer runs where

    def is_quick(self, scorer: str) -> bool:
        return self._placements[scorer].habit is Habit.QUICK

    def _is_never_quick(self, info: ScorerInfo) -> bool:
        return info.is_async or info.calls_model or self.listener.is_budgeted(info)

    def group_of(self, scorer: str) -> IsolatedWorkers:
        """Where its slow calls go."""
        if self.scorers[scorer].ours:
            return self._judges
        return self._by_habit[Habit.WAITS if self.is_quick(scorer) else self._placements[scorer].habit]

    def placed_in(self, lane: IsolatedWorkers) -> Iterator[str]:
        return (name for name in self.scorers if not self.is_quick(name) and self.group_of(name) is lane)

    def move(self, scorer: str, habit: Habit) -> None:
        before = self.group_of(scorer)
        self._placements[scorer].move(habit)
        self._follow(scorer, before)

    def observe(self, scorer: str, habit: Habit) -> None:
        if habit is Habit.QUICK and self._is_never_quick(self.scorers[scorer]):
            habit = Habit.WAITS
        before = self.group_of(scorer)
        self._placements[scorer].observe(habit)
        self._follow(scorer, before)

    def _follow(self, scorer: str, before: IsolatedWorkers) -> None:
        if (lane := self.group_of(scorer)) is not before:
            queued = before.line_of(scorer).calls
            lane.line_of(scorer).calls += queued
            queued.clear()
            self.dispatch_soon()

    # Slow calls

    def call_slowly(self, task: Task, scorer: str, *, alone: bool = False) -> None:
        if (draw := self.listener.admit(task, scorer)) is None:
            return
        line = (self._alone if alone else self.group_of(scorer)).line_of(scorer)
        line.calls.append(Call(task, scorer, draw, time.monotonic()))
        if scorer not in self.patient and self.listener.is_crowding(scorer):
            self.give_up(line.shorten())
        self.dispatch_soon()

    def retry(self, calls: list[Call[Task]], company: float) -> None:
        """Run calls again that failed among this many, among fewer."""
        for call in calls:
            call.returns += 1
            # A judge is unlikely to have ended its worker, so at first it keeps clear of users' code.
            is_cleared = self.scorers[call.scorer].ours and call.returns < _TRIES_AMONG_JUDGES
            lane = self._judges if is_cleared else self._alone if company <= _FEW else self._few
            lane.line_of(call.scorer).calls.append(call)
        self.dispatch_soon()

    def give_up(self, calls: Iterable[Call[Task]]) -> None:
        for call in calls:
            self.listener.on_no_capacity(call.task, call.scorer)
            self.listener.on_progress(call.task)

    def lines(self) -> list[tuple[str, Line[Task]]]:
        return [pair for lane in self._slow for pair in lane.lines.items()]

    def coverage(self, scorer: str) -> float:
        """The share of its sampled calls that a scorer has lately had the capacity for."""
        line = None if self.is_quick(scorer) else self.group_of(scorer).lines.get(scorer)
        return line.share if line else 1.0

    def dispatch_soon(self) -> None:
        """Once this turn of the event loop has queued all that it has, so that it goes as one batch."""
        if not self._dispatching:
            self._dispatching = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatching = False
        for lane in self._groups:
            lane.dispatch()

    def tick(self) -> None:
        now = time.monotonic()
        for lane in self._groups:
            lane.tick(now)
        if now - self._thinned_at >= _THIN_SECONDS:
            self._thinned_at = now
            for slow in self._slow:
                slow.thin(now)

    @property
    def idle(self) -> bool:
        return all(lane.idle for lane in self._groups)

    def close(self) -> None:
        for lane in self._groups:
            lane.close()


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if it has one
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores
