"""The store of a single collector. All that one pass of the event loop commits goes into one transaction."""

import asyncio
import itertools
import math
import sqlite3
import time
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from tracegrade.otlp.signals import Signal
from tracegrade.traces.logs import may_hold_genai_log
from tracegrade_collector.offload import Offloaded
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import (
    LANES,
    SCORES,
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
from tracegrade_collector.store.disk.database import Database, Uptime
from tracegrade_collector.store.formats import ClosedRow, Gap, SavedResult
from tracegrade_collector.store.gaps import Gaps
from tracegrade_collector.store.parking import DiskParking
from tracegrade_collector.store.sessions import Sessions
from tracegrade_collector.store.sqlite import rows
from tracegrade_collector.store.sqlite.lane import Lane
from tracegrade_collector.supervision import keep_running
from tracegrade_collector.telemetry.logs import log
from tracegrade_collector.telemetry.metrics import Metrics

_FRESH_BYTES, _SIDE_FRESH_BYTES = 8 * 2**20, 2 * 2**20
# Logs and metrics may go to another backend. If that one is down, they must not crowd out the spans.
_SIDE_SHARE = 0.25
# Each of them has this much whatever else has filled the journal, so that it flows while its own backend is up.
_SIDE_RESERVE = 0.02
_TURNS_SHARE, _SCORES_SHARE = 0.1, 0.1
_SAVED_SECONDS, _SAVED_BYTES = 86_400, 256 * 2**20
_UNWANTED_SECONDS = 3600  # for scores that have no API: time to put right a start that lacks the setting
_MAX_GAPS = 200_000
# A record is trimmed once it has stood still for longer than a trace takes to close, or sooner if room is short.
_TRIM_SECONDS, _TRIM_SOON_FULLNESS = 1, 0.25
_TRIM_BYTES, _TRIM_RECORDS = 4 * MIB, 256  # at a time
# Marks and their checksum by record, or None for a record that is settled.
_Marks = dict[int, tuple[bytes, int] | None]


class _Insert(NamedTuple):
    """The requests that share a commit."""

    records: list[Record]
    rows: list[tuple[object, ...]]
    senders: list[asyncio.Future[BaseException | None]]


class _Trimmable(NamedTuple):
    """An unsettled record that has settled items on disk."""

    record: Record
    marks: bytes  # as last committed, of the items that are on disk
    since: float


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
        # The arrival of each record that is read and unsettled. Scores do not age: nothing waits for them.
        self._open: dict[int, float] = {}
        self._unwritten: _Marks | None = None  # what a step that has yet to run will write
        self._trimmable: OrderedDict[int, _Trimmable] = OrderedDict()  # the longest unchanged first
        self._kept: dict[int, list[int]] = {}  # of each trimmed record, the indexes of the items that are on disk
        self._inserts: deque[_Insert] = deque()  # that have yet to commit
        self._next_insert: _Insert | None = None  # the one whose step has yet to run
        self._size = 0  # of all lanes
        self._last_id = 0
        self._has_turns = False
        self._now = Uptime(self._find_backlog(database.connection))
        self._refused_last = self._is_leaving = False
        self.parking = DiskParking(settings.data_dir, metrics)
        self._open_tables()
        self.sessions = Sessions(settings.data_dir / "sessions.db", settings, database, self, metrics)
        metrics.gauge("journal_bytes", "Size of what is acknowledged and not yet settled.", lambda: self._size)
        metrics.gauge("journal_capacity_bytes", "The journal's cap.", lambda: self._max_bytes)

    def _open_tables(self) -> None:
        settings = self._settings
        room = settings.memory.closed_traces / 6  # a restart reads them all
        self._closed = self._table("closed", list[ClosedRow], settings.trace_timeout_seconds, room)
        closed = [row for _, group in self._closed.stored() for row in group]
        self._unread: list[Read] = [Assigned(0, closed, [kept for _, kept in self._ordinary_ids.stored()])]
        self._saved = self._table("receipts", SavedResult, _SAVED_SECONDS, _SAVED_BYTES)
        self._saved_rows: dict[bytes, list[int]] = {}  # their numbers, by key
        for number, row in self._saved.stored():
            self._saved_rows.setdefault(row.key, []).append(number)
            self._earlier.setdefault(row.key, []).append(row)
        self._gaps = Gaps(settings, _MAX_GAPS)
        self._gap_table = self._table("partial_traces", tuple[list[bytes], Gap], self._gaps.seconds, 18 * _MAX_GAPS)
        for _, (trace_ids, gap) in self._gap_table.stored():
            self._gaps.add(trace_ids, gap, self.clock(0))

    def _find_backlog(self, db: sqlite3.Connection) -> float:
        """Note what an earlier run left, and give its last arrival."""
        last_arrival = 0.0
        for name, ours, first_id, last_id, count, size, first, last in rows.summary(self._for_backend, db):
            self._last_id, last_arrival = max(self._last_id, last_id), max(last_arrival, last)
            if name == SCORES and not self._settings.score_api:
                message = "%.1f MB of scores wait in the journal until TRACEGRADE_SCORE_API is set, for %d minutes."
                log.warning(message, size / 1e6, _UNWANTED_SECONDS / 60)
                self._loop.call_later(_UNWANTED_SECONDS, self._db.later, _forget_scores)
            elif ours:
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
        size = len(payload) + rows.OVERHEAD
        self._has_turns |= stream == TURNS
        for each in streams:
            self._check_room(self._lanes[lane_of(each)], size)
        arrival = self._now()
        owners = b"".join(set(trace_ids)) if trace_ids else key or b""
        if (insert := self._next_insert) is None:
            insert = self._next_insert = _Insert([], [], [])
            self._inserts.append(insert)
            self._db.write(partial(self._insert, insert)).add_done_callback(self._inserted)
        for each in streams:
            self._last_id += 1
            self._resize(each, size)
            insert.records.append(Record(self._last_id, each, 0, arrival, payload, size, trace_ids, owners=owners))
            digest = rows.record_checksum(each, arrival, payload)
            insert.rows.append((self._last_id, str(each), arrival, self._for_backend, payload, digest, owners))
        insert.senders.append(written := self._loop.create_future())  # a sender that hangs up cancels only this
        if error := await written:
            raise Unavailable(f"the journal cannot be written: {error}")

    def _check_room(self, lane: Lane, size: int) -> None:
        if lane.name == SCORES:
            if lane.size + size > self._max_bytes * _SCORES_SHARE:
                raise Unavailable("the scores that wait have filled their tenth of TRACEGRADE_JOURNAL_MB")
            return
        full = self._size and self._size + size > self._room()
        if lane is self._spans:
            self._refused_last = self._refused_last or bool(full)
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
            if record.stream == Signal.TRACES:
                self._refused_last = error is not None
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
            self._open[record.id] = math.inf if record.stream == SCORES else record.arrival
        return [*records]

    async def _read_backlog(self, lane: Lane) -> list[Record]:
        found, next_id, next_arrival = await self._db.read(partial(rows.next_of, lane, self._for_backend))
        records = [self._record_of(row, lane) for row in found]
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

    def _record_of(self, row: rows.Row, lane: Lane) -> Record:
        payload = row.payload if isinstance(row.payload, bytes) else str(row.payload or "").encode()
        stream = row.stream if row.stream == TRACE_LOGS else lane.name
        record = Record(row.id, stream, 0, row.arrival, payload, len(payload) + rows.OVERHEAD)
        if row.checksum is None:
            record.integrity = Integrity.UNCHECKED
            record.arrival = self._plausible(row.arrival, lane)
        elif not row.is_sound:
            record.integrity = Integrity.DAMAGED
            record.arrival = lane.backlog_from
        if isinstance(row.owners, bytes):
            record.owners = row.owners
        if row.marks and record.integrity is not Integrity.DAMAGED:
            if row.has_sound_marks(record.arrival):
                record.marks = bytearray(row.marks)
                self._trim_later(record, row.marks)
            else:  # its spans are sent again, which is better than not at all
                self._db.file.note_damaged_row("marks")
        return record

    def _plausible(self, arrival: object, lane: Lane) -> float:
        """An arrival that no checksum vouches for, unless it is out of order."""
        if isinstance(arrival, float) and lane.backlog_from <= arrival <= self._now():
            return arrival
        return lane.backlog_from

    @property
    def is_refusing(self) -> bool:
        # A journal that is full of open traces gets room only as they close, so that takes a running clock.
        is_blocked = self._spans.first_unread is not None or self.trouble is not None
        return (self._refused_last and is_blocked) or self._is_leaving or self.has_parked_too_much

    async def leave(self) -> bool:
        self._is_leaving = True
        return False

    def clock(self, partition: int) -> float:
        self._now.pause_while(self.is_refusing)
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
        for closed in checkpoint.closed.values():
            self._closed.put(closed)
        for record in checkpoint.records:
            if record.id in self._open:
                self._note_marks(record)

    def _note_marks(self, record: Record) -> None:
        if self._unwritten is None:
            self._unwritten = {}
            self._db.later(partial(self._write_marks, self._unwritten))
        self._trimmable.pop(record.id, None)
        if record.settled:
            del self._open[record.id]
            self._kept.pop(record.id, None)
            self._resize(record.stream, -record.size)
            self._unwritten[record.id] = None
        else:
            marks = bytes(record.marks or b"")
            if kept := self._kept.get(record.id):
                marks = bytes([marks[index] for index in kept])
            self._trim_later(record, marks)
            self._unwritten[record.id] = marks, rows.marks_checksum(marks, record.arrival)

    def _write_marks(self, changes: _Marks, db: sqlite3.Connection) -> None:
        if changes is self._unwritten:  # further changes need a step of their own
            self._unwritten = None
        if settled := ",".join([str(number) for number, marks in changes.items() if marks is None]):
            db.execute(f"DELETE FROM records WHERE id IN ({settled})")
            db.execute(f"DELETE FROM marks WHERE record IN ({settled})")
        changed = [(number, *marks) for number, marks in changes.items() if marks]
        db.executemany("REPLACE INTO marks VALUES (?, ?, ?)", changed)

    def note_gap(self, trace_ids: Iterable[bytes], gap: Gap) -> None:
        self._gaps.expire(self.clock(0))
        if new := self._gaps.add(trace_ids, gap, self.clock(0)):
            self._gap_table.put(([row.trace_id for row in new], gap))

    def gap_in(self, trace_id: bytes) -> Gap | None:
        return row.gap if (row := self._gaps.get(trace_id)) else None

    # Trimming, so that a span that waits long does not keep the rest of its request on disk

    def _trim_later(self, record: Record, marks: bytes) -> None:
        if 0 < marks.count(SETTLED) < len(marks):
            self._trimmable[record.id] = _Trimmable(record, marks, time.monotonic())

    async def run(self) -> None:
        await asyncio.gather(super().run(), keep_running("records", self._keep_trimming))

    async def _keep_trimming(self) -> None:
        while True:
            if not (due := self._due_for_trimming()):
                await asyncio.sleep(_TRIM_SECONDS / 4)
                continue
            try:
                found = await self._db.read(partial(rows.fetch, [each.record.id for each in due]))
            except sqlite3.Error:  # which the database has logged
                await asyncio.sleep(_TRIM_SECONDS)
                continue
            by_id = {row.id: row for row in found}
            for each in due:
                if self._trimmable.get(number := each.record.id) is each:  # it has not changed meanwhile
                    del self._trimmable[number]
                    if number in by_id:
                        self._trim(each.record, each.marks, by_id[number])

    def _due_for_trimming(self) -> list[_Trimmable]:
        latest = time.monotonic() - _TRIM_SECONDS
        if self.fullness < _TRIM_SOON_FULLNESS:
            latest -= 2 * self._settings.settle_seconds
        due: list[_Trimmable] = []
        size = 0
        for each in itertools.islice(self._trimmable.values(), _TRIM_RECORDS):
            if each.since > latest or size > _TRIM_BYTES:
                break
            due.append(each)
            size += each.record.size
        return due

    def _trim(self, record: Record, marks: bytes, row: rows.Row) -> None:
        if (trimmed := row.without_settled(marks)) is None:
            return
        on_disk = self._kept.get(record.id) or range(len(marks))
        self._kept[record.id] = [index for index, mark in zip(on_disk, marks, strict=True) if mark != SETTLED]
        size = len(trimmed.payload) + rows.OVERHEAD
        self._resize(record.stream, size - record.size)
        record.size = size
        self._unwritten = None  # marks for the new row must be written after it
        self._db.later(trimmed.write)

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

    def oldest_age(self) -> float:
        now = self._now()
        return max(
            now - min(self._open.values(), default=now), *(self.lag_of(lane) for lane in LANES if lane != SCORES)
        )

    async def close(self) -> None:
        if self._size:
            log.warning(
                "%s bytes are unsent or unscored. They stay in the journal for the next start.", f"{self._size:,}"
            )
        await super().close()


def _forget_scores(db: sqlite3.Connection) -> None:
    db.execute("DELETE FROM marks WHERE record IN (SELECT id FROM records WHERE stream = ?)", [SCORES])
    db.execute("DELETE FROM records WHERE stream = ?", [SCORES])
