"""Takes each journal record apart as far as it must: straight on if nothing in it is wanted, else into traces."""

import time
from collections import Counter
from functools import partial

from tracegrade.otlp.groups import Origin, split
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.validation import trace_ids_of
from tracegrade.otlp.views_pb2 import LogHead
from tracegrade.scoring.sampling import sample_point
from tracegrade.traces import is_genai_log
from tracegrade_collector.assembler import Item, Place
from tracegrade_collector.assembler.closed import PassedTraces
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.pipeline.checkpoint import Ledger
from tracegrade_collector.scoring.active import Plan
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import SCORED, SENT, SETTLED, Record
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.tracker import Tracker

_MAX_FORWARDING = 2048


class Router:
    def __init__(
        self,
        settings: Settings,
        plan: Plan,
        tracker: Tracker,
        outbox: Outbox,
        ledger: Ledger,
        metrics: Metrics,
    ) -> None:
        self._plan, self._tracker, self._outbox = plan, tracker, outbox
        self._ledger, self._metrics = ledger, metrics
        self._forwards = settings.forward == "all"
        self._thinning = settings.keep_rate < 1
        self._passed = PassedTraces(int(settings.memory_mb * MIB / 16_000))
        self._unsampled = 0
        self._forwarding: Counter[str] = Counter()  # whole requests in the outbox, by signal

    async def route_spans(self, record: Record, delay: float) -> None:
        """`delay` is how much of their hold time the spans have already spent in the journal."""
        payload, record.payload = record.payload, b""
        trace_ids, record.trace_ids = record.trace_ids or trace_ids_of(payload), None
        wanted = self._wanted(set(trace_ids), record.partition, spans=True)
        if not wanted and record.marks is None:
            return self.forward(record, payload, len(trace_ids))
        marks = record.marks = _marks_of(record, len(trace_ids))
        if not self._forwards:
            marks[:] = bytes(mark | SENT for mark in marks)

        by_trace: dict[bytes, list[Item]] = {trace_id: [] for trace_id in wanted}
        onward: list[tuple[Origin, bytes]] = []
        onward_at: list[int] = []
        index, since = 0, time.monotonic() - delay
        for origin, spans in split(payload):
            for span in spans:
                mark, items = marks[index], by_trace.get(trace_ids[index])
                if items is not None and not mark & SCORED:
                    items.append(Item.span(span, origin, record, index, Place.LEFT if mark else Place.HELD, since))
                elif mark & SENT:
                    marks[index] = SETTLED
                else:
                    onward.append((origin, span))
                    onward_at.append(index)
                index += 1
        if onward:
            done = partial(self._ledger.mark_indexes, record, onward_at, SETTLED)
            self._outbox.add_spans(onward, done, partial(self._sent_part, record, onward_at))
        elif record.settled:
            self._ledger.settle(record)
        for trace_id, items in by_trace.items():
            if items:
                if self._tracker.may_reopen(trace_id, record.partition):
                    await self._tracker.reopen(trace_id, wanted[trace_id], items, record)
                else:
                    self._tracker.add_spans(trace_id, wanted[trace_id], items, record)
        return None

    def _sent_part(self, record: Record, indexes: list[int], part: range) -> None:
        self._ledger.mark_indexes(record, indexes[part.start : part.stop], SETTLED)

    def join_logs(self, record: Record) -> None:
        """Each GenAI log record joins its trace. These are copies: the logs themselves are forwarded in their lane."""
        payload, record.payload = record.payload, b""
        logs = [(origin, raw) for origin, group in split(payload) for raw in group] if self._plan.pool.scorers else []
        known = _marks_of(record, len(logs))
        by_trace: dict[bytes, list[Item]] = {}
        for index, (origin, raw) in enumerate(logs):
            if is_genai_log(raw) and not known[index] & SCORED:
                trace_id = LogHead.FromString(raw).trace_id
                if len(trace_id) == 16 and any(trace_id) and trace_id not in self._ledger.closed:
                    by_trace.setdefault(trace_id, []).append(Item(raw, origin, record, index))
        marks = record.marks = bytearray([SETTLED]) * len(logs)
        for trace_id, point in self._wanted(set(by_trace), record.partition, spans=False).items():
            for item in by_trace[trace_id]:
                marks[item.index] = SENT
            self._tracker.add_logs(trace_id, point, by_trace[trace_id], record)
        self._ledger.mark_indexes(record, (), SENT)

    def has_room_for(self, signal: Signal) -> bool:
        """For logs or metrics. A small request takes much more memory than its size, so their number is bounded too."""
        return self._forwarding[signal] < _MAX_FORWARDING and self._outbox.has_room_for(signal)

    def forward(self, record: Record, payload: bytes, count: int | None = None) -> None:
        """Send the request on as it came."""
        record.payload = b""
        if self._forwards:
            self._forwarding[record.stream] += 1
            done = partial(self._forwarded, record)
            progress = partial(self._forwarded_part, record, count) if count else None
            self._outbox.add_request(Signal(record.stream), payload, count, done, progress=progress)
        else:
            self._ledger.settle(record)

    def _forwarded_part(self, record: Record, count: int, positions: range) -> None:
        """So that a restart repeats little of a large request that leaves in pieces."""
        record.marks = record.marks or bytearray(count)
        self._ledger.mark_indexes(record, positions, SETTLED)

    def _forwarded(self, record: Record) -> None:
        self._forwarding[record.stream] -= 1
        self._ledger.settle(record)

    def _wanted(self, trace_ids: set[bytes], partition: int, *, spans: bool) -> dict[bytes, float]:
        """The traces to assemble, each with its sample point. A trace is wanted whole or not at all."""
        known = self._tracker.known(trace_ids, partition)
        new = self._passed.unseen(trace_ids - known if known else trace_ids)
        # Only a trace's root may name its session, so a session scorer needs them all.
        rate = 1 if self._thinning or self._plan.session_rate else self._plan.trace_rate
        wanted = {trace_id: point for trace_id in new if (point := sample_point(trace_id)) < rate} if rate else {}
        if spans:
            self._metrics.traces_seen[()] += len(new)
            self._unsampled += len(new) - len(wanted)
            self._passed.add(new - wanted.keys() if wanted else new)
        return wanted | {trace_id: sample_point(trace_id) for trace_id in known}

    def count_unsampled(self) -> None:
        if self._unsampled:
            for info in self._plan.trace_scorers:
                for stage in "seen", "sampled_out":
                    self._metrics.scorer_traces[info.name, stage] += self._unsampled
            self._unsampled = 0


def _marks_of(record: Record, count: int) -> bytearray:
    """Those of an earlier run, unless they are not one for each item, as after damage."""
    return record.marks if record.marks and len(record.marks) == count else bytearray(count)
