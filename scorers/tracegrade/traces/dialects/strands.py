"""AWS's Strands Agents, which puts Bedrock's content blocks in span events as JSON text, and Bedrock AgentCore.

AWS's distribution for AgentCore moves each span's content to one log record, which is named after the span's
instrumentation scope. Its body lists the texts as messages, under `input` and `output`, whatever they were.
"""

from typing import Any

from tracegrade.traces import Dialect, Span, SpanType
from tracegrade.traces.dialects.genai import CHOICE, GenAi
from tracegrade.traces.dialects.openinference import OpenInference
from tracegrade.traces.dialects.traceloop import Traceloop
from tracegrade.traces.values import Cut, as_dict, as_list, first_of, from_json, maybe_json, whole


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


class _Moved(Dialect):
    def matches(self, span: Span) -> bool:
        return any(log.name == span.scope for log in span.logs) and super().matches(span)


class AgentCoreStrands(_Moved, Strands):
    """A span of Strands whose events are in its log record."""

    scopes = log_names = ("strands.telemetry.tracer",)

    def inputs(self, span: Span) -> Any:
        if span.span_type == SpanType.TOOL:
            return from_json(as_dict(_last(span, "input")).get("content"))
        sent = _moved(span, "input")
        return [self.event_message(str(one.get("role")), _event_body(one)) for one in sent] or None

    def outputs(self, span: Span) -> Any:
        # The assistant's earlier turns are listed as output too. Only the reply has a `message`.
        reply = next((body for body in map(_event_body, _moved(span, "output")) if "message" in body), None)
        if reply is None:
            return None
        if span.span_type == SpanType.TOOL:
            return from_json(reply["message"])
        return reply["message"] if span.span_type == SpanType.AGENT else [self.event_message("assistant", reply)]


class AgentCoreStrandsWithoutLogs(Strands):
    """A span whose log record never came, so that the remedy is to export logs."""

    scopes = AgentCoreStrands.scopes
    capture_switch = "export the app's logs here as well, since AWS's distribution moves content to log records"

    def matches(self, span: Span) -> bool:
        return "aws.local.service" in span.view.attributes and not span.logs and not span.view.events


class AgentCoreTraceloop(_Moved, Traceloop):
    """A LangChain step under OpenLLMetry, whose input and output are in its log record."""

    scopes = log_names = ("opentelemetry.instrumentation.langchain",)

    def inputs(self, span: Span) -> Any:
        value = from_json(_last(span, "input"))
        return as_dict(value).get("inputs") or value

    def outputs(self, span: Span) -> Any:
        value = from_json(_last(span, "output"))
        return first_of(as_dict(value), "outputs", "output") or value


class AgentCoreOpenInference(_Moved, OpenInference):
    """A LangChain step under OpenInference, whose input and output are in its log record."""

    scopes = log_names = ("openinference.instrumentation.langchain",)

    def inputs(self, span: Span) -> Any:
        return (_moved(span, "input") or None) if span.is_model_call else maybe_json(_last(span, "input"))

    def outputs(self, span: Span) -> Any:
        return maybe_json(_last(span, "output"))


def _moved(span: Span, direction: str) -> list[dict[str, Any]]:
    body = next((as_dict(from_json(log.body)) for log in span.logs if log.name == span.scope), {})
    return [as_dict(message) for message in as_list(as_dict(body.get(direction)).get("messages"))]


def _last(span: Span, direction: str) -> Any:
    messages = _moved(span, direction)
    return messages[-1].get("content") if messages else None


def _event_body(message: dict[str, Any]) -> dict[str, Any]:
    """The attributes of the span event that a message was made from."""
    return as_dict(message.get("content")) or message
