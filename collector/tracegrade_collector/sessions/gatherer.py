"""Stores turns as they come, and scores each session that has gone idle."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Collection, Coroutine
from functools import partial
from typing import Any

import msgspec

from tracegrade.annotation import annotate_trace, verdict
from tracegrade.scoring.sampling import sample_point
from tracegrade_collector.assembler import CloseReason
from tracegrade_collector.assembler.assembler import MAX_BYTES
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.grading.grader import Grader, Grading
from tracegrade_collector.journal import Journal, Record, Unavailable
from tracegrade_collector.ledger import Ledger
from tracegrade_collector.processors.log_events import LogEvents
from tracegrade_collector.processors.score import GIVEN_UP
from tracegrade_collector.sessions.store import Idle, SessionStore
from tracegrade_collector.sessions.turn import Turn
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.workers.protocol import Facts

_POLL_SECONDS = 0.1
AT_ONCE = 256
DECODER = msgspec.msgpack.Decoder(Turn)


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
    ) -> None:
        self._settings, self._journal, self._grader, self._outbox = settings, journal, grader, outbox
        self._ledger, self._log_events = ledger, log_events
        self._store = SessionStore(settings.data_dir / self._FILE)
        self._scoring: dict[bytes, int] = {}  # the size of each session that is being scored
        self._tasks: dict[asyncio.Task[None], int] = {}  # with the partition that each works for
        self.unstored = 0  # bytes of turns on their way to disk
        self.paused = False

    @property
    def idle(self) -> bool:
        return not self._tasks

    def add(self, record: Record) -> None:
        async def store() -> None:
            await persistently(lambda: self._keep(record))
            self._ledger.settle(record)

        def stored() -> None:
            self.unstored -= record.size

        self.unstored += record.size
        self._spawn(store(), record.partition, stored)

    def busy_in(self, partitions: Collection[int]) -> bool:
        return any(partition in partitions for partition in self._tasks.values())

    async def drop(self, partitions: Collection[int]) -> None:
        """Stop the work for these partitions."""
        for task, partition in self._tasks.items():
            if partition in partitions:
                task.cancel()

    async def _keep(self, record: Record) -> None:
        await self._store.add(DECODER.decode(record.payload), record.payload)

    async def _due(self) -> list[Idle]:
        # A backlog may hold the next turn of a session that looks idle.
        return [] if self._journal.lag > 1 else await self._store.idle(self._settings.session_idle_seconds, AT_ONCE)

    async def _scored(self, session: Idle, brought_back: bytes | None = None) -> None:
        await persistently(lambda: self._store.scored(session.key, session.version, brought_back))

    async def _expire(self) -> None:
        if self._journal.lag <= 1:
            self._store.expire(self._settings.session_ttl_seconds, self._settings.sessions_mb * MIB)

    async def run(self) -> None:
        settings, polls = self._settings, 0
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if not self._store.in_use or self.paused or self._outbox.full:
                continue
            if (polls := polls + 1) % 10 == 0:
                await self._expire()
            busy = set(self._scoring)  # one that ends during the query may still be in its rows
            for session in await self._due():
                if session.key not in busy and sum(self._scoring.values()) < settings.memory_mb * MIB / 16:
                    self._scoring[session.key] = min(session.size, MAX_BYTES)
                    self._spawn(self._score(session), session.partition, partial(self._scoring.pop, session.key))

    async def _score(self, session: Idle) -> None:
        too_large = session.size > MAX_BYTES
        turns = [DECODER.decode(turn) for turn in await self._store.turns(session.key, 1 if too_large else -1)]
        if turns and (rates := self._grader.choose(sample_point(turns[-1].session_id.encode()), session=True)):
            last = turns[-1]
            key = session.key + last.trace_id + str(len(turns)).encode()
            traces, quiet = [turn.trace for turn in turns], self._settings.session_idle_seconds
            grading = self._grader.prepare(key, last.trace_id, traces, session.size, rates, quiet=quiet, session=True)
            if too_large:
                self._grader.skip(grading, GIVEN_UP[CloseReason.TOO_LARGE], Facts(service=last.service))
            else:
                try:
                    await _called_back(lambda done: self._grader.begin(grading, done))
                except asyncio.CancelledError:
                    self._grader.cancel(grading)
                    raise
            sent = await self._export(grading, last)
            await self._scored(session, last.trace_id if sent and not last.kept else None)
            self._grader.receipts.forget(key)
        else:
            await self._scored(session)

    async def _export(self, grading: Grading, last: Turn) -> bool:
        trace, results = grading.subject(), grading.results
        if self._log_events and trace.root:
            self._log_events.emit(results, last.trace_id, bytes.fromhex(trace.root.span_id), trace.root.origin)
        if last.kept:
            groups = annotate_trace(trace, results, late=[f"session of {len(grading.traces)}"])
        else:  # dropped by score, so only a failure brings it back, and whole
            groups = annotate_trace(trace, results) if verdict(results) in ("fail", "error") else []
        if spans := [(origin, span) for origin, group in groups for span in group]:
            await _called_back(lambda done: self._outbox.add_spans(spans, done))
        return bool(spans)

    def _spawn(self, work: Coroutine[Any, Any, None], partition: int, then: Callable[[], object]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            del self._tasks[task]
            if not task.cancelled():
                task.result()  # a fault is logged, and its session is not tried again at every poll
            then()

        self._tasks[task := asyncio.create_task(work)] = partition
        task.add_done_callback(ended)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._store.close()


async def _called_back(start: Callable[[Callable[[], None]], None]) -> None:
    done = asyncio.Event()
    start(done.set)
    await done.wait()


async def persistently(write: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await write()
        except (sqlite3.Error, Unavailable):  # a full disk or no broker, which is logged already
            await asyncio.sleep(1)
