"""Verdicts on disk.

The file answers an identical call, such as a replay after a crash. It holds hashes of prompts and the models' replies,
never a prompt, and trouble with it costs only the saving.
"""

import logging
import sqlite3
import time
from pathlib import Path

from tracegrade.errors import ConfigError
from tracegrade.paths import make_private
from tracegrade.sqlite import open_store

log = logging.getLogger("tracegrade.judges")

FILE = "judge-cache.db"
MAX_BYTES = 128 * 2**20
PRUNE_AFTER_BYTES = 2**20
PRUNE_AFTER_SECONDS = 600
_SCHEMA = """
CREATE TABLE IF NOT EXISTS verdicts (key BLOB NOT NULL UNIQUE, stored REAL NOT NULL, verdict BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS by_age ON verdicts (stored)
"""


class VerdictCache:
    """The verdicts of the last `days`, by a hash of the whole request."""

    def __init__(self, data: Path, days: float) -> None:
        self._path = data / FILE
        self._seconds = days * 86_400
        self._db: sqlite3.Connection | None = None
        self._open_at = self._prune_at = 0.0
        self._written = 0
        self._warned = False

    def get(self, key: bytes) -> bytes | None:
        rows = self._execute("SELECT verdict FROM verdicts WHERE key = ? AND stored > ?", key, self._oldest())
        return rows[0][0] if rows else None

    def put(self, key: bytes, verdict: bytes) -> None:
        self._execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?)", key, time.time(), verdict)
        self._written += len(verdict) + 100

    def _oldest(self) -> float:
        return time.time() - self._seconds

    def _execute(self, statement: str, *arguments: object) -> list[tuple[bytes]]:
        now = time.monotonic()
        if not self._seconds or now < self._open_at:
            return []
        try:
            if self._db is None:
                make_private(self._path.parent)
                self._db = open_store(self._path, _SCHEMA, version=1)
                # Enough to survive a killed process. Every judge call waits while this one does.
                self._db.executescript("PRAGMA synchronous = NORMAL; PRAGMA busy_timeout = 2000")
            if now > self._prune_at or self._written > PRUNE_AFTER_BYTES:
                self._prune_at, self._written = now + PRUNE_AFTER_SECONDS, 0
                self._prune(self._db)
            return self._db.execute(statement, arguments).fetchall()
        except (sqlite3.Error, ConfigError) as error:
            self._open_at = now + 1
            if not self._warned:
                self._warned = True
                log.warning("Judging without the cache in %s, so repeated calls cost again: %s", self._path, error)
            return []

    def _prune(self, db: sqlite3.Connection) -> None:
        db.execute("DELETE FROM verdicts WHERE stored <= ?", (self._oldest(),))
        used = "SELECT (page_count - freelist_count) * page_size FROM "
        used += "pragma_page_count, pragma_freelist_count, pragma_page_size"
        oldest = "DELETE FROM verdicts WHERE rowid IN (SELECT rowid FROM verdicts ORDER BY stored LIMIT 100)"
        while db.execute(used).fetchone()[0] > MAX_BYTES and db.execute(oldest).rowcount:
            pass
