"""A table of values that expire in the order they were put. Each write commits with the journal's marks."""

from collections.abc import Iterable

from tracegrade_collector.journal.database import Database, Uptime


class Shelf:
    def __init__(self, database: Database, table: str, seconds: float, max_bytes: float) -> None:
        self._db, self._table, self._seconds, self._max_bytes = database, table, seconds, max_bytes
        last = database.connection.execute(
            f"SELECT id + length(value), at FROM {table} ORDER BY id DESC LIMIT 1"
        ).fetchone()
        # An id is the count of bytes put before it, so the oldest beyond the cap are one range of ids.
        self._next: int = last[0] if last else 1
        self._now = Uptime(last and last[1])
        self._stocked_until = self._now() + seconds if last else None

    def stored(self) -> list[tuple[int, bytes]]:
        """What an earlier run left. Call it at start-up only."""
        return self._db.connection.execute(f"SELECT id, value FROM {self._table} ORDER BY id").fetchall()

    def put(self, value: bytes) -> int:
        row = self._next, self._now(), value
        self._next += len(value) or 1
        self._stocked_until = row[1] + self._seconds
        self._db.later(lambda db: db.execute(f"INSERT INTO {self._table} VALUES (?, ?, ?)", row))
        return row[0]

    async def get(self, number: int) -> bytes | None:
        query = f"SELECT value FROM {self._table} WHERE id = ?"
        row = await self._db.read(lambda db: db.execute(query, [number]).fetchone())
        return row[0] if row else None

    def remove(self, numbers: Iterable[int]) -> None:
        rows = [(number,) for number in numbers]
        self._db.later(lambda db: db.executemany(f"DELETE FROM {self._table} WHERE id = ?", rows))

    def expire(self) -> None:
        if self._stocked_until is None:
            return
        if self._now() > self._stocked_until:
            self._stocked_until = None
        oldest_kept = f"SELECT id FROM {self._table} WHERE at >= ? AND id >= ? ORDER BY id LIMIT 1"
        limits = self._now() - self._seconds, int(self._next - self._max_bytes), self._next
        self._db.later(
            lambda db: db.execute(f"DELETE FROM {self._table} WHERE id < ifnull(({oldest_kept}), ?)", limits)
        )
