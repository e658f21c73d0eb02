"""Open sessions, as the pipeline sees them.

Their file cannot be trusted to remember its own failures. So two tables in `journal.db` hold the keys of the sessions
that it should have, and of those that lost a turn on the way to it.
"""

import asyncio
import contextlib
import math
import sqlite3
from pathlib import Path
from typing import Protocol

import msgspec

from tracegrade.otlp.signals import Signal
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import TURNS, Record, until_taken
from tracegrade_collector.store.disk.database import Database
from tracegrade_collector.store.disk.table import ExpiringTable
from tracegrade_collector.store.formats import DECODER, MAX_BYTES, Loss, Turn
from tracegrade_collector.store.sessions.file import Arrival, Idle, SessionFile, Stored
from tracegrade_collector.telemetry.metrics import Metrics

_TABLE_BYTES = 64 * 2**20  # some three million keys
_TIDY_SECONDS = 1


class Delays(Protocol):
    """How far behind the journal's reader is."""

    def lag_of(self, lane: str) -> float: ...

    def oldest_age(self) -> float: ...

    @property
    def is_refusing(self) -> bool: ...


class Sessions:
    """Stores turns, and says which sessions have gone idle. While the file cannot be written, its coroutines wait."""

    def __init__(self, path: Path, settings: Settings, journal: Database, delays: Delays, metrics: Metrics) -> None:
        self._settings, self._delays = settings, delays
        self._file = SessionFile(path, settings.sessions_mb * MIB, metrics)
        self._expiry_asked_at = self._file.wall()
        self.complete_until = -math.inf  # every trace that was due to close by this reading is stored, if it is a turn
        seconds = max(settings.session_ttl_seconds, settings.session_idle_seconds)
        self._stored = ExpiringTable(journal, "stored_turns", bytes, seconds, _TABLE_BYTES)
        self._lost = ExpiringTable(journal, "lost_turns", tuple[Loss, list[bytes]], seconds, _TABLE_BYTES)
        self._losses_noted, self._losses_applied = 1, 0  # an earlier run may have left some
        self._applying = asyncio.Lock()

    @property
    def trouble(self) -> str | None:
        return self._file.db.trouble

    @property
    def read_until(self) -> float:
        """Up to where spans have been read, on the clock by which sessions go idle."""
        return self._file.now() - self._delays.lag_of(Signal.TRACES)

    async def add(self, record: Record) -> None:
        """Store a record of the lane of turns."""
        await self._add(DECODER.decode(record.payload), record.payload, None)

    async def _add(self, turn: Turn, encoded: bytes, arrival: Arrival | None) -> None:
        while not await until_taken(lambda: self._file.add(turn, encoded, arrival)):
            await until_taken(self._apply_losses)
        self._stored.put(turn.session_key)

    def lose(self, record: Record, loss: Loss) -> None:
        """This turn will never be stored, so its session must be skipped."""
        keys = record.owner_ids
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            keys = keys or [DECODER.decode(record.payload).session_key]
        self._lost.put((loss, keys))
        self._losses_noted += 1

    async def due(self) -> list[Idle]:
        """Some of the sessions that are owed a score now."""
        with contextlib.suppress(sqlite3.Error):  # which the database has logged
            await self._apply_losses()
            return await self._idle() if self._file.in_use else []
        return []

    async def _idle(self) -> list[Idle]:
        self._file.now.pause_while(self._delays.is_refusing)
        latest = self.complete_until - self._settings.session_idle_seconds
        return [] if self._behind else await self._file.idle([(0, latest, math.inf)])

    @property
    def _behind(self) -> bool:
        """Whether the next turn of a session that looks idle may still be on its way."""
        return max(map(self._delays.lag_of, (Signal.TRACES, TURNS))) > 1 or self.trouble is not None

    async def load(self, session: Idle) -> Stored:
        if session.size > MAX_BYTES:  # an earlier release stored it
            await until_taken(lambda: self._file.lose({session.key: Loss.TOO_LARGE}))
        return await until_taken(lambda: self._file.load(session.key))

    async def scored(self, session: Idle, brought_back: bytes | None = None) -> None:
        """`brought_back` is the trace id of a dropped turn that the score has sent after all."""
        await until_taken(lambda: self._file.scored(session.key, session.version, brought_back))

    async def give_up(self, session: Idle) -> None:
        """Scoring it raised, and would again."""
        with contextlib.suppress(sqlite3.Error):
            await self._file.lose({session.key: Loss.UNREADABLE})
            await self._file.scored(session.key, session.version)

    async def run(self) -> None:
        while True:
            with contextlib.suppress(sqlite3.Error):
                await self._apply_losses()
                if self._file.in_use:
                    await self._file.fit()
                    await self._expire()
            await asyncio.sleep(_TIDY_SECONDS)

    async def _expire(self) -> None:
        """Only once the traces that had come by then have finished, since any may be a turn that keeps its session."""
        settings, asked_at, now = self._settings, self._expiry_asked_at, self._file.wall()
        longest_trace = settings.max_trace_age_seconds + settings.trace_timeout_seconds
        if not self._behind and now - asked_at > min(self._delays.oldest_age(), longest_trace):
            self._expiry_asked_at = now
            self._stored.expire()
            self._lost.expire()
            await self._file.expire(asked_at - settings.session_ttl_seconds)

    async def _apply_losses(self) -> None:
        """Tell the file which sessions lack a turn. Raises `sqlite3.Error`."""
        file = self._file
        if not file.db.is_open:
            await file.db.read(lambda db: None)  # opening it shows whether it had to be rebuilt
        async with self._applying:
            while file.may_have_forgotten:
                builds = file.builds
                async for stored in self._stored.pages():
                    await file.lose({key: Loss.DAMAGED for _, key in stored}, only_unknown=True)
                file.reminded_at = builds
            while (noted := self._losses_noted) != self._losses_applied:
                async for rows in self._lost.pages():
                    await file.lose({key: loss for _, (loss, keys) in reversed(rows) for key in keys})
                    self._lost.remove(number for number, _ in rows)
                self._losses_applied = noted

    async def close(self) -> None:
        await self._file.db.close()
