"""What the backend refused for good. It has a file of its own, so that `resend` works beside a running collector."""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from tracegrade.otlp.signals import Signal
from tracegrade.otlp.validation import check
from tracegrade_collector.store import until_taken
from tracegrade_collector.store.disk.data_dir import Quarantine, exclusive
from tracegrade_collector.store.disk.database import Database
from tracegrade_collector.store.disk.file import Damaged, Layout, StoreFile, checksum
from tracegrade_collector.telemetry.logs import log
from tracegrade_collector.telemetry.metrics import Metrics

FORMAT = 2
_SCHEMA = """CREATE TABLE IF NOT EXISTS parked (
    id INTEGER PRIMARY KEY AUTOINCREMENT, signal TEXT NOT NULL, at REAL NOT NULL, cause TEXT NOT NULL,
    payload BLOB NOT NULL, checksum INTEGER
)"""
_LAYOUT = Layout("parked", FORMAT, _SCHEMA, "parked", upgrades={1: "ALTER TABLE parked ADD checksum INTEGER"})


class Parking(Protocol):
    """Where a collector parks what the backend refuses."""

    size: int

    async def park(self, signal: Signal, payload: bytes, status: str) -> None:
        """Return once it is durable. Until then the journal keeps it, so a full disk only means waiting."""

    async def measure(self) -> None:
        """Bring `size` up to date with what `resend` has removed."""

    async def close(self) -> None: ...


class Parked(NamedTuple):
    """One parked item, as `resend` sees it."""

    signal: Signal
    payload: bytes
    status: str  # what it was parked for
    remove: Callable[[], object]


class DiskParking:
    """The collector's side of `parked.db`."""

    def __init__(self, data_dir: Path, metrics: Metrics) -> None:
        self._db = Database(StoreFile(data_dir / "parked.db", _LAYOUT, metrics))
        self._db.open_now()
        self._version: object = None
        self.size = 0
        self._measure(self._db.connection)

    async def measure(self) -> None:
        with contextlib.suppress(sqlite3.Error):  # which the database has logged
            await self._db.read(self._measure)

    def _measure(self, db: sqlite3.Connection) -> None:
        if (version := (db, db.execute("PRAGMA data_version").fetchone())) != self._version:
            [(self.size,)] = db.execute("SELECT ifnull(sum(length(payload)), 0) FROM parked")
            self._version = version

    async def park(self, signal: Signal, payload: bytes, status: str) -> None:
        row = str(signal), time.time(), status, payload, checksum(payload)
        insert = "INSERT INTO parked VALUES (NULL, ?, ?, ?, ?, ?)"
        await until_taken(lambda: self._db.write(lambda db: db.execute(insert, row)))
        self.size += len(payload)

    async def close(self) -> None:
        await self._db.close()


def parked_on_disk(data_dir: Path) -> Iterator[Parked]:
    """What is damaged is set aside, and the rest can be sent."""
    file = StoreFile(data_dir / "parked.db", _LAYOUT, Metrics())
    if not file.path.exists():
        return
    try:
        db = file.open_unless_damaged()
    except Damaged as damage:
        with exclusive(data_dir, f"{file.path} is damaged ({damage}). Restart the collector, which repairs it."):
            db = file.rebuild(str(damage))
    db.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
    query = "SELECT signal, CAST(payload AS BLOB), cause, checksum FROM parked WHERE id = ?"
    for (number,) in db.execute("SELECT id FROM parked ORDER BY id").fetchall():
        remove = partial(db.execute, "DELETE FROM parked WHERE id = ?", [number])
        for signal, payload, status, stored_checksum in db.execute(query, [number]).fetchall():
            if _is_intact(signal, payload, stored_checksum):
                yield Parked(Signal(signal), payload, status, remove)
            else:
                place = Quarantine(data_dir).keep(f"parked-{number}", payload)
                log.warning("A parked item is damaged. It is set aside as %s.", place)
                remove()


def _is_intact(signal: str, payload: bytes, stored_checksum: int | None) -> bool:
    if signal not in tuple(Signal):
        return False
    if stored_checksum is not None:
        return stored_checksum == checksum(payload)
    try:  # version 1 had no checksums
        return not check(Signal(signal), payload).rejected
    except ValueError:
        return False
