"""Writes down what has become of each span, so that a restart neither loses nor repeats one.

Marks, closed traces and receipts change together in `flush`, and so they commit in one transaction.
"""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterable
from functools import partial

import msgspec

from tracegrade.otlp.groups import Packed
from tracegrade_collector.assembler import Closed, ClosedTraces, CloseReason, Item, LiveTrace
from tracegrade_collector.grading.receipts import Receipts
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import SCORED, SENT, SETTLED, Journal, Record
from tracegrade_collector.store.disk.database import Database
from tracegrade_collector.store.disk.table import Shelf
from tracegrade_collector.store.partial import PartialTraces


class ClosedRow(msgspec.Struct, array_like=True, gc=False):
    trace_id: bytes
    span_ids: bytes
    reason: CloseReason
    keep: bool | None
    genai: bool
    root_id: bytes
    copy: int


class Ledger:
    def __init__(self, settings: Settings, database: Database, journal: Journal, receipts: Receipts) -> None:
        self.database, self._journal, self._receipts = database, journal, receipts
        seconds, memory = settings.trace_timeout_seconds, settings.memory_mb * MIB / 8
        self.closed = ClosedTraces(seconds, memory)
        self._closed_rows = Shelf(database, "closed", list[ClosedRow], seconds, memory / 8)
        self._copies = Shelf(database, "copies", tuple[bytes, Packed], seconds, settings.journal_mb * MIB / 2)
        self.partial = PartialTraces(database, settings.max_trace_age_seconds + seconds)
        self._touched: set[Record] = set()
        self._rows: list[ClosedRow] = []
        self._notes: list[Callable[[], None]] = []
        self._loop = asyncio.get_running_loop()
        self._flushing = False
        for _, rows in self._closed_rows.stored():
            for row in rows:
                earlier = self.closed.get(row.trace_id)
                known = earlier.span_ids if earlier and isinstance(earlier.span_ids, bytes) else b""
                closed = Closed(row.reason, known + row.span_ids, row.keep, row.genai, row.root_id, row.copy)
                self.closed.remember(row.trace_id, closed)

    def mark(self, items: Iterable[Item], flags: int) -> None:
        touched = self._touched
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
        self._touched.add(record)
        self._flush_soon()

    def settle(self, record: Record) -> None:
        """All of the record has been dealt with, whatever its items' marks say."""
        record.marks = bytearray([SETTLED]) * len(record.marks or ())
        self._journal.update([record])

    def discard(self, repeats: list[Item]) -> None:
        self.mark(repeats, SETTLED)

    def sent(self, trace: LiveTrace, left: list[Item], carried: list[tuple[str, bytes]]) -> None:
        self.mark(left, SENT)
        if carried and trace.grading:
            self._notes.append(partial(self._receipts.note, trace.grading.key, None, carried))

    def finish(self, trace: LiveTrace) -> None:
        """Every span of the trace has left, and every result."""
        self.mark(trace.spans.values(), SETTLED)
        if trace.logs:
            self.mark(trace.logs, SCORED)
        if trace.grading:
            self._notes.append(partial(self._receipts.forget, trace.grading.key))
        if (memory := trace.memory) is None:
            return
        if memory.live is trace:
            memory.live = None
            if memory.reason is CloseReason.ENTRY_SPAN:
                memory.copy = self._copies.put((trace.trace_id, trace.packed()))
        ids = b"".join([item.span_id for item in trace.spans.values() if item.end and item.record]) + trace.late_ids
        # A replay must not take the spans of an unfinished trace for late ones, so these ids wait for that trace.
        if unfinished := memory.live or (trace.earlier and trace.earlier.live):
            unfinished.late_ids += ids
        else:
            self._store_closed(
                trace,
                ClosedRow(trace.trace_id, ids, memory.reason, memory.keep, memory.genai, memory.root_id, memory.copy),
            )

    def _store_closed(self, trace: LiveTrace, row: ClosedRow) -> None:
        self._rows.append(row)

    def abandon(self, trace: LiveTrace) -> None:
        """The trace will be read again, here or elsewhere, and must not count as closed then."""
        if trace.memory:
            trace.memory.live = None
            self.closed.forget(trace.trace_id)

    async def copy_of(self, trace_id: bytes, closed: Closed) -> Packed | None:
        if closed.live:
            return closed.live.packed()
        with contextlib.suppress(sqlite3.Error):  # without its copy, the rest of the trace is merely late
            if closed.copy and (stored := await self._copies.get(closed.copy)):
                stored_id, packed = stored
                return packed if stored_id == trace_id else None
        return None

    def expire(self, *, caught_up: bool) -> None:
        """While there is a backlog, the late spans of an old trace may still be in it."""
        self.closed.expire(time.monotonic(), by_age=caught_up)
        if caught_up:
            for kept in self._closed_rows, self._copies, self._receipts.shelf, self.partial:
                kept.expire()

    def _flush_soon(self) -> None:
        if not self._flushing:
            self._flushing = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        self._flushing = False
        for note in self._notes:
            note()
        self._notes = []
        if self._rows:
            self._closed_rows.put(self._rows)
            self._rows = []
        self._journal.update(self._touched)
        self._touched = set()
