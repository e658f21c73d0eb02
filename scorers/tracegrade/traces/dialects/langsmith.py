"""LangSmith's OpenTelemetry export. Its `gen_ai.operation.name` misleads, so only its own span kind counts."""

from typing import Any

from tracegrade.traces import Dialect, Span, SpanType, ToolCall
from tracegrade.traces.dialects.base import USUAL_TYPES
from tracegrade.traces.messages import tool_result
from tracegrade.traces.values import from_json


class LangSmith(Dialect):
    """A run of any kind."""

    name = "LangSmith"
    precedence = 70
    markers = ("langsmith.span.kind",)
    type_key = "langsmith.span.kind"
    types = USUAL_TYPES | {"prompt": SpanType.CHAIN, "parser": SpanType.CHAIN}
    session_keys = tuple(f"langsmith.metadata.{name}" for name in ("session_id", "thread_id", "conversation_id"))
    user_keys = ("langsmith.metadata.user_id",)
    metadata_prefixes = ("langsmith.metadata.",)
    # LangChain and LangGraph add these, whichever library records them.
    internal_metadata = ("ls_", "lc_", "langgraph_", "checkpoint_", "LANGSMITH_", "LANGCHAIN_", "usage_metadata")
    namespaces = ("langsmith.",)
    harmless_keys = ("langsmith.trace.name", "langsmith.trace.session_name")
    capture_switch = "unset LANGSMITH_HIDE_INPUTS and LANGSMITH_HIDE_OUTPUTS"

    def inputs(self, span: Span) -> Any:
        return _recorded(span.get("gen_ai.prompt"))

    def outputs(self, span: Span) -> Any:
        return _recorded(span.get("gen_ai.completion"))

    def correct_call(self, call: ToolCall, span: Span) -> None:
        if isinstance(call.result, dict) and call.result.keys() == {"output"}:
            call.result = tool_result(call.result["output"])
        if span.get("gen_ai.prompt") == "{}" and call.result is not None:
            call.arguments = {}


def _recorded(text: Any) -> Any:
    # Hidden values, and those of a run that returned nothing, are written as empty.
    value = from_json(text)
    return None if value in ({}, {"output": None}, {"input": ""}) else value
