"""The spans of one trace as a tree, whatever order they came in and whatever is wrong with their parents."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError

from tracegrade import keys
from tracegrade.otlp.groups import Group
from tracegrade.traces.lazy import lazy
from tracegrade.traces.logs import LogRecord, read_logs
from tracegrade.traces.span import Span
from tracegrade.traces.values import as_str

if TYPE_CHECKING:
    from tracegrade.traces.trace import Trace

_NO_PARENT = (b"", bytes(8))
_RESPONSE_ID = "gen_ai.response.id"
_EVALUATION = keys.EVALUATION_SPAN.encode()


def start_order(span: Span) -> tuple[int, int, bytes]:
    # Of spans that start together, the longer one is likelier the parent.
    view = span.view
    return view.start, -view.end, view.span_id


class SpanGraph:
    """The spans of one trace, each once, with their parents, children and log records."""

    def __init__(self, groups: Iterable[Group], logs: list[Group], trace: "Trace") -> None:
        self.trace = weakref.ref(trace)
        self.by_id: dict[bytes, Span] = {}
        self.evaluations: dict[bytes, Span] = {}
        reference = weakref.ref(self)
        for origin, items in groups:
            for raw in items:
                try:
                    span = Span(raw, origin, reference)
                except DecodeError:
                    continue
                view = span.view
                late = view.name == _EVALUATION and keys.SCORED_AT in view.attributes
                known = self.evaluations if late else self.by_id
                other = known.setdefault(view.span_id, span)
                if other is not span and _completeness(span) > _completeness(other):
                    known[view.span_id] = span
        if logs:
            self._join(logs)
        true_roots = [span for span in self.by_id.values() if span.view.parent_span_id in _NO_PARENT]
        roots = true_roots or self.tops
        self.root = roots[0] if len(roots) == 1 else None

    def _join(self, logs: list[Group]) -> None:
        by_response: dict[object, Span] | None = None
        joined: dict[Span, list[LogRecord]] = {}
        for log in read_logs(logs):
            span = self.by_id.get(log.view.span_id)
            if span is None or "gen_ai.request.model" not in span.view.attributes:
                # After a stream, the record is emitted in whatever span is current by then.
                if by_response is None:
                    spans = sorted(self.by_id.values(), key=start_order)
                    by_response = {found: one for one in spans if (found := as_str(one.get(_RESPONSE_ID)))}
                span = by_response.get(as_str(log.attributes.get(_RESPONSE_ID)), span)
            if span is not None:
                joined.setdefault(span, []).append(log)
        for span, records in joined.items():
            span.logs = records

    @lazy
    def spans(self) -> list[Span]:
        """In start order, but the root first."""
        spans = self._by_start
        if self.root is not None and spans[0] is not self.root:
            return [self.root, *(span for span in spans if span is not self.root)]
        return spans

    @lazy
    def _by_start(self) -> list[Span]:
        spans = list(self.by_id.values())
        return sorted(spans, key=start_order) if len(spans) > 1 else spans

    @lazy
    def parents(self) -> dict[Span, Span | None]:
        """Each span's parent. A cycle is opened at its earliest span."""
        by_id = self.by_id
        parents: dict[Span, Span | None] = {}
        is_ordered = True
        for one in self._by_start:
            parent_id = one.view.parent_span_id
            parent = None if parent_id in _NO_PARENT else by_id.get(parent_id)
            is_ordered = is_ordered and (parent is None or parent in parents)
            parents[one] = parent
        if is_ordered:  # every span comes after its parent, so there is no cycle
            return parents
        visited: dict[Span, Span] = {}
        for origin in parents:
            span: Span | None = origin
            while span is not None and span not in visited:
                visited[span] = origin
                span = parents[span]
            if span is not None and visited[span] is origin:
                cycle = [span]
                while (above := parents[cycle[-1]]) is not span and above is not None:
                    cycle.append(above)
                parents[min(cycle, key=start_order)] = None
        return parents

    @lazy
    def tops(self) -> list[Span]:
        return sorted((span for span, parent in self.parents.items() if parent is None), key=start_order)

    @lazy
    def children(self) -> dict[Span, list[Span]]:
        """In start order. A leaf has no entry."""
        children: dict[Span, list[Span]] = {}
        parents = self.parents
        for span in self.spans:
            if (parent := parents[span]) is not None:
                children.setdefault(parent, []).append(span)
        return children

    def walk(self, tops: Iterable[Span], enter: Callable[[Span], bool] = lambda _: True) -> Iterator[Span]:
        """These spans and those below them, parents first. The children of a span are visited if `enter` says so."""
        children = self.children
        stack = list(tops)[::-1]
        while stack:
            span = stack.pop()
            yield span
            if span in children and enter(span):
                stack += children[span][::-1]

    def path_to(self, span: Span) -> list[Span]:
        """From the root down to this span. The root stands above an orphan too."""
        path = [span]
        while (parent := self.parents[path[-1]]) is not None:
            path.append(parent)
        if self.root is not None and path[-1] is not self.root:
            path.append(self.root)
        return path[::-1]


class Branch(SpanGraph):
    """One span of a graph as the root of those below it, and of any `adopted` ones."""

    def __init__(self, whole: SpanGraph, top: Span, adopted: list[Span]) -> None:
        self.trace, self.root, self.evaluations = whole.trace, top, {}
        self.by_id = {span.view.span_id: span for span in whole.walk([top, *adopted])}
        self.parents = {span: whole.parents[span] for span in self.by_id.values()}
        self.parents |= dict.fromkeys(adopted, top) | {top: None}


def _completeness(span: Span) -> tuple[int, int, bytes, tuple[bytes, bytes]]:
    return span.view.end, len(span.raw), span.raw, span.origin
