"""A SQLite file with group commit.

Statements run on the event loop, where they only touch the page cache. The commit, which waits for the
disk, runs on a thread, and covers every write that was asked for meanwhile.
"""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tracegrade_collector.logs import warn_rarely

T = TypeVar("T")
Step = Callable[[sqlite3.Connection], T]

# Housekeeping waits this long to share the next insert's transaction. After a crash, it is what may repeat.
_LINGER = 0.01
_RETRY = 0.25


class Uptime:
    """A clock that goes on from a stored reading, so that neither downtime nor a step of the wall clock moves it."""

    def __init__(self, start: float | None) -> None:
        self.set(start or 0.0)

    def set(self, reading: float) -> None:
        self._offset = reading - time.monotonic()

    def __call__(self) -> float:
        return time.monotonic() + self._offset


class Database:
    def __init__(self, connection: sqlite3.Connection, cache_mb: int = 2) -> None:
        self.connection = connection  # for start-up only: later, a commit may be using it
        for pragma in ("synchronous = FULL", "secure_delete = OFF", f"cache_size = {-1024 * cache_mb}"):
            connection.execute(f"PRAGMA {pragma}")
        connection.execute(f"PRAGMA journal_size_limit = {128 * 2**20}")
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "commit")
        self._writes: list[tuple[Step[Any], asyncio.Future[Any]]] = []
        self._reads: list[tuple[Step[Any], asyncio.Future[Any]]] = []
        self._chores: list[Step[Any]] = []
        self._wake = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._closing = False
        self._task = asyncio.create_task(self._run())

    def write(self, step: Step[T]) -> asyncio.Future[T]:
        """Resolves once the step is on disk, or fails with `sqlite3.Error`."""
        return self._ask(self._writes, step)

    def read(self, step: Step[T]) -> asyncio.Future[T]:
        """Sees every write that was asked for before it. Works while the disk is full."""
        return self._ask(self._reads, step)

    def later(self, step: Step[Any]) -> None:
        """Run the step soon, in order, and again until it commits. Steps of one loop iteration commit together."""
        self._chores.append(step)
        if self._timer is None:
            self._timer = self._loop.call_later(_LINGER, self._wake.set)

    async def close(self) -> None:
        self._closing = True
        self._wake.set()
        await self._task
        self._thread.shutdown()
        self.connection.close()

    def _ask(self, queue: list[tuple[Step[Any], asyncio.Future[Any]]], step: Step[T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self._loop.create_future()
        queue.append((step, future))
        self._wake.set()
        return future

    async def _run(self) -> None:
        last = False
        while not last:
            await self._wake.wait()
            self._wake.clear()
            last = self._closing
            reads, self._reads = self._reads, []
            if self._writes or self._chores:
                await self._transact()
            for step, future in reads:
                with contextlib.suppress(asyncio.InvalidStateError):
                    try:
                        future.set_result(step(self.connection))
                    except sqlite3.Error as error:
                        future.set_exception(error)

    async def _transact(self) -> None:
        db, writes, chores = self.connection, self._writes, self._chores
        self._writes, self._chores = [], []
        if self._timer:
            self._timer.cancel()
            self._timer = None
        try:
            db.execute("BEGIN IMMEDIATE")
            for chore in chores:  # first, so that the inserts reuse the pages that these free
                chore(db)
            results = [step(db) for step, _ in writes]
            await self._loop.run_in_executor(self._thread, db.commit)
        except sqlite3.Error as error:
            with contextlib.suppress(sqlite3.Error):
                db.rollback()
                db.execute("PRAGMA wal_checkpoint(RESTART)")  # lets a full disk's log be reused
            warn_rarely("disk", "Cannot write to the data directory: %s. Free some disk space.", error)
            self._chores[:0] = chores
            self._timer = self._loop.call_later(_RETRY, self._wake.set)
            for _, future in writes:
                if not future.done():
                    future.set_exception(error)
        else:
            for (_, future), result in zip(writes, results, strict=True):
                if not future.done():
                    future.set_result(result)
