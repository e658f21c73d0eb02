"""Takes each piece of feedback from the journal to its trace, in the first of these ways that is open:

- on its span, if the table still holds that;
- on an `evaluation` span under it, if the table or the store of results knows the trace's root;
- on an `evaluation` span with no parent, once it has waited for the trace timeout.

Like a span, it is marked as sent when the backend has it, and as scored when no judge's run is owed on it.
Its wait goes by arrival in the journal, so that downtime and a backlog do not count.
"""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from tracegrade.errors import ConfigError
from tracegrade.otlp.groups import Origin, scope_named
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade.traces.values import as_str, resource_attributes
from tracegrade_collector.feedback.ledger import Ledger
from tracegrade_collector.feedback.received import Received, no_parent, stand_in, with_feedback
from tracegrade_collector.processors import Departure
from tracegrade_collector.results import Label, Root
from tracegrade_collector.results.keeper import Keeper
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import SENT, SETTLED
from tracegrade_collector.supervision import contained
from tracegrade_collector.table.actions import Export
from tracegrade_collector.table.table import TraceTable
from tracegrade_collector.table.trace import Item, LiveTrace
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

SCOPE = scope_named("tracegrade")
_WAITING_BYTES = 16 * MIB  # beyond this, the oldest stop waiting
_ON_ONE_SPAN = 32  # more go on `evaluation` spans, so that feedback cannot make a span too large for the backend
_LOOKUPS_AT_ONCE = 256


@dataclass(slots=True, eq=False)
class _Waiting:
    """The feedback on one trace that has yet to leave."""

    partition: int
    since: float
    received: list[Received] = field(default_factory=list)
    is_due: bool = False  # it leaves after the next look for its root
    is_crowded_out: bool = False  # the same, even if its trace is on its way


class Desk:
    """Holds feedback until it has a place. Only `run` waits for anything."""

    def __init__(
        self,
        settings: Settings,
        table: TraceTable,
        results: Keeper,
        send: Callable[[Departure, Callable[[], None]], None],
        mark: Callable[[Iterable[Item], int], None],
        then: Callable[[Received], None],
        metrics: Metrics,
    ) -> None:
        """`then` takes over each piece that the backend has, and marks it as scored."""
        self._timeout, self._table, self._results = settings.trace_timeout_seconds, table, results
        self._send, self._mark, self._then, self._metrics = send, mark, then, metrics
        self.ledger = Ledger(results.note_label, metrics)
        self._waiting: dict[bytes, _Waiting] = {}
        self._by_age: dict[int, OrderedDict[bytes, _Waiting]] = defaultdict(OrderedDict)  # of those not yet due
        self._weight = 0
        self._to_look_up: dict[bytes, None] = {}
        self._has_lookups = asyncio.Event()
        self._riding: dict[Export, list[Received]] = {}

    # From the router

    def arrived(self, item: Item, partition: int, time: float) -> None:
        try:
            received = Received.read(item, partition)
        except ConfigError as error:
            warn_rarely("feedback", "Left out feedback that came over OTLP: %s", error)
            self._drop(item, "invalid")
            return
        if (waiting := self._waiting.get(trace_id := received.trace_id)) is None:
            waiting = self._waiting[trace_id] = self._by_age[partition][trace_id] = _Waiting(partition, time)
        waiting.received.append(received)
        self._weight += received.weight
        self._ask(trace_id)

    def note_roots(self, roots: list[Root]) -> None:
        """These traces are at the backend, or on their way."""
        self._results.note_roots(roots)
        if self._waiting:
            for root in roots:
                self.look_again(root.trace_id)

    def look_again(self, trace_id: bytes) -> None:
        if trace_id in self._waiting:
            self._ask(trace_id)

    def read_up_to(self, partition: int, time: float) -> None:
        by_age, excess = self._by_age[partition], self._weight - _WAITING_BYTES
        while by_age:
            trace_id, waiting = next(iter(by_age.items()))
            if excess <= 0 and waiting.since + self._timeout > time:
                return
            del by_age[trace_id]
            waiting.since, waiting.is_due, waiting.is_crowded_out = time, True, excess > 0
            excess -= sum(each.weight for each in waiting.received)
            self._ask(trace_id)

    def revoked(self, partitions: Collection[int]) -> None:
        for trace_id, waiting in list(self._waiting.items()):
            if waiting.partition in partitions:
                self._remove(trace_id, waiting.received)
        self.ledger.clear()

    # On a span that leaves

    def board(self, export: Export) -> None:
        """Add what waits for the spans of this export, before the processors see it."""
        trace, spans = export.trace, export.departure.spans
        if (waiting := self._waiting.get(trace.trace_id)) is None:
            return
        root = _own_root(trace)
        by_span: dict[bytes, list[Received]] = defaultdict(list)
        for each in waiting.received:
            by_span[each.target or (root.span_id if root else b"")].append(each)
        for position, item in enumerate(export.items if spans else ()):
            # Feedback on a later part waits for the store of results, which may have an earlier label for it.
            if item.span_id in by_span and item.end and (item is root or trace.is_whole):
                place = root.as_root(trace.trace_id) if root else None
                taken = self._take(trace.trace_id, by_span.pop(item.span_id)[:_ON_ONE_SPAN], place)
                for each in taken:
                    self._count(each, (root or item).origin.resource, "on_span")
                spans[position] = item.origin, with_feedback(spans[position][1], taken)
                departure = export.departure
                for each in sorted(taken, key=lambda each: each.given):
                    event = item.origin, item.raw, each.event(item.end)
                    (departure.logged_feedback if each.is_logged else departure.feedback).append(event)
                self._riding.setdefault(export, []).extend(taken)
        self.look_again(trace.trace_id)

    def exported(self, export: Export) -> None:
        if self._riding:
            self._delivered(self._riding.pop(export, []))

    # On an `evaluation` span

    async def run(self) -> None:
        while True:
            await self._has_lookups.wait()
            self._has_lookups.clear()
            while self._to_look_up:
                trace_ids, found = self.lookups(), {}
                with contained("feedback"):  # a store that fails costs feedback its place, and no more
                    found = await self._results.find(trace_ids)
                self.looked_up(trace_ids, found)
                await asyncio.sleep(0)

    def lookups(self) -> list[bytes]:
        """The next traces to look for in the store."""
        trace_ids = list(islice(self._to_look_up, _LOOKUPS_AT_ONCE))
        for trace_id in trace_ids:
            del self._to_look_up[trace_id]
        return trace_ids

    def looked_up(self, trace_ids: list[bytes], found: dict[bytes, tuple[Root | None, list[Label]]]) -> None:
        for trace_id in trace_ids:
            root, labels = found.get(trace_id, (None, []))
            if waiting := self._waiting.get(trace_id):
                self.ledger.recall(labels)
                # If it has been asked for again meanwhile, this answer may be out of date.
                if root or trace_id not in self._to_look_up or waiting.is_crowded_out:
                    self._place(trace_id, waiting, root)

    def _place(self, trace_id: bytes, waiting: _Waiting, root: Root | None) -> None:
        ready, trace = waiting.received, self._table.unfinished(trace_id, waiting.partition)
        if trace and (own := _own_root(trace)) and own.has_left and trace.keep:
            root = own.as_root(trace_id)
        if trace and trace.is_whole and not waiting.is_crowded_out:
            held = {item.span_id for item in trace.held if not item.has_left}
            ready = [each for each in ready if each.target not in held] if root and root.span_id not in held else []
        elif not (root or waiting.is_due):
            ready = []
        for each in self._take(trace_id, ready, root):
            self._send_alone(each, root)
        # The figures need not wait for the trace, unless the span that is named may turn out to be its root.
        self._enter(trace_id, [each for each in waiting.received if not each.target], root)
        if waiting.is_due and waiting.received:  # its trace is on its way
            waiting.is_due = False
            self._by_age[waiting.partition][trace_id] = waiting

    def _send_alone(self, received: Received, root: Root | None) -> None:
        if root:
            # An SDK gives a log record no trace id without a span id, so that one may be made up.
            target = b"" if received.is_logged else received.target
            parent = stand_in(root.trace_id, target or root.span_id, root.start, root.end)
        else:
            parent = no_parent(received.trace_id, received.given)
        self._count(received, root.resource if root else b"", "under_span" if root else "no_trace")
        origin = Origin((root or received.item.origin).resource, SCOPE)
        note = received.note(SpanHead.FromString(parent).end_time_unix_nano)
        departure = Departure(late_notes=[(origin, parent, note)], identity=received.identity)
        departure.root_id = root.span_id if root else b""
        departure.feedback = [] if received.is_logged else departure.late_notes
        self._send(departure, partial(self._delivered, [received]))

    # Either way

    def _ask(self, trace_id: bytes) -> None:
        self._to_look_up[trace_id] = None
        self._has_lookups.set()

    def _enter(self, trace_id: bytes, received: list[Received], root: Root | None) -> list[Received]:
        """Gives those that are no repeats."""
        new: list[Received] = []
        repeats: list[Received] = []
        for each in received:
            each.root = root
            if root and each.target == root.span_id:
                each.target = b""
            (new if each.is_entered or self.ledger.enter(each) else repeats).append(each)
        for each in repeats:
            self._drop(each.item, "repeat")
        self._remove(trace_id, repeats)
        return new

    def _take(self, trace_id: bytes, received: list[Received], root: Root | None) -> list[Received]:
        """These wait no longer. Gives those that must be sent: an earlier run may have sent some."""
        taken = self._enter(trace_id, received, root)
        self._remove(trace_id, taken)
        self._delivered([each for each in taken if each.item.has_left])
        return [each for each in taken if not each.item.has_left]

    def _remove(self, trace_id: bytes, received: list[Received]) -> None:
        if gone := set(received):
            waiting = self._waiting[trace_id]
            waiting.received = [each for each in waiting.received if each not in gone]
            self._weight -= sum(each.weight for each in gone)
            if not waiting.received:
                del self._waiting[trace_id]
                self._by_age[waiting.partition].pop(trace_id, None)

    def _count(self, received: Received, resource: bytes, outcome: str) -> None:
        self._metrics.feedback_outcomes[outcome,] += 1
        self.ledger.count(received, as_str(resource_attributes(resource).get("service.name")) or "")

    def _drop(self, item: Item, outcome: str) -> None:
        self._metrics.feedback_outcomes[outcome,] += 1
        self._mark([item], SETTLED)

    def _delivered(self, received: list[Received]) -> None:
        for each in received:
            self._mark([each.item], SENT)
            self._then(each)


def _own_root(trace: LiveTrace) -> Item | None:
    """The span that stands for the whole trace, which the entry span of a queued job does not."""
    return trace.root if trace.root and (trace.root.is_root or trace.earlier is None) else None
