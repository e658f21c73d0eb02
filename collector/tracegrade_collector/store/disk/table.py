"""A table of values that expire in the order they were put. Each write commits with the journal's marks."""

import sqlite3
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec

from tracegrade_collector.store.disk.database import Database, Uptime
from tracegrade_collector.store.disk.file import checksum

T = TypeVar("T")
_ROWS_AT_ONCE = 1024


class ExpiringTable(Generic[T]):
    """Values under a cap on age and size. One that is damaged is counted, and then treated as if it had expired."""

    def __init__(self, database: Database, table: str, kind: type[T], seconds: float, max_bytes: float) -> None:
        self._db, self._table, self._seconds, self._max_bytes = database, table, seconds, max_bytes
        self._decoder = msgspec.msgpack.Decoder(kind)
        self._select = f"SELECT id, value, checksum FROM {table}"
        last = database.connection.execute(
            f"SELECT id + length(value), at FROM {table} ORDER BY id DESC LIMIT 1"
        ).fetchone()
        # An id is the count of bytes put before it, so the oldest beyond the cap are one range of ids.
        self._next: int = last[0] if last else 1
        self._now = Uptime(last and last[1])
        self._last_expiry = self._now() + seconds if last else None

    def stored(self) -> list[tuple[int, T]]:
        """What an earlier run left. Call it at start-up only."""
        return list(self._intact(self._db.connection.execute(f"{self._select} ORDER BY id")))

    def put(self, value: T) -> int:
        encoded = msgspec.msgpack.encode(value)
        row = self._next, self._now(), encoded, checksum(encoded)
        self._next += len(encoded)
        self._last_expiry = row[1] + self._seconds
        self._db.later(lambda db: db.execute(f"REPLACE INTO {self._table} VALUES (?, ?, ?, ?)", row))
        return row[0]

    async def get(self, number: int) -> T | None:
        """None if it has expired, or cannot be read."""
        try:
            rows = await self._db.read(lambda db: db.execute(f"{self._select} WHERE id = ?", [number]).fetchall())
        except sqlite3.Error:  # which the database has logged
            return None
        return next((value for _, value in self._intact(rows)), None)

    async def pages(self) -> AsyncIterator[list[tuple[int, T]]]:
        """Every value, a few at a time. Raises `sqlite3.Error`."""
        last = 0
        while rows := await self._db.read(partial(self._rows_after, last)):
            last = rows[-1][0]
            yield list(self._intact(rows))

    def _rows_after(self, number: int, db: sqlite3.Connection) -> list[Any]:
        return db.execute(f"{self._select} WHERE id > ? ORDER BY id LIMIT {_ROWS_AT_ONCE}", [number]).fetchall()

    def clear(self) -> None:
        self._db.later(lambda db: db.execute(f"DELETE FROM {self._table}"))

    def remove(self, numbers: Iterable[int]) -> None:
        rows = [(number,) for number in numbers]
        self._db.later(lambda db: db.executemany(f"DELETE FROM {self._table} WHERE id = ?", rows))

    def expire(self, *, by_age: bool = True) -> None:
        if self._last_expiry is None:
            return
        now = self._now()
        if by_age and now > self._last_expiry:
            self._last_expiry = None
        oldest_kept = f"SELECT id FROM {self._table} WHERE at BETWEEN ? AND ? AND id >= ? ORDER BY id LIMIT 1"
        limits = now - self._seconds if by_age else 0, now, int(self._next - self._max_bytes), self._next
        self._db.later(
            lambda db: db.execute(f"DELETE FROM {self._table} WHERE id < ifnull(({oldest_kept}), ?)", limits)
        )

    def _intact(self, rows: Iterable[Any]) -> Iterator[tuple[int, T]]:
        for number, encoded, stored_checksum in rows:
            try:
                if stored_checksum not in (None, checksum(encoded)):
                    raise ValueError("wrong checksum")
                yield number, self._decoder.decode(encoded)
            except (ValueError, TypeError, msgspec.DecodeError):
                self._db.file.note_damaged_row(self._table)
                self.remove([number])
