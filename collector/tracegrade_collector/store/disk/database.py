"""A SQLite file with group commit, which repairs itself.

Statements run on the event loop, where they only touch the page cache. The commit, which waits for the
disk, runs on a thread, and covers every write that was asked for meanwhile.

Deleted rows live on in free pages and in the log. So a file is wiped once it is quiet, now and then while it is busy,
and as it closes.
"""

import asyncio
import contextlib
import math
import sqlite3
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from tracegrade.errors import ConfigError
from tracegrade_collector.store.disk.file import StoreFile, is_damage
from tracegrade_collector.supervision import report, spawn
from tracegrade_collector.telemetry.logs import warn_rarely

T = TypeVar("T")
Step = Callable[[sqlite3.Connection], T]

# Housekeeping waits this long to share the next insert's transaction. After a crash, it is what may repeat.
_LINGER = 0.01
_RETRY = 0.25
_REOPEN_SECONDS = 2  # between attempts to open or rebuild the file
_TROUBLE_SECONDS = 2  # after a failure: on a nearly full disk, small writes succeed between those that fail
_SLOW_SECONDS = 10  # SDKs give up on a request after this long
_LOCK_WAIT_MS = 20  # for another process, on the event loop
_QUIET_SECONDS, _WIPE_SECONDS = 10, 120
_WIPE_BYTES = 32 * 2**20  # a wipe copies the rows that are left through memory, while writes wait
MAX_UPTIME = 1e10  # a stored reading beyond this is damaged, and would leave a clock too coarse to move


class StepFailed(sqlite3.Error):
    """A step raised for a reason of its own. It is no `DatabaseError`, so `until_taken` does not try it again."""


class Uptime:
    """A clock that goes on from a stored reading, so that neither downtime nor a step of the wall clock moves it."""

    def __init__(self, start: object) -> None:
        self._is_paused = False
        self.set(start if isinstance(start, float) and 0 < start < MAX_UPTIME else 0.0)

    def set(self, reading: float) -> None:
        self._reading, self._set_at = reading, time.monotonic()

    def pause_while(self, condition: bool) -> None:
        if condition != self._is_paused:
            self.set(self())
            self._is_paused = condition

    def __call__(self) -> float:
        return self._reading if self._is_paused else self._reading + time.monotonic() - self._set_at


class Database:
    """Runs steps of SQL on a file, which it opens at first use and after damage. A step may run more than once."""

    def __init__(
        self, file: StoreFile, cache_mb: int = 2, on_open: Step[None] | None = None, *, overwrites: bool = True
    ) -> None:
        """A file that `overwrites` each row as it is deleted may stay too large to be wiped."""
        self.file, self._cache_mb, self._on_open, self._overwrites = file, cache_mb, on_open, overwrites
        self._connection: sqlite3.Connection | None = None
        self._damage: str | None = None  # why the file must be rebuilt before it is used again
        self._failure, self._failed_at = "", -math.inf
        self._reopen_at = 0.0
        self._waiting_since = math.inf  # for the thread
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "commit")
        self._writes: list[tuple[Step[Any], asyncio.Future[Any]]] = []
        self._reads: list[tuple[Step[Any], asyncio.Future[Any]]] = []
        self._deferred: list[Step[Any]] = []
        self._wake = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._closing = False
        self._is_wipe_due, self._wiped_at = False, time.monotonic()
        self._changes_wiped: object = None  # so what an earlier run left is wiped too
        self._changes_seen: object = None
        self._wipe_timer = self._loop.call_later(_QUIET_SECONDS, self._consider_wiping)
        self._task = spawn(self._run())

    def open_now(self) -> None:
        """At start-up. It blocks, and raises `ConfigError`."""
        self._adopt(self.file.open())

    @property
    def is_open(self) -> bool:
        return self._connection is not None

    @property
    def connection(self) -> sqlite3.Connection:
        """For start-up only, after `open_now`: later, a commit may be using it."""
        assert self._connection is not None
        return self._connection

    @property
    def trouble(self) -> str | None:
        """Why writes fail or hang just now."""
        now = time.monotonic()
        if now - self._waiting_since > _SLOW_SECONDS:
            return f"{self.file.path.name} has waited {now - self._waiting_since:.0f} s for the disk"
        return self._failure if now - self._failed_at < _TROUBLE_SECONDS else None

    def write(self, step: Step[T]) -> asyncio.Future[T]:
        """Resolves once the step is on disk, or fails with `sqlite3.Error`."""
        return self._ask(self._writes, step)

    def read(self, step: Step[T]) -> asyncio.Future[T]:
        """Sees every write that was asked for before it. Works while the disk is full."""
        return self._ask(self._reads, step)

    def later(self, step: Step[Any]) -> None:
        """Run the step soon, in order, and again until it commits. Steps of one loop iteration commit together."""
        self._deferred.append(step)
        if self._timer is None:
            self._timer = self._loop.call_later(_LINGER, self._wake.set)

    async def close(self) -> None:
        self._closing = True
        self._wipe_timer.cancel()
        self._wake.set()
        await asyncio.wait([self._task])
        self._thread.shutdown()
        if self._connection:
            self._connection.close()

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
            if self._writes or self._deferred:
                await self._transact()
            for step, future in reads:
                try:
                    _resolve(future, await self._repairing(partial(_read, step)))
                except sqlite3.Error as error:
                    self._note_failure("read", error)
                    _resolve(future, error)
            if (self._is_wipe_due or last) and self._connection:
                self._is_wipe_due = False
                with contextlib.suppress(sqlite3.Error):  # the next write or read reports what is wrong
                    await self._on_thread(partial(self._wipe, self._connection, at_once=last))

    def _consider_wiping(self) -> None:
        self._is_wipe_due = True
        self._wake.set()
        self._wipe_timer = self._loop.call_later(_QUIET_SECONDS, self._consider_wiping)

    def _wipe(self, db: sqlite3.Connection, *, at_once: bool) -> None:
        changes = db, db.total_changes, db.execute("PRAGMA data_version").fetchall()  # the last counts others' writes
        is_quiet, self._changes_seen = changes == self._changes_seen, changes
        [(size,)] = db.execute(
            "SELECT (page_count - freelist_count) * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        wait = _WIPE_SECONDS * (min(size / _WIPE_BYTES, 1) if is_quiet else 1)
        if changes == self._changes_wiped or not (at_once or time.monotonic() - self._wiped_at > wait):
            return
        self._wiped_at = time.monotonic()
        try:
            if size <= _WIPE_BYTES:
                db.executescript("PRAGMA temp_store = MEMORY; VACUUM")
        finally:  # also on a full disk, to which this gives back the log's space
            [(is_blocked, _, _)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._changes_wiped = None if is_blocked else changes

    async def _transact(self) -> None:
        writes, deferred = self._writes, self._deferred
        self._writes, self._deferred = [], []
        if self._timer:
            self._timer.cancel()
            self._timer = None
        # Deferred steps go first, so that the inserts reuse the pages that they free.
        steps = [*deferred, *(step for step, _ in writes)]
        try:
            results = (await self._repairing(partial(self._commit, steps)))[len(deferred) :]
        except sqlite3.Error as error:
            self._note_failure("write", error)
            results = [error] * len(writes)
            # With no deferred step left, only a write of our own would show that the disk has recovered.
            self._deferred[:0] = deferred or [self._touch]
            self._timer = self._loop.call_later(_RETRY, self._wake.set)
        for (_, future), result in zip(writes, results, strict=True):
            _resolve(future, result)

    async def _commit(self, steps: list[Step[Any]], db: sqlite3.Connection) -> list[Any]:
        try:
            db.execute("BEGIN IMMEDIATE")
            results = [_outcome(step, db) for step in steps]
            await self._on_thread(db.commit)
        except sqlite3.Error as error:
            with contextlib.suppress(sqlite3.Error):
                db.rollback()
                if not is_damage(error):  # lets a full disk's log be reused
                    await self._on_thread(lambda: db.execute("PRAGMA wal_checkpoint(RESTART)").close())
            raise
        return results

    def _touch(self, db: sqlite3.Connection) -> None:
        db.execute(f"PRAGMA user_version = {self.file.layout.version}")

    async def _repairing(self, work: Callable[[sqlite3.Connection], Awaitable[T]]) -> T:
        """Do the work. If it meets damage, rebuild the file and do it again."""
        db = self._connection or await self._reopen()
        try:
            return await work(db)
        except sqlite3.Error as error:
            if not is_damage(error):
                raise
            self._connection, self._damage = None, str(error)
        await self._on_thread(db.close)
        return await work(await self._reopen())

    async def _reopen(self) -> sqlite3.Connection:
        if time.monotonic() < self._reopen_at or self._closing:
            raise sqlite3.OperationalError(self._damage or "it could not be opened")
        db, damage = None, self._damage
        try:
            db = await self._on_thread(partial(self.file.rebuild, damage) if damage else self.file.open)
        except ConfigError as error:
            warn_rarely(("open", self.file.path), "%s Trying again.", error)
            raise sqlite3.OperationalError(str(error.__cause__ or error)) from None
        finally:
            if damage or db is None:
                self._reopen_at = time.monotonic() + _REOPEN_SECONDS
        self._damage = None
        try:
            self._adopt(db)
        except sqlite3.Error as error:
            self._damage = str(error) if is_damage(error) else None
            db.close()
            raise
        return db

    def _adopt(self, db: sqlite3.Connection) -> None:
        for pragma in ("synchronous = FULL", f"secure_delete = {self._overwrites}"):
            db.execute(f"PRAGMA {pragma}")
        db.execute(f"PRAGMA cache_size = {-1024 * self._cache_mb}")
        db.execute(f"PRAGMA journal_size_limit = {128 * 2**20}")
        db.execute(f"PRAGMA busy_timeout = {_LOCK_WAIT_MS}")
        if self._on_open:
            self._on_open(db)
        self._connection = db

    async def _on_thread(self, work: Callable[[], T]) -> T:
        self._waiting_since = time.monotonic()
        try:
            return await self._loop.run_in_executor(self._thread, work)
        finally:
            self._waiting_since = math.inf

    def _note_failure(self, action: str, error: sqlite3.Error) -> None:
        self._failure, self._failed_at = f"cannot {action} {self.file.path.name}: {error}", time.monotonic()
        message = "Cannot %s %s: %s. Check the disk and its free space."
        warn_rarely(("disk", self.file.path), message, action, self.file.path, error)


async def _read(step: Step[Any], db: sqlite3.Connection) -> Any:
    return _outcome(step, db)


def _outcome(step: Step[Any], db: sqlite3.Connection) -> Any:
    """What the step returns, or an error that is its own and must not fail the others. The file's are raised."""
    try:
        return step(db)
    except Exception as error:
        if type(error) in (sqlite3.DatabaseError, sqlite3.OperationalError):
            raise
        report("database", error)
        return StepFailed(f"an internal error, {type(error).__name__}")


def _resolve(future: asyncio.Future[Any], outcome: Any) -> None:
    if future.done():
        return
    if isinstance(outcome, sqlite3.Error):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
