"""Google ADK: in the GenAI conventions, in its older schema, and under OpenInference."""

from typing import Any

from tracegrade.traces import Dialect, Message, Span, SpanType, ToolCall
from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.dialects.openinference import OpenInference
from tracegrade.traces.values import as_dict, from_json, unwrapped

_PREFIX = "gcp.vertex.agent."


class _AdkHabits(Dialect):
    """What ADK does to messages and tool calls, whichever keys they are recorded under."""

    def input_messages(self, span: Span) -> list[Message]:
        messages = super().input_messages(span)
        for message in messages:
            # After a handoff, ADK passes the other agent's steps on as if the user had said them.
            if message.role == "user" and (message.content or "").startswith("For context:"):
                message.role = "tool"
        return messages

    def tool_call(self, span: Span) -> ToolCall | None:
        # ADK sums up parallel calls in one more span.
        return None if span.view.name.endswith((b"(merged)", b"(merged tools)")) else super().tool_call(span)

    def correct_call(self, call: ToolCall, span: Span) -> None:
        if {"name", "response"} <= as_dict(call.result).keys() and call.result["name"] == call.name:
            call.result = call.result["response"]  # Gemini's whole function response
        call.result = unwrapped(call.result, "result")  # ADK wraps whatever is not a dict
        # ADK writes {} both for no arguments and for those that it was told not to record.
        if call.arguments is None and call.result is not None and span.get(_PREFIX + "tool_call_args") == "{}":
            call.arguments = {}


class AdkConventions(_AdkHabits, GenAi):
    """ADK's current spans."""

    name = "Google ADK in the GenAI conventions"
    scopes: tuple[str, ...] = ("gcp.vertex.agent",)


class Adk(AdkConventions):
    """The older schema, which keeps Gemini's request and response under keys of its own."""

    name = "Google ADK"
    scopes = ()
    namespaces = ("gcp.vertex.agent",)
    made_up_keys = (_PREFIX + "session_id",)
    markers = (_PREFIX + "llm_request", _PREFIX + "tool_call_args")
    session_keys = (_PREFIX + "session_id",)
    capture_switch = "unset ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS"

    def span_type(self, span: Span) -> str:
        is_tool = _PREFIX + "tool_call_args" in span.view.attributes or span.view.name.startswith(b"execute_tool")
        return SpanType.TOOL if is_tool else SpanType.LLM

    def inputs(self, span: Span) -> Any:
        key = "tool_call_args" if span.span_type == SpanType.TOOL else "llm_request"
        return from_json(span.get(_PREFIX + key)) or super().inputs(span)

    def outputs(self, span: Span) -> Any:
        key = "tool_response" if span.span_type == SpanType.TOOL else "llm_response"
        return from_json(span.get(_PREFIX + key)) or super().outputs(span)

    def tools(self, span: Span) -> Any:
        return as_dict(as_dict(span.inputs).get("config")).get("tools")


class AdkOpenInference(_AdkHabits, OpenInference):
    """The spans that OpenInference makes of ADK's steps."""

    scopes = ("openinference.instrumentation.google_adk",)
