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
from tracegrade.otlp.groups import LazyGroup, Origin, items_of, pack, split, split_lazily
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

_Placed = tuple[int, bytes, tuple[Origin, bytes]]  # a span, after its index in its record and its trace id
_MAX_FORWARDING = 2048
_SMALL_BYTES = 2**14  # of a request whose roots are looked for together with others'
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
        # Where every trace is sampled, every span is read, and often twice.
        groups: Sequence[LazyGroup] = split(payload) if self.rate == 1 else split_lazily(payload)
        count = len(trace_ids)
        indexes: Sequence[int] = range(count)  # of the spans of `groups`, in the record
        if feedback := {origin for origin, _ in groups if scope_name(origin.scope) == FEEDBACK_SCOPE}:
            indexes = self._take_feedback(record, items_of(groups), feedback)
            groups, trace_ids = [each for each in groups if each[0] not in feedback], [trace_ids[i] for i in indexes]
        distinct = set(trace_ids)
        known = self._table.known(distinct, record.partition)
        new, ordinary = self._sort(distinct - known, payload, groups, trace_ids)
        is_fresh = record.marks is None
        if is_fresh and not (known or new or ordinary):
            self.forward(record, payload, count)
            return
        marks = record.marks = _marks_of(record, count)
        if self._settings.forward != "all":
            for index in indexes:
                marks[index] |= SENT
        elif is_fresh and len(ordinary) == len(distinct) and count <= BATCH_SPANS:
            self.ordinary.add(record.partition, Batch(record, indexes, payload, ordinary, record.arrival, held_since))
            return

        assembled: dict[bytes, list[Item]] = {trace_id: [] for trace_id in known | new}
        waiting: tuple[list[_Placed], list[_Placed]] = [], []  # those that have yet to be sent, and the others
        onward, onward_at = [], []
        for index, trace_id, span in zip(indexes, trace_ids, items_of(groups), strict=True):
            mark = marks[index]
            if trace_id in assembled and not mark & SCORED:
                assembled[trace_id].append(Item.span(span[1], span[0], record, index, mark == SENT, held_since))
            elif trace_id in ordinary and not mark & SCORED:
                waiting[mark].append((index, trace_id, span))
            elif mark & SENT:
                marks[index] = SETTLED
            else:
                onward.append(span)
                onward_at.append(index)
        if onward:
            done = partial(self._checkpointer.mark_indexes, record, onward_at, SETTLED)
            self._outbox.add_spans(onward, done, partial(self._settle, record, onward_at))
        elif record.settled:
            self._checkpointer.settle(record)
        for was_sent, placed in enumerate(waiting):
            for start in range(0, len(placed), BATCH_SPANS):
                part, ids, spans = zip(*placed[start : start + BATCH_SPANS], strict=True)
                batch = Batch(record, part, pack(spans), set(ids), record.arrival, held_since, bool(was_sent))
                self.ordinary.add(record.partition, batch)
        await self._assemble(record, {trace_id: items for trace_id, items in assembled.items() if items}, {})

    def _take_feedback(self, record: Record, spans: list[tuple[Origin, bytes]], origins: set[Origin]) -> list[int]:
        """Hands the spans of these origins to the desk, and gives the indexes of the others."""
        marks = record.marks = _marks_of(record, len(spans))
        for index, (origin, span) in enumerate(spans):
            if origin in origins and marks[index] != SETTLED:
                item = Item.span(span, origin, record, index, marks[index] == SENT, 0)
                self._feedback.desk.arrived(item, record.partition, record.arrival)
        return [index for index, (origin, _) in enumerate(spans) if origin not in origins]

    async def join_logs(self, record: Record) -> None:
        """Each GenAI log record joins its trace. These are copies: the logs themselves are forwarded in their lane."""
        payload, record.payload = record.payload, b""
        logs = items_of(split_lazily(payload)) if self._scoring.active.pool.scorers else []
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

    def _sort(
        self, unknown: set[bytes], payload: bytes, groups: Sequence[LazyGroup], trace_ids: Sequence[bytes]
    ) -> tuple[set[bytes], set[bytes]]:
        """Of the traces that the table does not know, those that go to it and the ordinary ones. The rest pass."""
        clues, finder = self._scoring.active.clues, self._feedback.finder
        sampled = self._sample(unknown)
        if finder and not sampled and len(payload) < _SMALL_BYTES and unknown.issuperset(trace_ids):
            self._feedback.find_roots_soon(groups, trace_ids)
            return set(), set()
        blind = _below(1 if self._settings.keep_rate < 1 else clues.blind_rate, sampled)
        unsure = (unknown if finder else sampled) - blind
        genai = clues.find(payload, groups, trace_ids, unsure) if unsure else set()
        if finder and len(sampled) < len(unknown):
            with contained("feedback"):
                finder.see(groups, len(payload), trace_ids, unknown - sampled, genai - sampled)
        return blind | (genai & sampled), sampled - blind - genai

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
