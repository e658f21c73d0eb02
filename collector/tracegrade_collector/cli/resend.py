"""`tracegrade resend`"""

import asyncio
from collections.abc import Iterable
from contextlib import AsyncExitStack, aclosing

import click

from tracegrade.errors import TracegradeError
from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.delivery import NOT_STRIPPED
from tracegrade_collector.exporter.destination import required_destination
from tracegrade_collector.exporter.once import send
from tracegrade_collector.exporter.transport import Connection, Fault
from tracegrade_collector.settings import load_settings
from tracegrade_collector.store.opening import open_parked
from tracegrade_collector.store.parking import Parked


@click.command("resend")
@click.option("--discard", is_flag=True, help="Delete what the backend refuses again, instead of keeping it parked.")
def command(discard: bool) -> None:
    """Send again what the backend refused.

    It goes to the backend of the OTEL_EXPORTER_OTLP_* variables. The collector can keep running.
    """
    where, parked = open_parked(load_settings())
    sent, refusals = asyncio.run(_resend(parked, discard))
    if not sent and not refusals:
        click.echo(f"Nothing is parked in {where}.")
        return
    click.echo(f"Sent {sent}, deleted {len(refusals)}." if discard else f"Sent {sent}, still parked {len(refusals)}.")
    if refusals and not discard:
        raise TracegradeError(f"The backend still refuses ({refusals[0]}). Fix that, or delete them with --discard.")


async def _resend(parked: Iterable[Parked], discard: bool) -> tuple[int, list[str]]:
    connections: dict[Signal, Connection] = {}
    sent, refusals = 0, []
    async with AsyncExitStack() as stack:
        for item in parked:
            if item.signal not in connections:
                connection = Connection(required_destination(item.signal))
                connections[item.signal] = await stack.enter_async_context(aclosing(connection))
            if refusal := await _refusal_of(item, connections[item.signal], sent):
                refusals.append(refusal)
            else:
                sent += 1
            if discard or not refusal:
                item.remove()
    return sent, refusals


async def _refusal_of(item: Parked, connection: Connection, sent_before: int) -> str | None:
    """Why the backend still refuses it, or None once it is accepted."""
    payload = item.payload
    if item.status == NOT_STRIPPED:
        from tracegrade_collector.privacy.strip import strip_content

        try:
            payload = strip_content(item.signal, payload)
        except Exception:
            return NOT_STRIPPED
    sent = await send(item.signal, connection, [payload], search_seconds=0)
    # A 500 is a refusal only of a span that was parked for one. Otherwise the backend may be down.
    if sent.error and not (isinstance(sent.error, Fault) and sent.error.status == item.status):
        raise sent.failure(sent_before)
    if error := sent.error or next(iter(sent.refusals), None):
        return str(error)
    return None if sent.accepted else "it rejected the item in a partial success"
