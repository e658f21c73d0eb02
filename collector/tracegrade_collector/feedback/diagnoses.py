"""Runs the scorers whose `also_when` asks for people's feedback, on a trace that has left."""

import asyncio
import time
from collections.abc import Callable, Collection
from typing import Any

from tracegrade.annotation import additions, trace_verdict
from tracegrade.annotation.encode import ROOT
from tracegrade.feedback import SCOPE
from tracegrade.otlp.groups import Packed
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade.scoring.sampling import sample_point
from tracegrade.traces.values import scope_name
from tracegrade_collector.feedback.kept import KeptTrace, KeptTraces
from tracegrade_collector.feedback.received import Received, no_parent
from tracegrade_collector.processors import Departure
from tracegrade_collector.processors.chain import Chain
from tracegrade_collector.results import Root
from tracegrade_collector.scoring import Request, Update
from tracegrade_collector.scoring.service import ScoringService
from tracegrade_collector.settings import Settings
from tracegrade_collector.store.base import Store
from tracegrade_collector.supervision import contained, spawn
from tracegrade_collector.table.table import TraceTable
from tracegrade_collector.table.trace import LiveTrace
from tracegrade_collector.telemetry.logs import log, warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

_FLUSH_SECONDS = 0.25
_SECOND_LOOK = "feedback"  # sets its saved results and its `evaluation` spans apart from those of the first


class Diagnoses:
    """Keeps traces while a rule has a `human.` key, and gives each to the scorers again when such feedback has left."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        table: TraceTable,
        scoring: ScoringService,
        chain: Chain,
        human_values: Callable[[bytes], dict[str, list[Any]]],
        settle: Callable[[Received, list[bytes]], None],
        metrics: Metrics,
    ) -> None:
        """`settle` hears that nothing more is owed on a piece of feedback, and which saved results may go."""
        self._settings, self._table, self._scoring, self._chain = settings, table, scoring, chain
        self._human_values, self._settle, self._metrics = human_values, settle, metrics
        self._store, self._rereading = store, asyncio.Lock()
        self._kept = KeptTraces(settings, metrics)
        self._owed: dict[bytes, Received] = {}  # by trace
        self._running: dict[bytes, tuple[int, asyncio.Task[None]]] = {}  # by trace, with its partition
        self._answers: dict[Request, asyncio.Future[Update]] = {}

    @property
    def names(self) -> Collection[str]:
        """Of the feedback that rules ask for."""
        return self._scoring.active.human_names if self._settings.feedback_seconds else ()

    def keep(self, trace: LiveTrace) -> None:
        if trace.root and trace.request and trace.update and not trace.request.skip:
            kept = trace.request.traces[0], trace.update.results, trace.keep is not False
            self._kept.add(KeptTrace(trace.trace_id, trace.root.span_id, *kept))

    def take(self, received: Received) -> None:
        if not (received.is_human and received.feedback.name in self.names):
            self._settle(received, [])
            return
        if earlier := self._owed.get(received.trace_id):  # one look sees both
            self._settle(earlier, [])
        self._owed[received.trace_id] = received
        self.start(received.trace_id)

    def start(self, trace_id: bytes) -> None:
        """If a look is owed. It waits for the one before, so that no judge is asked twice."""
        received = self._owed.get(trace_id)
        if received and trace_id not in self._running and not self._table.unfinished(trace_id, received.partition):
            self._running[trace_id] = received.partition, spawn(self._look(self._owed.pop(trace_id)))

    def scored(self, update: Update) -> None:
        if update.is_final and (answer := self._answers.get(update.request)) and not answer.done():
            answer.set_result(update)

    def revoked(self, partitions: Collection[int]) -> None:
        self._owed = {trace_id: each for trace_id, each in self._owed.items() if each.partition not in partitions}
        for trace_id, (partition, task) in list(self._running.items()):
            if partition in partitions:
                task.cancel()
                del self._running[trace_id]

    async def _look(self, received: Received) -> None:
        trace_id, keys = received.trace_id, []
        with contained("feedback"):
            human = self._human_values(trace_id)
            if not (found := await self._kept.find(trace_id) or await self._reread(received.root)):
                self._metrics.feedback_outcomes["not_kept",] += 1
                text = "Rules cannot see feedback on trace %s, which is not kept. See %s and %s."
                settings = "TRACEGRADE_FEEDBACK_SECONDS", "TRACEGRADE_FEEDBACK_MB"
                warn_rarely("not kept", text, trace_id.hex(), *settings, every=3600)
            for kept in found:
                keys.append(key := trace_id + kept.root_id + _SECOND_LOOK.encode())
                update = await self._score(kept, key, human)
                if results := update.results:
                    renewed = {result.scorer for result in results}
                    kept.results = [*(each for each in kept.results if each.scorer not in renewed), *results]
                    await self._send(kept, update, received)
                    await self._kept.change(kept)
        self._settle(received, keys)
        del self._running[trace_id]
        self.start(trace_id)

    async def _reread(self, root: Root | None) -> list[KeptTrace]:
        """From a shared journal, for a trace that another replica kept. Its earlier results are not known here."""
        if root is None or root.end / 1e9 < time.time() - self._settings.feedback_seconds:
            return []
        async with self._rereading:
            found = await self._store.reread(root.trace_id, root.span_id, root.start / 1e9, root.end / 1e9)
        if found is None:
            return []
        spans = [group for group in found[0] if scope_name(group[0].scope) != SCOPE]
        self._kept.add(kept := KeptTrace(root.trace_id, root.span_id, (spans, found[1]), (), has_left=True))
        await self._kept.flush()
        return [kept]

    async def _score(self, kept: KeptTrace, key: bytes, human: dict[str, list[Any]]) -> Update:
        request = Request(
            key=key,
            trace_id=kept.trace_id,
            traces=[kept.trace],
            size=_size_of(kept.trace),
            point=sample_point(kept.trace_id),
            quiet=0,
            human=human,
            earlier=kept.results,
        )
        answer = self._answers[request] = asyncio.Future[Update]()
        try:
            self._scoring.submit(request)
            return await answer
        finally:
            del self._answers[request]
            self._scoring.cancel(request)

    async def _send(self, kept: KeptTrace, update: Update, received: Received) -> None:
        spans = {SpanHead.FromString(raw).span_id: (origin, raw) for origin, group in kept.trace[0] for raw in group}
        root = spans[kept.root_id]
        departure = Departure(results=update.results, root=Root.of(*root), summary=update.summary, root_id=kept.root_id)
        departure.identity = [_SECOND_LOOK, *received.identity]
        notes = additions(update.results, trace_verdict(kept.results))
        if kept.has_left:
            departure.late_notes = [(*spans.get(target, root), note) for target, note in notes.items()]
        else:
            departure.late_notes = [(root[0], no_parent(kept.trace_id, received.given), notes[ROOT])]
        sent = asyncio.Event()
        self._chain.send(departure, sent.set)
        await sent.wait()

    async def run(self) -> None:
        names: Collection[str] | None = None
        while True:
            if self.names != names:
                if not self.names:
                    await self._kept.delete()
                if names is not None:
                    log.info("%s", self.summary() or "No rule asks for people's feedback now, so no trace is kept.")
                names = self.names
            if names:
                await self._kept.flush()
                await self._kept.expire()
            await asyncio.sleep(_FLUSH_SECONDS)

    def summary(self) -> str | None:
        if not self.names:
            return None
        asked = ", ".join(f"human.{name}" for name in sorted(self.names))
        return (
            f"GenAI traces are kept on disk, with their content, for {self._settings.feedback_seconds:g} s "
            f"(TRACEGRADE_FEEDBACK_SECONDS), because a rule asks for {asked}."
        )

    async def close(self) -> None:
        for _, task in self._running.values():
            task.cancel()
        await self._kept.close()


def _size_of(trace: Packed) -> int:
    return sum(len(raw) for groups in trace for _, group in groups for raw in group)
