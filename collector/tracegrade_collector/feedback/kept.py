"""`feedback.db`: recent GenAI traces, for a judge to read when feedback comes. It exists only while a rule needs it."""

import contextlib
import sqlite3
import time
from collections.abc import Sequence

import msgspec

from tracegrade.annotation import Result
from tracegrade.otlp.groups import Packed
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store.disk.database import Database
from tracegrade_collector.store.disk.file import Layout, StoreFile, checksum
from tracegrade_collector.telemetry.metrics import Metrics

# An id is the count of bytes put before it, so the oldest beyond the cap are one range of ids.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS traces (
    id INTEGER PRIMARY KEY, at REAL NOT NULL, trace_id BLOB NOT NULL, root_id BLOB NOT NULL, checksum INTEGER,
    trace BLOB NOT NULL, UNIQUE (trace_id, root_id)
)
"""
_LAYOUT = Layout("feedback", 1, _SCHEMA, "traces", page_size=16384, checked_at_start=False)
_END = "ifnull((SELECT id + length(trace) FROM traces ORDER BY id DESC LIMIT 1), 1)"
_ADD = f"REPLACE INTO traces VALUES ({_END}, :at, :trace_id, :root_id, :checksum, :trace)"
_CHANGE = "UPDATE traces SET checksum = :checksum, trace = :trace WHERE trace_id = :trace_id AND root_id = :root_id"
_EXPIRE = f"""DELETE FROM traces WHERE id < ifnull(
    (SELECT id FROM traces WHERE at >= ? AND id >= {_END} - ? ORDER BY id LIMIT 1), {_END})"""
_WIPE_SECONDS = 60
_UNWRITTEN_BYTES = 32 * MIB  # beyond this the disk is too slow, and traces are not kept


class KeptTrace(msgspec.Struct, array_like=True):
    """A trace, or a queued job of one, as its scorers saw it."""

    trace_id: bytes
    root_id: bytes
    trace: Packed
    results: Sequence[Result]
    has_left: bool  # False if `KEEP_RATE` dropped it


_decode = msgspec.msgpack.Decoder(KeptTrace).decode


class KeptTraces:
    """Traces by id, under a cap on age and size. A failing disk costs traces, and raises nothing."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._seconds, self._max_bytes = settings.feedback_seconds, settings.feedback_mb * MIB
        self._path, self._metrics = settings.data_dir / "feedback.db", metrics
        self._db: Database | None = None
        self._unwritten: list[dict[str, object]] = []
        self._unwritten_bytes, self._wiped_at = 0, time.monotonic()

    def add(self, kept: KeptTrace) -> None:
        if self._unwritten_bytes < _UNWRITTEN_BYTES:
            self._unwritten.append(_row(kept, encoded := msgspec.msgpack.encode(kept)))
            self._unwritten_bytes += len(encoded)

    async def change(self, kept: KeptTrace) -> None:
        row = _row(kept, msgspec.msgpack.encode(kept))
        if self._db:
            with contextlib.suppress(sqlite3.Error):  # which the database has logged
                await self._db.write(lambda db: db.execute(_CHANGE, row).close())

    async def find(self, trace_id: bytes) -> list[KeptTrace]:
        await self.flush()
        query = "SELECT checksum, CAST(trace AS BLOB) FROM traces WHERE trace_id = ? AND at >= ? ORDER BY id"
        limits = trace_id, time.time() - self._seconds
        with contextlib.suppress(sqlite3.Error):
            rows = await self._database().read(lambda db: db.execute(query, limits).fetchall())
            return [_decode(value) for digest, value in rows if digest == checksum(value)]
        return []

    async def flush(self) -> None:
        rows, self._unwritten, self._unwritten_bytes = self._unwritten, [], 0
        if rows:
            with contextlib.suppress(sqlite3.Error):
                await self._database().write(lambda db: db.executemany(_ADD, rows).close())

    async def expire(self) -> None:
        limits = time.time() - self._seconds, int(self._max_bytes)
        with contextlib.suppress(sqlite3.Error):
            await self._database().write(lambda db: db.execute(_EXPIRE, limits).close())
            if time.monotonic() - self._wiped_at > min(_WIPE_SECONDS, self._seconds / 4):
                self._wiped_at = time.monotonic()  # or deleted text would live on in SQLite's log
                await self._database().read(lambda db: db.execute("PRAGMA wal_checkpoint(TRUNCATE)").close())

    def _database(self) -> Database:
        self._db = self._db or Database(StoreFile(self._path, _LAYOUT, self._metrics))
        return self._db

    async def close(self) -> None:
        await self.flush()
        if self._db:
            await self._db.close()
            self._db = None

    async def delete(self) -> None:
        self._unwritten, self._unwritten_bytes = [], 0
        await self.close()
        for file in self._path.parent.glob(f"{self._path.name}*"):
            file.unlink()


def _row(kept: KeptTrace, encoded: bytes) -> dict[str, object]:
    ids = {"trace_id": kept.trace_id, "root_id": kept.root_id}
    return ids | {"at": time.time(), "checksum": checksum(encoded), "trace": encoded}
