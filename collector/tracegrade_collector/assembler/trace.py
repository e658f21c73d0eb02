"""A trace on its way through the collector."""

from collections.abc import Iterable
from enum import IntEnum
from typing import TYPE_CHECKING

import msgspec

from tracegrade.otlp.groups import Group, Origin, Packed
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade_collector.store import Record
from tracegrade_collector.store.formats import CloseReason as CloseReason

if TYPE_CHECKING:
    from tracegrade_collector.assembler.closed import Closed
    from tracegrade_collector.scoring.service import Grading

# What a span and a trace cost in memory beyond their bytes.
ITEM_BYTES, TRACE_BYTES = 350, 1500
_PARENT_KNOWN, _PARENT_REMOTE = 0x100, 0x200
_SERVER, _CONSUMER = 2, 5
_NO_PARENT = (b"", bytes(8))


class Place(IntEnum):
    HELD = 0
    LEAVING = 1  # in this pass of the chain, so it can still take results
    LEFT = 2  # a copy, kept for scoring


class Item(msgspec.Struct, gc=False, eq=False):
    """One span or log record, and where it is in the journal."""

    raw: bytes
    origin: Origin
    record: Record | None  # None for a copy whose record is already settled
    index: int
    place: Place = Place.LEFT
    span_id: bytes = b""
    parent_id: bytes = b""
    end: int = 0  # 0 while the span is unfinished
    held_since: float = 0.0

    @classmethod
    def span(cls, raw: bytes, origin: Origin, record: Record | None, index: int, place: Place, now: float) -> "Item":
        head = SpanHead.FromString(raw)
        return cls(raw, origin, record, index, place, head.span_id, head.parent_span_id, head.end_time_unix_nano, now)

    @property
    def is_entry(self) -> bool:
        """Whether a request entered a service here. Older SDKs do not say, and then the span's kind tells."""
        head = SpanHead.FromString(self.raw)
        return bool(head.flags & _PARENT_REMOTE) if head.flags & _PARENT_KNOWN else head.kind in (_SERVER, _CONSUMER)


class LiveTrace(msgspec.Struct, eq=False):
    """The assembler fills in the spans and the `reason`. The processors share the other fields."""

    trace_id: bytes
    partition: int
    point: float  # it is sampled at every rate above this
    earlier: "Closed | None" = None  # what is remembered of this trace, if it had closed before
    spans: dict[bytes, Item] = {}
    logs: list[Item] = []
    size: int = 0  # of the spans and log records
    root: Item | None = None  # the true root; after the close, whichever span serves as one
    first_seen: float = 0.0
    last_seen: float = 0.0
    reason: CloseReason | None = None  # None while the trace is open
    quiet: float = 0.0  # for how long it had been at the close
    memory: "Closed | None" = None  # what is remembered of it from the close on

    wants_scoring: bool = False  # it has closed, and no processor has begun to score it
    grading: "Grading | None" = None  # once scoring has begun
    waiting: bool = False  # a processor still owes something, and will resume the trace
    holds: bool = True  # False lets each span leave as it comes
    held: list[Item] = []
    alarm: "dict[LiveTrace, None] | None" = None  # the traces whose hold time is up when this one's is
    overdue: bool = False  # the hold time of something here is up
    keep: bool | None = None  # None until decided
    delivered: frozenset[tuple[str, bytes]] = frozenset()  # the scorer and target of each result that was written
    promised: bytes | None = None  # the span that last went out as `pending`
    seen_by: tuple[object, ...] = ()  # processors that act once on a trace
    late_ids: bytes = b""  # of later spans that have left while this was unfinished
    in_flight: int = 0  # exports and writes that must succeed before the journal may forget the trace
    decided: bool = False  # nothing more will leave

    # What one pass of the chain sends
    leaving: list[Item] = []
    outgoing: list[tuple[Origin, bytes]] = []
    carried: list[tuple[str, bytes]] = []

    @property
    def weight(self) -> int:
        return self.size + ITEM_BYTES * (len(self.spans) + len(self.logs)) + TRACE_BYTES

    def add_spans(self, items: Iterable[Item]) -> list[Item]:
        """Take these spans in, and give back the repeats, which are neither scored nor sent."""
        spans, repeats = self.spans, []
        for item in items:
            if item.place is Place.HELD:
                self.held.append(item)
            if (known := spans.setdefault(item.span_id, item)) is not item:
                repeats.append(self._choose(known, item))
            else:
                self.size += len(item.raw)
            if item.parent_id in _NO_PARENT and item.end and spans[item.span_id] is item:
                self.root = item
        if repeats:
            dropped = set(repeats)
            self.held = [item for item in self.held if item not in dropped]
        return repeats

    def _choose(self, known: Item, new: Item) -> Item:
        """Keep the more complete of two spans with one id, whichever came first, and give back the other."""
        if (new.end, len(new.raw), new.raw) <= (known.end, len(known.raw), known.raw):
            return new
        self.spans[new.span_id] = new
        self.size += len(new.raw) - len(known.raw)
        if known is self.root:
            self.root = None
        if known.place is Place.LEFT:
            new.place = Place.LEFT  # it is still sent, but as it came: its id is at the backend already
        return known

    def add_logs(self, items: list[Item]) -> None:
        self.logs += items
        self.size += sum(len(item.raw) for item in items)

    def topmost(self) -> list[Item]:
        spans = self.spans
        return [item for item in spans.values() if item.parent_id not in spans or item.parent_id == item.span_id]

    def packed(self) -> Packed:
        return _groups(self.spans.values()), _groups(self.logs) if self.logs else []


def _groups(items: Iterable[Item]) -> list[Group]:
    groups: dict[Origin, list[bytes]] = {}
    for item in items:
        groups.setdefault(item.origin, []).append(item.raw)
    return list(groups.items())
