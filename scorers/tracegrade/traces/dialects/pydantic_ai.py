"""Pydantic's libraries. A run of pydantic-ai has keys of its own, and its steps follow the GenAI conventions."""

from collections.abc import Iterator
from typing import Any

from tracegrade.text import as_text
from tracegrade.traces import Span, SpanType
from tracegrade.traces.dialects.genai import GenAi, if_any_content
from tracegrade.traces.values import as_dict, as_list, from_json, maybe_json, tool_value


class PydanticAiStep(GenAi):
    """A model call or a tool run."""

    name = "pydantic-ai step"
    scopes: tuple[str, ...] = ("pydantic-ai",)
    capture_switch = "leave include_content on in InstrumentationSettings"

    def message_events(self, span: Span) -> Iterator[tuple[str, dict[str, Any]]]:
        # Instrumentation version 1 lists them in one attribute.
        for event in map(as_dict, as_list(from_json(span.get("events")))):
            yield str(event.get("event.name")), event
        yield from super().message_events(span)

    def is_output_tool(self, span: Span, name: str) -> bool:
        return name.startswith("final_result")


class PydanticAi(PydanticAiStep):
    """An agent's run, or a tool run in the keys of instrumentation version 2."""

    name = "pydantic-ai"
    scopes = ()
    namespaces = ("pydantic_ai.", "all_messages_events")
    content_keys = ("final_result",)
    markers = ("pydantic_ai.all_messages", "all_messages_events", "tool_arguments")

    def matches(self, span: Span) -> bool:
        return "tool_arguments" not in span.view.attributes or "gen_ai.tool.name" in span.view.attributes

    def span_type(self, span: Span) -> str:
        return SpanType.TOOL if "tool_arguments" in span.view.attributes else SpanType.AGENT

    def inputs(self, span: Span) -> Any:
        if span.span_type == SpanType.TOOL:  # instrumentation version 2
            return tool_value(span.get("tool_arguments"))
        messages = from_json(span.get("pydantic_ai.all_messages"))
        if not isinstance(messages, list):
            return messages
        # The list runs on to the end of the turn. The input is what came before the model's first reply in it.
        start = span.get("pydantic_ai.new_message_index") or 0
        if not isinstance(start, int) or (start == 0 and sum(map(_is_question, messages)) > 1):
            return None
        replies = (i for i in range(max(start, 0), len(messages)) if as_dict(messages[i]).get("role") == "assistant")
        return if_any_content(messages[: next(replies, None)])

    def answer(self, span: Span) -> str | None:
        # Structured output comes through a tool call, so no model span has it as text.
        result = span.outputs
        return super().answer(span) or (as_text(result) if isinstance(result, dict | list) else None)

    def outputs(self, span: Span) -> Any:
        return maybe_json(span.get("final_result", "tool_response"))


class Logfire(GenAi):
    """Logfire's OpenAI and Anthropic spans. A stream's output comes later, on a log of its own beside the request."""

    name = "Logfire"
    markers = ("request_data",)
    # Logfire turns a function's arguments and a message's fields into attributes, and lists them in a schema.
    namespaces = ("logfire.json_schema",)
    content_keys = ("logfire.msg", "logfire.scrubbed")
    harmless_keys = ("logfire.span_type", "logfire.msg_template", "operation.cost")
    request_keys = ("fastapi.arguments.values",)
    cost_keys = ("operation.cost",)
    capture_switch = "let the messages through Logfire's scrubbing, with ScrubbingOptions(callback=...)"

    def matches(self, span: Span) -> bool:
        return "logfire.span_type" in span.view.attributes and (
            span.scope.startswith(("logfire.openai", "logfire.anthropic")) or self.type_key in span.view.attributes
        )

    def span_type(self, span: Span) -> str:
        if self.type_key in span.view.attributes:
            return super().span_type(span)
        return SpanType.EMBEDDING if span.view.name.startswith(b"Embedding") else SpanType.LLM

    # Earlier versions have the provider's own request and response instead of the conventions' keys.
    def inputs(self, span: Span) -> Any:
        if (messages := super().inputs(span)) is not None:
            return messages
        request = from_json(span.get("request_data"))
        return None if as_dict(request).keys() == {"model"} else request

    def outputs(self, span: Span) -> Any:
        if (messages := super().outputs(span)) is not None:
            return messages
        response = from_json(span.get("response_data"))
        return as_dict(response).get("combined_chunk_content", response)

    def is_sequel(self, span: Span) -> bool:
        return bool(span.get("logfire.span_type") == "log")


def _is_question(message: Any) -> bool:
    parts = as_dict(message).get("parts")
    is_user = as_dict(message).get("role") == "user" and isinstance(parts, list)
    return is_user and any(as_dict(part).get("type") == "text" for part in message["parts"])
