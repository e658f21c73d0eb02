"""LiveKit Agents. One trace holds a whole call, with an `agent_turn` span for each thing that the agent says."""

from itertools import takewhile
from typing import Any, Literal

from tracegrade.text import as_text
from tracegrade.traces import Message, Span, SpanType, ToolCall
from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.messages import parse_messages, parse_tool_calls
from tracegrade.traces.values import as_dict, as_list, as_str, from_json, tool_value

_NODE = b"llm_node"
_HANDOFFS = (b"update_agent", b"start_agent_activity", b"resume_agent_activity")
# By name, since speech recognition, speech synthesis and each retry name a model too.
_TYPES = {
    **dict.fromkeys((b"agent_turn", b"assistant_turn", b"realtime_assistant_turn"), SpanType.AGENT),
    **dict.fromkeys((b"agent_session", b"job_entrypoint"), SpanType.CHAIN),
    **dict.fromkeys((_NODE, b"llm_request"), SpanType.LLM),
    b"function_tool": SpanType.TOOL,
    b"judge_evaluation": SpanType.EVALUATOR,
}


class LiveKit(GenAi):
    """A session, or one of its turns, model calls or tools."""

    name = "LiveKit Agents"
    scopes = ("livekit-agents",)
    markers = (
        *GenAi.markers,
        *("lk.job_id", "lk.agent_label", "lk.speech_id", "lk.function_tools", "lk.function_tool.name"),
        *("lk.user_input", "lk.chat_ctx", "lk.response.text"),
    )
    tool_name_keys = ("lk.function_tool.name", *GenAi.tool_name_keys)
    tool_id_keys = ("lk.function_tool.id", *GenAi.tool_id_keys)
    namespaces = ("lk.",)
    harmless_keys = ("lk.agent_label", "lk.function_tools", "lk.function_tool.name", "lk.*_metrics", "lk.*_state")
    capture_switch = "leave allow_pii on in set_tracer_provider(), and unset LIVEKIT_TELEMETRY_ALLOW_PII"
    never_fails = True

    def span_type(self, span: Span) -> str:
        return _TYPES.get(span.view.name, SpanType.UNKNOWN)

    def inputs(self, span: Span) -> Any:
        if span.span_type == SpanType.TOOL:
            return tool_value(_content(span, "function_tool.arguments"))
        if span.view.name == _NODE:
            return from_json(_content(span, "chat_ctx"))
        if span.span_type == SpanType.AGENT:
            return _content(span, "user_input") or (None if _nodes(span) else _transcript(span))
        return super().inputs(span)

    def outputs(self, span: Span) -> Any:
        if span.span_type == SpanType.TOOL:
            return tool_value(_content(span, "function_tool.output"))
        # A turn's own text may be only what was said before a tool ran, or before the caller cut in.
        if _nodes(span):
            return None
        text = as_str(_content(span, "response.text"))
        if calls := parse_tool_calls(from_json(_content(span, "response.function_calls"))):
            return [Message("assistant", text, calls).to_dict()]
        return text or super().outputs(span)

    def input_messages(self, span: Span) -> list[Message]:
        if span.view.name != _NODE:
            return super().input_messages(span)
        return [message for item in as_list(as_dict(span.inputs).get("items")) for message in _read(as_dict(item))]

    def event_message(self, role: str, body: dict[str, Any]) -> dict[str, Any]:
        message = super().event_message(role, body)
        return message | {"tool_calls": list(map(from_json, as_list(message.get("tool_calls"))))}

    def correct_call(self, call: ToolCall, span: Span) -> None:
        if span.get("lk.function_tool.is_error") is True:
            call.exception = call.exception or as_text(call.result or "error")

    def tools(self, span: Span) -> Any:
        described = (super(LiveKit, self).tools(one) for one in (span, *span.children))
        return next(filter(None, described), None) or from_json(span.get("lk.function_tools"))

    def opens_turn(self, span: Span) -> bool:
        return span.span_type == SpanType.AGENT and _occasion(span) == "user"

    def is_aside(self, span: Span) -> bool:
        return span.span_type == SpanType.AGENT and _occasion(span) == "app"


def _content(span: Span, key: str) -> Any:
    """Newer versions mark the keys of what people said."""
    return span.get(f"lk.pii.{key}", f"lk.{key}")


def _nodes(turn: Span) -> list[Span]:
    """A turn's model calls. That of a realtime model has none."""
    return [child for child in turn.children if child.view.name == _NODE]


def _since_last_turn(turn: Span) -> list[Span]:
    return list(takewhile(lambda other: other.span_type != SpanType.AGENT, turn.preceding))


def _transcript(turn: Span) -> str | None:
    heard = (as_str(_content(other, "user_transcript")) for other in reversed(_since_last_turn(turn)))
    return " ".join(filter(None, heard)) or None


def _occasion(turn: Span) -> Literal["user", "app", "sequel"]:
    """Why the agent speaks: to a user's message, at the app's bidding, or to go on after a tool or a handoff."""
    if _content(turn, "user_input"):
        return "user"
    previous = next((other for other in turn.preceding if other.span_type == SpanType.AGENT), None)
    if previous is None:
        return "user" if turn.parent and turn.parent.span_type == SpanType.CHAIN else "sequel"
    between = {other.view.name for other in _since_last_turn(turn)}
    if previous.get("lk.speech_id") == turn.get("lk.speech_id") or not between.isdisjoint(_HANDOFFS):
        return "sequel"
    if b"user_turn" in between:
        return "user"
    is_generated = bool(_nodes(turn)) or "gen_ai.request.model" in turn.view.attributes
    if is_generated and not _content(turn, "instructions"):
        return "user"
    # Such as "Are you still there?", unless it is a tool that has the agent speak.
    awaits_tool = any(message.tool_calls for node in _nodes(previous)[-1:] for message in node.output_messages)
    return "sequel" if awaits_tool else "app"


def _read(item: dict[str, Any]) -> list[Message]:
    """The messages in one item of a chat context, which also lists handoffs and changes of settings."""
    if item.get("type") == "message":
        parts = [_part(part) for part in as_list(item.get("content"))]
        return parse_messages({"role": item.get("role"), "content": parts})
    return parse_messages([item]) if item.get("type") in ("function_call", "function_call_output") else []


def _part(part: Any) -> Any:
    kind = as_str(as_dict(part).get("type"))
    return part if kind is None else as_dict(part).get("transcript") or {"type": kind.removesuffix("_content")}
