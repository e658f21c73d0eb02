"""Puts the stages together, runs them, and shuts them down in order."""

import asyncio
import contextlib
import gc
import os
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from tracegrade.errors import ConfigError
from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.setup import build_outbox, checked_destinations
from tracegrade_collector.exporter.transport import Transport
from tracegrade_collector.grading.grader import Grader
from tracegrade_collector.health import Health
from tracegrade_collector.ledger import Ledger
from tracegrade_collector.offload import Offloaded, Transform
from tracegrade_collector.pipeline import Pipeline
from tracegrade_collector.receiver.intake import Intake
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import Journal, kafka
from tracegrade_collector.store.disk.lock import exclusive
from tracegrade_collector.store.disk.quarantine import Quarantine
from tracegrade_collector.store.disk.schema import open_journal_database, stored_salt
from tracegrade_collector.store.parking import Parking, ParkingLot
from tracegrade_collector.store.sqlite import SqliteJournal
from tracegrade_collector.supervision import Supervisor, keep_running
from tracegrade_collector.system.tuning import tune_allocator, tune_scheduler
from tracegrade_collector.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from tracegrade_collector.store.kafka.replica import Replica

Wrap = Callable[[Transport], Transport]
_PRUNE_SECONDS = 60


@dataclass(frozen=True)
class Running:
    """What a collector that has started can say about itself."""

    backend: str | None
    scorers: str
    metrics: Metrics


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
        # What start-up made lives for good, and spans make no cycles.
        gc.freeze()
        gc.set_threshold(50_000, 20, 20)
        await collector.supervisor.run([collector.live(until), *(loop() for loop in collector.loops)])


class _Collector:
    """Whatever it opens goes on `stack`, which closes it in the opposite order."""

    def __init__(self, settings: Settings, stack: AsyncExitStack) -> None:
        self._settings, self._stack = settings, stack
        self._cluster = kafka.connect(settings) if settings.kafka_brokers else None
        scores = settings.role != "receive"
        self._destinations = checked_destinations(settings) if scores else {}
        self._metrics = Metrics(settings.metric_labels)
        self.supervisor = Supervisor(self._metrics)
        self._database = open_journal_database(settings.data_dir, self._metrics)
        stack.push_async_callback(self._database.close)
        self._redact = self._redactor()
        self._grader = Grader(settings, self._database, self._metrics) if scores else None
        if self._grader:
            stack.callback(self._grader.plan.close)
        self._replica: Replica | None = None
        self._pipeline: Pipeline | None = None
        self._stopping = False
        self.loops: list[Callable[[], Coroutine[Any, Any, None]]] = [
            partial(keep_running, "parking", self._watch_parking),
            partial(keep_running, "damaged", self._prune_damaged),
        ]

    async def start(self, wrap: Wrap | None) -> None:
        # Imported here, while the first worker loads the scorers.
        from tracegrade_collector.receiver.grpc import GrpcReceiver
        from tracegrade_collector.receiver.http import HttpReceiver

        settings = self._settings
        journal, self._parking = self._open_journal()
        intake = Intake(settings, journal, self._metrics, self._redact, self._blocker)
        health = Health(lambda: intake.why_not_ready() or journal.trouble, settings.stuck_seconds, self._metrics)
        self.loops.append(partial(keep_running, "health", health.run))
        http = HttpReceiver(settings, intake, self._metrics, health.readiness)
        self._grpc = GrpcReceiver(settings, intake) if settings.role != "score" else None
        if self._grader:
            self._pipeline = self._build_pipeline(journal, self._grader, health, wrap)
            await self._grader.plan.load()
        self._stack.push_async_callback(journal.close)
        if self._grpc:
            await self._grpc.start()
        await http.start()
        self._stack.push_async_callback(http.stop)

    async def live(self, until: Callable[[Running], Awaitable[None]]) -> None:
        places = []
        if found := self._destinations.get(Signal.TRACES):
            places.append(f"{found} ({found.protocol})")
        if self._cluster:
            places.append(f"Kafka at {self._cluster.name} (topic {self._cluster.topics.spans})")
        scorers = self._grader.plan.summary() if self._grader else "none"
        try:
            await until(Running(", through ".join(places) or None, scorers, self._metrics))
        finally:
            self._stopping = True
            if self._grpc:
                await self._grpc.stop(1)
        if self._replica:
            await self._replica.journal.writer.flush(2)
        if self._pipeline:
            await self._pipeline.drain()

    def _open_journal(self) -> tuple[Journal, ParkingLot]:
        settings = self._settings
        if self._cluster is None:
            size, for_backend = settings.journal_mb * MIB, Signal.TRACES in self._destinations
            journal = SqliteJournal(self._database, size, self._metrics, for_backend=for_backend)
            parking = Parking(settings.data_dir, self._metrics)
            self._stack.push_async_callback(parking.close)
            return journal, parking
        from tracegrade_collector.store.kafka.replica import Replica

        replica = self._replica = Replica(self._cluster, settings, self._database, self._metrics, self._redact)
        self._stack.callback(replica.parking.close)
        self.loops.append(replica.journal.run)
        return replica.journal, replica.parking

    def _build_pipeline(self, journal: Journal, grader: Grader, health: Health, wrap: Wrap | None) -> Pipeline:
        settings, metrics, replica = self._settings, self._metrics, self._replica
        outbox = build_outbox(self._destinations, self._parking, metrics, _stripper(settings, grader), wrap)
        self._stack.push_async_callback(outbox.close)
        self.loops.append(outbox.run)
        ledger = replica.ledger(grader) if replica else Ledger(settings, self._database, journal, grader.receipts)
        pipeline = Pipeline(settings, ledger, journal, grader, outbox, metrics, replica.journal if replica else None)
        self._stack.push_async_callback(pipeline.close)
        self.loops.append(pipeline.run)
        self.loops.append(partial(keep_running, "sessions", pipeline.sessions.run))
        self.loops.append(partial(keep_running, "reload", grader.plan.follow))
        health.watch(outbox, pipeline)
        return pipeline

    def _redactor(self) -> Offloaded | None:
        settings = self._settings
        if not (settings.redact or settings.redact_patterns):
            return None
        from tracegrade_collector.privacy.redact import Redactor

        # A masked session id must be the same across restarts and replicas, and not open to guessing.
        salt = self._cluster.id.encode() if self._cluster else stored_salt(self._database)
        redactor = Redactor(settings.redact, settings.redact_patterns, salt)
        return Offloaded(redactor, redactor.rationed if settings.redact_patterns else None)

    def _blocker(self) -> str | None:
        if self._stopping:
            return "the collector is shutting down"
        if self._parking.size >= self._settings.parked_mb * MIB:
            return "the backend has refused TRACEGRADE_PARKED_MB of spans: fix that, and run `tracegrade resend`"
        return self._replica.journal.trouble if self._replica else None

    async def _prune_damaged(self) -> None:
        while True:
            with contextlib.suppress(OSError):  # someone else is tidying it
                await asyncio.to_thread(Quarantine(self._settings.data_dir).prune)
            await asyncio.sleep(_PRUNE_SECONDS)

    async def _watch_parking(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self._parking.measure()


def _stripper(settings: Settings, grader: Grader) -> Transform | None:
    if not settings.strip_content:
        return None
    from tracegrade_collector.privacy.strip import strip_content

    return partial(strip_content, dialects=grader.plan.dialects)
