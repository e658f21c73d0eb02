"""Open sessions on disk. Nothing about a session is in memory until it is scored."""

import sqlite3
import time
from pathlib import Path
from typing import NamedTuple

from tracegrade.sqlite import open_store
from tracegrade_collector.journal.database import Database, Uptime
from tracegrade_collector.sessions.turn import Turn

FORMAT = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS sessions (
    key BLOB PRIMARY KEY,
    version INTEGER NOT NULL,  -- counts its changes
    due INTEGER NOT NULL,      -- it has changed since it was scored
    seen REAL NOT NULL,        -- its last turn, on a clock that stops with the collector
    touched REAL NOT NULL      -- the same, on the wall clock
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS due_sessions ON sessions (seen) WHERE due;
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


class SessionStore:
    def __init__(self, data_dir: Path) -> None:
        connection = open_store(data_dir / "sessions.db", _SCHEMA, FORMAT)
        connection.execute("PRAGMA foreign_keys = ON")
        self._now = Uptime(connection.execute("SELECT max(seen) FROM sessions WHERE due").fetchone()[0])
        self.in_use = connection.execute("SELECT 1 FROM sessions LIMIT 1").fetchone() is not None
        self._db = Database(connection, cache_mb=8)

    async def add(self, turn: Turn, encoded: bytes) -> None:
        """Return once the turn is on disk. One that is there already changes nothing."""
        key = turn.session_key
        self.in_use = True

        def write(db: sqlite3.Connection) -> None:
            same = "SELECT 1 FROM turns WHERE session = ? AND trace_id = ? AND length(turn) >= ?"
            if not db.execute(same, (key, turn.trace_id, len(encoded))).fetchone():
                db.execute(
                    """INSERT INTO sessions VALUES (?1, 1, 1, ?2, ?3) ON CONFLICT (key)
                       DO UPDATE SET version = version + 1, due = 1, seen = ?2, touched = ?3""",
                    (key, self._now(), time.time()),
                )
                db.execute(
                    "REPLACE INTO turns VALUES (?, ?, ?, ?)", (key, turn.trace_id, min(turn.start, 2**63 - 1), encoded)
                )

        await self._db.write(write)

    async def idle(self, seconds: float, limit: int) -> list[Idle]:
        query = """SELECT key, version, (SELECT sum(length(turn)) FROM turns WHERE session = key) FROM sessions
                   WHERE due AND seen <= ? ORDER BY seen LIMIT ?"""
        return await self._db.read(lambda db: [Idle(*row) for row in db.execute(query, (self._now() - seconds, limit))])

    async def turns(self, key: bytes, limit: int = -1) -> list[bytes]:
        """The last `limit` turns, oldest first."""
        query = """SELECT turn FROM turns WHERE rowid IN (
                       SELECT rowid FROM turns WHERE session = ? ORDER BY start DESC, trace_id DESC LIMIT ?
                   ) ORDER BY start, trace_id"""
        return await self._db.read(lambda db: [turn for (turn,) in db.execute(query, (key, limit))])

    async def scored(self, session: Idle) -> None:
        """Unless it has resumed meanwhile."""
        await self._db.write(
            lambda db: db.execute("UPDATE sessions SET due = 0 WHERE key = ? AND version = ?", session[:2])
        )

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
