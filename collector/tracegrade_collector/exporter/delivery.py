"""Carries out a schedule: starts each request when it is due, and counts and logs what came of it."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable

from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.pending import Done, PendingExport
from tracegrade_collector.exporter.schedule import Schedule
from tracegrade_collector.exporter.suspects import Piece
from tracegrade_collector.exporter.transport import Connection, Denied, ExportError, Misconfigured, NotServed, Refused
from tracegrade_collector.offload import Offloaded
from tracegrade_collector.supervision import report
from tracegrade_collector.telemetry.logs import log, warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

Park = Callable[[Signal, bytes, ExportError], Awaitable[None]]
NOT_STRIPPED = "its content could not be stripped"  # such a span is parked as it came
_NOT_SERVED_SECONDS = _DENIED_SECONDS = 60


class Delivery:
    """The export of one signal. It never refuses: the pipeline stops reading the journal while its schedule is full."""

    def __init__(
        self,
        signal: Signal,
        connection: Connection,
        metrics: Metrics,
        park: Park,
        transform: Offloaded | None = None,
        spans: "Delivery | None" = None,
    ) -> None:
        """`transform` sees everything on its way out. Logs and metrics get `spans`, and are let go, not parked."""
        self.signal, self.connection, self._name = signal, connection, str(connection.destination)
        self.schedule = Schedule(
            connection.destination.timeout if connection.destination else None, parks=spans is None
        )
        self._metrics, self._park, self._transform, self._spans = metrics, park, transform, spans
        self._changed = asyncio.Event()  # set when the schedule may have something new to say
        self._accepted_at = self._not_served_until = -math.inf
        self._denied_since = math.inf
        self._has_warned = False

    def put(self, export: PendingExport) -> None:
        if not export.count:
            _call_each(export.finish(0, 0))
        elif self.schedule.put(export, time.monotonic()):
            self._changed.set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        async with asyncio.TaskGroup() as requests:
            while True:
                self._changed.clear()
                while isinstance(due := self.schedule.take(now := time.monotonic()), Piece):
                    requests.create_task(self._attempt(due))
                # The loop's timers count whole milliseconds, and would otherwise fire just before the time.
                timer = loop.call_later(due - now + 0.001, self._changed.set) if due < math.inf else None
                await self._changed.wait()
                if timer:
                    timer.cancel()

    def hurry(self, deadline: float) -> None:
        self.schedule.hurry(deadline)
        self._changed.set()

    async def _attempt(self, piece: Piece) -> None:
        if await self._settles(piece):
            _call_each(self.schedule.finish(piece, time.monotonic()))
        self._changed.set()

    async def _settles(self, piece: Piece) -> bool:
        """Whether the piece's items are now accepted, parked or let go."""
        if time.monotonic() < self._not_served_until:
            self.schedule.withdraw(piece)
            self._metrics.discarded[self.signal, "not_served"] += piece.items
            return True
        payload, status = piece.payload(), NOT_STRIPPED
        try:
            if self._transform:
                payload = await self._transform(self.signal, payload)
            status = "it could not be encoded"
            seconds = self.schedule.window.seconds_for(piece.flight.size, piece.items, piece.timeouts)
            rejected, message = await self.connection.send(payload, seconds)
        except ExportError as error:
            return await self._failed(piece, payload, error)
        except Exception as error:  # park the piece, or it would raise again after every restart
            report("export", error)
            return await self._failed(piece, payload, Refused(status))
        self._accepted(piece, min(max(rejected, 0), piece.items), message)
        return True

    def _accepted(self, piece: Piece, rejected: int, message: str) -> None:
        self._accepted_at, self._denied_since = time.monotonic(), math.inf
        if self._has_warned and self.schedule.rounds > 1:
            self._has_warned = False
            log.info("%s takes %s again.", self._name, self.signal)
        self.schedule.accepted(piece, self._accepted_at)
        self._metrics.exported[self.signal,] += piece.items - rejected
        if rejected or message:
            # OTLP forbids sending these again, and does not say which they are.
            self._metrics.discarded[self.signal, "rejected_by_backend"] += rejected
            warn_rarely((self._name, "partial"), "%s rejected %d %s: %s", self._name, rejected, self.signal, message)

    async def _failed(self, piece: Piece, payload: bytes, error: ExportError) -> bool:
        now = time.monotonic()
        if isinstance(error, Denied):
            self._denied_since = min(self._denied_since, now)
        if self._is_unwanted(piece, error, now):
            self._not_served_until = now + _NOT_SERVED_SECONDS
            self.schedule.withdraw(piece)
            self._let_go(piece, "not_served", error)
        elif not self.schedule.failed(piece, error, now):
            if not isinstance(error, Refused):
                self._warn(error)
            return False
        elif self._spans:
            self._let_go(piece, "refused", error)
        else:
            self._changed.set()  # the rest need not wait for the disk
            await self._park(self.signal, payload, error)
        return True

    def _is_unwanted(self, piece: Piece, error: ExportError, now: float) -> bool:
        """Whether the backend takes no logs or metrics from us. Credentials that fail for spans too are waited out."""
        spans = self._spans
        if spans is None:
            return False
        if not isinstance(error, Denied):
            return isinstance(error, NotServed)
        if spans.schedule.failing:
            return False
        # If the backend used to take this signal, the key may have expired for spans too. Only later spans can tell.
        since = self._denied_since if self._accepted_at > -math.inf else -math.inf
        return since < spans._accepted_at < piece.flight.sent_at or now - self._denied_since > _DENIED_SECONDS

    def _let_go(self, piece: Piece, reason: str, error: ExportError) -> None:
        self._metrics.discarded[self.signal, reason] += piece.items
        message = "%s does not take %s (%s). They are counted and let go."
        warn_rarely((self.signal, reason), message, self._name, self.signal, error, every=math.inf)

    def _warn(self, error: ExportError) -> None:
        self._metrics.export_failures[self.signal,] += 1
        self._has_warned |= self.schedule.failing
        fix = "Check OTEL_EXPORTER_OTLP_ENDPOINT, _PROTOCOL and _HEADERS. " if isinstance(error, Misconfigured) else ""
        topic = self.signal, type(error).__name__, error.status
        warn_rarely(topic, "Cannot export %s to %s (%s). %sTrying again.", self.signal, self._name, error, fix)


def _call_each(callbacks: Iterable[Done]) -> None:
    for callback in callbacks:
        try:
            callback()
        except Exception as error:
            report("export", error)
