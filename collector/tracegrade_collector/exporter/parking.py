"""What the backend refused for good. It has a file of its own, so that `resend` works beside a running collector."""

import asyncio
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from tracegrade.otlp.signals import Signal
from tracegrade.sqlite import open_store

FORMAT = 1
_SCHEMA = """CREATE TABLE IF NOT EXISTS parked (
    id INTEGER PRIMARY KEY AUTOINCREMENT, signal TEXT NOT NULL, at REAL NOT NULL, cause TEXT NOT NULL,
    payload BLOB NOT NULL
)"""


class ParkingLot(Protocol):
    """Where a collector parks."""

    size: int

    def measure(self) -> None: ...
    async def park(self, signal: Signal, payload: bytes, cause: str) -> None: ...


class Parked(Protocol):
    """The same place, as `resend` sees it."""

    def entries(self) -> Iterator[tuple[int, Signal, bytes, str]]: ...
    def remove(self, number: int) -> None: ...


class Parking:
    def __init__(self, data_dir: Path) -> None:
        self._db = open_store(data_dir / "parked.db", _SCHEMA, FORMAT)
        self._db.execute("PRAGMA synchronous = FULL")
        self._turn = asyncio.Lock()
        self._version = None
        self.size = 0
        self.measure()

    def measure(self) -> None:
        """Notice what `resend` has removed."""
        if not self._turn.locked() and (version := self._db.execute("PRAGMA data_version").fetchone()) != self._version:
            self._version = version
            [(self.size,)] = self._db.execute("SELECT ifnull(sum(length(payload)), 0) FROM parked")

    async def park(self, signal: Signal, payload: bytes, cause: str) -> None:
        """Return once it is on disk. Until then the journal keeps it, so a full disk only means waiting."""
        row = str(signal), time.time(), cause, payload
        async with self._turn:
            while True:
                try:
                    await asyncio.to_thread(self._db.execute, "INSERT INTO parked VALUES (NULL, ?, ?, ?, ?)", row)
                    break
                except sqlite3.Error:
                    await asyncio.sleep(1)
            self.size += len(payload)

    def entries(self) -> Iterator[tuple[int, Signal, bytes, str]]:
        for (number,) in self._db.execute("SELECT id FROM parked ORDER BY id").fetchall():
            for signal, payload, cause in self._db.execute(
                "SELECT signal, payload, cause FROM parked WHERE id = ?", [number]
            ).fetchall():
                yield number, Signal(signal), payload, cause

    def remove(self, number: int) -> None:
        self._db.execute("DELETE FROM parked WHERE id = ?", [number])
