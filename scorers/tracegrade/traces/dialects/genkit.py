"""Genkit. Every action has its input and output as JSON, and a model's span is one action among the others."""

from typing import Any

from tracegrade.traces import Dialect, Document, Span, SpanType, ToolCall
from tracegrade.traces.dialects.base import USUAL_TYPES, token_usage
from tracegrade.traces.documents import parse_documents
from tracegrade.traces.messages import from_parts, parse_messages, user_text
from tracegrade.traces.values import as_dict, as_list, as_str, from_json

_NAME = "genkit:name"
# Version 0.5 runs each flow inside an action that takes and returns the flow's state.
_WRAPPER = "genkit:metadata:flow:wrapperAction"


class Genkit(Dialect):
    """Any action: a flow, a prompt, a model, a tool or a retriever."""

    name = "Genkit"
    markers = ("genkit:type", "genkit:path")
    type_key = "genkit:metadata:subtype"
    types = USUAL_TYPES | {
        **dict.fromkeys(("model", "background-model"), SpanType.LLM),
        "tool.v2": SpanType.TOOL,
        "embedder": SpanType.EMBEDDING,
        "indexer": SpanType.MEMORY,
    }
    input_keys = ("genkit:input",)
    output_keys = ("genkit:output",)
    tool_name_keys = (_NAME,)
    session_keys = ("genkit:sessionId", "genkit:metadata:sessionId", "genkit:metadata:agent:sessionId")
    made_up_keys = session_keys
    namespaces = ("genkit:",)
    harmless_keys = (_NAME, "genkit:type", "genkit:path", "genkit:key", "genkit:state")
    capture_switch = "leave genkit:input and genkit:output on the spans that the app exports"
    default_type = SpanType.CHAIN

    def inputs(self, span: Span) -> Any:
        return None if _WRAPPER in span.view.attributes else from_json(span.get(*self.input_keys))

    def outputs(self, span: Span) -> Any:
        return None if _WRAPPER in span.view.attributes else from_json(span.get(*self.output_keys))

    def arguments(self, span: Span) -> Any:
        request = span.inputs
        if span.span_type != SpanType.TOOL and (messages := as_list(as_dict(request).get("messages"))):
            return request | {"messages": list(map(_as_written, messages))}
        return request

    def question(self, span: Span) -> str | None:
        if span.span_type in (SpanType.RETRIEVER, SpanType.RERANKER):
            query = as_dict(span.inputs).get("query")
            return as_str(query) or _text_of(query)
        return super().question(span) or _rendered_only(span)

    def documents(self, span: Span) -> list[Document] | None:
        found = as_dict(span.recorded_outputs).get("documents")
        if not isinstance(found, list):
            return super().documents(span)
        return parse_documents([{"text": _text_of(item), "metadata": as_dict(item).get("metadata")} for item in found])

    def correct_call(self, call: ToolCall, span: Span) -> None:
        if span.get(self.type_key) == "tool.v2":
            call.result = as_dict(call.result).get("output", call.result)

    def model(self, span: Span) -> str | None:
        return as_str(span.get(_NAME)) if span.span_type in (SpanType.LLM, SpanType.EMBEDDING) else None

    def usage(self, span: Span) -> dict[str, int] | None:
        # The spans above a model repeat the response of their last call.
        return token_usage(as_dict(span.outputs).get("usage")) if span.is_model_call else None


def _rendered_only(span: Span) -> str | None:
    """The user's message in a prompt that was rendered, and then failed or was sent to no model."""
    if [child.get("genkit:type") for child in span.children] != ["promptTemplate"]:
        return None
    return user_text(parse_messages(span.children[0].outputs))


def _as_written(message: Any) -> Any:
    """A message without the documents and the output format that Genkit appends to it."""
    parts = as_dict(message).get("content")
    if not isinstance(parts, list):
        return message
    return message | {"content": [part for part in parts if _purpose(part) not in ("context", "output")]}


def _purpose(part: Any) -> Any:
    return as_dict(as_dict(part).get("metadata")).get("purpose")


def _text_of(document: Any) -> str | None:
    return from_parts("user", as_dict(document).get("content"))[-1].content
