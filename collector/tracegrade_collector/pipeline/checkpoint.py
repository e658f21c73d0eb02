"""Writes down what has become of each span, so that a restart neither loses nor repeats one.

Marks, closed traces and receipts change together in `flush`, and so they commit in one transaction.
"""

import asyncio
import time
from collections.abc import Iterable

from tracegrade.otlp.groups import Packed
from tracegrade_collector.assembler import Closed, ClosedTraces, CloseReason, Item, LiveTrace
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import SCORED, SENT, SETTLED, Checkpoint, Record
from tracegrade_collector.store.base import Store
from tracegrade_collector.store.formats import ClosedRow, SavedResult


class Ledger:
    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self.closed = ClosedTraces(settings.trace_timeout_seconds, settings.memory_mb * MIB / 8)
        self._next = Checkpoint()
        self._loop = asyncio.get_running_loop()
        self._flushing = False

    def adopt(self, rows: list[ClosedRow]) -> None:
        for row in rows:
            self.closed.forget(row.trace_id)
        for row in rows:
            earlier = self.closed.get(row.trace_id)
            known = earlier.span_ids if earlier and isinstance(earlier.span_ids, bytes) else b""
            closed = Closed(row.reason, known + row.span_ids, row.keep, row.genai, row.root_id, row.copy)
            self.closed.remember(row.trace_id, closed)

    def mark(self, items: Iterable[Item], flags: int) -> None:
        touched = self._next.records
        for item in items:
            if (record := item.record) is not None:
                record.marks[item.index] |= flags  # type: ignore[index]
                touched.add(record)
        self._flush_soon()

    def mark_indexes(self, record: Record, indexes: Iterable[int], flags: int) -> None:
        marks = record.marks
        assert marks is not None
        for index in indexes:
            marks[index] |= flags
        self._next.records.add(record)
        self._flush_soon()

    def settle(self, record: Record) -> None:
        """All of the record has been dealt with, whatever its items' marks say."""
        record.marks = bytearray([SETTLED]) * len(record.marks or ())
        self._next.records.add(record)
        self._flush_soon()

    def discard(self, repeats: list[Item]) -> None:
        self.mark(repeats, SETTLED)

    def sent(self, trace: LiveTrace, left: list[Item], carried: list[tuple[str, bytes]]) -> None:
        self.mark(left, SENT)
        if carried and trace.grading:
            self._next.saved.append(SavedResult(trace.grading.key, None, carried))

    def finish(self, trace: LiveTrace) -> None:
        """Every span of the trace has left, and every result."""
        self.mark(trace.spans.values(), SETTLED)
        if trace.logs:
            self.mark(trace.logs, SCORED)
        if trace.grading:
            self._next.finished.append(trace.grading.key)
        if (memory := trace.memory) is None:
            return
        if memory.live is trace:
            memory.live = None
            if memory.reason is CloseReason.ENTRY_SPAN:
                memory.copy = self._store.keep_copy(trace.trace_id, trace.packed())
        ids = b"".join([item.span_id for item in trace.spans.values() if item.end and item.record]) + trace.late_ids
        # A replay must not take the spans of an unfinished trace for late ones, so these ids wait for that trace.
        if unfinished := memory.live or (trace.earlier and trace.earlier.live):
            unfinished.late_ids += ids
        else:
            row = ClosedRow(trace.trace_id, ids, memory.reason, memory.keep, memory.genai, memory.root_id, memory.copy)
            self._next.closed[trace.partition].append(row)

    def abandon(self, trace: LiveTrace) -> None:
        """The trace will be read again, here or elsewhere, and must not count as closed then."""
        if trace.memory:
            trace.memory.live = None
            self.closed.forget(trace.trace_id)

    async def copy_of(self, trace_id: bytes, closed: Closed) -> Packed | None:
        if closed.live:
            return closed.live.packed()
        return await self._store.copy_of(trace_id, closed.copy)

    def expire(self, *, caught_up: bool) -> None:
        """While there is a backlog, the late spans of an old trace may still be in it."""
        self.closed.expire(time.monotonic(), by_age=caught_up)

    def _flush_soon(self) -> None:
        if not self._flushing:
            self._flushing = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        self._flushing = False
        checkpoint, self._next = self._next, Checkpoint()
        self._store.commit(checkpoint)
