"""Why a trace lacks what a scorer needs, in words that say what to change."""

from tracegrade.errors import ConfigError, Skip
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import SpanType
from tracegrade.traces.turn import Turn
from tracegrade.traces.values import Cut

NOT_CAPTURED = "content_not_captured"


def why_missing(turn: Turn, what: str) -> Skip:
    if what in ("inputs", "question"):
        return _inputs(turn)
    if what in ("outputs", "answer"):
        return _outputs(turn)
    if what == "documents":
        return _documents(turn)
    raise ConfigError(f'why_missing takes "inputs", "outputs" or "documents", not {what!r}.')


def _inputs(turn: Turn) -> Skip:
    span = turn.input_span
    if span is not None and span.inputs is not None:
        return _limits(span, span.recorded_inputs, "input") or Skip(f"the input of {_named(span)} has no user message")
    span = span or (turn.first_call.spans[0] if turn.first_call else None)
    return _not_recorded(turn, span, span and span.recorded_inputs, "input")


def _outputs(turn: Turn) -> Skip:
    if turn.graph.root is None:
        tops = len(turn.graph.tops)
        return Skip(f"the trace is incomplete: it has {tops} topmost spans and no single root", "incomplete")
    span = turn.output_span
    if span is not None and span.failed:
        return Skip(f"the trace failed before it answered: {_named(span)} ended with an error", "trace_failed")
    if span is not None and span.outputs is not None:
        if any(message.tool_calls for message in span.output_messages[-1:]):
            return Skip("the trace ends with a tool call, not with an answer", "no_answer")
        return _limits(span, None, "output") or Skip(f"the output of {_named(span)} has no answer text", "no_answer")
    span = span or (turn.last_call.spans[0] if turn.last_call else None)
    return _not_recorded(turn, span, span and span.recorded_outputs, "output")


def _documents(turn: Turn) -> Skip:
    if not turn.retrievals:
        return Skip("the trace has no retriever span", "no_retriever")
    span = next((found.span for found in turn.retrievals if found.documents is None), None)
    if span is None:
        return Skip("the retriever found no documents", "no_documents")
    if span.failed:
        return Skip(f"the retriever {_named(span)} ended with an error", "retriever_failed")
    if skip := _limits(span, span.recorded_outputs, "documents"):
        return skip
    if span.recorded_outputs is None and not span.under("retrieval.documents."):
        return _not_recorded(turn, span, None, "documents")
    return Skip(
        f"the retriever {_named(span)} recorded its documents without their text (ids only). "
        "Record each one's text under page_content, content or text",
        NOT_CAPTURED,
    )


def _not_recorded(turn: Turn, span: Span | None, value: object, what: str) -> Skip:
    span = span or next((span for span in turn.graph.spans if span.dialect.is_genai), None)
    if span is None:
        return Skip("the trace has no GenAI span", "not_genai")
    if span.get("gen_ai.operation.name") == "create_agent" or span.span_type == SpanType.EMBEDDING:
        return Skip(f"the trace answers no request: it has only {_named(span)}", "no_answer")
    return _limits(span, value, what) or Skip(
        f"content was not captured: {_named(span)} has no {what}. To record it, {span.dialect.switch(span)}",
        NOT_CAPTURED,
    )


def _limits(span: Span, value: object, what: str) -> Skip | None:
    if isinstance(value, Cut):
        return Skip(
            f"{_named(span)} has its {what} cut short by the SDK's attribute length limit. "
            "Raise OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT or OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT",
            "content_truncated",
        )
    if dropped := span.view.dropped_attributes_count:
        return Skip(
            f"{_named(span)} has no {what}, and the SDK's attribute limit dropped {dropped} of its attributes. "
            "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT or OTEL_ATTRIBUTE_COUNT_LIMIT",
            "attributes_dropped",
        )
    return None


def _named(span: Span) -> str:
    return f"span {span.name[:80]!r}"
