"""Stores turns as they come, and scores each session that has gone idle."""

import asyncio
import time
from collections.abc import Callable, Collection, Coroutine, Sequence
from functools import partial
from typing import Any

from tracegrade.annotation import Result, additions, trace_verdict
from tracegrade.annotation.encode import ROOT
from tracegrade.scoring.sampling import sample_point
from tracegrade.traces import Trace
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.pipeline.checkpoint import Checkpointer
from tracegrade_collector.processors import Departure
from tracegrade_collector.processors.chain import Chain
from tracegrade_collector.results import Root
from tracegrade_collector.scoring import Request, Update
from tracegrade_collector.scoring.service import ScoringService
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import TURNS, Record
from tracegrade_collector.store.base import Store
from tracegrade_collector.store.formats import MAX_BYTES, Loss, Turn
from tracegrade_collector.store.sessions.file import Idle
from tracegrade_collector.supervision import report, spawn
from tracegrade_collector.table.trace import LiveTrace

_POLL_SECONDS = 0.1
_UNSTORED_BYTES = 2 * 2**20
_HALF_FULL = 0.5


class SessionScorer:
    """Moves turns from the journal to the stored sessions, and idle sessions through scoring to the exporter."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        scoring: ScoringService,
        chain: Chain,
        outbox: Outbox,
        checkpointer: Checkpointer,
    ) -> None:
        self._settings, self._store, self._scoring = settings, store, scoring
        self._chain, self._outbox, self._checkpointer = chain, outbox, checkpointer
        self._sessions = store.sessions
        self._sizes: dict[bytes, int] = {}  # of each session that is being scored
        self._answers: dict[Request, asyncio.Future[Update]] = {}
        self._tasks: dict[asyncio.Task[None], int] = {}  # with the partition that each works for
        self._unstored = 0  # bytes of turns on their way to disk
        self._letting_go = False
        self._expecting: asyncio.Task[None] | None = None
        self.paused = False

    @property
    def idle(self) -> bool:
        """Whether there is nothing to wait for. What a broken store holds up stays in the journal."""
        return not self._tasks or self._sessions.trouble is not None

    def ask_for_turns(self) -> bool:
        """Whether to read more of them now.

        While the store is slow or broken they wait in the journal. Once they crowd it, they are read only to be let go.
        """
        has_room = self._unstored < _UNSTORED_BYTES
        no_relief = self._sessions.trouble is not None or self._store.fullness > _HALF_FULL
        self._letting_go = not has_room and no_relief and self._store.crowded_by_turns
        return has_room or self._letting_go

    def add(self, record: Record) -> None:
        if self._letting_go:
            self.lose(record, Loss.NOT_STORED)
            return

        async def store() -> None:
            try:
                await self._sessions.add(record)
                self._checkpointer.settle(record)
            except Exception as error:
                report("sessions", error)
                self.lose(record, Loss.UNREADABLE)

        def stored() -> None:
            self._unstored -= size

        size = record.size
        self._unstored += size
        self._spawn(store(), record.partition, stored)

    def lose(self, record: Record, loss: Loss) -> None:
        """Let go of a turn that cannot be stored, and remember that its session lacks it."""
        self._sessions.lose(record, loss)
        self._checkpointer.settle(record)

    def expect(self, traces: list[LiveTrace]) -> None:
        """Every trace that was due has closed. These are on their way, and a session that looks idle may lack one."""
        awaited: dict[int, float] = {}
        for trace in traces:
            awaited[trace.partition] = min(trace.last_seen, awaited.get(trace.partition, trace.last_seen))
        self._store.note_turns(awaited)
        if self._expecting is None or self._expecting.done():
            self._expecting = spawn(self._wait_for_turns(traces, self._sessions.read_until))

    async def _wait_for_turns(self, traces: list[LiveTrace], reading: float) -> None:
        while traces := [trace for trace in traces if trace.may_become_turn]:
            await asyncio.sleep(_POLL_SECONDS)
        journaled_at = time.monotonic()
        while self._store.lag_of(TURNS) > time.monotonic() - journaled_at:
            await asyncio.sleep(_POLL_SECONDS)
        self._sessions.complete_until = reading

    def scored(self, update: Update) -> None:
        if update.is_final and (answer := self._answers.get(update.request)) and not answer.done():
            answer.set_result(update)

    def busy_in(self, partitions: Collection[int]) -> bool:
        return not self.idle and any(partition in partitions for partition in self._tasks.values())

    def stop(self, partitions: Collection[int] | None = None) -> None:
        """Stop the work for these partitions, or for all."""
        for task, partition in self._tasks.items():
            if partitions is None or partition in partitions:
                task.cancel()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self.paused or self._outbox.full:
                continue
            busy = set(self._sizes)  # one that ends during the query may still be in its rows
            for session in await self._sessions.due():
                if session.key not in busy and sum(self._sizes.values()) < self._settings.memory.sessions:
                    self._sizes[session.key] = min(session.size, MAX_BYTES)
                    self._spawn(self._score_alone(session), session.partition, partial(self._sizes.pop, session.key))

    async def _score_alone(self, session: Idle) -> None:
        try:
            await self._score(session)
        except Exception as error:
            report("sessions", error)
            await self._sessions.give_up(session)

    async def _score(self, session: Idle) -> None:
        turns, loss = await self._sessions.load(session)
        if not turns or not turns[-1].trace[0]:  # a stand-in for a turn without a root has no span to report on
            await self._sessions.scored(session)
            return
        last = turns[-1]
        request = Request(
            key=session.key + last.trace_id + str(len(turns)).encode(),
            trace_id=last.trace_id,
            traces=[turn.trace for turn in turns],
            size=session.size,
            point=sample_point(last.session_id.encode()),
            quiet=self._settings.session_idle_seconds,
            session=True,
            skip=loss.skip if loss else None,
            is_genai=True,
        )
        self._answers[request] = asyncio.get_running_loop().create_future()
        try:
            self._scoring.submit(request)
            update = await self._answers[request]
        finally:
            del self._answers[request]
            self._scoring.cancel(request)
        identity = "session that lacks a turn" if loss else f"session of {len(turns)}"
        departure = _departure(last, update.results, identity)
        departure.summary = update.summary
        left = asyncio.Event()
        self._chain.send(departure, left.set)
        await left.wait()
        await self._sessions.scored(session, last.trace_id if departure.spans and not last.kept else None)
        self._checkpointer.next.finished.append(request.key)

    def _spawn(self, work: Coroutine[Any, Any, None], partition: int, then: Callable[[], object]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            del self._tasks[task]
            then()

        self._tasks[task := spawn(work)] = partition
        task.add_done_callback(ended)


def _departure(last: Turn, results: Sequence[Result], identity: str) -> Departure:
    """The results go under the last turn. If `KEEP_RATE` dropped that, only a failure brings it back, and whole."""
    trace, overall = Trace(*last.trace), trace_verdict(results)
    root = Root.of(trace.root.origin, trace.root.raw) if trace.root else None
    departure = Departure(identity=[identity, *(each.scorer for each in results)], results=results, root=root)
    departure.root_id = trace.root.view.span_id if trace.root else b""
    notes = additions(results, overall)
    for span in trace.data.spans:
        note = notes.get(ROOT if span is trace.root else bytes.fromhex(span.span_id))
        if last.kept:
            if note:
                departure.late_notes.append((span.origin, span.raw, note))
        elif overall in ("fail", "error"):
            if note:
                departure.notes[len(departure.spans)] = note
            departure.spans.append((span.origin, span.raw))
    return departure
