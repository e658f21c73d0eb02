"""When each trace is next due: for having been quiet, or for having been held."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Iterator
from enum import IntEnum

from tracegrade_collector.table.trace import LiveTrace

_SLOT_SECONDS = 0.02


class Quiet(IntEnum):
    """How long a trace has had no new span."""

    SETTLE_TIME = 0
    TWICE_THAT = 1
    TIMEOUT = 2


class OpenTraces(dict[bytes, LiveTrace]):
    """The open traces of one partition, by id. Its time is that of arrival in the journal."""

    def __init__(self, settle: float, timeout: float) -> None:
        super().__init__()
        self._seconds = settle, min(2 * settle, max(timeout, settle)), timeout
        # One queue for each `Quiet`, with each trace's weight. They are in order of arrival, so only a head can be due.
        self._queues: list[OrderedDict[LiveTrace, int]] = [OrderedDict() for _ in Quiet]
        self.weight = 0

    def put(self, trace: LiveTrace, awaits: Quiet = Quiet.SETTLE_TIME) -> None:
        self.remove(trace)
        self[trace.trace_id] = trace
        weight = self._queues[awaits][trace] = trace.weight
        self.weight += weight

    def remove(self, trace: LiveTrace) -> None:
        if self.get(trace.trace_id) is trace:
            del self[trace.trace_id]
            for queue in self._queues:
                self.weight -= queue.pop(trace, 0)

    def due(self, now: float) -> Iterator[tuple[LiveTrace, Quiet]]:
        """The caller removes each, or puts it in a later queue, before it asks for the next."""
        for quiet, queue, seconds in zip(Quiet, self._queues, self._seconds, strict=True):
            while queue and (trace := next(iter(queue))).last_seen + seconds <= now:
                yield trace, quiet

    def quietest(self, *, stalled_only: bool) -> Iterator[LiveTrace]:
        """The caller removes each before it asks for the next. A stalled trace has outlasted the settle time."""
        for queue in reversed(self._queues[Quiet.TWICE_THAT :] if stalled_only else self._queues):
            while queue:
                yield next(iter(queue))


class Alarms:
    """One time for each trace. Those that are due at about the same time share a slot."""

    def __init__(self) -> None:
        self._slot_of: dict[LiveTrace, int] = {}
        self._slots: dict[int, dict[LiveTrace, None]] = {}
        self._order: list[int] = []  # a heap

    def set_unless_set(self, trace: LiveTrace, at: float) -> None:
        if trace not in self._slot_of:
            slot = self._slot_of[trace] = math.ceil(at / _SLOT_SECONDS)
            if slot not in self._slots:
                self._slots[slot] = {}
                heapq.heappush(self._order, slot)
            self._slots[slot][trace] = None

    def cancel(self, trace: LiveTrace) -> None:
        if (slot := self._slot_of.pop(trace, None)) is not None:
            del self._slots[slot][trace]

    def take_due(self, now: float) -> list[LiveTrace]:
        due: list[LiveTrace] = []
        while self._order and self._order[0] * _SLOT_SECONDS <= now:
            due += self._slots.pop(heapq.heappop(self._order))
        for trace in due:
            del self._slot_of[trace]
        return due
