"""OpenInference (Arize Phoenix). Lists are flattened into one attribute for each field."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tracegrade.traces import Dialect, Document, Message, Span, SpanType
from tracegrade.traces.dialects import declared
from tracegrade.traces.dialects.base import costs, nested, template_question, token_usage, unflatten
from tracegrade.traces.documents import parse_documents
from tracegrade.traces.messages import parse_messages, user_text
from tracegrade.traces.values import Cut, as_dict, as_list, from_json, is_placeholder, maybe_structure

_SCOPE = "openinference.instrumentation."
# Instrumentation names a span after a class and its method, or with one of a few words.
_FRAMEWORKS_NAME = re.compile(rb"[.(]|[a-z][A-Z]|^(handoff|generation|response|beeai|Step )")
_LONGEST = 200
_PROMPT, _REPLY = "llm.input_messages.", "llm.output_messages."


class OpenInference(Dialect):
    """Any span that has a span kind, and the base of the frameworks that OpenInference records."""

    name = "OpenInference"
    precedence = 90
    metadata_keys: tuple[str, ...] = ("metadata",)
    namespaces: tuple[str, ...] = ("openinference.", "llm.", "embedding.", "retrieval.", "reranker.", "tool.")
    content_keys: tuple[str, ...] = ("input.value", "output.value")
    harmless_keys: tuple[str, ...] = ("tool.name", "agent.name", "llm.system", "llm.token_count.*", "llm.cost.*")
    markers: tuple[str, ...] = ("openinference.span.kind",)
    tool_name_keys = ("tool.name", "tool_call.function.name")
    tool_id_keys = ("tool.id", "tool_call.id")
    model_keys = ("llm.model_name", "llm.request.model_name", "embedding.model_name", "reranker.model_name")
    capture_switch = "unset the OPENINFERENCE_HIDE_* variables, and the hide_* fields of TraceConfig"

    def span_type(self, span: Span) -> str:
        kind = span.get("openinference.span.kind")
        if not isinstance(kind, str):
            return SpanType.LLM if "llm.model_name" in span.view.attributes else SpanType.UNKNOWN
        return SpanType.CHAIN if kind == "PROMPT" else kind.upper()

    def inputs(self, span: Span) -> Any:
        value = _value(span, "input.value", "input.mime_type")
        return _as_request(_messages(span, _PROMPT)) if value is None and span.is_model_call else value

    def outputs(self, span: Span) -> Any:
        value = _value(span, "output.value", "output.mime_type")
        return _as_request(_messages(span, _REPLY)) if value is None and span.is_model_call else value

    def input_messages(self, span: Span) -> list[Message]:
        # Prefer the request itself: a long conversation overruns the SDK's limit of 128 attributes.
        recorded = parse_messages(span.inputs) if isinstance(span.inputs, dict) else []
        if user_text(recorded) or not span.is_model_call:
            return recorded or super().input_messages(span)
        flat = _messages(span, _PROMPT)
        if span.view.dropped_attributes_count and user_text(whole_request := super().input_messages(span)):
            return whole_request
        return flat or super().input_messages(span)

    def output_messages(self, span: Span) -> list[Message]:
        if not span.is_model_call:
            return super().output_messages(span)
        recorded = parse_messages(span.recorded_outputs, "assistant")
        if any(message.content or message.tool_calls for message in recorded):
            return recorded
        return _messages(span, _REPLY) or super().output_messages(span)

    def question_hints(self, span: Span) -> Iterable[str | None]:
        yield template_question(from_json(span.get("llm.prompt_template.variables")))
        yield from super().question_hints(span)

    def documents(self, span: Span) -> list[Document] | None:
        reranker = span.span_type == SpanType.RERANKER
        prefix = "reranker.output_documents." if reranker else "retrieval.documents."
        rows = unflatten(span.under(prefix))
        if not rows and (listed := _unflattened(span, prefix, "document.")):
            return parse_documents(listed)
        if not rows or span.view.dropped_attributes_count:
            recorded = super().documents(span)
            if not rows or len(recorded or ()) >= len(rows):
                return recorded
        limit = _length_limit(span)
        found = [without_prefix(row, "document.") for row in rows]
        return parse_documents([fields | {"content": _uncut(fields.get("content"), limit)} for fields in found])

    def tools(self, span: Span) -> Any:
        return [row.get("tool.json_schema") for row in unflatten(span.under("llm.tools."))] or super().tools(span)

    def usage(self, span: Span) -> dict[str, int] | None:
        counts = span.under("llm.token_count.")
        if not counts and span.view.dropped_attributes_count and span.is_model_call:
            counts = as_dict(as_dict(span.outputs).get("usage"))
        return token_usage(counts)

    def cost(self, span: Span) -> dict[str, float] | None:
        return costs(span.under("llm.cost."))


class UntypedOpenInference(OpenInference):
    """Hand-written spans, and those whose kind fell to the SDK's attribute limit."""

    name = "OpenInference without a span kind"
    precedence = 5
    markers = ("input.value", "output.value", "llm.model_name")


class _Framework(OpenInference):
    """The base of a framework whose objects OpenInference records in that framework's own shapes."""

    markers = OpenInference.markers + UntypedOpenInference.markers
    # The end of the scope's name.
    package = ""
    # Bytes that give its spans away where a backend's export has lost the scope.
    fingerprints: tuple[bytes, ...] = ()

    def reads_scope(self, scope: str) -> bool:
        return scope.startswith(_SCOPE + self.package) or not scope.startswith(_SCOPE)

    def matches(self, span: Span) -> bool:
        if span.scope.startswith(_SCOPE):
            return True
        return "openinference.span.kind" in span.view.attributes and any(mark in span.raw for mark in self.fingerprints)


class HandWritten(OpenInference):
    """Claims an app's own steps before the frameworks search their bytes for fingerprints, which is slow."""

    precedence = 91

    def reads_scope(self, scope: str) -> bool:
        return not scope.startswith((_SCOPE, *declared("scopes")))

    def matches(self, span: Span) -> bool:
        return _is_plain_step(span.view.name[:_LONGEST], span.view.attributes["openinference.span.kind"][:_LONGEST])


@lru_cache(maxsize=1024)
def _is_plain_step(name: bytes, kind: bytes) -> bool:
    return not kind.endswith((b"TOOL", b"AGENT")) and _FRAMEWORKS_NAME.search(name) is None


def _value(span: Span, key: str, type_key: str) -> Any:
    value = span.get(key)
    if not isinstance(value, str):
        return value
    if is_placeholder(value):
        return None
    if value[:1] not in '{["':
        return value
    mime_type = span.get(type_key)
    if mime_type == "application/json":
        return from_json(value)
    # Where the type is missing or cut, the text has to speak for itself.
    return value if mime_type == "text/plain" else maybe_structure(value)


def _length_limit(span: Span) -> int | None:
    """Broken JSON shows where the SDK cuts values, which plain text does not."""
    values = _value(span, "input.value", "input.mime_type"), _value(span, "output.value", "output.mime_type")
    return next((len(value.text) for value in values if isinstance(value, Cut)), None)


def _uncut(text: Any, limit: int | None) -> Any:
    return None if isinstance(text, str) and len(text) == limit else text


def _unflattened(span: Span, prefix: str, field_prefix: str) -> list[Any]:
    """By hand, people often set the whole list as one attribute."""
    return [without_prefix(item, field_prefix) for item in as_list(maybe_structure(span.get(prefix.removesuffix("."))))]


def without_prefix(item: Any, prefix: str) -> Any:
    return {key.removeprefix(prefix): value for key, value in item.items()} if isinstance(item, dict) else item


def _messages(span: Span, prefix: str) -> list[Message]:
    rows = unflatten(span.under(prefix))
    if not rows:
        return parse_messages(_unflattened(span, prefix, "message."))
    limit = _length_limit(span)
    messages = []
    for row in rows:
        message = {
            "role": row.get("message.role", "assistant" if prefix == _REPLY else "unknown"),
            "content": _uncut(row.get("message.content"), limit),
            "tool_call_id": row.get("message.tool_call_id"),
        }
        if len(row) > 2 or "message.content" not in row:
            parts = [
                {"type": part.get("message_content.type"), "text": _uncut(part.get("message_content.text"), limit)}
                for part in nested(row, "message.contents.")
            ]
            message["content"] = parts or message["content"]
            message["tool_calls"] = [
                {key.rpartition(".")[2]: value for key, value in call.items()}
                for call in nested(row, "message.tool_calls.")
            ]
            if name := row.get("message.function_call_name"):
                message["function_call"] = {"name": name, "arguments": row.get("message.function_call_arguments_json")}
        messages.append(message)
    return parse_messages(messages)


def _as_request(messages: list[Message]) -> dict[str, Any] | None:
    if not any(message.content or message.tool_calls for message in messages):
        return None
    return {"messages": [message.to_dict() for message in messages]}
