"""Joins the parts of `feedback/` to the table, the journal and the store of results."""

import asyncio
from collections.abc import Collection, Sequence
from functools import partial

from tracegrade.otlp.groups import LazyGroup, Origin, items_of, join
from tracegrade.traces import Trace
from tracegrade_collector.feedback.desk import Desk
from tracegrade_collector.feedback.diagnoses import Diagnoses
from tracegrade_collector.feedback.received import Received
from tracegrade_collector.feedback.roots import RootFinder
from tracegrade_collector.pipeline.checkpoint import Checkpointer
from tracegrade_collector.processors.chain import Chain
from tracegrade_collector.results.keeper import Keeper
from tracegrade_collector.scoring.service import ScoringService
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import SCORED
from tracegrade_collector.store.base import Store
from tracegrade_collector.supervision import contained, keep_running
from tracegrade_collector.table.table import TraceTable
from tracegrade_collector.table.trace import LiveTrace
from tracegrade_collector.telemetry.metrics import Metrics


class FeedbackStage:
    """Hears of every trace that passes or finishes, and keeps what later feedback will need of it."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        table: TraceTable,
        scoring: ScoringService,
        chain: Chain,
        checkpointer: Checkpointer,
        results: Keeper,
        metrics: Metrics,
    ) -> None:
        self._settings, self._scoring, self._checkpointer, self._results = settings, scoring, checkpointer, results
        self.desk = Desk(settings, table, results, chain.send, checkpointer.mark, self._delivered, metrics)
        self.diagnoses = Diagnoses(
            settings, store, table, scoring, chain, self.desk.ledger.values, self._settle, metrics
        )
        self.finder = RootFinder(self.desk.note_roots) if results.keeps else None
        self._small: dict[Origin, list[tuple[bytes, bytes]]] = {}  # spans, each after its trace id

    async def run(self) -> None:
        await asyncio.gather(keep_running("feedback", self.desk.run), keep_running("feedback", self.diagnoses.run))

    def find_roots_soon(self, groups: Sequence[LazyGroup], trace_ids: Sequence[bytes]) -> None:
        """In a small request that passes. Those of one turn of the event loop cost little more together than one."""
        if not self._small:
            asyncio.get_running_loop().call_soon(self._find_roots)
        for trace_id, (origin, span) in zip(trace_ids, items_of(groups), strict=True):
            self._small.setdefault(origin, []).append((trace_id, span))

    def _find_roots(self) -> None:
        small, self._small = self._small, {}
        groups = [(origin, [span for _, span in spans]) for origin, spans in small.items()]
        trace_ids = [trace_id for spans in small.values() for trace_id, _ in spans]
        payload, among = join(groups), set(trace_ids)
        assert self.finder
        with contained("feedback"):
            genai = self._scoring.active.clues.find(payload, groups, trace_ids, among)
            self.finder.see(groups, len(payload), trace_ids, among, genai)

    def finished(self, trace: LiveTrace) -> None:
        is_wanted = trace.keep is not False or self.diagnoses.names
        if trace.root and is_wanted and self._is_genai(trace):
            if trace.keep is not False:
                self.desk.note_roots([trace.root.as_root(trace.trace_id)])
            if self.diagnoses.names:
                self.diagnoses.keep(trace)
        self.desk.look_again(trace.trace_id)
        self.diagnoses.start(trace.trace_id)

    def revoked(self, partitions: Collection[int]) -> None:
        self.desk.revoked(partitions)
        self.diagnoses.revoked(partitions)

    def _is_genai(self, trace: LiveTrace) -> bool:
        """Unless `KEEP_RATE` or a filter asks for ordinary traces, no other reaches the table."""
        if self._settings.keep_rate == 1 and not self._scoring.active.clues.blind_rate:
            return True
        return bool(trace.memory and trace.memory.genai) or Trace(*trace.packed()).is_genai

    def _delivered(self, received: Received) -> None:
        # The journal must not forget it before its label is stored.
        self._results.after_write(partial(self.diagnoses.take, received))

    def _settle(self, received: Received, keys: list[bytes]) -> None:
        self._checkpointer.mark([received.item], SCORED)
        self._checkpointer.next.finished += keys
