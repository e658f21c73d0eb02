"""The way out for every signal. Single spans gather here into requests, and whole requests pass as they are."""

import asyncio
import math
import time
from collections.abc import Sequence

from tracegrade.otlp.groups import Item, count_items
from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.delivery import Delivery
from tracegrade_collector.exporter.gathering import Done, Gathering, Progress
from tracegrade_collector.exporter.pending import PendingExport
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

_GATHERED_BYTES = 128 * 2**10  # the schedule joins these into larger requests, if the backend takes them


class Outbox:
    """Takes all that is to be exported, and says whether the backend keeps up."""

    def __init__(self, deliveries: dict[Signal, Delivery], metrics: Metrics) -> None:
        """Traces always have a delivery. Logs and metrics have one only if they have a destination."""
        self._deliveries, self._metrics = deliveries, metrics
        self._spans = deliveries[Signal.TRACES]
        self._gathering: Gathering | None = None
        self._loop = asyncio.get_running_loop()

    async def run(self) -> None:
        await asyncio.gather(*(delivery.run() for delivery in self._deliveries.values()))

    def hurry(self, deadline: float) -> None:
        """Shutdown has begun, and ends at `deadline`."""
        for delivery in self._deliveries.values():
            delivery.hurry(deadline)

    async def close(self) -> None:
        for delivery in self._deliveries.values():
            await delivery.connection.close()

    @property
    def full(self) -> bool:
        return self._spans.schedule.full

    @property
    def failing(self) -> bool:
        """Whether the backend seems to take no spans at all."""
        return self._spans.schedule.failing

    @property
    def idle(self) -> bool:
        return not self._gathering and all(delivery.schedule.idle for delivery in self._deliveries.values())

    @property
    def stuck_seconds(self) -> float:
        """How long spans have waited with none accepted or parked."""
        return self._spans.schedule.stuck_seconds(time.monotonic())

    def has_room_for(self, signal: Signal) -> bool:
        """While there is none, the signal's backlog should stay on disk."""
        return signal not in self._deliveries or not self._deliveries[signal].schedule.full

    def add_spans(self, spans: Sequence[Item], done: Done, progress: Progress | None = None) -> None:
        """`done` is called once all are through. Before that, `progress` may get the positions of some that are."""
        if not self._gathering:
            self._gathering = Gathering()
            self._loop.call_soon(self._seal)
        self._gathering.add(spans, done, progress)
        if self._gathering.size >= _GATHERED_BYTES:
            self._seal()

    def add_request(
        self, signal: Signal, payload: bytes, count: int | None, done: Done, *, progress: Progress | None = None
    ) -> None:
        """The callbacks are those of a `PendingExport`."""
        count = count_items(payload) if count is None else count
        if delivery := self._deliveries.get(signal):
            delivery.put(PendingExport(payload, count, done, progress))
        else:
            self._let_go(signal, count, "no_destination")
            done()

    def offer(self, signal: Signal, payload: bytes, count: int) -> None:
        """Send something that is not in the journal, if there is room."""
        delivery = self._deliveries.get(signal)
        if delivery and not delivery.schedule.full:
            delivery.put(PendingExport(payload, count, lambda: None))
        else:
            self._let_go(signal, count, "queue_full" if delivery else "no_destination")

    def _let_go(self, signal: Signal, count: int, reason: str) -> None:
        self._metrics.discarded[signal, reason] += count
        if reason == "no_destination":
            warn_rarely(
                (signal, reason), "No endpoint is set for %s. They are counted and let go.", signal, every=math.inf
            )

    def _seal(self) -> None:
        if gathering := self._gathering:
            self._gathering = None
            self._spans.put(
                PendingExport(gathering.take_payload(), gathering.count, gathering.done, gathering.progress)
            )
