"""`tracegrade resend`"""

import asyncio
from contextlib import AsyncExitStack, aclosing

import click

from tracegrade.errors import TracegradeError
from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.delivery import NOT_STRIPPED
from tracegrade_collector.exporter.once import OneOff
from tracegrade_collector.exporter.transport import Fault
from tracegrade_collector.settings import load_settings
from tracegrade_collector.store.opening import open_parked
from tracegrade_collector.store.parking import Parked


@click.command("resend")
@click.option("--discard", is_flag=True, help="Delete what the backend refuses again, instead of keeping it parked.")
def command(discard: bool) -> None:
    """Send again what the backend refused.

    It goes to the backend of the OTEL_EXPORTER_OTLP_* variables. The collector can keep running.
    """
    where, stores = open_parked(load_settings())
    sent, refusals = asyncio.run(_resend(stores, discard))
    if not sent and not refusals:
        click.echo(f"Nothing is parked in {where}.")
        return
    click.echo(f"Sent {sent}, deleted {len(refusals)}." if discard else f"Sent {sent}, still parked {len(refusals)}.")
    if refusals and not discard:
        raise TracegradeError(f"The backend still refuses ({refusals[0]}). Fix that, or delete them with --discard.")


async def _resend(stores: list[Parked], discard: bool) -> tuple[int, list[str]]:
    senders: dict[Signal, OneOff] = {}
    sent, refusals = 0, []
    async with AsyncExitStack() as stack:
        for parking in stores:
            for number, signal, payload, cause in parking.entries():
                if signal not in senders:
                    senders[signal] = await stack.enter_async_context(aclosing(OneOff(signal)))
                refusal = await _refusal_of(senders[signal], signal, payload, cause)
                if refusal:
                    refusals.append(refusal)
                else:
                    sent += 1
                if discard or not refusal:
                    parking.remove(number)
    return sent, refusals


async def _refusal_of(sender: OneOff, signal: Signal, payload: bytes, parked_for: str) -> str | None:
    """Why the backend still refuses it, or None once it is accepted."""
    if parked_for == NOT_STRIPPED:
        from tracegrade_collector.privacy.strip import strip_content

        try:
            payload = strip_content(signal, payload)
        except Exception:
            return NOT_STRIPPED
    sent, refused = sender.sent, len(sender.refusals)
    if error := await sender.send([payload], search_seconds=0):
        # A 500 is a refusal only of a span that was parked for one. Otherwise the backend may be down.
        if isinstance(error, Fault) and _status(str(error)) == _status(parked_for):
            return str(error)
        raise sender.failure(error)
    if sender.sent > sent:
        return None
    return sender.refusals[-1] if len(sender.refusals) > refused else "it rejected the item in a partial success"


def _status(cause: str) -> str:
    return cause.partition(":")[0]
