"""Chooses the spans that leave now. A backend never merges a re-sent span, so results must be on it first."""

import asyncio
import math
import time
from collections.abc import Callable
from itertools import takewhile

from tracegrade_collector.assembler import LiveTrace, Place
from tracegrade_collector.processors import Resume

_SLOT = 0.02


class Hold:
    def __init__(self, seconds: float, resume: Resume, blocked: Callable[[], bool]) -> None:
        """While the exporter is `blocked`, letting a span go would cost it its results and gain nothing."""
        self._seconds = seconds - min(0.25, seconds / 10)  # leaves time for the export
        self._resume, self._blocked = resume, blocked
        self._loop = asyncio.get_running_loop()
        self._alarms: dict[int, dict[LiveTrace, None]] = {}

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
            if trace.alarm:
                trace.alarm.pop(trace, None)
                trace.alarm = None
        elif trace.alarm is None and (trace.held or (trace.waiting and self._seconds)):
            # With no span held, the alarm bounds how long a ready result waits for a slower one.
            self._set_alarm(trace, (trace.held[0].held_since if trace.held else time.monotonic()) + self._seconds)

    def _set_alarm(self, trace: LiveTrace, at: float) -> None:
        """Traces that are due at about the same time share a timer, which costs more than the rest of this class."""
        slot = math.ceil(at / _SLOT)
        if slot not in self._alarms:
            self._alarms[slot] = {}
            self._loop.call_later(slot * _SLOT - time.monotonic(), self._ring, slot)
        trace.alarm = self._alarms[slot]
        trace.alarm[trace] = None

    def _ring(self, slot: int) -> None:
        for trace in list(self._alarms.pop(slot)):
            if trace.decided:
                continue
            if self._blocked():
                self._set_alarm(trace, time.monotonic() + 1)
            else:
                trace.alarm, trace.overdue = None, True
                self._resume(trace)
