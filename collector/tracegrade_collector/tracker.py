"""The life of the traces that are assembled: opened, closed, added to late, or opened again by a root."""

from collections.abc import Collection

from tracegrade.traces import Trace
from tracegrade_collector.assembler import Assembler, Closed, CloseReason, Item, LiveTrace, Place
from tracegrade_collector.pipeline.checkpoint import Ledger
from tracegrade_collector.processors.chain import Chain
from tracegrade_collector.processors.score import GIVEN_UP
from tracegrade_collector.scoring.active import Plan
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import Record
from tracegrade_collector.telemetry.metrics import Metrics


class Tracker:
    def __init__(self, settings: Settings, plan: Plan, chain: Chain, ledger: Ledger, metrics: Metrics) -> None:
        self._settings, self._plan, self._chain, self._ledger, self._metrics = settings, plan, chain, ledger, metrics
        self._closed = ledger.closed
        self._thinning = settings.keep_rate < 1
        self.assemblers: dict[int, Assembler] = {}  # by partition
        self.shedding = False  # new traces are forwarded with a skip
        self.holding = True  # False at the end of a shutdown
        metrics.gauge(
            "open_traces",
            "Traces that wait for more spans.",
            lambda: sum(len(each.open) for each in self.assemblers.values()),
        )

    @property
    def weight(self) -> int:
        return sum(assembler.weight for assembler in self.assemblers.values())

    def known(self, trace_ids: set[bytes], partition: int) -> set[bytes]:
        opened, closed = self._assembler(partition).open, self._closed
        return {each for each in trace_ids if each in opened or each in closed} if opened or closed else set()

    def add_spans(self, trace_id: bytes, point: float, items: list[Item], record: Record) -> None:
        assembler = self._assembler(record.partition)
        trace = assembler.open.get(trace_id)
        earlier = trace.earlier if trace else self._closed.get(trace_id)
        if earlier is not None and not (items := self._without_repeats(earlier, items)):
            return
        if trace is None and earlier is not None:
            self._add_late(self._new_trace(trace_id, record.partition, point, earlier), earlier, items)
        else:
            self._add(assembler, trace or self._new_trace(trace_id, record.partition, point), items, [], record.arrival)

    def add_logs(self, trace_id: bytes, point: float, items: list[Item], record: Record) -> None:
        assembler = self._assembler(record.partition)
        trace = assembler.open.get(trace_id) or self._new_trace(trace_id, record.partition, point)
        self._add(assembler, trace, [], items, record.arrival)

    def may_reopen(self, trace_id: bytes, partition: int) -> bool:
        earlier = self._closed.get(trace_id)
        return (
            earlier is not None
            and earlier.reason is CloseReason.ENTRY_SPAN
            and trace_id not in self._assembler(partition).open
        )

    async def reopen(self, trace_id: bytes, point: float, items: list[Item], record: Record) -> None:
        """More has come for a trace that was scored under an entry span. It may bring the true root."""
        earlier = self._closed[trace_id]
        if not (items := self._without_repeats(earlier, items)):
            return None
        if earlier.keep is None and earlier.live:  # undecided, and now in two parts that must agree
            earlier.live.keep = True
            self._chain.advance(earlier.live)
        copy = await self._ledger.copy_of(trace_id, earlier)
        trace = self._new_trace(trace_id, record.partition, point, earlier)
        if copy is None:
            return self._add_late(trace, earlier, items)
        # If the trace was dropped by score, it is decided afresh, and whole.
        place, since = Place.HELD if earlier.keep is False else Place.LEFT, items[0].held_since
        spans = [Item.span(raw, origin, None, 0, place, since) for origin, group in copy[0] for raw in group]
        logs = [Item(raw, origin, None, 0) for origin, group in copy[1] for raw in group]
        return self._add(self._assembler(record.partition), trace, spans + items, logs, record.arrival)

    def close_due(self, partition: int, now: float) -> None:
        for trace in self._assembler(partition).close_due(now):
            trace.quiet = now - trace.last_seen
            self.closed(trace)

    def closed(self, trace: LiveTrace) -> None:
        """Remember a trace that the assembler has closed, and start it down the chain."""
        reason, earlier = trace.reason, trace.earlier
        assert reason is not None
        self._metrics.traces_closed[reason,] += 1
        ids = b"".join([item.span_id for item in trace.spans.values() if item.end])
        memory = trace.memory = Closed(reason, ids, trace.keep, live=trace)
        trace.wants_scoring = True
        if reason in GIVEN_UP:
            memory.genai = Trace.from_groups(*trace.packed()).is_genai
            trace.root = trace.root or _entry_among(trace)
            memory.root_id = trace.root.span_id if trace.root and earlier is None else b""
        elif reason is CloseReason.ENTRY_SPAN and trace.root:
            memory.root_id = trace.root.span_id
        if earlier is not None and reason is not CloseReason.SETTLED and memory.root_id in (b"", earlier.root_id):
            # It has its score, and no new root. A second entry span is told why it gets none.
            trace.root = _entry_among(trace)
            trace.wants_scoring = trace.root is not None
            memory.root_id = earlier.root_id
            memory.reason = CloseReason.LATE if reason in GIVEN_UP else CloseReason.ENTRY_SPAN
        if trace.spans:  # log records alone must not make their spans late
            self._closed.remember(trace.trace_id, memory)
        else:
            trace.memory = None
        self._chain.advance(trace)

    def drop(self, partitions: Collection[int]) -> None:
        """These partitions have gone to another replica, which reads their open traces again."""
        for partition in partitions:
            self.assemblers.pop(partition, None)
        for trace in [trace for trace in self._chain.traces if trace.partition in partitions]:
            self._chain.drop(trace)

    def _add(self, assembler: Assembler, trace: LiveTrace, spans: list[Item], logs: list[Item], now: float) -> None:
        is_new = not trace.spans
        if repeats := assembler.add(trace, spans, logs, now):
            self._discard(repeats)
        if self.shedding and is_new and trace.reason is None:
            assembler.close(trace, CloseReason.OVERLOADED)
        if trace.reason is None:
            self._chain.advance(trace)
        else:
            self.closed(trace)

    def _add_late(self, trace: LiveTrace, earlier: Closed, items: list[Item]) -> None:
        self._discard(trace.add_spans(items))
        self._closed.extend(trace.trace_id, [item.span_id for item in trace.spans.values() if item.end])
        trace.memory, trace.reason = earlier, CloseReason.LATE
        if earlier.reason in GIVEN_UP:
            # It was given up before its root came. The root is where people look for the reason.
            earlier.genai = earlier.genai or Trace.from_groups(*trace.packed()).is_genai
            trace.root = trace.root or (None if earlier.root_id else _entry_among(trace))
            earlier.root_id = trace.root.span_id if trace.root else earlier.root_id
            trace.reason, trace.wants_scoring = earlier.reason, True
        self._chain.advance(trace)

    def _without_repeats(self, earlier: Closed, items: list[Item]) -> list[Item]:
        items, repeats = earlier.sift(items)
        self._discard(repeats)
        return items

    def _discard(self, repeats: list[Item]) -> None:
        if repeats:
            self._metrics.discarded["traces", "repeat"] += len(repeats)
            self._ledger.discard(repeats)

    def _new_trace(self, trace_id: bytes, partition: int, point: float, earlier: Closed | None = None) -> LiveTrace:
        trace = LiveTrace(trace_id, partition, point, earlier)
        trace.holds = self.holding and (self._thinning or point < self._plan.trace_rate)
        trace.keep = None if self._thinning else True
        return trace

    def _assembler(self, partition: int) -> Assembler:
        if partition not in self.assemblers:
            times = self._settings.settle_seconds, self._settings.trace_timeout_seconds
            self.assemblers[partition] = Assembler(*times, self._settings.max_trace_age_seconds)
        return self.assemblers[partition]


def _entry_among(trace: LiveTrace) -> Item | None:
    return next((item for item in trace.topmost() if item.record and item.is_entry), None)
