"""Notices the root of each GenAI trace that passes without being assembled, so that feedback can find it later.

A root may be an ordinary span, and come before or after the span that shows its trace to be GenAI. So whichever of
the two comes first is remembered for a while. This runs on every span that is not sampled, and parses few of them.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from typing import Generic, TypeVar

from tracegrade.otlp.groups import LazyGroup, Origin, with_ids
from tracegrade.otlp.views_pb2 import SpanColumns, SpanHead
from tracegrade_collector.results import Root
from tracegrade_collector.table.trace import Item

T = TypeVar("T")
_REMEMBERED = 20_000  # traces, in each half of each memory
# A request with this many traces, and none that is GenAI, is set aside unread. So many of them are, and so many bytes.
_MANY_TRACES, _UNREAD_REQUESTS, _UNREAD_BYTES = 16, 256, 8 * 2**20
# Most encoders write a span's fields in order, and then this follows its ids if it has a parent.
_PARENT_FIELD, _AFTER_IDS = b"\x22\x08", slice(28, 30)


class _Recent(Generic[T]):
    """By trace id. The older half is dropped when the newer is full."""

    def __init__(self) -> None:
        self._new: dict[bytes, T] = {}
        self._old: dict[bytes, T] = {}

    def add(self, values: dict[bytes, T]) -> None:
        if len(self._new) >= _REMEMBERED:
            self._old, self._new = self._new, {}
        self._new.update(values)

    def among(self, trace_ids: set[bytes]) -> set[bytes]:
        return (self._new.keys() & trace_ids) | (self._old.keys() & trace_ids)

    def take(self, trace_ids: set[bytes]) -> dict[bytes, T]:
        return {key: half.pop(key) for half in (self._old, self._new) for key in half.keys() & trace_ids}


@dataclass(slots=True, eq=False)
class _Unread:
    """A request of ordinary spans, whose roots are parsed only if one of its traces turns out to be GenAI."""

    groups: Sequence[LazyGroup]
    trace_ids: Sequence[bytes]  # of each span
    distinct: set[bytes]
    size: int


class RootFinder:
    """Is shown each request, and calls `found` with the roots of its GenAI traces."""

    def __init__(self, found: Callable[[list[Root]], None]) -> None:
        self._found = found
        self._rootless = _Recent[None]()  # GenAI traces
        self._ordinary = _Recent[Root]()  # the roots of the others
        self._unread: deque[_Unread] = deque()
        self._unread_bytes = 0

    def see(
        self, groups: Sequence[LazyGroup], size: int, trace_ids: Sequence[bytes], among: set[bytes], genai: set[bytes]
    ) -> None:
        """`among` are the traces to look at, and `genai` those of them that have a GenAI span here."""
        genai = genai | self._rootless.among(among)
        if not genai and len(among) >= _MANY_TRACES and among.issuperset(trace_ids):
            self._set_aside(_Unread(groups, trace_ids, among, size))
            return
        roots = _usual_roots(groups, trace_ids, among)
        rootless = genai.difference(roots)
        found = list(map(roots.pop, genai - rootless))
        self._ordinary.add(roots)
        if rootless:
            self._read_those_with(rootless)
            earlier = self._ordinary.take(rootless)
            found += [*earlier.values(), *_other_roots(groups, trace_ids, rootless.difference(earlier))]
            self._rootless.add(dict.fromkeys(rootless.difference(earlier)))
        if found:
            self._found(found)

    def _set_aside(self, request: _Unread) -> None:
        self._unread.append(request)
        self._unread_bytes += request.size
        while len(self._unread) > _UNREAD_REQUESTS or self._unread_bytes > _UNREAD_BYTES:
            self._unread_bytes -= self._unread.popleft().size

    def _read_those_with(self, trace_ids: set[bytes]) -> None:
        for request in [each for each in self._unread if not trace_ids.isdisjoint(each.distinct)]:
            self._unread.remove(request)
            self._unread_bytes -= request.size
            self._ordinary.add(_usual_roots(request.groups, request.trace_ids, request.distinct))


def _usual_roots(groups: Sequence[LazyGroup], trace_ids: Sequence[bytes], among: set[bytes]) -> dict[bytes, Root]:
    """A root ends last, so a trace's other spans are read only if its last one is not the root."""
    roots: dict[bytes, Root] = {}
    for origin, spans, ids in with_ids(groups, trace_ids):
        last = {trace_id: spans[at] for trace_id, at in dict(zip(ids, count())).items() if trace_id in among}
        found = _parentless(last.values(), origin)
        if wanted := last.keys() - found.keys():
            found |= _parentless([spans[at] for at, trace_id in enumerate(ids) if trace_id in wanted], origin)
        roots |= found
    return roots


def _parentless(spans: Iterable[bytes], origin: Origin) -> dict[bytes, Root]:
    """Those that have ended, by trace id. Usually one parse does for all that may be."""
    if not (spans := [span for span in spans if span[_AFTER_IDS] != _PARENT_FIELD]):
        return {}
    view = SpanColumns.FromString(b"".join(spans))
    columns = view.trace_id[:], view.span_id[:], view.start[:], view.end[:]
    if all(len(column) == len(spans) for column in columns) and not any(view.parent_span_id[:]):
        roots: Iterable[Root] = map(Root, *columns, repeat(origin.resource))
    else:
        roots = (Root.of(origin, span) for span in spans if not SpanHead.FromString(span).parent_span_id)
    return {root.trace_id: root for root in roots if root.end}


def _other_roots(groups: Sequence[LazyGroup], trace_ids: Sequence[bytes], wanted: set[bytes]) -> list[Root]:
    """A parent id of zeros marks a root too. Behind a load balancer, the span where the request entered stands in."""
    items = [
        (trace_id, Item.span(spans[at], origin, None, 0, True, 0))
        for origin, spans, ids in with_ids(groups if wanted else (), trace_ids)
        for at, trace_id in enumerate(ids)
        if trace_id in wanted
    ]
    roots = [item.as_root(trace_id) for trace_id, item in items if item.end and (item.is_root or item.is_entry)]
    return sorted(roots, key=lambda root: root.start)
