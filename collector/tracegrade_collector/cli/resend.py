"""`tracegrade resend`"""

import asyncio
from contextlib import AsyncExitStack

import click

from tracegrade.errors import TracegradeError
from tracegrade.paths import data_dir
from tracegrade_collector.exporter.once import one_off
from tracegrade_collector.exporter.parking import Parking
from tracegrade_collector.metrics import Metrics


@click.command("resend")
@click.option("--discard", is_flag=True, help="Delete what the backend refuses again, instead of keeping it parked.")
def command(discard: bool) -> None:
    """Send again what the backend refused.

    It goes to the backend of the OTEL_EXPORTER_OTLP_* variables. The collector can keep running.
    """
    sent, refusals = asyncio.run(_resend(discard)) if (data_dir() / "parked.db").exists() else (0, [])
    if not sent and not refusals:
        click.echo(f"Nothing is parked in {data_dir()}.")
        return
    click.echo(f"Sent {sent}, deleted {len(refusals)}." if discard else f"Sent {sent}, still parked {len(refusals)}.")
    if refusals and not discard:
        raise TracegradeError(f"The backend still refuses ({refusals[0]}). Fix that, or delete them with --discard.")


async def _resend(discard: bool) -> tuple[int, list[str]]:
    parking, metrics, deliveries, sent = Parking(data_dir()), Metrics(), {}, 0
    refusals: list[str] = []
    async with AsyncExitStack() as stack:
        for number, signal, payload in parking.entries():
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
