"""How far this replica is in a partition that it owns. Nothing here does I/O."""

from collections import deque
from dataclasses import dataclass, field

from tracegrade.otlp.signals import Signal
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import TURNS, Record
from tracegrade_collector.store.formats import ClosedRow, SavedResult
from tracegrade_collector.store.kafka.clock import Clock
from tracegrade_collector.store.kafka.records import Joiner
from tracegrade_collector.store.kafka.state import Change, HandoverState, PriorProgress, Progress, Written, merged


@dataclass(slots=True, eq=False, kw_only=True)
class JoinedRecord(Record):
    """Kafka records that arrived together, joined into one request. Its `id` is the first offset."""

    cursor: "Cursor"
    stamp: float
    offsets: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)  # of the items in each


class Cursor:
    """One partition of one topic."""

    def __init__(self, stream: str, number: int, state: HandoverState, longest_step: float, now: float) -> None:
        self.stream, self.number = stream, number
        self.position = self.kept_from = state.offsets.get(stream, 0)  # the next offset to read
        self.end: int | None = None  # as the broker last said
        self.prior = state.prior.get(stream) or PriorProgress()
        self.prior.seal()
        self.clock = Clock(state.clock, longest_step)
        self.since = now
        self.open: dict[int, JoinedRecord] = {}  # read and unsettled, oldest first
        self.joiner = Joiner()
        self.horizon = 0.0  # every turn of every trace up to this wall time is read and settled
        self._awaited: tuple[int, float, float] | None = None
        self._marked: set[JoinedRecord] = set()
        self._settled: list[tuple[int, int]] = []

    @property
    def floor(self) -> int:
        """Everything before this offset is settled."""
        if self.stream == TURNS:
            return min([self.position, *self.open, *self.joiner.offsets])
        return next(iter(self.open), self.position)

    @property
    def behind(self) -> int:
        return 0 if self.end is None else max(self.end - self.position, 0)

    def lag(self, now: float) -> float:
        return now - (self.clock.through or self.since)

    def add(self, batch: JoinedRecord) -> None:
        self.open[batch.id] = batch

    def update(self, batch: JoinedRecord) -> None:
        if self.open.get(batch.id) is not batch:
            return
        if batch.settled:
            del self.open[batch.id]
            self._marked.discard(batch)
            if batch.offsets:
                self._settled.append((batch.id, batch.offsets[-1]))
        elif batch.marks:
            self._marked.add(batch)

    def observe(self, end: int, at: float, healthy: float, horizon: float) -> None:
        """At wall time `at`, the partition ended at `end`. It could be written for the last `healthy` seconds."""
        if self.end == end <= self.position:
            self.clock.quiet(healthy)
        self.end = end
        for mark in self._awaited, (end, at, horizon):
            if mark and (self.floor if self.stream == TURNS else self.position) < mark[0]:
                self._awaited = mark
                break
            if mark:
                self._awaited, self.horizon = None, max(self.horizon, mark[2])
                self.clock.through = max(self.clock.through, mark[1])
        if self.stream == Signal.TRACES:
            self.clock.remember()

    @property
    def changed(self) -> bool:
        return bool(self._marked or self._settled)

    def progress(self) -> Progress:
        """What has happened since the last call."""
        marked = [(batch.offsets, batch.counts, bytes(batch.marks or b"")) for batch in self._marked]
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
        self.closed: list[ClosedRow] = state.passed  # these two have yet to go into a change
        self.saved: list[SavedResult] = []
        self.unwritten: deque[tuple[Change, dict[str, int]]] = deque()  # each with the offsets that it covers
        self.committable = {stream: cursor.position for stream, cursor in self.cursors.items()}
        self._written = state.written
        self._memory_seconds = settings.trace_timeout_seconds

    def checkpoint(self) -> None:
        """Queue what has changed, all in one piece."""
        floors = {name: each.kept_from if name == TURNS else each.floor for name, each in self.cursors.items()}
        signals = {stream: cursor for stream, cursor in self.cursors.items() if stream != TURNS}
        if self.closed or self.saved or any(cursor.changed for cursor in signals.values()):
            progress = {stream: cursor.progress() for stream, cursor in signals.items()}
            self.unwritten.append((Change(self.spans.clock.now, progress, self.closed, self.saved), floors))
            self.closed, self.saved = [], []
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
