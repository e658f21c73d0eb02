"""A trace on its way through the collector. Only the table changes one."""

from collections.abc import Iterable
from enum import Enum, auto

import msgspec
from isal.isal_zlib import crc32

from tracegrade.otlp.groups import Group, Origin, Packed
from tracegrade.otlp.views_pb2 import LogHead, SpanHead
from tracegrade_collector.results import Root
from tracegrade_collector.scoring import Request, Update
from tracegrade_collector.store import Record
from tracegrade_collector.store.formats import CloseReason, Loss
from tracegrade_collector.table.closed import Closed

# What a span and a trace cost in memory beyond their bytes.
_ITEM_BYTES, _TRACE_BYTES = 390, 1500
_PARENT_KNOWN, _PARENT_REMOTE = 0x100, 0x200
_SERVER, _CONSUMER = 2, 5
_STATUS_ERROR = 2
_NO_PARENT = (b"", bytes(8))


class Phase(Enum):
    """Where a trace is in its life. `table.py` has the transitions."""

    OPEN = auto()  # waits for more spans
    SCORING = auto()  # waits for results
    FOLLOWING = auto()  # a later part of a trace, which waits to hear whether `KEEP_RATE` keeps the first
    LEAVING = auto()  # waits for its exports to be acknowledged
    DONE = auto()


class Item(msgspec.Struct, gc=False, eq=False):
    """One span or log record, and where it is in the journal."""

    raw: bytes
    origin: Origin
    record: Record | None  # None for a copy of an item that is accounted for elsewhere
    index: int
    has_left: bool  # its id is at the backend, so results can only follow on an `evaluation` span
    span_id: bytes
    parent_id: bytes = b""
    start: int = 0
    end: int = 0
    held_since: float = 0.0
    was_delivered: bool = False  # of a copy: the backend has acknowledged its original

    @classmethod
    def span(cls, raw: bytes, origin: Origin, record: Record | None, index: int, has_left: bool, now: float) -> "Item":
        head = SpanHead.FromString(raw)
        start, end = head.start_time_unix_nano, head.end_time_unix_nano
        return cls(raw, origin, record, index, has_left, head.span_id, head.parent_span_id, start, end, now)

    @classmethod
    def log(cls, raw: bytes, origin: Origin, record: Record | None, index: int) -> "Item":
        return cls(raw, origin, record, index, True, LogHead.FromString(raw).span_id)

    def copy(self) -> "Item":
        return msgspec.structs.replace(self, record=None, has_left=True)

    def as_root(self, trace_id: bytes) -> Root:
        return Root(trace_id, self.span_id, self.start, self.end, self.origin.resource, is_entry=not self.is_root)

    @property
    def digest(self) -> bytes:
        return crc32(self.raw).to_bytes(4)

    @property
    def is_root(self) -> bool:
        return self.parent_id in _NO_PARENT

    @property
    def is_unfinished(self) -> bool:
        """Some libraries also send a span as it starts, with no end time or with its start time for one."""
        return not self.end or self.end == self.start

    @property
    def is_entry(self) -> bool:
        """Whether a request entered a service here. Older SDKs do not say, and then the span's kind tells."""
        head = SpanHead.FromString(self.raw)
        return bool(head.flags & _PARENT_REMOTE) if head.flags & _PARENT_KNOWN else head.kind in (_SERVER, _CONSUMER)

    @property
    def is_server(self) -> bool:
        return bool(SpanHead.FromString(self.raw).kind == _SERVER)

    @property
    def is_consumer(self) -> bool:
        return bool(SpanHead.FromString(self.raw).kind == _CONSUMER)

    @property
    def failed(self) -> bool:
        return bool(SpanHead.FromString(self.raw).status.code == _STATUS_ERROR)


class LiveTrace(msgspec.Struct, eq=False):
    """Spans with one trace id that are scored and kept together. Late spans, and each queued job, make another."""

    trace_id: bytes
    partition: int
    point: float  # it is sampled at every rate above this
    holds: bool  # False lets each span leave as it comes
    keep: bool | None  # None until `KEEP_RATE` has been applied
    earlier: Closed | None  # what is remembered of the parts that closed before this one
    is_whole: bool  # it has the spans of those parts too, so a root that comes may be scored
    phase: Phase = Phase.OPEN
    share: float = 1.0  # the chance that it had of not being shed

    spans: dict[bytes, Item] = {}  # by id
    twins: dict[bytes, Item] = {}  # by their bytes: spans that differ from the one that has their id in `spans`
    logs: list[Item] = []
    held: list[Item] = []  # in order of arrival
    size: int = 0  # of the spans and log records
    root: Item | None = None  # the true root; from the close on, the span that takes the results
    is_outlived: bool = False  # its root has settled, but work that began under it goes on
    first_seen: float = 0.0
    last_seen: float = 0.0

    reason: CloseReason | None = None  # why it closed
    memory: Closed | None = None  # what is remembered of it from the close on
    request: Request | None = None  # if it went to the scorers
    update: Update | None = None  # their latest answer
    delivered: frozenset[tuple[str, bytes]] = frozenset()  # the scorer and target of each result that has left
    promised: bytes | None = None  # the span that last left with the verdict `pending`
    owes_turn: bool = False  # its session, if it has one, has yet to hear of it
    is_writing_turn: bool = False  # from when it is no longer owed until the journal has it
    loss: Loss | None = None  # why that session cannot be scored
    in_flight: int = 0  # exports and writes that must succeed before the journal may forget the trace
    span_ids: bytes = b""  # for its `ClosedRow`, with those of later parts that finished first
    digests: bytes = b""

    @property
    def weight(self) -> int:
        return self.size + _ITEM_BYTES * (len(self.spans) + len(self.twins) + len(self.logs)) + _TRACE_BYTES

    @property
    def may_become_turn(self) -> bool:
        """Whether it has closed, and its session, if it has one, may have yet to hear of it."""
        return self.request is not None and self.phase is not Phase.DONE and (self.owes_turn or self.is_writing_turn)

    def all_spans(self) -> list[Item]:
        return [*self.spans.values(), *self.twins.values()]

    def add(self, items: Iterable[Item], logs: Iterable[Item] = ()) -> list[Item]:
        """Take these in. Gives back the spans that are not to be sent, because another says the same or more."""
        spans, repeats = self.spans, []
        for item in items:
            if not item.has_left:
                self.held.append(item)
            self.size += len(item.raw)
            if (known := spans.setdefault(item.span_id, item)) is not item and (repeat := self._choose(known, item)):
                self.size -= len(repeat.raw)
                repeats.append(repeat)
            if item.parent_id in _NO_PARENT and item.end and item.record and spans[item.span_id] is item:
                self.root = item
        if repeats:
            dropped = set(repeats)
            self.held = [item for item in self.held if item not in dropped]
        for log in logs:
            self.logs.append(log)
            self.size += len(log.raw)
        return repeats

    def _choose(self, known: Item, new: Item) -> Item | None:
        """Of two spans with one id, score the more complete. Gives back the other, unless it is to be sent too."""
        other = new
        if _completeness(new) > _completeness(known):
            other, self.spans[new.span_id] = known, new
            new.has_left |= known.has_left and known.record is not None
            if known is self.root:
                self.root = None
        chosen = self.spans[new.span_id]
        is_repeat = other.record is None or other.raw == chosen.raw or other.raw in self.twins
        if is_repeat or (other.is_unfinished and not chosen.is_unfinished):
            return other
        self.twins[other.raw] = other
        return None

    def topmost(self) -> list[Item]:
        spans = self.spans
        return [item for item in spans.values() if item.parent_id not in spans or item.parent_id == item.span_id]

    def take_branches(self, tops: list[Item]) -> list[tuple[list[Item], list[Item]]]:
        """Remove the spans and log records below each of these, itself included."""
        children: dict[bytes, list[bytes]] = {}
        for item in self.spans.values():
            children.setdefault(item.parent_id, []).append(item.span_id)
        taken: list[tuple[list[Item], list[Item]]] = [([], []) for _ in tops]
        branch_of: dict[bytes, int] = {}
        pending = [(top.span_id, number) for number, top in enumerate(tops)]
        while pending:
            span_id, number = pending.pop()
            if span_id not in branch_of:
                branch_of[span_id] = number
                pending += [(child, number) for child in children.get(span_id, ())]
        held = set(self.held)
        for item in self.all_spans():
            if item.span_id in branch_of:
                item.has_left = item not in held or item.record is None
                taken[branch_of[item.span_id]][0].append(item)
                self.size -= len(item.raw)
        for log in self.logs:
            if log.span_id in branch_of:
                taken[branch_of[log.span_id]][1].append(log)
                self.size -= len(log.raw)
        self.spans = {span_id: item for span_id, item in self.spans.items() if span_id not in branch_of}
        self.twins = {raw: item for raw, item in self.twins.items() if item.span_id not in branch_of}
        self.held = [item for item in self.held if item.span_id not in branch_of]
        self.logs = [log for log in self.logs if log.span_id not in branch_of]
        return taken

    def packed(self) -> Packed:
        return _groups(self.spans.values()), _groups(self.logs) if self.logs else []


def _completeness(item: Item) -> tuple[int, int, bytes, bool]:
    """A span wins over its own copy, which is no proof that the backend has it."""
    return item.end, len(item.raw), item.raw, item.record is not None


def _groups(items: Iterable[Item]) -> list[Group]:
    groups: dict[Origin, list[bytes]] = {}
    for item in items:
        groups.setdefault(item.origin, []).append(item.raw)
    return list(groups.items())
