"""Chooses the spans that leave now. A backend never merges a re-sent span, so results must be on it first."""

import asyncio
import time
from collections.abc import Callable
from itertools import takewhile

from tracegrade_collector.assembler import LiveTrace, Place
from tracegrade_collector.processors import Resume


class Hold:
    def __init__(self, seconds: float, resume: Resume, blocked: Callable[[], bool]) -> None:
        """While the exporter is `blocked`, letting a span go would cost it its results and gain nothing."""
        self._seconds = seconds - min(0.25, seconds / 10)  # leaves time for the export
        self._resume, self._blocked = resume, blocked
        self._loop = asyncio.get_running_loop()

    def process(self, trace: LiveTrace) -> None:
        finished = trace.reason is not None and not trace.waiting
        if finished or not trace.holds or not self._seconds:
            trace.leaving, trace.held = trace.held, []
        elif trace.overdue:
            latest = time.monotonic() - self._seconds + 0.01
            trace.leaving = list(takewhile(lambda item: item.held_since <= latest, trace.held))
            trace.held = trace.held[len(trace.leaving) :]
        for item in trace.leaving:
            if item.place is Place.HELD:
                item.place = Place.LEAVING

        if finished:
            if trace.timer:
                trace.timer.cancel()
                trace.timer = None
        elif trace.timer is None and (trace.held or (trace.waiting and self._seconds)):
            # With no span held, the timer bounds how long a ready result waits for a slower one.
            wait = trace.held[0].held_since + self._seconds - time.monotonic() if trace.held else self._seconds
            trace.timer = self._loop.call_later(wait, self._expire, trace)

    def _expire(self, trace: LiveTrace) -> None:
        if self._blocked():
            trace.timer = self._loop.call_later(1, self._expire, trace)
        else:
            trace.timer, trace.overdue = None, True
            self._resume(trace)
