"""The journal of a single collector: one partition, in a SQLite file."""

import asyncio
import contextlib
import sqlite3
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial

from tracegrade.otlp.signals import Signal
from tracegrade_collector.journal import TURNS, Record, Unavailable
from tracegrade_collector.journal.database import Database, Uptime
from tracegrade_collector.logs import log
from tracegrade_collector.metrics import Metrics

_READ_BYTES = 2**20  # at a time, so that the pipeline can stop before it has too much
_FRESH_BYTES = 8 * 2**20
_ROW_BYTES = 100
# Logs and metrics may go to another backend. If that one is down, they must not crowd out the spans.
_SIDE_SHARE = 0.25


class SqliteJournal:
    on_revoke: Callable[[Collection[int]], Awaitable[None]] | None = None
    share = 1.0

    def __init__(self, database: Database, max_bytes: float, metrics: Metrics, *, for_backend: bool) -> None:
        """Without a backend, records that were journaled for one are left alone."""
        self._db, self._max_bytes, self._for_backend = database, max_bytes, for_backend
        self._sizes: Counter[str] = Counter()
        self._fresh: deque[Record] = deque()  # unread records that are still in memory
        self._fresh_bytes = 0
        self._arrived = asyncio.Event()
        self._changed: dict[int, bytes | None] = {}  # marks as they were reported; None for a settled record
        self._open: dict[int, float] = {}  # the arrival of each record that is read and unsettled, oldest first
        self._last_read = 0
        db = database.connection
        [(last_id, last_arrival)] = db.execute("SELECT max(id), max(arrival) FROM records")
        self._last_id: int = last_id or 0
        self._now = Uptime(last_arrival)
        self._last_arrival = self._now()
        # The arrival of the first unread record that is on disk only.
        self._backlog_from: float | None = None
        summary = "SELECT stream, for_backend, min(arrival), sum(length(payload) + ?) FROM records GROUP BY 1, 2"
        for stream, for_a_backend, arrival, size in db.execute(summary, [_ROW_BYTES]).fetchall():
            if for_a_backend and not for_backend:
                log.warning(
                    "%.1f MB of %s wait in the journal until OTEL_EXPORTER_OTLP_ENDPOINT is set.", size / 1e6, stream
                )
            else:
                self._sizes[stream] += size
                self._backlog_from = min(arrival, self._now() if self._backlog_from is None else self._backlog_from)
        self.unread_bytes = self._sizes.total()
        self._writing: deque[Record] = deque()
        metrics.gauge("journal_bytes", "Size of what is acknowledged and not yet settled.", self._sizes.total)
        metrics.gauge("journal_capacity_bytes", "The journal's cap.", lambda: max_bytes)
        metrics.gauge("oldest_span_age_seconds", "How long the oldest unsettled record has been here.", self._age)

    async def append(
        self, stream: str, payload: bytes, *, trace_ids: Sequence[bytes] | None = None, key: bytes | None = None
    ) -> None:
        size = len(payload) + _ROW_BYTES
        if stream != TURNS:
            self._check_room(stream, size)
        self._last_id += 1
        self._last_arrival = self._now()
        record = Record(self._last_id, stream, 0, self._last_arrival, payload, size, trace_ids)
        row = record.id, str(stream), record.arrival, self._for_backend, payload
        self._sizes[stream] += size
        self._writing.append(record)
        written = self._db.write(lambda db: db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?)", row))
        written.add_done_callback(self._written)
        try:
            await asyncio.shield(written)  # a sender that hangs up does not undo the write
        except sqlite3.Error as error:
            raise Unavailable(f"the journal cannot be written: {error}") from None

    def _check_room(self, stream: str, size: int) -> None:
        used = self._sizes.total()
        side = self._sizes[Signal.LOGS] + self._sizes[Signal.METRICS] if stream != Signal.TRACES else 0
        if (used and used + size > self._max_bytes) or (side and side + size > self._max_bytes * _SIDE_SHARE):
            if stream == Signal.TRACES and self._first_unread() is not None:
                # The rest of a trace may be what we are refusing, so this time must not count as quiet.
                self._now.set(self._last_arrival)
            raise Unavailable("the journal is full (TRACEGRADE_JOURNAL_MB), because the backend is down or slow")

    def _written(self, written: asyncio.Future[sqlite3.Cursor]) -> None:
        record = self._writing.popleft()
        if written.exception():
            self._sizes[record.stream] -= record.size
        else:
            self.unread_bytes += record.size
        if not written.exception() and record.id > self._last_read and self._backlog_from is None:
            if self._fresh_bytes < _FRESH_BYTES:
                self._fresh.append(record)
                self._fresh_bytes += record.size
            else:
                self._backlog_from = record.arrival
        self._arrived.set()

    async def read(self, timeout: float) -> list[Record]:
        if self._first_unread() is None:
            self._arrived.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._arrived.wait()
        records: list[Record] = []
        if self._fresh:
            rest = self._fresh_bytes - _READ_BYTES
            while self._fresh and self._fresh_bytes > rest:
                records.append(self._fresh.popleft())
                self._fresh_bytes -= records[-1].size
            self._last_read = records[-1].id
        elif self._backlog_from is not None:
            records = await self._db.read(self._read_backlog)
        for record in records:
            self._open[record.id] = record.arrival
            self.unread_bytes -= record.size
        return records

    def _read_backlog(self, db: sqlite3.Connection) -> list[Record]:
        query = """SELECT id, stream, arrival, payload, marks FROM records LEFT JOIN marks ON record = id
                   WHERE id > ? AND for_backend <= ? ORDER BY id"""
        records, total = [], 0
        with contextlib.closing(db.execute(query, [self._last_read, self._for_backend])) as rows:
            for number, stream, arrival, payload, marks in rows:
                if total >= _READ_BYTES:
                    self._backlog_from = arrival
                    break
                size = len(payload) + _ROW_BYTES
                records.append(Record(number, stream, 0, arrival, payload, size, None, marks and bytearray(marks)))
                self._last_read = number
                total += size
            else:
                self._backlog_from = None
        return records

    def _first_unread(self) -> float | None:
        return self._fresh[0].arrival if self._fresh else self._backlog_from

    def clock(self, partition: int) -> float:
        unread = self._first_unread()
        if unread is not None:
            return unread
        return self._writing[0].arrival if self._writing else self._now()

    def update(self, records: Iterable[Record]) -> None:
        for record in records:
            if record.id not in self._open:
                continue
            if not self._changed:
                self._db.later(partial(self._store_marks, {}))
            if record.settled:
                del self._open[record.id]
                self._sizes[record.stream] -= record.size
                self._changed[record.id] = None
            else:
                self._changed[record.id] = bytes(record.marks or b"")

    def _store_marks(self, changes: dict[int, bytes | None], db: sqlite3.Connection) -> None:
        # `changes` belongs to this chore, so that it has them again if the commit fails. Chores that are
        # tried again run in order, so only one that has none yet may take the newest.
        if not changes:
            changes.update(self._changed)
            self._changed.clear()
        if settled := ",".join([str(number) for number, marks in changes.items() if marks is None]):
            db.execute(f"DELETE FROM records WHERE id IN ({settled})")
            db.execute(f"DELETE FROM marks WHERE record IN ({settled})")
        db.executemany("REPLACE INTO marks VALUES (?, ?)", [row for row in changes.items() if row[1] is not None])

    async def reload(self, record: Record) -> bytes:
        query = "SELECT payload FROM records WHERE id = ?"
        return await self._db.read(lambda db: bytes(db.execute(query, [record.id]).fetchone()[0]))

    @property
    def lag(self) -> float:
        unread = self._first_unread()
        return 0.0 if unread is None else max(self._now() - unread, 1e-6)

    @property
    def fullness(self) -> float:
        return self._sizes.total() / self._max_bytes

    def _age(self) -> float:
        return max(self.lag, self._now() - next(iter(self._open.values()), self._now()))

    async def close(self) -> None:
        if left := self._sizes.total():
            log.warning("%s bytes are unsent or unscored. They stay in the journal for the next start.", f"{left:,}")
