"""Builds the outbox that the settings ask for."""

from collections.abc import Callable
from functools import partial

from tracegrade.errors import ConfigError
from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.delivery import Delivery
from tracegrade_collector.exporter.destination import Destination, destination_of
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.exporter.schedule import Schedule
from tracegrade_collector.exporter.transport import Connection, Transport, connect
from tracegrade_collector.offload import Offloaded, Transform
from tracegrade_collector.receiver.listeners import is_loopback, reaches
from tracegrade_collector.settings import Settings
from tracegrade_collector.store.parking import Parking
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics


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


def build_outbox(
    destinations: dict[Signal, Destination],
    parking: Parking,
    metrics: Metrics,
    transform: Transform | None,
    wrap: Callable[[Transport], Transport] | None = None,
) -> Outbox:
    """`wrap` goes around the transport of a backend's traces."""

    async def park(signal: Signal, payload: bytes, cause: str) -> None:
        await parking.park(signal, payload, cause)
        metrics.parked[signal,] += 1
        message = "The backend refused a span for good (%s). It is parked: `tracegrade resend` sends it again."
        warn_rarely("parked", message, cause)

    def open_transport(signal: Signal) -> Transport:
        if signal not in destinations:
            from tracegrade_collector.exporter.console import ConsoleTransport

            return ConsoleTransport()
        transport = connect(destinations[signal])
        return wrap(transport) if wrap and signal is Signal.TRACES else transport

    def delivery_of(signal: Signal, spans: Delivery | None) -> Delivery:
        destination = destinations.get(signal)
        schedule = Schedule(destination.timeout if destination else None, parks=spans is None)
        connection = Connection(partial(open_transport, signal))
        return Delivery(signal, connection, schedule, str(destination), metrics, park, transform=offloaded, spans=spans)

    offloaded = Offloaded(transform) if transform else None
    spans = delivery_of(Signal.TRACES, None)
    others = [delivery_of(signal, spans) for signal in destinations if signal is not Signal.TRACES]
    metrics.gauge("parked_bytes", "Size of what waits for `tracegrade resend`.", lambda: parking.size)
    return Outbox({delivery.signal: delivery for delivery in [spans, *others]}, metrics)
