"""Export from a command, without a collector or a journal: a failure is reported, not waited out."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import aclosing
from dataclasses import dataclass, field

from tracegrade.errors import TracegradeError
from tracegrade.otlp.groups import count_items
from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.delivery import Delivery
from tracegrade_collector.exporter.destination import required_destination
from tracegrade_collector.exporter.pending import PendingExport
from tracegrade_collector.exporter.schedule import Schedule
from tracegrade_collector.exporter.transport import Connection, ExportError, Throttled
from tracegrade_collector.telemetry.metrics import Metrics

_ROUNDS = 4  # of failure, before it gives up on a backend that takes nothing
# With nothing accepted: how long it looks for an item that gets through, and how long it waits for a rate limit
_SEARCH_SECONDS, _THROTTLED_SECONDS = 8, 60
_POLL = 0.002


@dataclass
class Sent:
    """What became of the items that a command sent."""

    destination: str
    accepted: int = 0
    rejected: int = 0  # in requests that were partly accepted
    refusals: list[ExportError] = field(default_factory=list)  # one for each item that was refused for good
    error: ExportError | None = None  # the last, if it gave up before each item was accepted or refused

    def failure(self, earlier: int = 0) -> TracegradeError:
        return TracegradeError(
            f"Cannot export to {self.destination} ({self.error}), after {earlier + self.accepted} were sent. Check "
            "that the backend is up, and the OTEL_EXPORTER_OTLP_* variables."
        )


async def send(
    signal: Signal, connection: Connection, payloads: Iterable[bytes], search_seconds: float = _SEARCH_SECONDS
) -> Sent:
    sent, metrics = Sent(str(connection.destination)), Metrics()

    async def note(signal: Signal, payload: bytes, error: ExportError) -> None:
        sent.refusals.append(error)

    delivery = Delivery(signal, connection, metrics, note)
    schedule, running = delivery.schedule, asyncio.create_task(delivery.run())
    schedule.linger = 0
    unsent = iter(payloads)
    try:
        while not _is_hopeless(schedule, search_seconds):
            if not schedule.full and (payload := next(unsent, None)) is not None:
                delivery.put(PendingExport(payload, count_items(payload), lambda: None))
            elif schedule.idle:
                break
            elif (await asyncio.wait([running], timeout=_POLL))[0]:
                running.result()
    finally:
        running.cancel()
        await asyncio.wait([running])
    sent.accepted, sent.rejected = int(metrics.exported[signal,]), int(sum(metrics.discarded.values()))
    sent.error = None if schedule.idle else schedule.error
    return sent


def _is_hopeless(schedule: Schedule, search_seconds: float) -> bool:
    stuck_seconds = schedule.stuck_seconds(time.monotonic())
    if isinstance(schedule.error, Throttled):
        return stuck_seconds > _THROTTLED_SECONDS
    if schedule.may_be_poison:
        return schedule.rounds > 1 and stuck_seconds > search_seconds
    return schedule.rounds >= _ROUNDS and not schedule.idle


def export_once(payloads: Iterable[bytes]) -> int:
    """Send encoded trace requests to the configured backend, in batches, and give the number of spans."""

    async def send_all() -> Sent:
        async with aclosing(Connection(required_destination(Signal.TRACES))) as connection:
            return await send(Signal.TRACES, connection, payloads)

    sent = asyncio.run(send_all())
    if sent.error:
        raise sent.failure()
    if refused := len(sent.refusals) + sent.rejected:
        cause = f": {sent.refusals[0]}" if sent.refusals else "."
        raise TracegradeError(f"The backend took {sent.accepted} spans and refused {refused}{cause}")
    return sent.accepted
