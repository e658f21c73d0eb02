"""Open sessions on disk. Nothing about a session is in memory until it is scored.

A session that loses a turn gives up the others too, and stays as a small row with its `Loss` until it expires.
That row is what keeps its later turns from being scored as a session of their own.
"""

import sqlite3
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from tracegrade_collector.store.disk.database import MAX_UPTIME, Database, Step, Uptime
from tracegrade_collector.store.disk.file import StoreFile, checksum
from tracegrade_collector.store.formats import DECODER, MAX_BYTES, Loss, Turn
from tracegrade_collector.store.sessions.schema import LAYOUT
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

_EXPIRE_AT_ONCE, _EVICT_AT_ONCE, _IDLE_AT_ONCE = 2000, 200, 256
# A giant takes this share of the cap, and is this many times the size of the session that would go in its place.
_GIANT_SHARE, _GIANT_FACTOR = 1 / 20, 8
_LOSSES = {loss.value: loss for loss in Loss}


class Idle(NamedTuple):
    """A session that is owed a score."""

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


class Stored(NamedTuple):
    """A session's turns, oldest first. With a `loss`, at most a stand-in for the last."""

    turns: list[Turn]
    loss: Loss | None


class SessionFile:
    """The file of sessions. Its coroutines raise `sqlite3.Error` while it cannot be opened, repaired or written."""

    def __init__(self, path: Path, max_bytes: float, metrics: Metrics) -> None:
        file = StoreFile(path, LAYOUT, metrics)
        file.refuse_newer()
        self._max_bytes, self._metrics = max_bytes, metrics
        self.now = Uptime(None)
        self.wall = Uptime(time.time())  # it counts downtime, but no step of the system's clock while we run
        self.in_use = True  # until the file shows otherwise
        self.reminded_at = 0  # the `builds` at which it was last told which sessions it should have
        self.db = Database(file, cache_mb=8, on_open=self._opened)

    def _opened(self, db: sqlite3.Connection) -> None:
        db.execute("PRAGMA foreign_keys = ON")
        [(seen,)] = db.execute(f"SELECT max(seen) FROM sessions WHERE due AND seen < {MAX_UPTIME}")
        self.now.set(max(self.now(), seen or 0))
        self.in_use = db.execute("SELECT 1 FROM sessions LIMIT 1").fetchone() is not None

    @property
    def builds(self) -> int:
        return self.db.file.builds

    @property
    def may_have_forgotten(self) -> bool:
        return self.builds != self.reminded_at

    async def add(self, turn: Turn, encoded: bytes, arrival: Arrival | None = None) -> bool:
        """Return once the turn is on disk. One that is there already changes nothing.

        False if the file `may_have_forgotten`, since the turn would then start its session afresh.
        """
        key = turn.session_key

        def write(db: sqlite3.Connection) -> list[Loss] | None:
            if self.may_have_forgotten:
                return None
            same = "SELECT length(turn) FROM turns WHERE session = ? AND trace_id = ?"
            [known] = db.execute(same, (key, turn.trace_id)).fetchone() or [0]
            if known >= len(encoded):
                return []
            [(size, loss)] = db.execute(
                """INSERT INTO sessions VALUES (?1, ifnull(?4, 1), 1, ?5, ?6, ?3, ifnull(?4, -1), ?2, NULL)
                   ON CONFLICT (key) DO UPDATE SET version = ifnull(?4, version + 1), due = 1, seen = ?5, touched = ?6,
                       part = ?3, first = iif(first < 0, ifnull(?4, -1), first), size = iif(loss IS NULL, size + ?2, 0)
                   RETURNING size, loss""",
                (key, len(encoded) - known, *(arrival or (0, None, self.now(), self.wall()))),
            )
            _put(db, key, turn, encoded)
            if loss or turn.loss or size > MAX_BYTES:
                return _lose(db, key, turn.loss or Loss.TOO_LARGE)
            return self._evict(db)

        return await self._write(write)

    async def lose(self, sessions: Mapping[bytes, Loss], *, only_unknown: bool = False) -> None:
        """These sessions lack a turn. With `only_unknown`, those that are stored do not."""

        def write(db: sqlite3.Connection) -> list[Loss]:
            losses = []
            for key, loss in sessions.items():
                insert = "INSERT OR IGNORE INTO sessions VALUES (?, 1, 0, 0, ?, 0, -1, 0, NULL)"
                if db.execute(insert, (key, self.wall())).rowcount or not only_unknown:
                    losses += _lose(db, key, loss)
            return losses

        await self._write(write)

    async def idle(self, times: list[tuple[int, float, float]]) -> list[Idle]:
        """`times` has, for each partition, the latest that a last turn may be on its clock and on the wall clock."""
        query = f"""SELECT key, version, CAST(size AS INTEGER), part FROM sessions
                    WHERE due AND part = ? AND seen <= ? AND touched <= ? ORDER BY seen LIMIT {_IDLE_AT_ONCE}"""
        return await self.db.read(lambda db: [Idle(*row) for at in times for row in db.execute(query, at)])

    async def first_record(self, partition: int) -> int | None:
        query = "SELECT min(first) FROM sessions WHERE part = ? AND first >= 0"
        first: int | None = await self.db.read(lambda db: db.execute(query, [partition]).fetchone()[0])
        return first

    def clear(self, partition: int) -> None:
        self.db.later(lambda db: db.execute("DELETE FROM sessions WHERE part = ? AND first >= 0", [partition]))

    async def load(self, key: bytes) -> Stored:
        """A session that turns out to be damaged is lost from here on."""
        if (stored := await self.db.read(partial(_load, key))) is None:
            self.db.file.note_damaged_row("turns")
            await self.lose({key: Loss.DAMAGED})
            stored = await self.db.read(partial(_load, key))
        return stored or Stored([], Loss.DAMAGED)

    async def scored(self, key: bytes, version: int, brought_back: bytes | None = None) -> None:
        """Unless it has resumed meanwhile. `brought_back` is the trace id of a dropped turn that the score sent."""

        def write(db: sqlite3.Connection) -> None:
            db.execute("UPDATE sessions SET due = 0 WHERE key = ? AND version = ?", (key, version))
            reported = "SELECT key FROM sessions WHERE key = ? AND NOT due AND loss IS NOT NULL"
            db.execute(f"DELETE FROM turns WHERE session IN ({reported})", [key])
            query = "SELECT turn, checksum FROM turns WHERE session = ? AND trace_id = ?"
            row = db.execute(query, (key, brought_back)).fetchone() if brought_back else None
            if row and (turn := _decoded(key, *row)):
                turn.kept = True
                _put(db, key, turn, msgspec.msgpack.encode(turn))

        await self.db.write(write)

    async def expire(self, before: float) -> None:
        """Forget the sessions whose last turn came before this time, unless they are owed a score."""
        oldest = f"SELECT key FROM sessions WHERE NOT due AND touched < ? ORDER BY touched LIMIT {_EXPIRE_AT_ONCE}"
        query = f"DELETE FROM sessions WHERE key IN ({oldest})"
        await self.db.write(lambda db: db.execute(query, [before]))

    async def fit(self) -> None:
        """Evict some of the excess that a lower cap has left."""
        await self._write(self._evict)

    def _evict(self, db: sqlite3.Connection) -> list[Loss]:
        whole = "SELECT key, CAST(size AS INTEGER) FROM sessions WHERE loss IS NULL"
        losses: list[Loss] = []
        for _ in range(_EVICT_AT_ONCE):
            if not db.execute("SELECT 1 FROM total WHERE size > ?", [self._max_bytes]).fetchone():
                break
            if not (idlest := db.execute(f"{whole} ORDER BY touched LIMIT 1").fetchone()):
                break
            largest = db.execute(f"{whole} AND size > 16384 ORDER BY size DESC LIMIT 1").fetchone() or idlest
            is_giant = largest[1] > max(self._max_bytes * _GIANT_SHARE, idlest[1] * _GIANT_FACTOR)
            losses += _lose(db, largest[0] if is_giant else idlest[0], Loss.EVICTED)
        return losses

    async def _write(self, step: Step[list[Loss] | None]) -> bool:
        """Count the losses that the step gives. False if it gives None."""
        losses = await self.db.write(step)
        self.in_use = True
        for loss in losses or ():
            self._metrics.sessions_lost[loss,] += 1
            warn_rarely(("session lost", loss), "Sessions will be skipped: %s.", loss.skip.reason)
        return losses is not None


def _put(db: sqlite3.Connection, key: bytes, turn: Turn, encoded: bytes) -> None:
    row = key, turn.trace_id, min(turn.start, 2**63 - 1), encoded, checksum(encoded, key)
    db.execute("REPLACE INTO turns VALUES (?, ?, ?, ?, ?)", row)


def _decoded(key: bytes, encoded: bytes, stored_checksum: int | None) -> Turn | None:
    """None if it is damaged."""
    try:
        return DECODER.decode(encoded) if stored_checksum in (None, checksum(encoded, key)) else None
    except (ValueError, TypeError, msgspec.DecodeError):
        return None


def _load(key: bytes, db: sqlite3.Connection) -> Stored | None:
    """None if a turn of a whole session is damaged or has vanished."""
    size, loss = db.execute("SELECT size, loss FROM sessions WHERE key = ?", [key]).fetchone() or (0, None)
    rows = db.execute("SELECT turn, checksum FROM turns WHERE session = ? ORDER BY start, trace_id", [key]).fetchall()
    turns = [turn for row in rows if (turn := _decoded(key, *row))]
    if loss is not None:
        return Stored(turns[-1:], _LOSSES.get(loss, Loss.DAMAGED))
    is_whole = len(turns) == len(rows) and sum(len(encoded) for encoded, _ in rows) == size
    return Stored(turns, None) if is_whole else None


def _lose(db: sqlite3.Connection, key: bytes, loss: Loss) -> list[Loss]:
    """Let go of a session's turns. Gives the loss, unless the session had one already."""
    first_loss = db.execute("UPDATE sessions SET loss = ?, size = 0 WHERE key = ? AND loss IS NULL", (str(loss), key))
    losses = [loss] if first_loss.rowcount else []
    # A session that is due is owed a skip, which goes under its last turn that can still be read.
    owed = "SELECT turns.rowid FROM turns JOIN sessions ON key = session WHERE session = ? AND due"
    last = None
    for (rowid,) in db.execute(f"{owed} ORDER BY start DESC, trace_id DESC", [key]).fetchall():
        if last := _decoded(key, *db.execute("SELECT turn, checksum FROM turns WHERE rowid = ?", [rowid]).fetchone()):
            break
    db.execute("DELETE FROM turns WHERE session = ?", [key])
    if last:
        stand_in = last if last.loss else last.stand_in(loss)
        _put(db, key, stand_in, msgspec.msgpack.encode(stand_in))
    return losses
