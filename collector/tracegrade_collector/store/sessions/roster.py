"""What the session store cannot be trusted to remember, since it is about the store's own failures.

It is kept with the journal, and holds only sessions' keys.
"""

import asyncio
from collections.abc import Iterable

from tracegrade_collector.store.disk.database import Database
from tracegrade_collector.store.disk.table import Shelf
from tracegrade_collector.store.formats import Loss
from tracegrade_collector.store.sessions.file import SessionStore

_MAX_BYTES = 64 * 2**20  # of each shelf: some three million keys


class Roster:
    def __init__(self, database: Database, seconds: float) -> None:
        """`seconds` is how long a session may resume."""
        self._stored = Shelf(database, "stored_turns", list[bytes], seconds, _MAX_BYTES)
        self._lost = Shelf(database, "lost_turns", tuple[Loss, list[bytes]], seconds, _MAX_BYTES)
        self._recent: set[bytes] = set()
        self._noted, self._told = 1, 0  # counts of losses; an earlier run may have left some
        self._telling = asyncio.Lock()

    def note_stored(self, key: bytes) -> None:
        self._recent.add(key)

    def note_lost(self, keys: Iterable[bytes], loss: Loss) -> None:
        """A turn of each of these sessions will never reach the store."""
        self._lost.put((loss, list(keys)))
        self._noted += 1

    def save(self) -> None:
        if self._recent:
            self._stored.put(list(self._recent))
            self._recent = set()

    def expire(self) -> None:
        self._stored.expire()
        self._lost.expire()

    def forget_stored(self) -> None:
        self._stored.clear()

    async def tell(self, store: SessionStore) -> None:
        """Tell the store which sessions lack a turn. Call it before any is scored. Raises `sqlite3.Error`."""
        await store.open()
        if not store.may_have_forgotten and self._noted == self._told:
            return
        async with self._telling:
            while store.may_have_forgotten:
                await self._remind(store)
            while (noted := self._noted) != self._told:
                await self._tell_lost(store)
                self._told = noted

    async def _remind(self, store: SessionStore) -> None:
        builds = store.builds
        self.save()
        async for rows in self._stored.pages():
            await store.lose({key for _, keys in rows for key in keys}, Loss.DAMAGED, only_unknown=True)
        store.reminded_at = builds

    async def _tell_lost(self, store: SessionStore) -> None:
        async for rows in self._lost.pages():
            by_cause: dict[Loss, list[bytes]] = {}
            for _, (loss, keys) in rows:
                by_cause.setdefault(loss, []).extend(keys)
            for loss, keys in by_cause.items():
                await store.lose(keys, loss)
            self._lost.remove(number for number, _ in rows)
