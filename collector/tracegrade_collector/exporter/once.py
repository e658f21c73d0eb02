"""Export from a command, without a collector or a journal: a failure is reported, not waited out."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from tracegrade.errors import ConfigError, TracegradeError
from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.batches import MAX_BATCH, fitted
from tracegrade_collector.exporter.delivery import Delivery
from tracegrade_collector.exporter.destination import destination_of
from tracegrade_collector.exporter.transport import TryAgain, connect
from tracegrade_collector.metrics import Metrics

_ATTEMPTS = 4


@asynccontextmanager
async def one_off(signal: Signal, metrics: Metrics, refusals: list[str]) -> AsyncIterator[Delivery]:
    """A delivery that adds to `refusals` the cause for each item that the backend refuses for good."""
    destination = destination_of(signal)
    if destination is None:
        raise ConfigError("There is no backend to send to. Set OTEL_EXPORTER_OTLP_ENDPOINT.")

    async def note(signal: Signal, payload: bytes, cause: str) -> None:
        refusals.append(cause)

    transport = connect(destination)
    try:
        yield Delivery(signal, transport, str(destination), metrics, note, _ATTEMPTS)
    except TryAgain as error:
        sent = int(metrics.exported[signal,])
        raise TracegradeError(
            f"Cannot export to {destination} ({error}), after {sent} were sent. Check that the backend is up, and "
            "the OTEL_EXPORTER_OTLP_* variables."
        ) from None
    finally:
        await transport.close()


def export_once(payloads: Iterable[bytes]) -> int:
    """Send encoded trace requests to the configured backend, in batches, and give the number of spans."""
    metrics = Metrics()
    refusals: list[str] = []

    async def send() -> None:
        async with one_off(Signal.TRACES, metrics, refusals) as delivery:
            batch = bytearray()
            for piece in (piece for payload in payloads for piece in fitted(payload)):
                if batch and len(batch) + len(piece) > MAX_BATCH:
                    await delivery.deliver(bytes(batch))
                    batch.clear()
                batch += piece
            if batch:
                await delivery.deliver(bytes(batch))

    asyncio.run(send())
    sent = int(metrics.exported[Signal.TRACES,])
    if refused := len(refusals) + int(sum(metrics.discarded.values())):
        cause = f": {refusals[0]}" if refusals else "."
        raise TracegradeError(f"The backend took {sent} spans and refused {refused}{cause}")
    return sent
