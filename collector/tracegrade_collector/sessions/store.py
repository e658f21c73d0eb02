"""Open sessions on disk. Nothing about a session is in memory until it is scored."""

import math
import sqlite3
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from tracegrade.sqlite import open_store
from tracegrade_collector.journal.database import Database, Uptime
from tracegrade_collector.sessions.turn import Turn

FORMAT = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS sessions (
    key BLOB PRIMARY KEY,
    version INTEGER NOT NULL,  -- names its last change
    due INTEGER NOT NULL,      -- it has changed since it was scored
    seen REAL NOT NULL,        -- its last turn, on a clock that stops with the collector
    touched REAL NOT NULL,     -- the same, on the wall clock
    part INTEGER NOT NULL,     -- its partition of a shared journal
    first INTEGER NOT NULL     -- and its first record there
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS due_sessions ON sessions (part, seen) WHERE due;
CREATE INDEX IF NOT EXISTS shared_sessions ON sessions (part, first) WHERE first >= 0;
CREATE INDEX IF NOT EXISTS old_sessions ON sessions (touched);
CREATE TABLE IF NOT EXISTS turns (
    session BLOB NOT NULL REFERENCES sessions ON DELETE CASCADE, trace_id BLOB NOT NULL, start INTEGER NOT NULL,
    turn BLOB NOT NULL, UNIQUE (session, trace_id)
)
"""
_EXPIRE_AT_ONCE = 2000


class Idle(NamedTuple):
    key: bytes
    version: int
    size: int
    partition: int


class Arrival(NamedTuple):
    """Where and when a turn came in a shared journal."""

    partition: int
    record: int
    clock: float
    wall: float


class SessionStore:
    def __init__(self, path: Path) -> None:
        connection = open_store(path, _SCHEMA, FORMAT)
        connection.execute("PRAGMA foreign_keys = ON")
        self._now = Uptime(connection.execute("SELECT max(seen) FROM sessions WHERE due").fetchone()[0])
        self.in_use = connection.execute("SELECT 1 FROM sessions LIMIT 1").fetchone() is not None
        self._db = Database(connection, cache_mb=8)

    async def add(self, turn: Turn, encoded: bytes, arrival: Arrival | None = None) -> None:
        """Return once the turn is on disk. One that is there already changes nothing."""
        key = turn.session_key
        self.in_use = True

        def write(db: sqlite3.Connection) -> None:
            same = "SELECT 1 FROM turns WHERE session = ? AND trace_id = ? AND length(turn) >= ?"
            if not db.execute(same, (key, turn.trace_id, len(encoded))).fetchone():
                db.execute(
                    """INSERT INTO sessions VALUES (?1, ifnull(?3, 1), 1, ?4, ?5, ?2, ifnull(?3, -1)) ON CONFLICT (key)
                       DO UPDATE SET version = ifnull(?3, version + 1), due = 1, seen = ?4, touched = ?5""",
                    (key, *(arrival or (0, None, self._now(), time.time()))),
                )
                db.execute(
                    "REPLACE INTO turns VALUES (?, ?, ?, ?)", (key, turn.trace_id, min(turn.start, 2**63 - 1), encoded)
                )

        await self._db.write(write)

    async def idle(self, seconds: float, limit: int) -> list[Idle]:
        return await self.idle_since([(0, self._now() - seconds, math.inf)], limit)

    async def idle_since(self, times: list[tuple[int, float, float]], limit: int) -> list[Idle]:
        """`times` has, for each partition, the latest that a last turn may be on its clock and on the wall clock."""
        query = """SELECT key, version, (SELECT sum(length(turn)) FROM turns WHERE session = key), part FROM sessions
                   WHERE due AND part = ? AND seen <= ? AND touched <= ? ORDER BY seen LIMIT ?"""
        return await self._db.read(lambda db: [Idle(*row) for at in times for row in db.execute(query, (*at, limit))])

    async def first_record(self, partition: int) -> int | None:
        query = "SELECT min(first) FROM sessions WHERE part = ? AND first >= 0"
        first: int | None = await self._db.read(lambda db: db.execute(query, [partition]).fetchone()[0])
        return first

    async def clear(self, partition: int) -> None:
        await self._db.write(lambda db: db.execute("DELETE FROM sessions WHERE part = ? AND first >= 0", [partition]))

    async def turns(self, key: bytes, limit: int = -1) -> list[bytes]:
        """The last `limit` turns, oldest first."""
        query = """SELECT turn FROM turns WHERE rowid IN (
                       SELECT rowid FROM turns WHERE session = ? ORDER BY start DESC, trace_id DESC LIMIT ?
                   ) ORDER BY start, trace_id"""
        return await self._db.read(lambda db: [turn for (turn,) in db.execute(query, (key, limit))])

    async def scored(self, key: bytes, version: int, brought_back: bytes | None = None) -> None:
        """Unless it has resumed meanwhile. `brought_back` is the trace id of a dropped turn that the score sent."""

        def write(db: sqlite3.Connection) -> None:
            db.execute("UPDATE sessions SET due = 0 WHERE key = ? AND version = ?", (key, version))
            query = "SELECT rowid, turn FROM turns WHERE session = ? AND trace_id = ?"
            if brought_back and (row := db.execute(query, (key, brought_back)).fetchone()):
                turn = msgspec.structs.replace(msgspec.msgpack.decode(row[1], type=Turn), kept=True)
                db.execute("UPDATE turns SET turn = ? WHERE rowid = ?", (msgspec.msgpack.encode(turn), row[0]))

        await self._db.write(write)

    def expire(self, seconds: float, max_bytes: float) -> None:
        def write(db: sqlite3.Connection) -> None:
            pages, free, size = (
                db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
            )
            # A session that is owed a score outlives its time, but not the cap.
            which = "1" if (pages - free) * size > max_bytes else f"NOT due AND touched < {time.time() - seconds}"
            oldest = f"SELECT key FROM sessions WHERE {which} ORDER BY touched LIMIT {_EXPIRE_AT_ONCE}"
            db.execute(f"DELETE FROM sessions WHERE key IN ({oldest})")

        self._db.later(write)

    async def close(self) -> None:
        await self._db.close()
