"""Stores turns as they come, and scores each session that has gone idle."""

import asyncio
import contextlib
import itertools
import sqlite3
from collections.abc import Awaitable, Callable, Collection, Coroutine
from functools import partial
from typing import Any, TypeVar

import msgspec

from tracegrade.annotation import annotate_trace, verdict
from tracegrade.scoring.sampling import sample_point
from tracegrade_collector.assembler.assembler import MAX_BYTES
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.grading.grader import Grader, Grading
from tracegrade_collector.ledger import Ledger
from tracegrade_collector.processors.log_events import LogEvents
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import TURNS, Journal, Record, Unavailable
from tracegrade_collector.store.disk.database import StepFailed
from tracegrade_collector.store.formats import DECODER, Loss, Turn
from tracegrade_collector.store.sessions.file import Arrival, Idle, SessionStore
from tracegrade_collector.store.sessions.roster import Roster
from tracegrade_collector.supervision import report, spawn
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.workers.protocol import TraceSummary

T = TypeVar("T")
_POLL_SECONDS = 0.1
_UNSTORED_BYTES = 2 * 2**20
_HALF_FULL = 0.5
AT_ONCE = 256


class Sessions:
    _FILE = "sessions.db"

    def __init__(
        self,
        settings: Settings,
        journal: Journal,
        grader: Grader,
        outbox: Outbox,
        ledger: Ledger,
        log_events: LogEvents | None,
        metrics: Metrics,
    ) -> None:
        self._settings, self._journal, self._grader, self._outbox = settings, journal, grader, outbox
        self._ledger, self._log_events = ledger, log_events
        self._store = SessionStore(settings.data_dir / self._FILE, settings.sessions_mb * MIB, metrics)
        self.roster = Roster(ledger.database, max(settings.session_ttl_seconds, settings.session_idle_seconds))
        self._scoring: dict[bytes, int] = {}  # the size of each session that is being scored
        self._tasks: dict[asyncio.Task[None], int] = {}  # with the partition that each works for
        self._unstored = 0  # bytes of turns on their way to disk
        self._letting_go = False
        self.paused = False

    @property
    def idle(self) -> bool:
        """Whether there is nothing to wait for. What a broken store holds up stays in the journal."""
        return not self._tasks or self._store.trouble is not None

    def ask_for_turns(self) -> bool:
        """Whether to read more of them now.

        While the store is slow or broken they wait in the journal. Once they crowd it, they are read only to be let go.
        """
        has_room = self._unstored < _UNSTORED_BYTES
        no_relief = self._store.trouble is not None or self._journal.fullness > _HALF_FULL
        self._letting_go = not has_room and no_relief and self._journal.crowded_by_turns
        return has_room or self._letting_go

    def add(self, record: Record) -> None:
        if self._letting_go:
            self.lose(record, Loss.NOT_STORED)
            return

        async def store() -> None:
            try:
                await persistently(lambda: self._keep(record))
                self._ledger.settle(record)
            except Exception as error:
                report("sessions", error)
                self.lose(record, Loss.UNREADABLE)

        def stored() -> None:
            self._unstored -= record.size

        self._unstored += record.size
        self._spawn(store(), record.partition, stored)

    def lose(self, record: Record, loss: Loss) -> None:
        """Let go of a turn that cannot be stored, and remember that its session lacks it."""
        keys = record.owner_ids
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            keys = keys or [DECODER.decode(record.payload).session_key]
        self.roster.note_lost(keys, loss)
        self._ledger.settle(record)

    def busy_in(self, partitions: Collection[int]) -> bool:
        return not self.idle and any(partition in partitions for partition in self._tasks.values())

    async def drop(self, partitions: Collection[int]) -> None:
        """Stop the work for these partitions."""
        for task, partition in self._tasks.items():
            if partition in partitions:
                task.cancel()

    async def _keep(self, record: Record) -> None:
        await self._add(DECODER.decode(record.payload), record.payload)

    async def _add(self, turn: Turn, encoded: bytes, arrival: Arrival | None = None) -> None:
        while not await self._store.add(turn, encoded, arrival):
            await self.roster.tell(self._store)
        self.roster.note_stored(turn.session_key)

    @property
    def _behind(self) -> bool:
        """Whether the next turn of a session that looks idle may still be on its way."""
        return self._journal.lag > 1 or self._journal.lag_of(TURNS) > 1 or self._store.trouble is not None

    async def _due(self) -> list[Idle]:
        return [] if self._behind else await self._store.idle(self._settings.session_idle_seconds, AT_ONCE)

    async def _scored(self, session: Idle, brought_back: bytes | None = None) -> None:
        await persistently(lambda: self._store.scored(session.key, session.version, brought_back))

    async def _expire(self) -> None:
        if not self._behind:
            self.roster.expire()
            await self._store.expire(self._settings.session_ttl_seconds)

    async def run(self) -> None:
        for polls in itertools.count():
            self.roster.save()
            try:
                await self._poll(tidy=polls % 10 == 0)
            except sqlite3.Error:  # which the store has logged
                await asyncio.sleep(1)
            await asyncio.sleep(_POLL_SECONDS)

    async def _poll(self, *, tidy: bool) -> None:
        await self.roster.tell(self._store)
        if not self._store.in_use or self.paused or self._outbox.full:
            return
        if tidy:
            await self._store.fit()
            await self._expire()
        busy = set(self._scoring)  # one that ends during the query may still be in its rows
        for session in await self._due():
            if session.key not in busy and sum(self._scoring.values()) < self._settings.memory_mb * MIB / 16:
                self._scoring[session.key] = min(session.size, MAX_BYTES)
                self._spawn(self._score(session), session.partition, partial(self._scoring.pop, session.key))

    async def _score(self, session: Idle) -> None:
        try:
            await self._grade(session)
        except Exception as error:
            report("sessions", error)
            with contextlib.suppress(sqlite3.Error):
                await self._store.lose([session.key], Loss.UNREADABLE)
                await self._store.scored(session.key, session.version)

    async def _grade(self, session: Idle) -> None:
        if session.size > MAX_BYTES:  # an earlier release stored it
            await persistently(lambda: self._store.lose([session.key], Loss.TOO_LARGE))
        turns, loss = await persistently(lambda: self._store.load(session.key))
        # A stand-in for a turn without a root has no span to report on.
        last = turns[-1] if turns and turns[-1].trace[0] else None
        if not (last and (rates := self._grader.choose(sample_point(last.session_id.encode()), session=True))):
            await self._scored(session)
            return
        key = session.key + last.trace_id + str(len(turns)).encode()
        traces, quiet = [turn.trace for turn in turns], self._settings.session_idle_seconds
        grading = self._grader.prepare(key, last.trace_id, traces, session.size, rates, quiet=quiet, session=True)
        if loss:
            self._grader.skip(grading, loss.skip, TraceSummary(service=last.service))
        else:
            try:
                await _called_back(lambda done: self._grader.begin(grading, done))
            except asyncio.CancelledError:
                self._grader.cancel(grading)
                raise
        sent = await self._export(grading, last, "session that lacks a turn" if loss else f"session of {len(turns)}")
        await self._scored(session, last.trace_id if sent and not last.kept else None)
        self._grader.receipts.forget(key)

    async def _export(self, grading: Grading, last: Turn, identity: str) -> bool:
        trace, results = grading.subject(), grading.results
        if self._log_events and trace.root:
            self._log_events.emit(results, last.trace_id, bytes.fromhex(trace.root.span_id), trace.root.origin)
        if last.kept:
            groups = annotate_trace(trace, results, late=[identity])
        else:  # dropped by score, so only a failure brings it back, and whole
            groups = annotate_trace(trace, results) if verdict(results) in ("fail", "error") else []
        if spans := [(origin, span) for origin, group in groups for span in group]:
            await _called_back(lambda done: self._outbox.add_spans(spans, done))
        return bool(spans)

    def _spawn(self, work: Coroutine[Any, Any, None], partition: int, then: Callable[[], object]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            del self._tasks[task]
            then()

        self._tasks[task := spawn(work)] = partition
        task.add_done_callback(ended)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.roster.save()
        await self._store.close()


async def _called_back(start: Callable[[Callable[[], None]], None]) -> None:
    done = asyncio.Event()
    start(done.set)
    await done.wait()


async def persistently(work: Callable[[], Awaitable[T]]) -> T:
    """Try until the disk or the brokers take it. A fault of the work itself is raised."""
    while True:
        try:
            return await work()
        except StepFailed:
            raise
        except (sqlite3.Error, Unavailable):  # which is logged already
            await asyncio.sleep(1)
