"""A trace's life. Events come in as calls, and what must be done about them goes out through `actions`.

    OPEN ──▶ SCORING ──▶ FOLLOWING ──▶ LEAVING ──▶ DONE

A trace skips the phases that it has no need of, and a hand-over ends it in any. In every phase before LEAVING,
a span whose hold time is up leaves ahead of the rest.

There are two times. Closing goes by arrival in the journal, so that downtime and a backlog do not count as quiet.
Holding goes by the monotonic clock, since it is a promise to whoever waits for the span.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple, Protocol
from zlib import crc32

from tracegrade.annotation import trace_verdict
from tracegrade.errors import Skip
from tracegrade.otlp.groups import Packed
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade.scoring.sampling import sample_point
from tracegrade.traces import Trace
from tracegrade_collector.processors import Departure
from tracegrade_collector.scoring import OVERLOADED, Request, Update
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import SENT, SETTLED
from tracegrade_collector.store.formats import MAX_BYTES, MAX_SPANS, ClosedRow, CloseReason, Gap, Loss, SavedResult
from tracegrade_collector.table.actions import Action, Cancel, Export, Finish, Mark, RecordTurn, ReportTwins, Score
from tracegrade_collector.table.closed import Closed, ClosedTraces
from tracegrade_collector.table.jobs import finished_root, job_entries
from tracegrade_collector.table.placement import place
from tracegrade_collector.table.timers import Alarms, OpenTraces, Quiet
from tracegrade_collector.table.trace import Item, LiveTrace, Phase
from tracegrade_collector.telemetry.metrics import Metrics

_TOO_LARGE = Skip(f"too large: over {MAX_SPANS:,} spans or {MAX_BYTES >> 20} MiB", "too_large")
_TOO_OLD = Skip("too old: still growing after TRACEGRADE_MAX_TRACE_AGE_SECONDS", "too_old")
_LOST_STEPS = Skip(
    "incomplete trace: the job's first steps were not kept, after TRACEGRADE_TRACE_TIMEOUT_SECONDS or a hand-over",
    "incomplete",
)
# The reasons to close a trace that is not whole, with what its scorers and its session are told.
_GIVEN_UP: dict[CloseReason | None, tuple[Skip, Loss]] = {
    CloseReason.OVERLOADED: (OVERLOADED, Loss.OVERLOADED),
    CloseReason.TOO_LARGE: (_TOO_LARGE, Loss.TOO_LARGE),
    CloseReason.TOO_OLD: (_TOO_OLD, Loss.TOO_OLD),
}


class Scorers(Protocol):
    """What the table needs to know of the scorers in force."""

    @property
    def trace_rate(self) -> float: ...

    @property
    def session_rate(self) -> float: ...

    def expects_results(self, point: float, trace: Packed) -> bool:
        """For a root that must leave before a worker has read its trace."""


class Arrival(NamedTuple):
    """What one record brings for one trace."""

    trace_id: bytes
    partition: int
    time: float
    spans: list[Item]
    logs: list[Item]
    copy: Packed | None = None  # see `needs_copy`


class TraceTable:
    """Holds every assembled trace, from its first span until the journal may forget it."""

    def __init__(
        self, settings: Settings, scorers: Scorers, gap_in: Callable[[bytes], Gap | None], metrics: Metrics
    ) -> None:
        self._settings, self._scorers, self._gap_in, self._metrics = settings, scorers, gap_in, metrics
        self.actions: deque[Action] = deque()
        self.shedding = False  # while set, new traces are forwarded with a skip
        self.spared = 0.0  # but for this random share of them
        self._holding = True
        self._hold_seconds = settings.hold_seconds - min(0.25, settings.hold_seconds / 10)  # leaves time to export
        self._now = 0.0
        self._traces: dict[LiveTrace, None] = {}  # all but those that are DONE
        self._open: dict[int, OpenTraces] = defaultdict(
            lambda: OpenTraces(settings.settle_seconds, settings.trace_timeout_seconds)
        )
        self._closed = ClosedTraces(settings.trace_timeout_seconds, settings.memory.closed_traces)
        self._unfinished: dict[Closed, LiveTrace] = {}  # the trace that each memory is of, until it is DONE
        self._followers: dict[Closed, list[LiveTrace]] = {}
        self._scoring: dict[Request, LiveTrace] = {}
        self._alarms = Alarms()

    # Questions

    @property
    def traces(self) -> Collection[LiveTrace]:
        return self._traces.keys()

    @property
    def open_count(self) -> int:
        return sum(map(len, self._open.values()))

    @property
    def open_weight(self) -> int:
        return sum(traces.weight for traces in self._open.values())

    def known(self, trace_ids: set[bytes], partition: int) -> set[bytes]:
        """Those that are open, or remembered as closed."""
        return (self._open[partition].keys() & trace_ids) | (self._closed.keys() & trace_ids)

    def unfinished(self, trace_id: bytes, partition: int) -> LiveTrace | None:
        """The trace with this id that has closed and is not DONE, or else the one that is open."""
        closed = self._closed.get(trace_id)
        return (closed and self._unfinished.get(closed)) or self._open[partition].get(trace_id)

    def needs_copy(self, trace_id: bytes, partition: int) -> Packed | int | None:
        """A trace whose final root may still come is opened again, whole. Gives its copy, or a stored copy's number."""
        earlier = self._closed.get(trace_id)
        if earlier is None or earlier.reason is not CloseReason.ENTRY_SPAN or trace_id in self._open[partition]:
            return None
        return self._unfinished[earlier].packed() if earlier in self._unfinished else earlier.copy

    # Events

    def arrived(self, arrival: Arrival) -> None:
        trace_id, spans, logs = arrival.trace_id, arrival.spans, arrival.logs
        open_traces = self._open[arrival.partition]
        trace = open_traces.get(trace_id)
        if earlier := self._closed.get(trace_id):
            spans, logs = self._without_repeats(earlier, arrival)
            if not spans and not logs:
                return
        if trace is None:
            trace = self._new_trace(trace_id, arrival.partition, earlier)
            trace.first_seen = arrival.time
            if earlier and arrival.copy:
                self._reopen(trace, earlier, arrival.copy)
            elif earlier and not self._may_begin_job(trace, earlier, spans, logs):
                self._add(trace, spans, logs)
                self._close_late(trace, earlier)
                return
        is_new = not trace.spans
        self._add(trace, spans, logs)
        trace.last_seen = arrival.time
        if len(trace.spans) + len(trace.twins) > MAX_SPANS or trace.size > MAX_BYTES:
            self._give_up(trace, CloseReason.TOO_LARGE)
        elif arrival.time - trace.first_seen > self._settings.max_trace_age_seconds:
            self._give_up(trace, CloseReason.TOO_OLD)
        elif self.shedding and is_new and sample_point(b"spared" + trace_id) >= self.spared:
            self._give_up(trace, CloseReason.OVERLOADED)
        else:
            if self.shedding and is_new:
                trace.share = self.spared
            open_traces.put(trace)
            self._advance(trace)

    def read_up_to(self, partition: int, time: float) -> None:
        """Nothing that arrived before this time is still to come."""
        open_traces = self._open[partition]
        for trace, quiet in open_traces.due(time):
            if quiet is Quiet.SETTLE_TIME:
                self._close_if_rooted(trace, time)
            elif quiet is Quiet.TWICE_THAT:
                self._close_jobs(trace, time)
                self._close_if_under_one_span(trace, time)
            else:
                self._time_out(trace, time)
            if trace.phase is Phase.OPEN:
                open_traces.put(trace, Quiet(quiet + 1))

    def tick(self, now: float, *, exporter_is_full: bool) -> None:
        """While the exporter is full, letting a span go would cost it its results and gain nothing."""
        self._now = now
        for trace in () if exporter_is_full else self._alarms.take_due(now):
            self._advance(trace, overdue=True)

    def scored(self, update: Update) -> None:
        if (trace := self._scoring.get(update.request)) is None:
            return
        trace.update = update
        if update.delivered:
            trace.delivered = trace.delivered.union(update.delivered)
        if update.is_final:
            del self._scoring[update.request]
            self._leave_or_follow(trace)
        else:
            self._record_turn(trace)

    def acknowledged(self, action: Export | RecordTurn) -> None:
        trace = action.trace
        trace.in_flight -= 1
        is_last = trace.phase is Phase.LEAVING and not trace.in_flight
        if isinstance(action, Export):  # only this marks a span as sent, since a job may have taken it over
            self._mark_sent(trace, action.items, [] if is_last else list(action.carried))
        else:
            trace.is_writing_turn = False
        if is_last:
            self._finish(trace)

    def partly_exported(self, export: Export, span: bytes) -> None:
        """This span of it has left, as the processors made it, while others are held up."""
        head = SpanHead.FromString(span)
        if item := export.item_of.get(head.span_id):
            self._mark_sent(export.trace, [item], export.carried_for.get(head.span_id, []))
        elif head.span_id not in export.trace.spans and head.parent_span_id not in export.item_of:
            self._mark_sent(export.trace, [], export.carried_for.get(head.parent_span_id, []))  # an `evaluation` span

    def copied(self, action: Finish, number: int) -> None:
        for memory in filter(None, [action.trace.memory, action.row]):
            memory.copy = number

    def assigned(self, rows: Collection[ClosedRow]) -> None:
        """Learn which traces an earlier run, or a partition's earlier owners, have finished."""
        for row in rows:
            self._closed.forget(row.trace_id)
        for row in rows:
            closed = self._closed.get(row.trace_id) or self._closed.remember(row.trace_id, Closed(row.reason))
            closed.reason, closed.keep, closed.genai = row.reason, row.keep, row.genai
            closed.root_id, closed.copy = row.root_id, row.copy
            closed.has_digests &= bool(row.digests or not row.span_ids)
            self._closed.extend(row.trace_id, row.span_ids, row.digests)

    def revoked(self, partitions: Collection[int]) -> None:
        """Let go of these partitions' traces, unsettled. Their next owner reads them again."""
        for trace in [trace for trace in self._traces if trace.partition in partitions]:
            if trace.request and self._scoring.pop(trace.request, None):
                self.actions.append(Cancel(trace.request))
            if memory := trace.memory or trace.earlier:
                self._closed.forget(trace.trace_id)  # if the partition comes back, its spans must be no repeats
                self._followers.pop(memory, None)
            self._end(trace)
        for partition in partitions:
            self._open.pop(partition, None)

    def shed(self, room: float, *, stalled_only: bool) -> bool:
        """Give up the quietest open traces until the rest fit in `room` bytes. Says whether there were any."""
        before = excess = self.open_weight - room
        for open_traces in sorted(self._open.values(), key=lambda each: -each.weight):
            for trace in open_traces.quietest(stalled_only=stalled_only):
                if excess <= 0:
                    break
                excess -= trace.weight
                self._give_up(trace, CloseReason.OVERLOADED)
        return excess < before

    def close_rooted(self) -> None:
        """At shutdown: score what has its root, without waiting for it to settle."""
        for trace in [trace for trace in self._traces if trace.phase is Phase.OPEN]:
            self._close_if_rooted(trace, trace.last_seen)

    def stop_holding(self, phases: Collection[Phase]) -> None:
        """At shutdown: let held spans go. Their traces stay in the journal, and are scored after the restart."""
        self._holding = False
        for trace in [trace for trace in self._traces if trace.phase in phases]:
            trace.holds = False
            self._advance(trace, overdue=True)

    def expire(self, now: float, *, caught_up: bool) -> None:
        """While there is a backlog, the late spans of an old trace may still be in it."""
        in_use = {trace.trace_id for trace in self._traces if trace.memory or trace.earlier}
        self._closed.expire(now, in_use, by_age=caught_up)

    # To OPEN

    def _new_trace(self, trace_id: bytes, partition: int, earlier: Closed | None) -> LiveTrace:
        point, keeps_all = sample_point(trace_id), self._settings.keep_rate == 1
        holds = self._holding and self._hold_seconds > 0 and (point < self._scorers.trace_rate or not keeps_all)
        keep = True if keeps_all else None
        trace = LiveTrace(trace_id, partition, point, holds, keep, earlier, is_whole=earlier is None)
        self._traces[trace] = None
        return trace

    def _add(self, trace: LiveTrace, spans: list[Item], logs: list[Item]) -> None:
        twins = len(trace.twins)
        self._discard(trace.add(spans, logs))
        if len(trace.twins) > twins:
            self.actions.append(ReportTwins(trace.trace_id))

    def _without_repeats(self, earlier: Closed, arrival: Arrival) -> tuple[list[Item], list[Item]]:
        """The spans and log records that say something new about a closed trace."""
        known = self._closed.index_of(arrival.trace_id)
        new: list[Item] = []
        repeats: list[Item] = []
        for item in filter(attrgetter("record"), arrival.spans):  # the closed trace had the copies
            is_repeat = item.span_id in known and (item.digest in known or not item.end or not earlier.has_digests)
            (repeats if is_repeat else new).append(item)
        self._discard(repeats)
        if earlier.reason is not CloseReason.ENTRY_SPAN and any(item.span_id in known for item in new):
            self.actions.append(ReportTwins(arrival.trace_id))
        useless = {log for log in arrival.logs if log.span_id in known or not log.span_id}
        if useless:
            self.actions.append(Mark(list(useless), SETTLED))
        return new, [log for log in arrival.logs if log not in useless]

    def _discard(self, repeats: list[Item]) -> None:
        if repeats := [item for item in repeats if item.record]:
            self._metrics.discarded["traces", "repeat"] += len(repeats)
            self.actions.append(Mark(repeats, SETTLED))

    def _reopen(self, trace: LiveTrace, earlier: Closed, copy: Packed) -> None:
        if earlier.keep is None and earlier in self._unfinished:
            self._decide(self._unfinished[earlier], keep=True)  # it is in two parts now, which must agree
        has_left = earlier.keep is not False  # a dropped trace is decided afresh, and whole
        spans = [Item.span(raw, origin, None, 0, has_left, self._now) for origin, group in copy[0] for raw in group]
        logs = [Item.log(raw, origin, None, 0) for origin, group in copy[1] for raw in group]
        trace.add(spans, logs)
        trace.is_whole = True

    def _may_begin_job(self, trace: LiveTrace, earlier: Closed, spans: list[Item], logs: list[Item]) -> bool:
        """Whether late spans may be work that the finished request has queued, as opposed to its own last steps."""
        if earlier.reason not in (CloseReason.SETTLED, CloseReason.ENTRY_SPAN):
            return False
        known, here = self._closed.index_of(trace.trace_id), {item.span_id for item in spans}
        return bool(logs) or any(
            item.is_entry or item.is_consumer or not (item.parent_id in known or item.parent_id in here)
            for item in spans
            if not item.is_root
        )

    # From OPEN

    def _close_if_rooted(self, trace: LiveTrace, time: float) -> None:
        if (root := trace.root) is None or not trace.is_whole or trace.is_outlived:
            return
        # A span that ended after the root and lacks its parent is of a stream or a job that still runs.
        running = [top for top in trace.topmost() if top.end > root.end and not top.is_root and not top.is_entry]
        if running and not root.is_unfinished:
            trace.is_outlived = True
        else:
            self._close(trace, CloseReason.SETTLED, root, time)

    def _close_jobs(self, trace: LiveTrace, time: float) -> None:
        """Work that a queue ran after the request had ended is scored on its own, under its entry span."""
        was_settled = trace.earlier is not None and trace.earlier.reason is CloseReason.SETTLED
        if not (entries := job_entries(trace, request_has_ended=was_settled)):
            return
        if trace.earlier is None:
            trace.keep = True  # it is in several parts now, which must agree
            trace.earlier = self._closed.remember(trace.trace_id, Closed(CloseReason.ENTRY_SPAN, keep=True))
            self._unfinished[trace.earlier] = trace
        awaits_root = trace.is_whole and finished_root(trace) is None
        for entry, (spans, logs) in zip(entries, trace.take_branches(entries), strict=True):
            job = self._new_trace(trace.trace_id, trace.partition, trace.earlier)
            self._add(job, spans, logs)
            job.last_seen, job.share = trace.last_seen, trace.share
            if awaits_root:
                trace.add([item.copy() for item in job.spans.values()], [log.copy() for log in logs])
            self._close(job, CloseReason.ENTRY_SPAN, entry, time)

    def _close_if_under_one_span(self, trace: LiveTrace, time: float) -> None:
        tops = trace.topmost()
        if not trace.is_whole:
            known = self._closed.index_of(trace.trace_id)
            if (tops or not trace.logs) and all(top.is_root or top.parent_id in known for top in tops):
                self._close(trace, CloseReason.LATE, None, time)
        elif root := finished_root(trace):
            orphans = [top for top in tops if top.record and not top.is_root]
            if not any(root.record is None or top.end > root.end for top in orphans):
                self._close(trace, CloseReason.SETTLED, root, time)
        elif len(tops) == 1 and tops[0].end and tops[0].is_entry:
            # A load balancer never sends the root, whereas a caller of ours ends its client span at once.
            self._close(trace, CloseReason.ENTRY_SPAN, tops[0], time)

    def _time_out(self, trace: LiveTrace, time: float) -> None:
        if trace.is_whole and (true_root := finished_root(trace)):
            self._close(trace, CloseReason.SETTLED, true_root, time)
        elif trace.earlier is None:
            # In a cycle, no span is topmost.
            root = min(trace.topmost() or trace.spans.values(), key=lambda item: item.span_id, default=None)
            self._close(trace, CloseReason.ROOT_NEVER_ARRIVED, root, time)
        elif trace.is_whole:  # it has its score, and no new root. A second entry span is told why it gets none
            self._close(trace, CloseReason.ROOT_NEVER_ARRIVED, _new_entry(trace), time)
        else:
            trace.digests = _lost_children(trace)
            self._close(trace, CloseReason.LATE, None, time)

    def _give_up(self, trace: LiveTrace, reason: CloseReason) -> None:
        if trace.earlier and not trace.is_whole:
            trace.earlier.reason, trace.earlier.root_id = reason, b""
        self._close(trace, reason, trace.root or _new_entry(trace), trace.last_seen)

    def _close_late(self, trace: LiveTrace, earlier: Closed) -> None:
        """If the trace was given up before its root came, the root is told why: that is where people look."""
        if earlier.reason in _GIVEN_UP:
            root = trace.root or (None if earlier.root_id else _new_entry(trace))
            self._close(trace, earlier.reason, root, trace.last_seen, counts=False)
        else:
            self._close(trace, CloseReason.LATE, None, trace.last_seen, counts=False)

    def _close(
        self, trace: LiveTrace, reason: CloseReason, root: Item | None, time: float, *, counts: bool = True
    ) -> None:
        """The results go on `root`. Without one, or with one that was scored before, nothing is scored."""
        self._open[trace.partition].remove(trace)
        if counts and (trace.spans or trace.logs):
            self._metrics.traces_closed[reason,] += 1
        trace.reason, trace.root = reason, root
        is_again = trace.earlier and root and root.span_id in self._closed.index_of(trace.trace_id)
        memory = self._remember(trace, reason, root)
        skip = None
        if reason in _GIVEN_UP:
            skip, trace.loss = _GIVEN_UP[reason]
            memory.root_id = root.span_id if root else memory.root_id
        elif gap := self._gap_in(trace.trace_id):
            skip, trace.loss = gap.skip, gap.loss
        elif root and not trace.is_whole and self._has_lost_children(trace):
            skip, trace.loss = _LOST_STEPS, Loss.INCOMPLETE
        if skip:
            self._learn_from_part(trace, memory)
        is_scored = root is not None and (root.record is not None or trace.earlier is None)
        trace.owes_turn = self._scorers.session_rate > 0 and (is_scored or skip is not None)
        if root is None or not is_scored:
            self._leave_or_follow(trace)
            return
        trace.phase = Phase.SCORING
        # The key is the same after a restart. It tells a finished root from the unfinished one with its id.
        key = trace.trace_id + root.span_id + (root.digest if is_again else b"")
        request = trace.request = Request(
            key=key,
            trace_id=trace.trace_id,
            traces=[trace.packed()],
            size=trace.weight,
            point=trace.point,
            share=trace.share,
            quiet=time - trace.last_seen,
            skip=skip,
            is_genai=memory.genai,
        )
        self._scoring[request] = trace
        self.actions.append(Score(request))
        if not skip:  # which is answered at once, in time for the root
            self._advance(trace)

    def _has_lost_children(self, job: LiveTrace) -> bool:
        if not all(item.record for item in job.spans.values()):  # it has them back, from its trace's copy
            return False
        return not self._closed.index_of(job.trace_id).isdisjoint(map(_lost_child_of, job.spans))

    def _remember(self, trace: LiveTrace, reason: CloseReason, root: Item | None) -> Closed:
        if trace.earlier and not trace.is_whole:
            memory = trace.earlier
        else:
            memory = Closed(CloseReason.ENTRY_SPAN if _may_grow(trace, root) else reason, trace.keep)
            self._release(trace, trace.earlier)
            if not trace.spans:  # log records alone must not make their spans late
                return memory
            self._unfinished[self._closed.remember(trace.trace_id, memory)] = trace
            if memory.reason is CloseReason.ENTRY_SPAN:  # a partition's next owner does not have the copy
                trace.digests += _lost_children(trace)
        trace.memory = memory
        # A copy does not vouch for a span that may not have left: after a restart, that must be read as new.
        ended = [item for item in trace.all_spans() if item.end and (item.record or item.was_delivered)]
        trace.span_ids += b"".join([item.span_id for item in ended])
        trace.digests += b"".join([item.digest for item in ended])
        self._closed.extend(trace.trace_id, trace.span_ids, trace.digests)
        return memory

    def _learn_from_part(self, trace: LiveTrace, memory: Closed) -> None:
        """The parts of a trace that cannot be scored leave one by one, and each may know what the others do not."""
        part = Trace(*trace.packed())
        memory.genai = memory.genai or part.is_genai
        if self._scorers.session_rate:
            memory.session_id = part.session_id or memory.session_id

    # To FOLLOWING and LEAVING

    def _leave_or_follow(self, trace: LiveTrace) -> None:
        earlier = trace.earlier
        if trace.keep is None and earlier and earlier.keep is None and earlier in self._unfinished:
            if not _has_error(trace):
                trace.phase = Phase.FOLLOWING
                self._followers.setdefault(earlier, []).append(trace)
                self._advance(trace)
                return
            self._decide(self._unfinished[earlier], keep=True)
        trace.phase = Phase.LEAVING
        self._advance(trace)

    def _advance(self, trace: LiveTrace, *, overdue: bool = False) -> None:
        """Send what may leave now. `overdue` says that a hold time is up."""
        if trace.phase is Phase.DONE:
            return
        is_last = trace.phase is Phase.LEAVING
        leaving = []
        if is_last or not trace.holds:
            leaving = trace.held
        elif overdue:
            latest = self._now - self._hold_seconds + 0.01
            leaving = list(takewhile(lambda item: item.held_since <= latest, trace.held))
        if trace.keep is None and (leaving or is_last):
            was_following = trace.phase is Phase.FOLLOWING
            self._decide(trace, keep=not is_last or self._is_worth_keeping(trace))
            if was_following:  # and so the decision has sent it on
                return
        if leaving:
            trace.held = trace.held[len(leaving) :]
        self._record_turn(trace)
        if leaving or is_last or overdue:
            # Late results wait for each other, so that one `evaluation` span carries them all.
            self._export(trace, leaving, late_too=is_last or overdue)
        if is_last:
            self._alarms.cancel(trace)
            if not trace.in_flight:
                self._finish(trace)
        elif trace.held:
            self._alarms.set_unless_set(trace, trace.held[0].held_since + self._hold_seconds)
        elif trace.phase is Phase.SCORING and self._hold_seconds:
            self._alarms.set_unless_set(trace, self._now + self._hold_seconds)  # for results that wait for slower ones

    def _is_worth_keeping(self, trace: LiveTrace) -> bool:
        if _has_error(trace) or any(memory and memory.keep for memory in (trace.memory, trace.earlier)):
            return True
        if trace.earlier and trace.request is None:
            return False
        return (
            trace.reason in _GIVEN_UP
            or (trace.update is not None and trace_verdict(trace.update.results) in ("fail", "error"))
            or any(item.has_left for item in trace.spans.values() if item.record)  # before a restart
            # With its own salt, so that being kept says nothing about being scored.
            or sample_point(b"keep" + trace.trace_id) < self._settings.keep_rate
        )

    def _decide(self, trace: LiveTrace, *, keep: bool) -> None:
        """Once any part of a trace is kept, so are all that follow."""
        trace.keep = keep
        if (memory := trace.memory) and (keep or self._unfinished.get(memory) is trace):
            memory.keep = keep
            for follower in self._followers.pop(memory, ()):
                self._leave_or_follow(follower)

    def _record_turn(self, trace: LiveTrace) -> None:
        """As soon as a worker has read the trace, since its session must not wait for its judges."""
        summary = trace.update and trace.update.summary
        if not trace.owes_turn or trace.keep is None or trace.memory is None or not (summary or trace.loss):
            return
        trace.owes_turn = False
        if summary and not trace.loss:
            memory = self._closed.get(trace.trace_id, trace.memory)
            if summary.session_id:
                if memory.genai and not trace.is_whole:  # a trace is one turn: its request, or else its first job
                    return
                memory.genai = True
            elif summary.root_id:
                return
            else:  # the worker found no root, or was lost while it read the trace
                trace.loss = Loss.UNREADABLE if Trace(*trace.packed()).is_complete else Loss.INCOMPLETE
                self._learn_from_part(trace, trace.memory)
        trace.in_flight += 1
        trace.is_writing_turn = True
        self.actions.append(RecordTurn(trace))

    def _export(self, trace: LiveTrace, leaving: list[Item], *, late_too: bool) -> None:
        departure = Departure(root_id=trace.root.span_id if trace.root else b"")
        carried: dict[tuple[str, bytes], Item] = {}
        if trace.phase is Phase.LEAVING and trace.update and trace.root:
            departure.results, departure.root = trace.update.results, trace.root.as_root(trace.trace_id)
            departure.summary = trace.update.summary
        if trace.keep is False:
            self._metrics.discarded["traces", "keep_rate"] += len(leaving)
        else:
            promised = trace.promised
            notes, carried, trace.promised = place(trace, leaving, late_too, self._expects_results)
            departure.spans = [(item.origin, item.raw) for item in leaving]
            for position, item in enumerate(leaving):
                if item in notes and not item.has_left:
                    departure.notes[position] = notes.pop(item)
            for item, note in notes.items():
                if note or item.span_id == promised:
                    departure.late_notes.append((item.origin, item.raw, note))
            departure.identity = [scorer for scorer, _ in carried]
            if trace.phase is not Phase.LEAVING:
                trace.delivered = trace.delivered.union(carried)
        for item in leaving:
            item.has_left = True
        if leaving or departure.late_notes or departure.results:
            trace.in_flight += 1
            self.actions.append(Export(trace, departure, leaving, carried))

    def _mark_sent(self, trace: LiveTrace, items: list[Item], delivered: list[tuple[str, bytes]]) -> None:
        saved = SavedResult(trace.request.key, None, delivered) if trace.request and delivered else None
        self.actions.append(Mark(items, SENT, saved))

    def _expects_results(self, trace: LiveTrace) -> bool:
        return trace.is_whole and self._scorers.expects_results(trace.point, trace.packed())

    # To DONE

    def _finish(self, trace: LiveTrace) -> None:
        row = copy = None
        if memory := trace.memory:
            if self._unfinished.get(memory) is not trace:  # a later part, whose row must not undo a newer close
                memory = self._closed.get(trace.trace_id, memory)
            elif memory.reason is CloseReason.ENTRY_SPAN:
                copy = trace.packed()
            # A replay must not take an unfinished part's spans for late ones, so the row waits for that part.
            first = self._unfinished.get(trace.earlier or memory) or self._unfinished.get(memory)
            if first and first is not trace:
                first.span_ids += trace.span_ids
                first.digests += trace.digests
            else:
                facts = memory.reason, memory.keep, memory.genai, memory.root_id, memory.copy
                row = ClosedRow(trace.trace_id, trace.span_ids, *facts, trace.digests)
        key = trace.request.key if trace.request else None
        self.actions.append(Finish(trace, trace.all_spans() + trace.logs, key, row, copy))
        self._end(trace)

    def _end(self, trace: LiveTrace) -> None:
        trace.phase = Phase.DONE
        del self._traces[trace]
        self._alarms.cancel(trace)
        self._release(trace, trace.memory or trace.earlier)

    def _release(self, trace: LiveTrace, memory: Closed | None) -> None:
        if memory and self._unfinished.get(memory) is trace:
            del self._unfinished[memory]


def _may_grow(trace: LiveTrace, root: Item | None) -> bool:
    """Whether a trace that has just closed lacks its final root, or the parent of a branch that may be a job's."""
    if trace.reason is CloseReason.ROOT_NEVER_ARRIVED:
        return trace.earlier is not None or (root is not None and root.is_root)
    return trace.reason is CloseReason.SETTLED and root is not None and (root.is_unfinished or len(trace.topmost()) > 1)


def _lost_child_of(span_id: bytes) -> bytes:
    """Remembered among a trace's digests, it says that a child of this span has left without waiting for it."""
    return crc32(span_id).to_bytes(4)


def _lost_children(trace: LiveTrace) -> bytes:
    return b"".join({_lost_child_of(top.parent_id) for top in trace.topmost() if not top.is_root})


def _new_entry(trace: LiveTrace) -> Item | None:
    return next((item for item in trace.topmost() if item.record and item.is_entry), None)


def _has_error(trace: LiveTrace) -> bool:
    return any(item.failed for item in trace.all_spans())
