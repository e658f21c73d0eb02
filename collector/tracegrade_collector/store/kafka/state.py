"""What a partition's next owner must know beyond its committed offsets.

One offset cannot say which later records are settled, and it may lie in the middle of a finished trace. So the
owner writes `Change`s to the same partition of the state topic, and commits only what they cover. The commit's
metadata says where the changes that still matter begin. A change holds only facts that stay true, so one from
a replica that has not yet noticed the loss of its partition does no harm.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import or_
from typing import Any, NamedTuple

import msgspec

from tracegrade.errors import ConfigError
from tracegrade.otlp.groups import split
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade.scoring.sampling import sample_point
from tracegrade_collector.store import SETTLED
from tracegrade_collector.store.formats import ClosedRow, GapRow, SavedResult

FORMAT = 1


class Bookmark(msgspec.Struct, kw_only=True):
    """The metadata of a commit on the topic of spans."""

    format: int
    state: int  # the offset of the first change that still matters
    horizon: float  # the wall time up to which this partition's traces have become turns
    rate: float = 1.0  # the share of traces that the owner assembled
    read: float = 0.0  # the wall time up to which it has been read, and what belonged elsewhere has been relayed
    partitions: int = 0  # how many the topic had when its unsettled records were written; 0 if that is not known

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, metadata: str | None) -> "Bookmark | None":
        """None for an offset that someone else set, in order to read again from there."""
        try:
            return msgspec.json.decode(metadata or "", type=cls)
        except msgspec.DecodeError:
            return None


class Progress(msgspec.Struct, array_like=True):
    """What has become of the records of one topic's partition."""

    position: int  # nothing here is about a record at or after this offset
    settled: list[tuple[int, int]]  # first and last offsets
    marked: list[tuple[list[int], list[int], bytes]]  # offsets, how many items each has, and all their marks


class Change(msgspec.Struct, array_like=True):
    """A record of the state topic: the checkpoints of one partition since the last."""

    clock: float
    progress: dict[str, Progress]  # by stream
    closed: list[ClosedRow]
    saved: list[SavedResult]  # one with nothing but its key says that the work is finished
    gaps: list[GapRow] = []


class Written(msgspec.Struct):
    """Where a change is in the state topic, and what tells whether it still matters."""

    offset: int
    clock: float
    positions: dict[str, int]

    @classmethod
    def of(cls, change: Change, offset: int) -> "Written":
        return cls(offset, change.clock, {stream: each.position for stream, each in change.progress.items()})


class PriorProgress:
    """What earlier owners did with the records of one topic's partition."""

    def __init__(self) -> None:
        self._settled: list[tuple[int, int]] = []
        self._marks: dict[int, bytes] = {}
        self.end = 0  # nothing is known from this offset on

    def learn(self, progress: Progress) -> None:
        marks = self._marks
        self.end = max(self.end, progress.position)
        self._settled += progress.settled
        for first, last in progress.settled if marks else ():
            for offset in range(first, last + 1):
                marks.pop(offset, None)
        for offsets, counts, joined in progress.marked:
            at = 0
            for offset, count in zip(offsets, counts, strict=True):
                new, at = joined[at : at + count], at + count
                marks[offset] = bytes(map(or_, new, marks[offset])) if offset in marks else new

    def seal(self) -> None:
        self._settled.sort(reverse=True)

    def take(self, offset: int) -> bytes | None:
        """The marks of a record's items: None if it is settled, empty if nothing is known. Ask in offset order."""
        settled, marks = self._settled, self._marks.pop(offset, b"")
        while settled and settled[-1][1] < offset:
            settled.pop()
        if (settled and settled[-1][0] <= offset) or (marks and marks.count(SETTLED) == len(marks)):
            return None
        return marks


class Unseen(NamedTuple):
    """Records that may hold the start of a trace or a session, and that this replica will never read."""

    before: float  # on the wall clock
    above: float = 0.0  # they matter only for traces with at least this sample point

    def traces_in(self, payload: bytes) -> list[bytes]:
        """Those with a span that began so early that others may be among these records."""
        heads = (SpanHead.FromString(span) for _, spans in split(payload) for span in spans)
        early = {head.trace_id for head in heads if head.start_time_unix_nano < self.before * 1e9}
        return [trace_id for trace_id in early if sample_point(trace_id) >= self.above]


@dataclass
class HandoverState:
    """All that a partition's earlier owners left."""

    bookmark: Bookmark
    offsets: dict[str, int] = field(default_factory=dict)  # the committed ones, by stream
    clock: float = 0.0
    prior: dict[str, PriorProgress] = field(default_factory=lambda: defaultdict(PriorProgress))
    closed: list[ClosedRow] = field(default_factory=list)
    passed: list[ClosedRow] = field(default_factory=list)  # unsampled traces, which are not in the state topic yet
    ordinary: list[Any] = field(default_factory=list)  # recent messages that have left, of traces that are not closed
    saved: dict[bytes, list[SavedResult]] = field(default_factory=dict)
    gaps: dict[bytes, GapRow] = field(default_factory=dict)
    unseen: dict[str, Unseen] = field(default_factory=dict)  # by stream
    written: deque[Written] = field(default_factory=deque)
    undecodable: int = 0  # changes that were skipped

    def __post_init__(self) -> None:
        if self.bookmark.format != FORMAT:
            raise ConfigError(
                f"This consumer group's state has format version {self.bookmark.format}, and this release reads "
                f"version {FORMAT}. Upgrade tracegrade, or set TRACEGRADE_KAFKA_GROUP to another name."
            )

    @property
    def end(self) -> int:
        """The offset in the topic of spans from which nothing is known to have been done."""
        return max(self.offsets.get(Signal.TRACES, 0), self.prior[Signal.TRACES].end)

    def learn(self, change: Change, offset: int) -> None:
        self.clock = max(self.clock, change.clock)
        self.written.append(Written.of(change, offset))
        for stream, progress in change.progress.items():
            self.prior[stream].learn(progress)
        self.closed += change.closed
        self.gaps |= {row.trace_id: row for row in change.gaps}
        for row in change.saved:
            if row.result or row.delivered:
                self.saved.setdefault(row.key, []).append(row)
            else:
                self.saved.pop(row.key, None)


def merged(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    result: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if result and first <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(last, result[-1][1])
        else:
            result.append((first, last))
    return result
