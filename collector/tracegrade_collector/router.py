"""Takes each journal record apart as far as it must: straight on if nothing in it is wanted, else into traces."""

import time
from functools import partial

from tracegrade.otlp.groups import Origin, split
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.views_pb2 import LogHead
from tracegrade.scoring.sampling import sample_point
from tracegrade.traces import is_genai_log
from tracegrade_collector.assembler import Item, Place
from tracegrade_collector.assembler.closed import PassedTraces
from tracegrade_collector.exporter.batches import count_items
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.grading.plan import Plan
from tracegrade_collector.journal import SCORED, SENT, SETTLED, Journal, Record
from tracegrade_collector.ledger import Ledger
from tracegrade_collector.metrics import Metrics
from tracegrade_collector.receiver.validation import trace_ids_of
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.tracker import Tracker


class Router:
    def __init__(
        self,
        settings: Settings,
        journal: Journal,
        plan: Plan,
        tracker: Tracker,
        outbox: Outbox,
        ledger: Ledger,
        metrics: Metrics,
    ) -> None:
        self._journal, self._plan, self._tracker, self._outbox = journal, plan, tracker, outbox
        self._ledger, self._metrics = ledger, metrics
        self._forwards = settings.forward == "all"
        self._thinning = settings.keep_rate < 1
        self._passed = PassedTraces(int(settings.memory_mb * MIB / 16_000))
        self._unsampled = 0

    async def route_spans(self, record: Record, delay: float) -> None:
        """`delay` is how much of their hold time the spans have already spent in the journal."""
        payload, record.payload = record.payload, b""
        trace_ids, record.trace_ids = record.trace_ids or trace_ids_of(payload), None
        wanted = self._wanted(set(trace_ids), record.partition, spans=True)
        if not wanted and record.marks is None:
            return self._pass_whole(record, payload, len(trace_ids))
        marks = record.marks = record.marks or bytearray(len(trace_ids))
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
            self._outbox.add_spans(onward, partial(self._ledger.mark_indexes, record, onward_at, SETTLED))
        elif record.settled:
            self._ledger.settle(record)
        for trace_id, items in by_trace.items():
            if items:
                if self._tracker.may_reopen(trace_id, record.partition):
                    await self._tracker.reopen(trace_id, wanted[trace_id], items, record)
                else:
                    self._tracker.add_spans(trace_id, wanted[trace_id], items, record)
        return None

    def route_logs(self, record: Record) -> None:
        """Log records go on as they came. A copy of each GenAI one joins its trace."""
        payload, record.payload = record.payload, b""
        by_trace: dict[bytes, list[Item]] = {}
        if self._plan.pool.scorers:
            records = [(origin, raw) for origin, group in split(payload) for raw in group]
            for index, (origin, raw) in enumerate(records):
                if is_genai_log(raw) and not (record.marks and record.marks[index] & SCORED):
                    trace_id = LogHead.FromString(raw).trace_id
                    if len(trace_id) == 16 and any(trace_id) and trace_id not in self._ledger.closed:
                        by_trace.setdefault(trace_id, []).append(Item(raw, origin, record, index))
        wanted = self._wanted(set(by_trace), record.partition, spans=False)
        count, sent = count_items(payload), not self._forwards or bool(record.marks and record.marks[0] & SENT)
        marks = record.marks = bytearray([SETTLED if sent else SCORED]) * count
        for trace_id, point in wanted.items():
            for item in by_trace[trace_id]:
                marks[item.index] &= ~SCORED
            self._tracker.add_logs(trace_id, point, by_trace[trace_id], record)
        done = partial(self._ledger.mark_indexes, record, range(count), SENT)
        if sent:
            done()
        else:
            self._outbox.add_request(Signal.LOGS, payload, count, done, partial(self._journal.reload, record))

    def route_metrics(self, record: Record) -> None:
        payload, record.payload = record.payload, b""
        self._pass_whole(record, payload, None)

    def _pass_whole(self, record: Record, payload: bytes, count: int | None) -> None:
        if self._forwards:
            done, reload = partial(self._ledger.settle, record), partial(self._journal.reload, record)
            self._outbox.add_request(Signal(record.stream), payload, count, done, reload)
        else:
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
