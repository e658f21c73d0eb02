"""How far this replica is in a partition that it owns. Nothing here does I/O."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tracegrade.otlp.signals import Signal
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import SCORES, TURNS, Record
from tracegrade_collector.store.formats import ClosedRow, Gap, GapRow, SavedResult
from tracegrade_collector.store.gaps import Gaps
from tracegrade_collector.store.kafka.clock import Clock
from tracegrade_collector.store.kafka.records import Joiner
from tracegrade_collector.store.kafka.state import Change, HandoverState, Progress, Written, merged

_MAX_GAPS = 20_000
_RELAY_PATIENCE = 30  # seconds; enough for a dead replica's partitions to move


@dataclass(slots=True, eq=False, kw_only=True)
class JoinedRecord(Record):
    """Kafka records that arrived together, joined into one request. Its `id` is the first offset."""

    cursor: "Cursor"
    stamp: float
    offsets: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)  # of the items in each
    relayed: list[bytes] = field(default_factory=list)  # the traces of those that a replica wrote again


class BrokerStatus(NamedTuple):
    """What the brokers said about one topic's partition."""

    end: int  # the offset of its next record
    at: float  # on the wall clock
    healthy: float  # seconds since the last status in which records could have been written
    horizon: float  # the least of all partitions' `Bookmark.horizon`
    all_read: float  # and of their `Bookmark.read`


class Cursor:
    """One partition of one topic."""

    def __init__(self, stream: str, number: int, state: HandoverState, longest_step: float, now: float) -> None:
        self.stream, self.number = stream, number
        self.position = self.kept_from = state.offsets.get(stream, 0)  # the next offset to read
        self.end: int | None = None  # as the broker last said
        self.prior = state.prior[stream]
        self.prior.seal()
        self.clock = Clock(state.clock, longest_step)
        self.since = now
        self.open: dict[int, JoinedRecord] = {}  # read and unsettled, oldest first
        self.joiner = Joiner()
        self.horizon = 0.0  # every turn of every trace up to this wall time is read and settled
        self.all_read = 0.0  # everything that others relay from records up to this wall time is read
        self.unseen = state.unseen.get(stream)
        self._awaited: BrokerStatus | None = None
        self._marked: set[JoinedRecord] = set()
        self._settled: list[tuple[int, int]] = []

    @property
    def floor(self) -> int:
        """Everything before this offset is settled."""
        if self.stream in (TURNS, SCORES):
            return min([self.position, *self.open, *self.joiner.offsets])
        return next(iter(self.open), self.position)

    @property
    def behind(self) -> int:
        return 0 if self.end is None else max(self.end - self.position, 0)

    def lag(self, now: float) -> float:
        return now - (self.clock.through or self.since)

    def add(self, record: JoinedRecord) -> None:
        self.open[record.id] = record

    def update(self, record: JoinedRecord) -> None:
        if self.open.get(record.id) is not record:
            return
        if record.settled:
            del self.open[record.id]
            self._marked.discard(record)
            if record.offsets:
                self._settled.append((record.id, record.offsets[-1]))
        elif record.marks:
            self._marked.add(record)

    def observe(self, status: BrokerStatus) -> None:
        if self.end == status.end <= self.position:
            self.clock.quiet(status.healthy)
        self.end = status.end
        # What a status says holds for us once we have come as far as its end.
        reached = self.floor if self.stream == TURNS else self.position
        if self._awaited and self._awaited.end <= reached:
            self._reach(self._awaited)
        if status.end <= reached:
            self._reach(status)
        elif self._awaited is None:
            self._awaited = status
        if self.stream == Signal.TRACES:
            self.clock.remember()

    def _reach(self, status: BrokerStatus) -> None:
        self._awaited = None
        self.horizon = max(self.horizon, status.horizon)
        self.all_read = max(self.all_read, status.all_read)
        self.clock.through = max(self.clock.through, status.at)

    @property
    def changed(self) -> bool:
        return bool(self._marked or self._settled)

    def progress(self) -> Progress:
        """What has happened since the last call."""
        marked = [(record.offsets, record.counts, bytes(record.marks or b"")) for record in self._marked]
        progress = Progress(self.position, merged(self._settled), marked)
        self._marked, self._settled = set(), []
        return progress


class Partition:
    """One partition of every topic."""

    def __init__(self, number: int, streams: list[str], state: HandoverState, settings: Settings, now: float) -> None:
        self.number = number
        step = min(max(settings.settle_seconds / 4, 0.05), 0.5)
        self.cursors = {stream: Cursor(stream, number, state, step, now) for stream in streams}
        self.spans = self.cursors[Signal.TRACES]
        self.bookmark = state.bookmark
        self.gaps = Gaps(settings, _MAX_GAPS)
        self.gaps.update(state.gaps)
        self.relays: deque[tuple[float, float, list[bytes]]] = deque()  # each with its timestamp and arrival
        # For the next change:
        self.closed: list[ClosedRow] = state.passed
        self.saved: list[SavedResult] = []
        self._new_gaps: list[GapRow] = []
        self._gaps_repeated_at = -math.inf
        self.unwritten: deque[tuple[Change, dict[str, int]]] = deque()  # each with the offsets that it covers
        self.committable = {stream: cursor.position for stream, cursor in self.cursors.items()}
        self._written = state.written
        self._memory_seconds, self._settle = settings.trace_timeout_seconds, settings.settle_seconds

    def note_gap(self, trace_ids: Iterable[bytes], gap: Gap) -> None:
        self._new_gaps += self.gaps.add(trace_ids, gap, self.spans.clock.now)

    def await_relays(self, record: JoinedRecord) -> None:
        """More of a relayed trace may wait where it came from. So the clock stops short of closing it."""
        self.relays.append((record.stamp, record.arrival, record.relayed))
        self.check_relays()

    def check_relays(self) -> None:
        """Let the clock go on once every partition has been read for the settle time beyond a relayed record."""
        clock = self.spans.clock
        while self.relays:
            stamp, arrival, trace_ids = self.relays[0]
            if self.spans.all_read < stamp + self._settle:
                if clock.through < stamp + self._settle + _RELAY_PATIENCE:
                    clock.limit = arrival + 0.9 * self._settle
                    return
                self.note_gap(trace_ids, Gap.NOT_RELAYED)
            self.relays.popleft()
        clock.limit = math.inf

    def checkpoint(self) -> None:
        """Queue what has changed, all in one piece."""
        floors = {name: each.kept_from if name == TURNS else each.floor for name, each in self.cursors.items()}
        signals = {stream: cursor for stream, cursor in self.cursors.items() if stream != TURNS}
        now = self.spans.clock.now
        self.gaps.expire(now)
        if now > self._gaps_repeated_at + self._memory_seconds / 2:  # a trace may outlive the change that had its gap
            self._new_gaps, self._gaps_repeated_at = list(self.gaps.values()), now
        if self.closed or self.saved or self._new_gaps or any(cursor.changed for cursor in signals.values()):
            progress = {stream: cursor.progress() for stream, cursor in signals.items()}
            self.unwritten.append((Change(now, progress, self.closed, self.saved, self._new_gaps), floors))
            self.closed, self.saved, self._new_gaps = [], [], []
        elif not self.unwritten:
            self._cover(floors)

    def written(self, offset: int) -> None:
        """The oldest queued change is in Kafka, at or after this offset."""
        change, floors = self.unwritten.popleft()
        written = self._written
        written.append(Written.of(change, max(offset, written[-1].offset if written else self.bookmark.state)))
        self._cover(floors)

    def _cover(self, floors: dict[str, int]) -> None:
        self.committable, written = floors, self._written
        while written and not self._matters(written[0]):
            self.bookmark.state = written.popleft().offset

    def _matters(self, written: Written) -> bool:
        return written.clock > self.spans.clock.now - self._memory_seconds or any(
            position > self.committable.get(stream, position) for stream, position in written.positions.items()
        )
