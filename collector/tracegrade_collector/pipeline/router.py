"""Takes each record apart as far as it must. A span goes one of three ways:

- straight on, if no scorer samples its trace;
- to the table, if a scorer may apply to its trace, or `KEEP_RATE` must decide on it;
- otherwise among the ordinary spans.

One that brings feedback is no part of its trace, and goes to the desk.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from tracegrade.feedback import SCOPE as FEEDBACK_SCOPE
from tracegrade.otlp.groups import Group, pack, split
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.validation import trace_ids_of
from tracegrade.otlp.views_pb2 import LogHead
from tracegrade.scoring.sampling import sample_point
from tracegrade.traces.logs import is_genai_log
from tracegrade.traces.values import scope_name
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.pipeline.checkpoint import Checkpointer
from tracegrade_collector.pipeline.feedback import FeedbackStage
from tracegrade_collector.pipeline.ordinary import BATCH_SPANS, Batch, OrdinarySpans
from tracegrade_collector.scoring.service import ScoringService
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import SCORED, SENT, SETTLED, Record
from tracegrade_collector.store.base import Store
from tracegrade_collector.supervision import contained
from tracegrade_collector.table.table import Arrival, TraceTable
from tracegrade_collector.table.trace import Item
from tracegrade_collector.telemetry.metrics import Metrics

_TAKEN = b""  # in place of a trace id
_MAX_FORWARDING = 2048
_ID_BYTES = 130  # of a trace id in a set


class Router:
    """Sorts the spans and log records of each record by trace."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        scoring: ScoringService,
        table: TraceTable,
        outbox: Outbox,
        checkpointer: Checkpointer,
        feedback: FeedbackStage,
        metrics: Metrics,
    ) -> None:
        self._settings, self._store, self._scoring, self._table = settings, store, scoring, table
        self._outbox, self._checkpointer, self._feedback, self._metrics = outbox, checkpointer, feedback, metrics
        count = partial(scoring.count_unassembled, "filtered")
        self.ordinary = OrdinarySpans(settings, store, outbox, checkpointer, count)
        # A scorer that starts must not be given the rest of a trace. The older set is dropped when the newer is full.
        self._unsampled: set[bytes] = set()
        self._unsampled_before: set[bytes] = set()
        self._forwarding: Counter[str] = Counter()  # whole requests in the outbox, by signal

    @property
    def rate(self) -> float:
        """The share of traces that are sampled. Only a trace's root may name its session, so sessions need all."""
        return 1 if self._settings.keep_rate < 1 or self._scoring.session_rate else self._scoring.trace_rate

    async def route_spans(self, record: Record, held_since: float) -> None:
        payload, record.payload = record.payload, b""
        trace_ids, record.trace_ids = record.trace_ids or trace_ids_of(payload), None
        groups = split(payload)
        if any(scope_name(origin.scope) == FEEDBACK_SCOPE for origin, _ in groups):
            trace_ids = self._take_feedback(record, groups, trace_ids)
        distinct = set(trace_ids)
        distinct.discard(_TAKEN)
        known = self._table.known(distinct, record.partition)
        sampled = self._sample(distinct - known)
        if len(known) + len(sampled) < len(distinct):
            with contained("feedback"):
                self._feedback.passed(payload, groups, trace_ids, distinct - known - sampled)
        is_fresh = record.marks is None
        if is_fresh and not known and not sampled:
            self.forward(record, payload, len(trace_ids))
            return
        new = self._wanted(sampled, payload, groups, trace_ids)
        ordinary = sampled - new
        marks = record.marks = _marks_of(record, len(trace_ids))
        if self._settings.forward != "all":
            marks[:] = bytes(mark | SENT if trace_id else mark for trace_id, mark in zip(trace_ids, marks, strict=True))
        elif is_fresh and len(ordinary) == len(distinct) and len(marks) <= BATCH_SPANS:
            batch = Batch(record, range(len(marks)), payload, ordinary, record.arrival, held_since)
            self.ordinary.add(record.partition, batch)
            return

        spans = [(origin, span) for origin, group in groups for span in group]
        assembled: dict[bytes, list[Item]] = {trace_id: [] for trace_id in known | new}
        waiting: tuple[list[int], list[int]] = [], []  # those that have yet to be sent, and the others
        onward: list[int] = []
        for index, (trace_id, mark) in enumerate(zip(trace_ids, marks, strict=True)):
            if trace_id == _TAKEN:
                continue
            if trace_id in ordinary and not mark & SCORED:
                waiting[mark].append(index)
            elif trace_id in assembled and not mark & SCORED:
                origin, span = spans[index]
                assembled[trace_id].append(Item.span(span, origin, record, index, mark == SENT, held_since))
            elif mark & SENT:
                marks[index] = SETTLED
            else:
                onward.append(index)
        if onward:
            done = partial(self._checkpointer.mark_indexes, record, onward, SETTLED)
            self._outbox.add_spans([spans[index] for index in onward], done, partial(self._settle, record, onward))
        elif record.settled:
            self._checkpointer.settle(record)
        for was_sent, indexes in enumerate(waiting):
            for start in range(0, len(indexes), BATCH_SPANS):
                part = indexes[start : start + BATCH_SPANS]
                payload, ids = pack([spans[index] for index in part]), {trace_ids[index] for index in part}
                batch = Batch(record, part, payload, ids, record.arrival, held_since, bool(was_sent))
                self.ordinary.add(record.partition, batch)
        await self._assemble(record, {trace_id: items for trace_id, items in assembled.items() if items}, {})

    def _take_feedback(self, record: Record, groups: list[Group], trace_ids: Sequence[bytes]) -> list[bytes]:
        """Gives the trace ids, with `_TAKEN` for each span that brings feedback."""
        marks = record.marks = _marks_of(record, len(trace_ids))
        rest = list(trace_ids)
        for index, (origin, span) in enumerate((origin, span) for origin, group in groups for span in group):
            if scope_name(origin.scope) == FEEDBACK_SCOPE:
                rest[index] = _TAKEN
                if marks[index] != SETTLED:
                    item = Item.span(span, origin, record, index, marks[index] == SENT, 0)
                    self._feedback.desk.arrived(item, record.partition, record.arrival)
        return rest

    async def join_logs(self, record: Record) -> None:
        """Each GenAI log record joins its trace. These are copies: the logs themselves are forwarded in their lane."""
        payload, record.payload = record.payload, b""
        groups = split(payload) if self._scoring.active.pool.scorers else []
        logs = [(origin, raw) for origin, group in groups for raw in group]
        earlier = _marks_of(record, len(logs))
        by_trace: dict[bytes, list[Item]] = defaultdict(list)
        for index, (origin, raw) in enumerate(logs):
            if is_genai_log(raw) and not earlier[index] & SCORED:
                trace_id = LogHead.FromString(raw).trace_id
                if len(trace_id) == 16 and any(trace_id):
                    by_trace[trace_id].append(Item.log(raw, origin, record, index))
        trace_ids = set(by_trace)
        wanted = self._table.known(trace_ids, record.partition) | _below(self.rate, self._unseen(trace_ids))
        marks = record.marks = bytearray([SETTLED]) * len(logs)
        for trace_id in wanted:
            for item in by_trace[trace_id]:
                marks[item.index] = SENT
        self._checkpointer.next.records.add(record)
        await self._assemble(record, {}, {trace_id: by_trace[trace_id] for trace_id in wanted})

    async def _assemble(self, record: Record, spans: dict[bytes, list[Item]], logs: dict[bytes, list[Item]]) -> None:
        """Give the table these items, each trace's with what it had before."""
        trace_ids = spans.keys() | logs.keys()
        earlier: dict[bytes, list[Item]] = defaultdict(list)
        for trace_id, item in await self.ordinary.claim(trace_ids):
            earlier[trace_id].append(item)
        for trace_id in trace_ids:
            copy = self._table.needs_copy(trace_id, record.partition)
            if isinstance(copy, int):
                copy = await self._store.copy_of(trace_id, copy)
            items = earlier.get(trace_id, []) + spans.get(trace_id, [])
            self._table.arrived(
                Arrival(trace_id, record.partition, record.arrival, items, logs.get(trace_id, []), copy)
            )

    def _sample(self, trace_ids: set[bytes]) -> set[bytes]:
        """Those that a scorer samples. A trace is sampled whole or not at all."""
        ordinary = self.ordinary.known(trace_ids)
        new = self._unseen(trace_ids - ordinary)
        sampled = _below(self.rate, new)
        self._metrics.traces_seen[()] += len(new)
        if len(sampled) < len(new):
            self._scoring.count_unassembled("sampled_out", len(new) - len(sampled))
            self._unsampled |= new - sampled if sampled else new
            if 2 * _ID_BYTES * len(self._unsampled) > self._settings.memory.unsampled_ids:
                self._unsampled_before, self._unsampled = self._unsampled, set()
        return sampled | ordinary

    def _unseen(self, trace_ids: set[bytes]) -> set[bytes]:
        return trace_ids - self._unsampled - self._unsampled_before

    def _wanted(
        self, sampled: set[bytes], payload: bytes, groups: list[Group], trace_ids: Sequence[bytes]
    ) -> set[bytes]:
        if self._settings.keep_rate < 1 or not sampled:
            return sampled
        clues = self._scoring.active.clues
        return _below(clues.blind_rate, sampled) | clues.find(payload, groups, trace_ids, sampled)

    def has_room_for(self, signal: Signal) -> bool:
        """For logs or metrics. A small request takes much more memory than its size, so their number is bounded too."""
        return self._forwarding[signal] < _MAX_FORWARDING and self._outbox.has_room_for(signal)

    def forward(self, record: Record, payload: bytes, count: int | None = None) -> None:
        """Send the request on as it came."""
        record.payload = b""
        if self._settings.forward == "all":
            self._forwarding[record.stream] += 1
            done = partial(self._forwarded, record)
            progress = partial(self._settle, record, range(count)) if count else None
            self._outbox.add_request(Signal(record.stream), payload, count, done, progress=progress)
        else:
            self._checkpointer.settle(record)

    def _settle(self, record: Record, indexes: Sequence[int], positions: range) -> None:
        """So that a restart repeats little of an export that leaves in pieces."""
        record.marks = record.marks or bytearray(len(indexes))
        self._checkpointer.mark_indexes(record, indexes[positions.start : positions.stop], SETTLED)

    def _forwarded(self, record: Record) -> None:
        self._forwarding[record.stream] -= 1
        self._checkpointer.settle(record)


def _below(rate: float, trace_ids: set[bytes]) -> set[bytes]:
    if rate >= 1:
        return trace_ids
    return {trace_id for trace_id in trace_ids if sample_point(trace_id) < rate} if rate else set()


def _marks_of(record: Record, count: int) -> bytearray:
    """Those of an earlier run, unless they are not one for each item, as after damage."""
    return record.marks if record.marks and len(record.marks) == count else bytearray(count)
