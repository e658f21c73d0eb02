"""What an agent did, one step after another, without the spans that only hold or repeat other steps."""

from collections.abc import Iterator
from typing import NamedTuple

from tracegrade.judges.prompts.questions import described_call
from tracegrade.text import compact
from tracegrade.traces import Span, SpanType, Trace
from tracegrade.traces.reading.calls import ModelCall, model_calls
from tracegrade.traces.span_types import MODEL_CALLS

_READ_ELSEWHERE = (*MODEL_CALLS, SpanType.TOOL, SpanType.RETRIEVER)
_PLUMBING = (SpanType.CHAIN, SpanType.PARSER, SpanType.EMBEDDING)  # a framework's own, around its model calls


class Action(NamedTuple):
    """One thing that an agent did."""

    time: int
    text: str
    span: Span | None


def actions(trace: Trace) -> list[Action]:
    calls = model_calls(trace._graph)
    found = [*_said(trace, calls), *_tool_calls(trace, calls), *_searches(trace), *_others(trace, bool(calls))]
    return sorted(found, key=lambda action: action.time)


def _said(trace: Trace, calls: list[ModelCall]) -> Iterator[Action]:
    for call in calls:
        text = "\n".join(message.content for message in call.reply if message.role == "assistant" and message.content)
        if error := call.first("exception"):
            yield Action(call.start, f"a model call failed: {error}", call.replier)
        elif text and text.strip() == (trace.answer or "").strip():
            yield Action(call.end, "the model wrote the response", call.replier)  # its span may hold a whole tool loop
        elif text:
            yield Action(call.start, f"the model: {text}", call.replier)


def _tool_calls(trace: Trace, calls: list[ModelCall]) -> Iterator[Action]:
    asked = ((call, request) for call in calls for message in call.reply for request in message.tool_calls)
    time = 0
    for made in trace.tool_calls:
        if made.span:
            time = made.span.start_time_ns
        else:  # it follows the reply that asked for it
            time = next((call.start for call, request in asked if request.name == made.name), time)
        yield Action(time, compact(described_call(made)), made.span)


def texts_found(trace: Trace) -> list[str]:
    """The documents that the searches among the actions refer to, by their numbers here."""
    return list(dict.fromkeys(one.page_content for one in trace.documents if one.page_content.strip()))


def _searches(trace: Trace) -> Iterator[Action]:
    numbers = {text: number for number, text in enumerate(texts_found(trace), 1)}
    for span, documents in trace.retrievals:
        found = [f"document {numbers[one.page_content]}" for one in documents or () if one.page_content in numbers]
        result = "(not recorded)" if documents is None else ", ".join(found) or "nothing"
        yield Action(span.start_time_ns, _described(span, result), span)


def _others(trace: Trace, has_model_calls: bool) -> Iterator[Action]:
    for span in trace.data.spans:
        if span is trace.root or span.children or span.span_type in _READ_ELSEWHERE:
            continue
        if span.parent and span.parent.span_type in _READ_ELSEWHERE and span.span_type != SpanType.AGENT:
            continue
        if span.failed or (span.outputs is not None and not (has_model_calls and span.span_type in _PLUMBING)):
            yield Action(span.start_time_ns, _described(span, compact(span.outputs)), span)


def _described(span: Span, result: str) -> str:
    given = "" if span.inputs is None else compact(span.inputs)
    return f"{span.name}({given}) {f'failed: {span.exception}' if span.failed else f'gave {result}'}"
