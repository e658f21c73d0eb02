"""Why a trace lacks what a scorer needs, in words that say what to change."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from tracegrade.errors import ConfigError, Skip
from tracegrade.traces.dialects import declared
from tracegrade.traces.messages import parse_messages
from tracegrade.traces.parsing.repr_signs import repr_degree
from tracegrade.traces.parsing.streams import stream_events
from tracegrade.traces.reading.main_path import MainPath
from tracegrade.traces.reading.state import is_state
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import SIDE_STEPS, SpanType
from tracegrade.traces.text import is_prose
from tracegrade.traces.values import Cut, as_list, is_placeholder, maybe_structure

NOT_CAPTURED = "content_not_captured"
UNREADABLE = "content_unreadable"

_CONTENT_WORDS = {
    "input": re.compile("input|prompt|question|query|user.?(message|text|transcript)|request.(body|messages|data)"),
    "output": re.compile("output|completion|answer|reply|response|result|choice|assistant"),
    "documents": re.compile("document|output|result|chunk|passage|context"),
}
_ABOUT_CONTENT = re.compile(
    r"^(http|url|eval|tracegrade|exception|gen_ai\.evaluation)\.|system|tool|schema|template|header|format|expected"
    r"|description|parameters|reason|usage|(model|name|type|id|time|role)s?$"
)
_LENGTH_LIMITS = "OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT or OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT"
_MAX_SPANS = 64
_MAX_DEPTH = 8


def why_missing(main: MainPath, what: str) -> Skip:
    if main.is_evaluation and what in ("inputs", "question", "outputs", "answer"):
        return Skip("the trace answers no request: it is the run of an evaluator", "no_answer")
    if what in ("inputs", "question"):
        return _inputs(main)
    if what in ("outputs", "answer"):
        return _outputs(main)
    if what == "documents":
        return _documents(main)
    raise ConfigError(f'why_missing takes "inputs", "outputs" or "documents", not {what!r}.')


def _inputs(main: MainPath) -> Skip:
    span = main.input_span
    if skip := _gap(span, "input"):
        return skip
    if span is not None and span.inputs is not None:
        unreadable = _unreadable(span.inputs, f"the input of {_named(span)}", "question")
        skip = _limits(span, span.recorded_inputs, "input") or unreadable
        if skip is None and any(message.role == "user" and message.content for message in span.input_messages):
            return Skip(f"the input of {_named(span)} has user messages only of earlier turns")
        return skip or Skip(f"the input of {_named(span)} has no user message")
    span = span or (main.first_call.spans[0] if main.first_call else None)
    return _not_recorded(main, span, span and span.recorded_inputs, "input")


def _outputs(main: MainPath) -> Skip:
    if main.graph.root is None:
        tops = len(main.graph.tops)
        return Skip(f"the trace is incomplete: it has {tops} topmost spans and no single root", "incomplete")
    span = main.output_span
    if span is not None and span.failed:
        return Skip(f"the trace failed before it answered: {_named(span)} ended with an error", "trace_failed")
    if span is not None and span.outputs is not None:
        if any(message.tool_calls for message in span.output_messages[-1:]):
            return Skip("the trace ends with a tool call, not with an answer", "no_answer")
        return _limits(span, None, "output") or _among_fields(span) or without_answer(span.outputs, _named(span))
    steps = (step for step in main.graph.spans if not main.is_side_step(step))
    if span is None and not main.calls and any(step.recorded_outputs is not None for step in steps):
        return Skip("the trace has no model call, and its last step returned nothing", "no_answer")
    span = span or (main.last_call.spans[0] if main.last_call else None)
    return _gap(span, "output") or _not_recorded(main, span, span and span.recorded_outputs, "output")


def _among_fields(span: Span) -> Skip | None:
    """Fields that are not taken for a structured answer may hold the answer all the same."""
    value = span.outputs
    if span.dialect.has_app_values or span.span_type not in (SpanType.AGENT, SpanType.CHAIN):
        return None
    if not isinstance(value, dict) or span.output_messages or is_state(value) or not _has_prose(value):
        return None
    fix = 'Record it as text, or under the key "answer"'
    return Skip(f"the output of {_named(span)} has text in which the answer cannot be told. {fix}", UNREADABLE)


def _gap(span: Span | None, what: str) -> Skip | None:
    reason = None if span is None else span.dialect.gap(span, what)
    return None if reason is None else Skip(reason, NOT_CAPTURED)


def without_answer(outputs: Any, whose: str) -> Skip:
    """Why outputs that were recorded give no answer."""
    messages = parse_messages(outputs, "assistant")
    if messages and (messages[-1].tool_calls or messages[-1].role == "tool"):
        end = "a tool call" if messages[-1].tool_calls else "a tool's result"
        return Skip(f"the output of {whose} ends with {end}, not with an answer", "no_answer")
    unreadable = _unreadable(outputs, f"the output of {whose}", "answer")
    return unreadable or Skip(f"the output of {whose} has no answer text", "no_answer")


def _unreadable(value: Any, subject: str, wanted: str) -> Skip | None:
    if messages := parse_messages(value):
        value = messages[-1].content if stream_events(value) is None else value
    if stream_events(value) is not None:
        form = "a stream's events"
    elif isinstance(value, str) and repr_degree(value):
        form = "an object's repr"
    elif not messages and is_state(maybe_structure(value)):
        form = "a framework's state or objects"
    else:
        return None
    fix = f"Record the {wanted} as text, or trace the model call with its content"
    return Skip(f"{subject} is {form}, in which the {wanted} cannot be told. {fix}", UNREADABLE)


def _documents(main: MainPath) -> Skip:
    if not main.retrievals:
        return Skip("the trace has no retriever span", "no_retriever")
    span = next((found.span for found in main.retrievals if found.documents is None), None)
    if span is None:
        return Skip("the retriever found no documents", "no_documents")
    if span.failed:
        return Skip(f"the retriever {_named(span)} ended with an error", "retriever_failed")
    if skip := _limits(span, span.recorded_outputs, "documents"):
        return skip
    subject = f"the retriever {_named(span)} recorded its documents"
    fix = "Record each one's text under page_content, content or text"
    if _has_prose(span.recorded_outputs):
        return Skip(f"{subject} in a form that is not understood. {fix}", UNREADABLE)
    if span.recorded_outputs is None and not any(".documents." in key for key in span.view.attributes):
        return _not_recorded(main, span, None, "documents")
    return Skip(f"{subject} without their text (ids only). {fix}", NOT_CAPTURED)


def _not_recorded(main: MainPath, span: Span | None, value: object, what: str) -> Skip:
    known = [span for span in main.graph.spans if span.dialect.is_genai]
    if not known:
        return Skip("the trace has no GenAI span", "not_genai")
    # Such as a request that a guardrail stopped. Content is captured, but nothing was sent to the app's model.
    only_side_calls = span is None and any(call.prompt for call in main.calls) and main.first_call is None
    span = span or next((span for span in known if not main.is_side_step(span)), known[0])
    is_helper = what != "documents" and (span.span_type in SIDE_STEPS or main.is_side_step(span))
    only_prepares = span.get("gen_ai.operation.name") == "create_agent" or span.span_type == SpanType.EMBEDDING
    if is_helper or only_side_calls or only_prepares:
        others = ", and no model call outside tools, retrievers and guardrails"
        has = f"{_named(span)}{others}" if len(known) > 1 else f"only {_named(span)}"
        return Skip(f"the trace answers no request: it has {has}", "no_answer")
    if skip := _limits(span, value, what) or _unread(main, span, what):
        return skip
    switch = span.dialect.switch(span)
    if what == "output" and span.recorded_inputs is not None:
        return Skip(
            f"{_named(span)} recorded its input but no output. Libraries miss that of a stream or a cancelled call, so "
            f"record the answer on a span around it. If outputs are hidden, {switch}",
            NOT_CAPTURED,
        )
    return Skip(f"content was not captured: {_named(span)} has no {what}. To record it, {switch}", NOT_CAPTURED)


def _unread(main: MainPath, lacking: Span, what: str) -> Skip | None:
    """The content may be there all the same: in a shape, under a key or on a span from which it is not read."""
    around = [] if what == "documents" else main.graph.path_to(lacking)[-_MAX_SPANS:-1]
    below = [span for span in main.graph.children.get(lacking, ())[:_MAX_SPANS] if not main.is_side_step(span)]
    for span in (lacking, *around, *below):
        if key := next(_content_keys(span, what), None):
            return Skip(
                f"{_named(span)} has text under {key[:80]!r}, which is not understood as the {what}. "
                "A dialect can say how to read it: see docs/libraries.md",
                UNREADABLE,
            )
    return None


def _content_keys(span: Span, what: str) -> Iterator[str]:
    for key in span.view.attributes:
        if _may_hold(key, what) and not key.startswith(declared("metadata_prefixes")) and _has_prose(span.get(key)):
            yield key
    for event in span.events:
        for key, value in event.attributes.items():
            if _may_hold(f"{event.name}.{key}", what) and _has_prose(value):
                yield f"{event.name}: {key}"


@lru_cache(maxsize=4096)
def _may_hold(key: str, what: str) -> bool:
    key = key.lower()
    return bool(_CONTENT_WORDS[what].search(key)) and not _ABOUT_CONTENT.search(key)


def _has_prose(value: Any, depth: int = 0) -> bool:
    value = maybe_structure(value)
    if isinstance(value, str):
        return is_prose(value) and not is_placeholder(value)
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("title", "metadata", "name", "source", "tools")]
    return depth < _MAX_DEPTH and any(_has_prose(item, depth + 1) for item in as_list(value))


def _limits(span: Span, value: object, what: str) -> Skip | None:
    if isinstance(value, Cut):
        cause = f". {value.remedy}" if value.remedy else f" by the SDK's attribute length limit. Raise {_LENGTH_LIMITS}"
        return Skip(f"{_named(span)} has its {what} cut short{cause}", "content_truncated")
    if dropped := span.view.dropped_attributes_count:
        return Skip(
            f"{_named(span)} has no {what}, and the SDK's attribute limit dropped {dropped} of its attributes. "
            "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT or OTEL_ATTRIBUTE_COUNT_LIMIT",
            "attributes_dropped",
        )
    return None


def _named(span: Span) -> str:
    return f"span {span.name[:80]!r}"
