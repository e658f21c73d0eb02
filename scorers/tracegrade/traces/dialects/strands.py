"""Strands Agents, which puts Bedrock's content blocks in span events, as JSON text."""

from typing import Any

from tracegrade.traces import Span, SpanType
from tracegrade.traces.dialects.genai import CHOICE, GenAi
from tracegrade.traces.values import Cut, as_dict, from_json, maybe_json, whole


class Strands(GenAi):
    """An agent's run, a cycle of its loop, a model call or a tool run."""

    name = "Strands"
    markers = ("gen_ai.event.start_time",)
    capture_switch = "remove the gen_ai_unredacted_attributes entry from OTEL_SEMCONV_STABILITY_OPT_IN"

    def inputs(self, span: Span) -> Any:
        if span.span_type == SpanType.TOOL and (arguments := _field(span, "gen_ai.tool.message", "content")):
            return from_json(arguments)
        return super().inputs(span)

    def outputs(self, span: Span) -> Any:
        if span.span_type == SpanType.TOOL and (result := _field(span, CHOICE, "message")):
            return from_json(result)
        if span.span_type == SpanType.AGENT and isinstance(text := _field(span, CHOICE, "message"), str):
            return text
        return super().outputs(span)

    def event_message(self, role: str, body: dict[str, Any]) -> dict[str, Any]:
        text = body.get("content", body.get("message"))
        blocks = maybe_json(text)
        is_blocks = isinstance(blocks, Cut) or (isinstance(blocks, list) and all(map(as_dict, blocks)))
        return {"role": role, "content": whole(blocks) if is_blocks else text}

    def is_output_tool(self, span: Span, name: str) -> bool:
        return "StructuredOutputTool" in str(span.get("gen_ai.tool.description"))

    def answer(self, span: Span) -> str | None:
        # The agent's result adds a line break that the model did not send.
        answer = super().answer(span)
        return answer and answer.removesuffix("\n")


def _field(span: Span, event_name: str, key: str) -> Any:
    return next((event.attributes.get(key) for event in span.events if event.name == event_name), None)
