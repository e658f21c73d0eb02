"""Puts the stages together, runs them, and shuts them down in order."""

import os
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from tracegrade.errors import ConfigError
from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.destination import destination_of
from tracegrade_collector.exporter.outbox import Outbox, checked_destinations
from tracegrade_collector.exporter.transport import Wrap
from tracegrade_collector.health import Health
from tracegrade_collector.offload import Offloaded, Transform
from tracegrade_collector.pipeline.loop import Pipeline
from tracegrade_collector.receiver.intake import Intake
from tracegrade_collector.scoring.service import ScoringService
from tracegrade_collector.settings import Settings
from tracegrade_collector.store.disk.data_dir import exclusive
from tracegrade_collector.store.opening import open_store
from tracegrade_collector.supervision import Supervisor, keep_running
from tracegrade_collector.system.reclaim import reclaim_memory
from tracegrade_collector.system.tuning import tune_allocator, tune_scheduler
from tracegrade_collector.telemetry.metrics import Metrics


@dataclass(frozen=True)
class Running:
    """What a collector that has started can say about itself."""

    backend: str | None
    scorers: str
    metrics: Metrics
    kept_traces: str | None  # why they are kept, if they are
    score_api: str | None


def run(
    settings: Settings,
    until: Callable[[Running], Awaitable[None]],
    wrap: Wrap | None = None,
) -> None:
    """Run a collector until `until`, which is called once it is ready, returns. Then drain it."""
    try:
        import uvloop
    except ModuleNotFoundError:
        raise ConfigError(
            "The collector needs uvloop, which runs on Linux and macOS. On Windows, run it under WSL or in its "
            "container image. Elsewhere, run: pip install uvloop"
        ) from None

    # gRPC reads these when it is imported. Workers are started with exec, so its fork handlers only do harm.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    tune_allocator()
    tune_scheduler()
    with exclusive(settings.data_dir):
        uvloop.run(_serve(settings, until, wrap))


async def _serve(settings: Settings, until: Callable[[Running], Awaitable[None]], wrap: Wrap | None) -> None:
    async with AsyncExitStack() as stack:
        collector = _Collector(settings, stack)
        await collector.start(wrap)
        await collector.supervisor.run([collector.live(until), *(loop() for loop in collector.loops)])


class _Collector:
    """Whatever it opens goes on `stack`, which closes it in the opposite order."""

    def __init__(self, settings: Settings, stack: AsyncExitStack) -> None:
        self._settings, self._stack = settings, stack
        scores = settings.role != "receive"
        self._metrics = Metrics(settings.metric_labels)
        self.supervisor = Supervisor(self._metrics)
        for_backend = scores and destination_of(Signal.TRACES) is not None
        self._store = open_store(settings, self._metrics, self._redactor, for_backend=for_backend)
        stack.push_async_callback(self._store.close)
        self._destinations = checked_destinations(settings) if scores else {}
        self._scoring = ScoringService(settings, self._store, self._metrics) if scores else None
        if self._scoring:
            stack.callback(self._scoring.close)
        self._pipeline: Pipeline | None = None
        self._stopping = False
        self.loops: list[Callable[[], Coroutine[Any, Any, None]]] = [
            self._store.run,
            partial(keep_running, "memory", reclaim_memory),
        ]

    async def start(self, wrap: Wrap | None) -> None:
        # Imported here, while the first worker loads the scorers.
        from tracegrade_collector.receiver.grpc import GrpcReceiver
        from tracegrade_collector.receiver.http import HttpReceiver

        settings, store = self._settings, self._store
        intake = Intake(settings, store, self._metrics, store.redact, self._blocker)
        health = Health(lambda: intake.why_not_ready() or store.trouble, settings.stuck_seconds, self._metrics)
        self.loops.append(partial(keep_running, "health", health.run))
        http = HttpReceiver(settings, intake, self._metrics, health.readiness)
        self._grpc = GrpcReceiver(settings, intake) if settings.role != "score" else None
        if self._scoring:
            self._pipeline = self._build_pipeline(self._scoring, health, wrap)
            await self._scoring.active.load()
        if self._grpc:
            await self._grpc.start()
        await http.start()
        self._stack.push_async_callback(http.stop)

    async def live(self, until: Callable[[Running], Awaitable[None]]) -> None:
        places = []
        if found := self._destinations.get(Signal.TRACES):
            places.append(f"{found} ({found.protocol})")
        if self._store.name:
            places.append(self._store.name)
        scorers = self._scoring.active.summary() if self._scoring else "none"
        kept = self._pipeline.feedback.diagnoses.summary() if self._pipeline else None
        score_api = self._pipeline.scores.name if self._pipeline and self._pipeline.scores else None
        try:
            await until(Running(", through ".join(places) or None, scorers, self._metrics, kept, score_api))
        finally:
            self._stopping = True
            if self._grpc:
                await self._grpc.stop(1)
        if self._pipeline:
            await self._pipeline.drain()
        else:
            await self._store.leave()

    def _build_pipeline(self, scoring: ScoringService, health: Health, wrap: Wrap | None) -> Pipeline:
        settings, metrics = self._settings, self._metrics
        outbox = Outbox(self._destinations, self._store.parking, metrics, _stripper(settings, scoring), wrap)
        self._stack.push_async_callback(outbox.close)
        self.loops.append(outbox.run)
        pipeline = Pipeline(settings, self._store, scoring, outbox, metrics)
        self._stack.callback(pipeline.close)
        self._stack.push_async_callback(pipeline.feedback.diagnoses.close)
        if pipeline.scores:
            self._stack.push_async_callback(pipeline.scores.close)
        self.loops.append(pipeline.run)
        self.loops.append(partial(keep_running, "reload", scoring.active.follow))
        health.watch(outbox, pipeline)
        return pipeline

    def _redactor(self, salt: bytes) -> Offloaded | None:
        settings = self._settings
        if not (settings.redact or settings.redact_patterns):
            return None
        from tracegrade_collector.privacy.redact import Redactor

        redactor = Redactor(settings.redact, settings.redact_patterns, salt)
        return Offloaded(redactor, redactor.rationed if settings.redact_patterns else None)

    def _blocker(self) -> str | None:
        if self._stopping:
            return "the collector is shutting down"
        if self._store.has_parked_too_much:
            return "the backend has refused TRACEGRADE_PARKED_MB of spans: fix that, and run `tracegrade resend`"
        return None


def _stripper(settings: Settings, scoring: ScoringService) -> Transform | None:
    if not settings.strip_content:
        return None
    from tracegrade_collector.privacy.strip import strip_content

    return partial(strip_content, dialects=scoring.active.dialects)
