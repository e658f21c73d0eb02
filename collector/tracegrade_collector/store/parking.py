"""What the backend refused for good. It has a file of its own, so that `resend` works beside a running collector."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from tracegrade.errors import ConfigError
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.validation import check
from tracegrade.text import encodable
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

    async def park(self, signal: Signal, payload: bytes, cause: str) -> None:
        """Return once it is durable. Until then the journal keeps it, so a full disk only means waiting."""

    async def measure(self) -> None:
        """Bring `size` up to date with what `resend` has removed."""

    async def close(self) -> None: ...


class Parked(Protocol):
    """The same place, as `resend` sees it."""

    def entries(self) -> Iterator[tuple[int, Signal, bytes, str]]: ...
    def remove(self, number: int) -> None: ...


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

    async def park(self, signal: Signal, payload: bytes, cause: str) -> None:
        row = str(signal), time.time(), encodable(cause), payload, checksum(payload)
        insert = "INSERT INTO parked VALUES (NULL, ?, ?, ?, ?, ?)"
        await until_taken(lambda: self._db.write(lambda db: db.execute(insert, row)))
        self.size += len(payload)

    async def close(self) -> None:
        await self._db.close()


class ParkedOnDisk:
    """`resend`'s side of it. What is damaged is set aside, and the rest can be sent."""

    def __init__(self, data_dir: Path) -> None:
        self._quarantine = Quarantine(data_dir)
        file = StoreFile(data_dir / "parked.db", _LAYOUT, Metrics())
        try:
            self._db = file.open_unless_damaged()
        except Damaged as damage:
            with contextlib.ExitStack() as locked:
                try:
                    locked.enter_context(exclusive(data_dir))
                except ConfigError:
                    message = f"{file.path} is damaged ({damage}). Restart the collector, which repairs it."
                    raise ConfigError(message) from None
                self._db = file.rebuild(str(damage))
        self._db.execute("PRAGMA synchronous = FULL")

    def entries(self) -> Iterator[tuple[int, Signal, bytes, str]]:
        query = "SELECT signal, CAST(payload AS BLOB), cause, checksum FROM parked WHERE id = ?"
        for (number,) in self._db.execute("SELECT id FROM parked ORDER BY id").fetchall():
            for signal, payload, cause, stored_checksum in self._db.execute(query, [number]).fetchall():
                if _is_intact(signal, payload, stored_checksum):
                    yield number, Signal(signal), payload, cause
                else:
                    place = self._quarantine.keep(f"parked-{number}", payload)
                    log.warning("A parked item is damaged. It is set aside as %s.", place)
                    self.remove(number)

    def remove(self, number: int) -> None:
        self._db.execute("DELETE FROM parked WHERE id = ?", [number])


def _is_intact(signal: str, payload: bytes, stored_checksum: int | None) -> bool:
    if signal not in tuple(Signal):
        return False
    if stored_checksum is not None:
        return stored_checksum == checksum(payload)
    try:  # version 1 had no checksums
        return not check(Signal(signal), payload).rejected
    except ValueError:
        return False
