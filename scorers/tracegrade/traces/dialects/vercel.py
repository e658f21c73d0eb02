"""The Vercel AI SDK, which has keys of its own up to version 6."""

from typing import Any

from tracegrade.traces import Dialect, Message, Span, SpanType
from tracegrade.traces.dialects.base import token_usage
from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.messages import parse_prompt, parse_tool_calls, user_text
from tracegrade.traces.values import as_str, from_json

# Version 7 has the runtime context in place of metadata.
_LABELS = ("ai.telemetry.metadata.", "ai.settings.context.")


class Vercel(Dialect):
    """A span of version 5 or 6."""

    name = "Vercel AI SDK"
    precedence = 60
    metadata_prefixes = _LABELS
    namespaces = ("ai.",)
    harmless_keys = ("ai.operationId", "ai.*.functionId", "ai.toolCall.name", "ai.usage.*", "operation.name")
    markers = ("ai.operationId",)
    tool_name_keys = ("ai.toolCall.name",)
    tool_id_keys = ("ai.toolCall.id",)
    tools_keys = ("ai.prompt.tools",)
    has_app_values = False
    model_keys = ("ai.model.id",)
    session_keys = tuple(at + name for at in _LABELS for name in ("sessionId", "session_id", "conversationId"))
    user_keys = tuple(at + name for at in _LABELS for name in ("userId", "user_id"))
    capture_switch = "leave recordInputs and recordOutputs on in the call's telemetry settings"

    def matches(self, span: Span) -> bool:
        return "gen_ai.input.messages" not in span.view.attributes

    def span_type(self, span: Span) -> str:
        operation = str(span.get("ai.operationId"))
        if operation.endswith((".doGenerate", ".doStream")):
            return SpanType.LLM
        if operation.startswith("ai.embed"):
            return SpanType.EMBEDDING
        if operation.startswith("ai.rerank"):
            return SpanType.RERANKER
        return SpanType.TOOL if operation == "ai.toolCall" else SpanType.AGENT

    def inputs(self, span: Span) -> Any:
        keys = "ai.prompt", "ai.prompt.messages", "ai.toolCall.args", "ai.toolCall.input", "ai.value", "ai.values"
        return from_json(span.get(*keys))

    def outputs(self, span: Span) -> Any:
        if text := span.get("ai.response.text"):
            return text
        value = span.get("ai.response.object", "ai.toolCall.result", "ai.toolCall.output", "ai.response.toolCalls")
        return text if value is None else from_json(value)

    def input_messages(self, span: Span) -> list[Message]:
        return parse_prompt(span.inputs)

    def output_messages(self, span: Span) -> list[Message]:
        text = None if span.outputs is None else as_str(span.get("ai.response.text", "ai.response.object"))
        if (requested := span.get("ai.response.toolCalls")) not in (None, "[]"):
            calls = parse_tool_calls(from_json(requested))
            return [Message("assistant", text if calls else None, calls)]
        return [] if text is None else [Message("assistant", text)]

    def question(self, span: Span) -> str | None:
        return user_text(span.input_messages)

    def answer(self, span: Span) -> str | None:
        messages = span.output_messages
        return super().answer(span) if messages and messages[0].content and not messages[0].tool_calls else None

    def usage(self, span: Span) -> dict[str, int] | None:
        return token_usage(span.under("ai.usage.")) or super().usage(span)


class VercelConventions(GenAi):
    """Version 7 follows the GenAI conventions."""

    name = "Vercel AI SDK 7"
    scopes = ("gen_ai",)
    capture_switch = Vercel.capture_switch
