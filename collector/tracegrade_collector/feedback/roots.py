"""Notices the root of each GenAI trace that passes without being assembled, so that feedback can find it later.

A root may be an ordinary span, and come before or after the span that shows its trace to be GenAI. So whichever of
the two comes first is remembered for a while. This runs on every span that is not sampled, and parses few of them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from tracegrade.otlp.groups import Group
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade_collector.results import Root
from tracegrade_collector.table.trace import Item

T = TypeVar("T")
_REMEMBERED = 20_000  # traces, in each half of each memory
# Most encoders write a span's fields in order, and then this follows its ids if it has a parent.
_PARENT_FIELD, _AFTER_IDS = b"\x22\x08", 28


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


class RootFinder:
    """Is shown each request, and calls `found` with the roots of its GenAI traces."""

    def __init__(self, found: Callable[[list[Root]], None]) -> None:
        self._found = found
        self._rootless = _Recent[None]()  # GenAI traces
        self._ordinary = _Recent[Root]()  # the roots of the others

    def see(self, groups: list[Group], trace_ids: Sequence[bytes], among: set[bytes], genai: set[bytes]) -> None:
        """`among` are the traces to look at, and `genai` those of them that have a GenAI span here."""
        roots = {root.trace_id: root for root in _usual_roots(groups) if root.trace_id in among}
        genai = genai | self._rootless.among(among)
        found = [roots.pop(trace_id) for trace_id in roots.keys() & genai]
        self._ordinary.add(roots)
        if rootless := genai.difference([root.trace_id for root in found]):
            earlier = self._ordinary.take(rootless)
            found += [*earlier.values(), *_other_roots(groups, trace_ids, rootless.difference(earlier))]
            self._rootless.add(dict.fromkeys(rootless.difference(earlier)))
        if found:
            self._found(found)


def root_of(item: Item) -> Root:
    return _root(SpanHead.FromString(item.raw), item.origin.resource, is_entry=not item.is_root)


def _root(head: SpanHead, resource: bytes, *, is_entry: bool = False) -> Root:
    return Root(head.trace_id, head.span_id, head.start_time_unix_nano, head.end_time_unix_nano, resource, is_entry)


def _usual_roots(groups: list[Group]) -> Iterator[Root]:
    for origin, spans in groups:
        for head in [SpanHead.FromString(span) for span in spans if not span.startswith(_PARENT_FIELD, _AFTER_IDS)]:
            if not head.parent_span_id and head.end_time_unix_nano:
                yield _root(head, origin.resource)


def _other_roots(groups: list[Group], trace_ids: Sequence[bytes], wanted: set[bytes]) -> list[Root]:
    """A parent id of zeros marks a root too. Behind a load balancer, the span where the request entered stands in."""
    ids = iter(trace_ids)
    items = [
        Item.span(span, origin, None, 0, True, 0)
        for origin, spans in (groups if wanted else ())
        for span, trace_id in zip(spans, ids, strict=False)
        if trace_id in wanted
    ]
    roots = [root_of(item) for item in items if item.end and (item.is_root or item.is_entry)]
    return sorted(roots, key=lambda root: root.start)
