"""`tracegrade resend`"""

import asyncio
from contextlib import AsyncExitStack

import click

from tracegrade.errors import TracegradeError
from tracegrade.paths import data_dir
from tracegrade_collector import kafka
from tracegrade_collector.exporter.once import one_off
from tracegrade_collector.exporter.parking import Parked, ParkedOnDisk
from tracegrade_collector.metrics import Metrics
from tracegrade_collector.settings import load_settings


@click.command("resend")
@click.option("--discard", is_flag=True, help="Delete what the backend refuses again, instead of keeping it parked.")
def command(discard: bool) -> None:
    """Send again what the backend refused.

    It goes to the backend of the OTEL_EXPORTER_OTLP_* variables. The collector can keep running.
    """
    settings = load_settings()
    stores: list[Parked] = [ParkedOnDisk(data_dir())] if (data_dir() / "parked.db").exists() else []
    if settings.kafka_brokers:
        cluster = kafka.connect(settings)
        from tracegrade_collector.kafka.parking import ParkedInKafka

        stores.append(ParkedInKafka(cluster))
    sent, refusals = asyncio.run(_resend(stores, discard))
    if not sent and not refusals:
        click.echo(f"Nothing is parked in {'Kafka' if settings.kafka_brokers else data_dir()}.")
        return
    click.echo(f"Sent {sent}, deleted {len(refusals)}." if discard else f"Sent {sent}, still parked {len(refusals)}.")
    if refusals and not discard:
        raise TracegradeError(f"The backend still refuses ({refusals[0]}). Fix that, or delete them with --discard.")


async def _resend(stores: list[Parked], discard: bool) -> tuple[int, list[str]]:
    metrics, deliveries, sent = Metrics(), {}, 0
    refusals: list[str] = []
    async with AsyncExitStack() as stack:
        for parking, (number, signal, payload, _) in ((each, entry) for each in stores for entry in each.entries()):
            if signal not in deliveries:
                deliveries[signal] = await stack.enter_async_context(one_off(signal, metrics, refusals))
            before, refused_before = metrics.exported[signal,], len(refusals)
            await deliveries[signal].deliver(payload)
            taken = metrics.exported[signal,] > before
            if not taken and len(refusals) == refused_before:
                refusals.append("it rejected the item in a partial success")
            sent += taken
            if taken or discard:
                parking.remove(number)
    return sent, refusals
