"""One span and all below it, read as a trace of their own."""

from typing import Any

from tracegrade.assessments import Assessment, Expectation
from tracegrade.errors import ConfigError
from tracegrade.otlp.groups import Group, regroup
from tracegrade.traces.graph import Branch, SpanGraph
from tracegrade.traces.lazy import lazy
from tracegrade.traces.span import Span
from tracegrade.traces.trace import Trace


class Part(Trace):
    """What a scorer with `on_spans` gets as `trace`. Its session, user, tags and metadata are the whole trace's.

    It shares the whole trace's `Span` objects. So nothing is parsed twice, and a dialect can still look at a span's
    parent and siblings, where many frameworks keep what the span was asked.
    """

    def __init__(self, span: Span) -> None:
        if span.trace is None:
            raise ConfigError(f"The trace of {span!r} is gone. Keep the Trace in a variable while you use its spans.")
        self.span, self.whole = span, span.trace

    @lazy
    def _graph(self) -> SpanGraph:
        whole = self.whole._graph
        return whole if self.span is whole.root else Branch(whole, self.span)

    @lazy
    def _groups(self) -> list[Group]:  # type: ignore[override]
        return regroup((span.origin, span.raw) for span in self._graph.spans)

    @lazy
    def _logs(self) -> list[Group]:  # type: ignore[override]
        own = {log.raw for span in self._graph.spans for log in span.logs}
        return regroup((origin, raw) for origin, records in self.whole.log_groups() for raw in records if raw in own)

    @lazy
    def session_id(self) -> str | None:
        return self.whole.session_id

    @lazy
    def user_id(self) -> str | None:
        return self.whole.user_id

    def _metadata(self) -> dict[str, str]:
        return dict(self.whole.info.trace_metadata)

    def _tags(self) -> dict[str, str]:
        return dict(self.whole.info.tags)

    def _recorded_assessments(self) -> list[Assessment]:
        """Those on its spans, and the trace's expectations. One of its own wins over the trace's of that name."""
        everything = self.whole.info.assessments
        if self.span is self.whole.root:
            return list(everything)
        ids = {span.span_id for span in self._graph.spans}
        recorded = [item for item in super()._recorded_assessments() if isinstance(item, Expectation)]
        own = recorded + [item for item in everything if item.span_id in ids]
        named = {item.name for item in own if isinstance(item, Expectation) and item.valid}
        shared = (item for item in everything if isinstance(item, Expectation) and item.span_id is None)
        return [item for item in shared if item.name not in named] + own

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.whole, self.span.span_id)

    def __repr__(self) -> str:
        return f"Trace(trace_id={self.trace_id!r}, span={self.span!r})"


def _restore(whole: Trace, span_id: str) -> Part:
    return Part(whole.search_spans(span_id=span_id)[0])
