"""The export queue of one signal. It never refuses: the pipeline stops reading the journal while it is `full`."""

import asyncio
import math
import time

from tracegrade_collector.exporter.delivery import Delivery, call_each
from tracegrade_collector.exporter.pending import PendingExport
from tracegrade_collector.exporter.suspects import Piece


class ExportQueue:
    """Owns the clock and the tasks: it starts each request when the schedule says so."""

    def __init__(self, delivery: Delivery) -> None:
        self.delivery, self._schedule = delivery, delivery.schedule

    @property
    def full(self) -> bool:
        return self._schedule.full

    @property
    def idle(self) -> bool:
        return self._schedule.idle

    @property
    def failing(self) -> bool:
        return self._schedule.failing

    @property
    def stuck_seconds(self) -> float:
        return self._schedule.stuck_seconds(time.monotonic())

    def put(self, export: PendingExport) -> None:
        if not export.count:
            call_each(export.finish(0, 0))
        elif self._schedule.put(export, time.monotonic()):
            self.delivery.changed.set()

    async def run(self) -> None:
        changed, loop = self.delivery.changed, asyncio.get_running_loop()
        async with asyncio.TaskGroup() as requests:
            while True:
                changed.clear()
                while isinstance(piece_or_time := self._schedule.take(now := time.monotonic()), Piece):
                    requests.create_task(self.delivery.attempt(piece_or_time))
                # The loop's timers count whole milliseconds, and would otherwise fire just before the time.
                timer = loop.call_later(piece_or_time - now + 0.001, changed.set) if piece_or_time < math.inf else None
                await changed.wait()
                if timer:
                    timer.cancel()
