"""Google ADK's older schema, which keeps Gemini's request and response under keys of its own."""

from typing import TYPE_CHECKING, Any

from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.messages import ToolCall
from tracegrade.traces.span_types import SpanType
from tracegrade.traces.values import as_dict, from_json

if TYPE_CHECKING:
    from tracegrade.traces.span import Span

_PREFIX = "gcp.vertex.agent."


class Adk(GenAi):
    name = "Google ADK"
    namespaces = ("gcp.vertex.agent",)
    made_up_keys = (_PREFIX + "session_id",)
    markers = (_PREFIX + "llm_request", _PREFIX + "tool_call_args")
    session_keys = (_PREFIX + "session_id",)
    capture_switch = "unset ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS"

    def span_type(self, span: "Span") -> str:
        is_tool = _PREFIX + "tool_call_args" in span.view.attributes or span.view.name.startswith(b"execute_tool")
        return SpanType.TOOL if is_tool else SpanType.LLM

    def inputs(self, span: "Span") -> Any:
        key = "tool_call_args" if span.span_type == SpanType.TOOL else "llm_request"
        return from_json(span.get(_PREFIX + key)) or super().inputs(span)

    def outputs(self, span: "Span") -> Any:
        key = "tool_response" if span.span_type == SpanType.TOOL else "llm_response"
        return from_json(span.get(_PREFIX + key)) or super().outputs(span)

    def tool_call(self, span: "Span") -> ToolCall | None:
        call = super().tool_call(span)
        if call is not None and call.arguments is None and call.result is not None:
            call.arguments = {}
        return call

    def tools(self, span: "Span") -> Any:
        return as_dict(as_dict(span.inputs).get("config")).get("tools")
