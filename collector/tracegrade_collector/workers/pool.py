"""The workers for one version of the scorers, and which lane each scorer is in."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracegrade.errors import ConfigError
from tracegrade.registry.sources import Source
from tracegrade_collector.metrics import Metrics
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.workers.fast_lane import FastLane
from tracegrade_collector.workers.lane import START_ATTEMPTS, Lane, Listener, Task
from tracegrade_collector.workers.protocol import ScorerInfo, Setup
from tracegrade_collector.workers.slow_lane import SlowLane

_QUICK_CALLS_TO_RETURN = 200
_MOST_WORKERS = 8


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
        )
        self._cores = _cores()
        self.scorers: dict[str, ScorerInfo] = {}
        self.slow_scorers: dict[str, int] = {}  # with how many quick calls each has made in a row
        self.wants_sessions = False
        self.share = 1.0
        self._dispatching = False
        self.fast = FastLane(self)
        self._slow: dict[tuple[str, int], SlowLane] = {}
        self._first = self.fast.start_worker() if sources else None

    async def load(self) -> list[tuple[Source, str]]:
        """Wait for the first worker, and give the sources that it could not load, each with the cause."""
        if not self.setup.sources:
            return []
        for attempt in range(START_ATTEMPTS):  # something else may have killed it
            if (started := self.fast.start_worker() if attempt else self._first) is None:
                raise ConfigError("Cannot start a worker process for the scorers.")
            worker = started
            while worker.loaded is None and not worker.task.done():
                self.fast.tick(time.monotonic())
                await asyncio.sleep(0.005)
            if worker.loaded or "signal" not in worker.cause:
                break
        if worker.loaded is None:
            raise ConfigError(
                f"The worker {worker.cause} while it loaded the scorers. Check what their files do on import."
            )
        self.scorers = {info.name: info for info in worker.loaded.scorers if info.rate > 0}
        self.slow_scorers = {name: 0 for name, info in self.scorers.items() if info.is_async or info.calls_model}
        self.wants_sessions = any(info.session for info in self.scorers.values())
        return worker.loaded.errors

    def has_room_for(self, workers: int, own_cores: float) -> bool:
        """Unless told how many, a fast worker must have most of a core that the collector itself does not use."""
        return workers <= (self.settings.workers or min(self._cores - own_cores + 0.25, _MOST_WORKERS))

    def call_slowly(self, task: Task, scorer: str, *, alone: bool = False) -> None:
        if self.listener.admit(task, scorer):
            self.lane_of(scorer, 1 if alone else None).queue.append((task, scorer))
            self.dispatch_soon()

    def lane_of(self, scorer: str, width: int | None = None) -> SlowLane:
        info = self.scorers[scorer]
        if width is None and info.ours:
            # Judges of one provider share its connections and its limits.
            key = f"{(info.model or '').partition(':')[0]}:/", self.settings.judge_concurrency
        else:
            key = scorer, width or self.settings.scorer_concurrency
        if key not in self._slow:
            self._slow[key] = SlowLane(self, key[1])
        return self._slow[key]

    def warm_up(self) -> None:
        """Start the workers that open traces will need, so that their first results do not wait for an import."""
        for name, info in self.scorers.items():
            if (info.is_async or info.calls_model) and not (lane := self.lane_of(name)).started:
                lane.start_worker()

    def demote(self, scorer: str) -> None:
        self.slow_scorers[scorer] = 0

    def note_speed(self, scorer: str, *, quick: bool) -> None:
        """A scorer that was slow only once, say for its first import, earns its way back."""
        if scorer in self.slow_scorers and not self.scorers[scorer].calls_model:
            self.slow_scorers[scorer] = self.slow_scorers[scorer] + 1 if quick else 0
            if self.slow_scorers[scorer] >= _QUICK_CALLS_TO_RETURN:
                del self.slow_scorers[scorer]

    def dispatch_soon(self) -> None:
        """Once this turn of the event loop has queued all that it has, so that it goes as one batch."""
        if not self._dispatching:
            self._dispatching = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatching = False
        for lane in self.lanes():
            lane.dispatch()

    def lanes(self) -> list[Lane[Any]]:
        return [self.fast, *self._slow.values()]

    def queued_slow_calls(self) -> Iterator[tuple[Task, str]]:
        """Takes each out of its queue."""
        for lane in list(self._slow.values()):
            while lane.queue:
                yield lane.queue.popleft()

    def tick(self) -> None:
        for lane in self.lanes():
            lane.tick(time.monotonic())

    @property
    def idle(self) -> bool:
        return all(lane.idle for lane in self.lanes())

    def close(self) -> None:
        for lane in self.lanes():
            lane.close()


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if it has one
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores
