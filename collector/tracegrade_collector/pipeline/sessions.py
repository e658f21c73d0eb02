"""Stores turns as they come, and scores each session that has gone idle."""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from functools import partial
from typing import Any

from tracegrade.annotation import annotate_trace, verdict
from tracegrade.scoring.sampling import sample_point
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.pipeline.checkpoint import Ledger
from tracegrade_collector.processors.log_events import LogEvents
from tracegrade_collector.scoring.service import Grader, Grading
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import Checkpoint, Record
from tracegrade_collector.store.base import Store
from tracegrade_collector.store.formats import MAX_BYTES, Loss, Turn
from tracegrade_collector.store.sessions.file import Idle
from tracegrade_collector.supervision import report, spawn
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.workers.protocol import TraceSummary

_POLL_SECONDS = 0.1
_UNSTORED_BYTES = 2 * 2**20
_HALF_FULL = 0.5


class Sessions:
    def __init__(
        self,
        settings: Settings,
        journal: Store,
        grader: Grader,
        outbox: Outbox,
        ledger: Ledger,
        log_events: LogEvents | None,
        metrics: Metrics,
    ) -> None:
        self._settings, self._journal, self._grader, self._outbox = settings, journal, grader, outbox
        self._ledger, self._log_events = ledger, log_events
        self._store = journal.sessions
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
                await self._store.add(record)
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
        self._store.lose(record, loss)
        self._ledger.settle(record)

    def busy_in(self, partitions: Collection[int]) -> bool:
        return not self.idle and any(partition in partitions for partition in self._tasks.values())

    async def drop(self, partitions: Collection[int]) -> None:
        """Stop the work for these partitions."""
        for task, partition in self._tasks.items():
            if partition in partitions:
                task.cancel()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self.paused or self._outbox.full:
                continue
            busy = set(self._scoring)  # one that ends during the query may still be in its rows
            for session in await self._store.due():
                if session.key not in busy and sum(self._scoring.values()) < self._settings.memory_mb * MIB / 16:
                    self._scoring[session.key] = min(session.size, MAX_BYTES)
                    self._spawn(self._score(session), session.partition, partial(self._scoring.pop, session.key))

    async def _score(self, session: Idle) -> None:
        try:
            await self._grade(session)
        except Exception as error:
            report("sessions", error)
            await self._store.give_up(session)

    async def _grade(self, session: Idle) -> None:
        turns, loss = await self._store.load(session)
        # A stand-in for a turn without a root has no span to report on.
        last = turns[-1] if turns and turns[-1].trace[0] else None
        if not (last and (rates := self._grader.choose(sample_point(last.session_id.encode()), session=True))):
            await self._store.scored(session)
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
        await self._store.scored(session, last.trace_id if sent and not last.kept else None)
        self._journal.commit(Checkpoint(finished=[key]))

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


async def _called_back(start: Callable[[Callable[[], None]], None]) -> None:
    done = asyncio.Event()
    start(done.set)
    await done.wait()
