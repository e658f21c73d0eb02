"""Puts the stages together, runs them, and shuts them down in order."""

import asyncio
import gc
import os
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, cast

from tracegrade.errors import ConfigError
from tracegrade.otlp.signals import Signal
from tracegrade_collector.allocator import tune_allocator
from tracegrade_collector.exporter.destination import destination_of
from tracegrade_collector.exporter.parking import Parking
from tracegrade_collector.exporter.setup import build_outbox, checked_destinations
from tracegrade_collector.exporter.transport import Transport
from tracegrade_collector.grading.grader import Grader
from tracegrade_collector.journal import Journal, kafka
from tracegrade_collector.journal.lock import exclusive
from tracegrade_collector.journal.schema import open_journal_database
from tracegrade_collector.journal.sqlite import SqliteJournal
from tracegrade_collector.ledger import Ledger
from tracegrade_collector.metrics import Metrics
from tracegrade_collector.pipeline import Pipeline
from tracegrade_collector.receiver.intake import Intake
from tracegrade_collector.settings import MIB, Settings

Transform = Callable[[Signal, bytes], bytes]


@dataclass(frozen=True)
class Running:
    """What a collector that has started can say about itself."""

    backend: str | None
    scorers: str
    metrics: Metrics


def run(
    settings: Settings,
    until: Callable[[Running], Awaitable[None]],
    wrap: Callable[[Transport], Transport] | None = None,
) -> None:
    """Run a collector until `until`, which is called once it is ready, returns. Then drain it."""
    import uvloop

    # gRPC reads these when it is imported. Workers are started with exec, so its fork handlers only do harm.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    tune_allocator()
    with exclusive(settings.data_dir):
        uvloop.run(_serve(settings, until, wrap))


async def _serve(
    settings: Settings,
    until: Callable[[Running], Awaitable[None]],
    wrap: Callable[[Transport], Transport] | None,
) -> None:
    cluster = kafka.connect(settings) if settings.kafka_brokers else None
    scores = settings.role != "receive"
    if cluster and scores and destination_of(Signal.TRACES) is None:
        raise ConfigError(
            "There is no backend to forward to, so this replica would take spans from Kafka and lose them. Set "
            "OTEL_EXPORTER_OTLP_ENDPOINT, or TRACEGRADE_ROLE=receive."
        )
    destinations = checked_destinations(settings) if scores else {}
    metrics, redact = Metrics(settings.metric_labels), _redactor(settings)
    stopping = False
    async with AsyncExitStack() as stack:
        database = open_journal_database(settings.data_dir)
        stack.push_async_callback(database.close)
        grader = Grader(settings, database, metrics) if scores else None
        if grader:
            stack.callback(grader.plan.close)
        # Imported here, while the first worker loads the scorers.
        from tracegrade_collector.receiver.grpc import GrpcReceiver
        from tracegrade_collector.receiver.http import HttpReceiver

        def blocker() -> str | None:
            if stopping:
                return "the collector is shutting down"
            if parking.size >= settings.parked_mb * MIB:
                return "the backend has refused TRACEGRADE_PARKED_MB of spans: fix that, and run `tracegrade resend`"
            return replica.journal.trouble if replica else None

        async def watch_parking() -> None:
            while True:
                await asyncio.sleep(1)
                parking.measure()

        replica = None
        loops: list[Callable[[], Coroutine[Any, Any, None]]] = [watch_parking]
        if cluster:
            from tracegrade_collector.journal.kafka.replica import Replica

            replica = Replica(cluster, settings, database, metrics, redact)
            stack.callback(replica.parking.close)
            journal: Journal = replica.journal
            parking = cast(Parking, replica.parking)
            intake: Intake = replica.intake(blocker)
            loops.append(replica.journal.run)
        else:
            for_backend = Signal.TRACES in destinations
            journal = SqliteJournal(database, settings.journal_mb * MIB, metrics, for_backend=for_backend)
            parking = Parking(settings.data_dir)
            intake = Intake(settings, journal, metrics, redact, blocker)
        http = HttpReceiver(settings, intake, metrics)
        grpc = GrpcReceiver(settings, intake) if settings.role != "score" else None
        pipeline = None
        if grader:
            outbox = build_outbox(destinations, parking, metrics, _stripper(settings), wrap)
            for queue in outbox.queues.values():
                stack.push_async_callback(queue.delivery.transport.close)
                loops.append(queue.run)
            ledger = replica.ledger(grader) if replica else Ledger(settings, database, journal, grader.receipts)
            pipeline = Pipeline(
                settings, ledger, journal, grader, outbox, metrics, replica.journal if replica else None
            )
            stack.push_async_callback(pipeline.close)
            loops += pipeline.run, pipeline.sessions.run, grader.plan.follow
            await grader.plan.load()
        stack.push_async_callback(journal.close)
        if grpc:
            await grpc.start()
        await http.start()
        stack.push_async_callback(http.stop)
        # What start-up made lives for good, and spans make no cycles.
        gc.freeze()
        gc.set_threshold(50_000, 20, 20)

        async def lifetime() -> None:
            nonlocal stopping
            found = destinations.get(Signal.TRACES)
            backend = f"{found} ({found.protocol})" if found else None
            if cluster:
                via = f"Kafka at {cluster.name} (topic {cluster.topics.spans})"
                backend = f"{backend}, through {via}" if backend else via
            try:
                await until(Running(backend, grader.plan.summary() if grader else "none", metrics))
            finally:
                stopping = True
                if grpc:
                    await grpc.stop(1)
            if replica:
                await replica.journal.writer.flush(2)
            if pipeline:
                await pipeline.drain()

        await _until_one_ends([lifetime(), *(loop() for loop in loops)])


async def _until_one_ends(loops: list[Coroutine[Any, Any, None]]) -> None:
    """A stage that fails takes the process down: the journal has everything, and a restart is known to be safe."""
    tasks = [asyncio.create_task(loop) for loop in loops]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks, timeout=1)
    for task in done:
        task.result()


def _redactor(settings: Settings) -> Transform | None:
    if not (settings.redact or settings.redact_patterns):
        return None
    from tracegrade_collector.transforms.redact import Redactor

    return Redactor(settings.redact, settings.redact_patterns)


def _stripper(settings: Settings) -> Transform | None:
    if not settings.strip_content:
        return None
    from tracegrade_collector.transforms.strip import strip_content

    return strip_content
