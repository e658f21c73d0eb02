"""The store of a single collector. All that one pass of the event loop commits goes into one transaction."""

import asyncio
import contextlib
import sqlite3
import struct
import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tracegrade.otlp.signals import Signal
from tracegrade.traces.logs import may_hold_genai_log
from tracegrade_collector.offload import Offloaded
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import (
    LANES,
    SETTLED,
    TRACE_LOGS,
    TURNS,
    Assigned,
    Checkpoint,
    Integrity,
    Read,
    Record,
    Unavailable,
    lane_of,
)
from tracegrade_collector.store.base import Store
from tracegrade_collector.store.disk.database import MAX_UPTIME, Database, Uptime
from tracegrade_collector.store.disk.file import checksum
from tracegrade_collector.store.formats import ClosedRow, Gap, SavedResult
from tracegrade_collector.store.gaps import MAX_GAPS, Gaps
from tracegrade_collector.store.parking import DiskParking
from tracegrade_collector.store.sessions.sessions import Sessions
from tracegrade_collector.store.sqlite.lane import READ_BYTES, Lane
from tracegrade_collector.telemetry.logs import log
from tracegrade_collector.telemetry.metrics import Metrics

_FRESH_BYTES, _SIDE_FRESH_BYTES = 8 * 2**20, 2 * 2**20
_ROW_BYTES = 100
_ROWS_AT_ONCE = 1024  # of any lane, since a read runs on the event loop
# Logs and metrics may go to another backend. If that one is down, they must not crowd out the spans.
_SIDE_SHARE = 0.25
# Each of them has this much whatever else has filled the journal, so that it flows while its own backend is up.
_SIDE_RESERVE = 0.02
_TURNS_SHARE = 0.1
# `lane_of`, in SQL. A stream whose name is damaged falls to the spans, so some reader meets every row.
_LANE = f"CASE WHEN stream IN ('{Signal.LOGS}', '{Signal.METRICS}', '{TURNS}') THEN stream ELSE '{Signal.TRACES}' END"
_SAVED_SECONDS, _SAVED_BYTES = 86_400, 256 * 2**20
_pack_time = struct.Struct("<d").pack
# Marks and their checksum by record, or None for a record that is settled.
_Marks = dict[int, tuple[bytes, int] | None]


class _Row(NamedTuple):
    """A record as it was read. After damage, a value may be of any type."""

    id: int
    stream: Any
    arrival: Any
    payload: Any
    checksum: Any
    owners: Any
    marks: Any
    marks_checksum: Any


class _Insert(NamedTuple):
    """The requests that share a commit."""

    records: list[Record]
    rows: list[tuple[object, ...]]
    senders: list[asyncio.Future[BaseException | None]]


class SqliteStore(Store):
    """One partition, in `journal.db`. Without a backend, records that were journaled for one are left alone."""

    label = "journal"

    def __init__(
        self, settings: Settings, database: Database, metrics: Metrics, redact: Offloaded | None, *, for_backend: bool
    ) -> None:
        super().__init__(settings, database, metrics, redact)
        self._max_bytes, self._for_backend = settings.journal_mb * MIB, for_backend
        self._lanes = {name: Lane(name, _FRESH_BYTES if name == Signal.TRACES else _SIDE_FRESH_BYTES) for name in LANES}
        self._spans = self._lanes[Signal.TRACES]
        self._open: dict[int, float] = {}  # the arrival of each record that is read and unsettled
        self._unwritten: _Marks | None = None  # what a step that has yet to run will write
        self._inserts: deque[_Insert] = deque()  # that have yet to commit
        self._next_insert: _Insert | None = None  # the one whose step has yet to run
        self._size = 0  # of all lanes
        self._last_id = 0
        self._has_turns = False
        self._now = Uptime(self._find_backlog(database.connection))
        self._last_arrival = self._now()
        self._open_tables()
        self.parking = DiskParking(settings.data_dir, metrics)
        self.sessions = Sessions(settings.data_dir / "sessions.db", settings, database, self.lag_of, metrics)
        metrics.gauge("journal_bytes", "Size of what is acknowledged and not yet settled.", lambda: self._size)
        metrics.gauge("journal_capacity_bytes", "The journal's cap.", lambda: self._max_bytes)

    def _open_tables(self) -> None:
        settings = self._settings
        room = settings.memory_mb * MIB / 64  # a restart reads them all
        self._closed = self._table("closed", list[ClosedRow], settings.trace_timeout_seconds, room)
        closed = [row for _, rows in self._closed.stored() for row in rows]
        self._unread: list[Read] = [Assigned(0, closed, [kept for _, kept in self._ordinary_ids.stored()])]
        self._saved = self._table("receipts", SavedResult, _SAVED_SECONDS, _SAVED_BYTES)
        self._saved_rows: dict[bytes, list[int]] = {}  # their numbers, by key
        for number, row in self._saved.stored():
            self._saved_rows.setdefault(row.key, []).append(number)
            self._earlier.setdefault(row.key, []).append(row)
        self._gaps = Gaps(settings)
        self._gap_table = self._table("partial_traces", list[bytes], self._gaps.seconds, 18 * MAX_GAPS)
        for _, trace_ids in self._gap_table.stored():
            self._gaps.add(trace_ids, Gap.DAMAGED, time.monotonic())  # the only kind that a local journal has

    def _find_backlog(self, db: sqlite3.Connection) -> float:
        """Note what an earlier run left, and give its last arrival."""
        arrival = f"CASE WHEN arrival BETWEEN 0 AND {MAX_UPTIME} THEN arrival END"
        summary = f"""SELECT {_LANE}, ? OR for_backend IS 0, min(id), max(id), count(*), sum(length(payload) + ?),
                      ifnull(min({arrival}), 0), ifnull(max({arrival}), 0) FROM records GROUP BY 1, 2"""
        last_arrival = 0.0
        for name, ours, first_id, last_id, count, size, first, last in db.execute(
            summary, [self._for_backend, _ROW_BYTES]
        ):
            self._last_id, last_arrival = max(self._last_id, last_id), max(last_arrival, last)
            if ours:
                lane = self._lanes[name]
                lane.next_id, lane.last_id, lane.backlog_from = first_id, last_id, first
                lane.backlog_count = count
                lane.backlog_bytes = size
                self._resize(name, size)
            else:
                message = "%.1f MB of %s wait in the journal until OTEL_EXPORTER_OTLP_ENDPOINT is set."
                log.warning(message, size / 1e6, name)
        return last_arrival

    # Writing

    async def append(
        self, stream: str, payload: bytes, *, trace_ids: Sequence[bytes] | None = None, key: bytes | None = None
    ) -> None:
        streams = [stream, TRACE_LOGS] if stream == Signal.LOGS and may_hold_genai_log(payload) else [stream]
        size = len(payload) + _ROW_BYTES
        self._has_turns |= stream == TURNS
        for each in streams:
            self._check_room(self._lanes[lane_of(each)], size)
        arrival = self._last_arrival = self._now()
        owners = b"".join(set(trace_ids)) if trace_ids else key or b""
        if (insert := self._next_insert) is None:
            insert = self._next_insert = _Insert([], [], [])
            self._inserts.append(insert)
            self._db.write(partial(self._insert, insert)).add_done_callback(self._inserted)
        for each in streams:
            self._last_id += 1
            self._resize(each, size)
            insert.records.append(Record(self._last_id, each, 0, arrival, payload, size, trace_ids, owners=owners))
            digest = _record_checksum(each, arrival, payload)
            insert.rows.append((self._last_id, str(each), arrival, self._for_backend, payload, digest, owners))
        insert.senders.append(written := self._loop.create_future())  # a sender that hangs up cancels only this
        if error := await written:
            raise Unavailable(f"the journal cannot be written: {error}")

    def _check_room(self, lane: Lane, size: int) -> None:
        full = self._size and self._size + size > self._room()
        if lane is self._spans:
            if full and lane.first_unread is not None:
                # The rest of a trace may be what we are refusing, so this time must not count as quiet.
                self._now.set(self._last_arrival)
        elif lane.name == TURNS or lane.size < self._max_bytes * _SIDE_RESERVE:
            return
        else:
            side = self._lanes[Signal.LOGS].size + self._lanes[Signal.METRICS].size
            full = full or side + size > self._max_bytes * _SIDE_SHARE
        if full:
            raise Unavailable("the journal is full (TRACEGRADE_JOURNAL_MB), because the backend is down or slow")

    def _insert(self, insert: _Insert, db: sqlite3.Connection) -> None:
        if insert is self._next_insert:  # further requests need a step of their own
            self._next_insert = None
        db.executemany("REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?, ?)", insert.rows)

    def _inserted(self, written: asyncio.Future[None]) -> None:
        insert, error = self._inserts.popleft(), written.exception()
        if insert is self._next_insert:  # the commit failed before its step ran
            self._next_insert = None
        for record in insert.records:
            if error:
                self._resize(record.stream, -record.size)
            else:
                self._lanes[lane_of(record.stream)].add(record)
        for sender in insert.senders:
            if not sender.done():
                sender.set_result(error)
        self._wake_reader()

    def _resize(self, stream: str, change: int) -> None:
        self._lanes[lane_of(stream)].size += change
        self._size += change

    # Reading

    async def read(self, timeout: float, lanes: Collection[str], assembled: float) -> list[Read]:
        if not self._has_reader.is_set():
            self._has_reader.set()
            assigned, self._unread = self._unread, []
            return assigned
        wanted = [self._lanes[name] for name in lanes]
        if all(lane.first_unread is None for lane in wanted):
            await self._wait_for_arrival(timeout)
        records: list[Record] = []
        for lane in wanted:
            if lane.fresh:
                records += lane.take_fresh()
            elif lane.backlog_count:
                try:
                    records += await self._read_backlog(lane)
                except sqlite3.Error:  # which the database has logged
                    await asyncio.sleep(timeout)
        for record in records:
            self._open[record.id] = record.arrival
        return [*records]

    async def _read_backlog(self, lane: Lane) -> list[Record]:
        rows, next_id, next_arrival = await self._db.read(partial(self._select, lane))
        records = [self._record_of(row, lane) for row in rows]
        lane.backlog_from = self._plausible(next_arrival, lane)
        vanished, vanished_bytes = lane.advance(records, next_id)
        self._resize(lane.name, -vanished_bytes)
        if vanished:
            self._metrics.damaged["journal",] += vanished
            self._metrics.discarded[lane.name, "damaged_record"] += vanished
            log.error(
                "%d requests of %s have vanished from %s: it is damaged.", vanished, lane.name, self._db.file.path
            )
        return records

    def _select(self, lane: Lane, db: sqlite3.Connection) -> tuple[list[_Row], int, object]:
        """The lane's next rows, then the id and arrival of the row to go on from."""
        ours = f"{_LANE} = :lane AND (:all OR for_backend IS 0)"
        scan = f"SELECT id, arrival, {ours}, length(payload) FROM records WHERE id BETWEEN :next AND :last ORDER BY id"
        fetch = """SELECT id, stream, arrival, payload, records.checksum, owners, marks, marks.checksum
                   FROM records LEFT JOIN marks ON record = id WHERE id = ?"""
        bounds = {"lane": str(lane.name), "all": self._for_backend, "next": lane.next_id, "last": lane.last_id}
        rows: list[_Row] = []
        total = 0
        with contextlib.closing(db.execute(scan, bounds)) as found:
            for scanned, (number, arrival, is_ours, size) in enumerate(found):
                if (total >= READ_BYTES or scanned >= _ROWS_AT_ONCE) and number > lane.next_id:
                    return rows, number, arrival
                if is_ours:
                    rows += map(_Row._make, db.execute(fetch, [number]).fetchall())
                    total += size or 0
        return rows, lane.last_id + 1, None

    def _record_of(self, row: _Row, lane: Lane) -> Record:
        payload = row.payload if isinstance(row.payload, bytes) else str(row.payload or "").encode()
        stream = row.stream if row.stream == TRACE_LOGS else lane.name
        record = Record(row.id, stream, 0, row.arrival, payload, len(payload) + _ROW_BYTES)
        if row.checksum is None:
            record.integrity = Integrity.UNCHECKED
            record.arrival = self._plausible(row.arrival, lane)
        elif not isinstance(row.arrival, float) or row.checksum != _record_checksum(stream, row.arrival, payload):
            record.integrity = Integrity.DAMAGED
            record.arrival = lane.backlog_from
        if isinstance(row.owners, bytes):
            record.owners = row.owners
        if row.marks and record.integrity is not Integrity.DAMAGED:
            if _marks_are_sound(row, record.arrival):
                record.marks = bytearray(row.marks)
            else:  # its spans are sent again, which is better than not at all
                self._db.file.note_damaged_row("marks")
        return record

    def _plausible(self, arrival: object, lane: Lane) -> float:
        """An arrival that no checksum vouches for, unless it is out of order."""
        if isinstance(arrival, float) and lane.backlog_from <= arrival <= self._now():
            return arrival
        return lane.backlog_from

    def clock(self, partition: int) -> float:
        if (unread := self._spans.first_unread) is not None:
            return unread
        return self._inserts[0].records[0].arrival if self._inserts else self._now()

    # Progress

    def commit(self, checkpoint: Checkpoint) -> None:
        for row in checkpoint.saved:
            self._saved_rows.setdefault(row.key, []).append(self._saved.put(row))
        for key in checkpoint.finished:
            if numbers := self._saved_rows.pop(key, None):
                self._saved.remove(numbers)
        for rows in checkpoint.closed.values():
            self._closed.put(rows)
        for record in checkpoint.records:
            if record.id in self._open:
                self._note_marks(record)

    def _note_marks(self, record: Record) -> None:
        if self._unwritten is None:
            self._unwritten = {}
            self._db.later(partial(self._write_marks, self._unwritten))
        if record.settled:
            del self._open[record.id]
            self._resize(record.stream, -record.size)
            self._unwritten[record.id] = None
        else:
            marks = bytes(record.marks or b"")
            self._unwritten[record.id] = marks, checksum(marks, _pack_time(record.arrival))

    def _write_marks(self, changes: _Marks, db: sqlite3.Connection) -> None:
        if changes is self._unwritten:  # further changes need a step of their own
            self._unwritten = None
        if settled := ",".join([str(number) for number, marks in changes.items() if marks is None]):
            db.execute(f"DELETE FROM records WHERE id IN ({settled})")
            db.execute(f"DELETE FROM marks WHERE record IN ({settled})")
        rows = [(number, *marks) for number, marks in changes.items() if marks]
        db.executemany("REPLACE INTO marks VALUES (?, ?, ?)", rows)

    def note_gap(self, trace_ids: Iterable[bytes], gap: Gap) -> None:
        if new := self._gaps.add(trace_ids, gap, time.monotonic()):
            self._gap_table.put([row.trace_id for row in new])

    def gap_in(self, trace_id: bytes) -> Gap | None:
        return row.gap if (row := self._gaps.get(trace_id)) else None

    def _expire(self) -> None:
        super()._expire()
        self._gaps.expire(time.monotonic())
        for table in self._closed, self._saved, self._gap_table:
            table.expire()

    # Load

    def lag_of(self, lane: str) -> float:
        unread = self._lanes[lane].first_unread
        return 0.0 if unread is None else max(self._now() - unread, 1e-6)

    @property
    def unread_bytes(self) -> int:
        return self._spans.unread_bytes

    @property
    def fullness(self) -> float:
        return self._size / self._room()

    @property
    def crowded_by_turns(self) -> bool:
        return self._lanes[TURNS].unread_bytes > self._max_bytes * _TURNS_SHARE

    @property
    def trouble(self) -> str | None:
        return self._db.trouble

    def _room(self) -> float:
        """The size at which senders are refused. Turns never are, so what is left of their share is kept for them."""
        kept = self._max_bytes * _TURNS_SHARE - self._lanes[TURNS].size if self._has_turns else 0
        return self._max_bytes - max(kept, 0)

    def _age(self) -> float:
        now = self._now()
        return max(now - min(self._open.values(), default=now), *map(self.lag_of, LANES))

    async def close(self) -> None:
        if self._size:
            log.warning(
                "%s bytes are unsent or unscored. They stay in the journal for the next start.", f"{self._size:,}"
            )
        await super().close()


def _record_checksum(stream: str, arrival: float, payload: bytes) -> int:
    return checksum(payload, stream.encode() + _pack_time(arrival))


def _marks_are_sound(row: _Row, arrival: float) -> bool:
    if not isinstance(row.marks, bytes):
        return False
    if row.marks_checksum is None:
        return row.checksum is None and max(row.marks) <= SETTLED
    return bool(row.marks_checksum == checksum(row.marks, _pack_time(arrival)))
