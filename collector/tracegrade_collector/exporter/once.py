"""Export from a command, without a collector or a journal: a failure is reported, not waited out."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing
from functools import partial

from tracegrade.errors import TracegradeError
from tracegrade.otlp.groups import count_items
from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.delivery import Delivery
from tracegrade_collector.exporter.destination import required_destination
from tracegrade_collector.exporter.pending import PendingExport
from tracegrade_collector.exporter.schedule import Schedule
from tracegrade_collector.exporter.transport import Connection, ExportError, Throttled, connect
from tracegrade_collector.telemetry.metrics import Metrics

_ROUNDS = 4  # of failure, before it gives up on a backend that takes nothing
# With nothing accepted: how long it looks for an item that gets through, and how long it waits for a rate limit
_SEARCH_SECONDS, _THROTTLED_SECONDS = 8, 60
_POLL = 0.002


class OneOff:
    """Sends to the backend of one signal, and keeps count."""

    def __init__(self, signal: Signal) -> None:
        self._destination, self._metrics = required_destination(signal), Metrics()
        self._connection = Connection(partial(connect, self._destination))
        self.refusals: list[str] = []  # the cause for each item that the backend refused for good

    async def aclose(self) -> None:
        await self._connection.close()

    @property
    def sent(self) -> int:
        return int(self._metrics.exported[self._destination.signal,])

    @property
    def rejected(self) -> int:
        """Items of requests that were partly accepted."""
        return int(sum(self._metrics.discarded.values()))

    async def send(self, payloads: Iterable[bytes], *, search_seconds: float = _SEARCH_SECONDS) -> ExportError | None:
        """Gives the last error, if it gave up before each item was accepted or refused."""
        destination = self._destination
        schedule = Schedule(destination.timeout, linger=0)
        delivery = Delivery(destination.signal, self._connection, schedule, str(destination), self._metrics, self._note)
        running = asyncio.create_task(delivery.run())

        def is_hopeless() -> bool:
            stuck_seconds = schedule.stuck_seconds(time.monotonic())
            if isinstance(schedule.error, Throttled):
                return stuck_seconds > _THROTTLED_SECONDS
            if schedule.may_be_poison:
                return schedule.rounds > 1 and stuck_seconds > search_seconds
            return schedule.rounds >= _ROUNDS

        async def until(condition: Callable[[], bool]) -> bool:
            while not (condition() or is_hopeless()):
                if (await asyncio.wait([running], timeout=_POLL))[0]:
                    running.result()
            return condition()

        try:
            for payload in payloads:
                if not await until(lambda: not schedule.full):
                    return schedule.error
                delivery.put(PendingExport(payload, count_items(payload), lambda: None))
            return None if await until(lambda: schedule.idle) else schedule.error
        finally:
            running.cancel()
            await asyncio.wait([running])

    def failure(self, error: ExportError) -> TracegradeError:
        return TracegradeError(
            f"Cannot export to {self._destination} ({error}), after {self.sent} were sent. Check that the backend is "
            "up, and the OTEL_EXPORTER_OTLP_* variables."
        )

    async def _note(self, signal: Signal, payload: bytes, cause: str) -> None:
        self.refusals.append(cause)


def export_once(payloads: Iterable[bytes]) -> int:
    """Send encoded trace requests to the configured backend, in batches, and give the number of spans."""

    async def send() -> OneOff:
        async with aclosing(OneOff(Signal.TRACES)) as sender:
            if error := await sender.send(payloads):
                raise sender.failure(error)
            return sender

    sender = asyncio.run(send())
    if refused := len(sender.refusals) + sender.rejected:
        cause = f": {sender.refusals[0]}" if sender.refusals else "."
        raise TracegradeError(f"The backend took {sender.sent} spans and refused {refused}{cause}")
    return sender.sent
