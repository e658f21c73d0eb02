"""The way out for every signal, as single spans or as whole requests."""

import asyncio
import math
import time
from collections.abc import Sequence
from functools import partial

from tracegrade.errors import ConfigError
from tracegrade.otlp.groups import Item, count_items
from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.delivery import Delivery
from tracegrade_collector.exporter.destination import Destination, destination_of
from tracegrade_collector.exporter.pending import Done, PendingExport, Progress
from tracegrade_collector.exporter.transport import Connection, ExportError, Wrap
from tracegrade_collector.offload import Offloaded, Transform
from tracegrade_collector.receiver.listeners import is_loopback, reaches
from tracegrade_collector.settings import Settings
from tracegrade_collector.store.parking import Parking
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics


class Outbox:
    """Takes all that is to be exported, and says whether the backend keeps up."""

    def __init__(
        self,
        destinations: dict[Signal, Destination],
        parking: Parking,
        metrics: Metrics,
        transform: Transform | None,
        wrap: Wrap | None = None,
    ) -> None:
        """Traces always have a delivery. Logs and metrics have one only if they have a destination."""
        self._parking, self._metrics = parking, metrics
        self.destination = destinations.get(Signal.TRACES)  # of spans
        offloaded = Offloaded(transform) if transform else None
        delivery = partial(Delivery, metrics=metrics, park=self._park, transform=offloaded)
        self._spans = delivery(Signal.TRACES, Connection(self.destination, wrap))
        self._deliveries = {Signal.TRACES: self._spans}
        for signal in destinations.keys() - {Signal.TRACES}:
            self._deliveries[signal] = delivery(signal, Connection(destinations[signal]), spans=self._spans)
        metrics.gauge("parked_bytes", "Size of what waits for `tracegrade resend`.", lambda: parking.size)

    async def run(self) -> None:
        await asyncio.gather(*(delivery.run() for delivery in self._deliveries.values()))

    def hurry(self, deadline: float) -> None:
        """Shutdown has begun, and ends at `deadline`."""
        for delivery in self._deliveries.values():
            delivery.hurry(deadline)

    async def close(self) -> None:
        for delivery in self._deliveries.values():
            await delivery.connection.aclose()

    @property
    def full(self) -> bool:
        return self._spans.schedule.full

    @property
    def failing(self) -> bool:
        """Whether the backend seems to take no spans at all."""
        return self._spans.schedule.failing

    @property
    def idle(self) -> bool:
        return all(delivery.schedule.idle for delivery in self._deliveries.values())

    @property
    def stuck_seconds(self) -> float:
        """How long spans have waited with none accepted or parked."""
        return self._spans.schedule.stuck_seconds(time.monotonic())

    def has_room_for(self, signal: Signal) -> bool:
        """While there is none, the signal's backlog should stay on disk."""
        return signal not in self._deliveries or not self._deliveries[signal].schedule.full

    def add_spans(self, spans: Sequence[Item], done: Done, progress: Progress | None = None) -> None:
        """`done` is called once all are through. Before that, `progress` may get the positions of some that are."""
        self._spans.put(PendingExport(spans, len(spans), done, progress))

    def add_request(
        self, signal: Signal, payload: bytes, count: int | None, done: Done, *, progress: Progress | None = None
    ) -> None:
        """The callbacks are those of a `PendingExport`."""
        count = count_items(payload) if count is None else count
        if delivery := self._deliveries.get(signal):
            delivery.put(PendingExport(payload, count, done, progress))
        else:
            self._metrics.discarded[signal, "no_destination"] += count
            message = "No endpoint is set for %s. They are counted and let go."
            warn_rarely((signal, "no_destination"), message, signal, every=math.inf)
            done()

    def offer(self, signal: Signal, payload: bytes, count: int) -> None:
        """Send something that is not in the journal, if there is room."""
        if self.has_room_for(signal):
            self.add_request(signal, payload, count, lambda: None)
        else:
            self._metrics.discarded[signal, "queue_full"] += count

    async def _park(self, signal: Signal, payload: bytes, error: ExportError) -> None:
        await self._parking.park(signal, payload, error.status)
        self._metrics.parked[signal,] += 1
        message = "The backend refused a span for good (%s). It is parked: `tracegrade resend` sends it again."
        warn_rarely("parked", message, error)


def checked_destinations(settings: Settings) -> dict[Signal, Destination]:
    destinations = {signal: found for signal in Signal if (found := destination_of(signal))}
    listeners = settings.grpc_address, settings.http_address
    for destination in destinations.values():
        if any(reaches(destination.address, listener) for listener in listeners):
            raise ConfigError(
                f"{destination.variable} is {destination.address}, this collector's own listener, so spans would go "
                "round for ever. That address is for your app. Give the collector your backend's."
            )
    if Signal.TRACES not in destinations and settings.kafka_brokers:
        raise ConfigError(
            "There is no backend to forward to, so this replica would take spans from Kafka and lose them. Set "
            "OTEL_EXPORTER_OTLP_ENDPOINT, or TRACEGRADE_ROLE=receive."
        )
    if Signal.TRACES not in destinations and not all(map(is_loopback, listeners)):
        raise ConfigError(
            "There is no backend to forward to, and the collector listens beyond this machine, so it would acknowledge "
            "spans and lose them. Set OTEL_EXPORTER_OTLP_ENDPOINT, or listen on localhost to see traces here."
        )
    return destinations
