"""pydantic-ai. A run has keys of its own, and its model and tool spans follow the GenAI conventions."""

from collections.abc import Iterator
from typing import Any

from tracegrade.text import as_text
from tracegrade.traces import Span, SpanType
from tracegrade.traces.dialects.genai import GenAi, if_any_content
from tracegrade.traces.values import as_dict, as_list, from_json, from_json_or_repr, maybe_json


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
            return from_json_or_repr(span.get("tool_arguments"))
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


def _is_question(message: Any) -> bool:
    parts = as_dict(message).get("parts")
    is_user = as_dict(message).get("role") == "user" and isinstance(parts, list)
    return is_user and any(as_dict(part).get("type") == "text" for part in message["parts"])
