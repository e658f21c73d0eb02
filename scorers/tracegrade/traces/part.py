"""One span and all below it, read as a trace of their own."""

import re
from typing import Any

from tracegrade.assessments import Assessment, Expectation
from tracegrade.errors import ConfigError, Skip
from tracegrade.otlp.groups import Group, regroup
from tracegrade.traces.graph import Branch, SpanGraph
from tracegrade.traces.lazy import lazy
from tracegrade.traces.messages import Message, ToolCall
from tracegrade.traces.reading import sub_agents
from tracegrade.traces.reading.answer import find_answer, row_answer
from tracegrade.traces.reading.question import find_history, find_question, row_question, unframed
from tracegrade.traces.reading.tools import tool_calls
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import SpanType
from tracegrade.traces.trace import Trace

HANDED_OFF = "handed_off"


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
        return whole if self.span is whole.root else Branch(whole, self.span, sub_agents.steps_beside(whole, self.span))

    @lazy
    def _groups(self) -> list[Group]:  # type: ignore[override]
        return regroup((span.origin, span.raw) for span in self._graph.spans)

    @lazy
    def _logs(self) -> list[Group]:  # type: ignore[override]
        own = {log.raw for span in self._graph.spans for log in span.logs}
        return regroup((origin, raw) for origin, records in self.whole.log_groups() for raw in records if raw in own)

    @lazy
    def is_complete(self) -> bool:
        return self.span is self.whole.root or not sub_agents.may_have_lost_steps(self.whole._graph, self.span)

    @lazy
    def _call(self) -> ToolCall | None:
        """The call that a tool's span stands for. The model's request and later prompts fill in what the span lacks."""
        if self.span.span_type != SpanType.TOOL:
            return None
        listed = next((call for call in self.whole.tool_calls if call.span is self.span), None)
        return listed or self.span.dialect.tool_call(self.span)

    @lazy
    def inputs(self) -> Any:
        return self._call.arguments if self._call else super().inputs

    @lazy
    def outputs(self) -> Any:
        return self._call.result if self._call else super().outputs

    @lazy
    def question(self) -> str | None:
        main, span = self._main_path, self.span
        if span is self.whole.root:
            return self.whole.question
        if self._call:
            # A tool that runs an agent was asked what that agent was, and not all of its arguments.
            asked = find_question(main) if main.calls else None
            return asked or (None if self.inputs is None else row_question(self.inputs))
        own = span.dialect.own_question(span) or find_question(main)
        return sub_agents.shared_question(main, self.whole._main_path, unframed(own), self.whole.question)

    @lazy
    def answer(self) -> str | None:
        main = self._main_path
        if self.span is self.whole.root:
            return self.whole.answer
        if self._call:
            returned = None if self.outputs is None else row_answer(self.outputs)
            return find_answer(main) if returned is None and main.calls else returned
        own = find_answer(main)
        return sub_agents.reply_before_handing_back(main) if own is None else own

    @lazy
    def history(self) -> list[Message]:
        if self.span is self.whole.root:
            return self.whole.history
        return find_history(self._main_path, self.question) + sub_agents.since_question(self._main_path, self.question)

    @lazy
    def tool_calls(self) -> list[ToolCall]:
        calls = tool_calls(self._main_path)
        return [self._call if self._call and call.span is self.span else call for call in calls]

    def why_missing(self, what: str) -> Skip:
        if what in ("outputs", "answer") and (tool := sub_agents.handoff(self._main_path, self.whole._main_path)):
            return Skip(f"span {self.span.name[:80]!r} gave no answer: it handed off with {tool[:80]}", HANDED_OFF)
        skip = super().why_missing(what)
        return Skip(re.sub("^the trace ", "this part of the trace ", skip.reason), skip.code)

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
