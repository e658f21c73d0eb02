"""The Claude Agent SDK: the spans of the program that it runs, of OpenInference around it, and of the API client."""

from typing import Any

from tracegrade.text import as_text, to_json
from tracegrade.traces import Dialect, Message, Span, SpanType, ToolCall
from tracegrade.traces.dialects.base import costs, token_usage
from tracegrade.traces.dialects.genai import CAPTURE, GenAi
from tracegrade.traces.dialects.openinference import OpenInference
from tracegrade.traces.values import Cut, as_str, from_json, maybe_json

# How many of its siblings a span looks at, which keeps the time linear.
_NEAR = 32
_OUTPUT_TOOL = "StructuredOutput"
_REPLY_LOG, _TOOL_LOG = "claude_code.assistant_response", "claude_code.tool_result"
_INPUT_COUNTS = ("input_tokens", "cache_read_tokens", "cache_creation_tokens")
# The other sources are subagents, and chores such as naming the session.
_MAIN_SOURCES = ("sdk", "repl_main_thread")


class ClaudeAgent(Dialect):
    """The replies and the tools' arguments come as log records, or on the spans with detailed tracing."""

    name = "Claude Agent SDK"
    scopes = ("com.anthropic.claude_code",)
    markers = ("span.type",)
    type_key = "span.type"
    types = {"interaction": SpanType.AGENT, "llm_request": SpanType.LLM, "tool": SpanType.TOOL}
    tool_name_keys = ("tool_name",)
    tool_id_keys = ("tool_use_id",)
    log_names = (_REPLY_LOG, _TOOL_LOG)
    has_app_values = False
    # `prompt.id` is listed because every log record about a request has it, so that all of those are stripped.
    namespaces = ("prompt.id", "interaction.sequence", "llm_request.context", "tool_use_id")
    content_keys = ("new_context", "prompt_text", "tool_parameters", "full_command", "system_reminders")
    harmless_keys = ("tool_name", "query_source*")
    capture_switch = (
        "set OTEL_LOG_USER_PROMPTS=1 and OTEL_LOGS_EXPORTER=otlp, so that its logs come here as well. "
        "Older versions of the SDK do not log replies"
    )
    never_fails = True
    output_tools = (_OUTPUT_TOOL,)

    def inputs(self, span: Span) -> Any:
        if span.span_type == SpanType.TOOL:
            return from_json(_without_heading(_text(span, "tool_input")) or _logged_arguments(span))
        return _text(span, "user_prompt")

    def outputs(self, span: Span) -> Any:
        if span.span_type == SpanType.AGENT:
            return _reply(span)
        if span.span_type == SpanType.TOOL:
            events = (event.attributes for event in span.events if event.name == "tool.output")
            output = next((event.get("output", event.get("content")) for event in events), None)
            return maybe_json(_without_heading(_text(span, "new_context")) if output is None else output)
        return _text(span, "response.model_output")

    def output_messages(self, span: Span) -> list[Message]:
        if not span.is_model_call or span.outputs is None:
            return super().output_messages(span)
        return [Message("assistant", None if _asks_for_tools(span) else as_text(span.outputs))]

    def correct_call(self, call: ToolCall, span: Span) -> None:
        failed = next((step for step in span.children if step.failed), None)
        if failed is not None:
            call.exception = call.exception or failed.exception
        elif any(step.get("decision") == "reject" for step in span.children):
            call.exception = call.exception or "The tool did not run: permission was denied"

    def opens_turn(self, span: Span) -> bool:
        # Queries that each begin a session of their own are the steps of a pipeline, and not turns.
        if span.span_type != SpanType.AGENT or span.parent is None:
            return False
        near = (span, *span.parent.children[:_NEAR])
        return any(other.get("interaction.sequence") not in (None, 1) for other in near)

    def is_aside(self, span: Span) -> bool:
        return span.is_model_call and not _is_main(span.get("query_source", "query_source_safe"))

    def usage(self, span: Span) -> dict[str, int] | None:
        counts = [count for key in _INPUT_COUNTS if isinstance(count := span.get(key), int)]
        return token_usage({"input": sum(counts), "output": span.get("output_tokens")}) if counts else None

    def cost(self, span: Span) -> dict[str, float] | None:
        return costs({"total": span.get("cost_usd")})


class ClaudeAgentOpenInference(OpenInference):
    """OpenInference's span for each query, and for each tool that it ran."""

    scopes = ("openinference.instrumentation.claude_agent_sdk", "@arizeai/openinference-instrumentation-claude-agent")
    output_tools = (_OUTPUT_TOOL,)

    def opens_turn(self, span: Span) -> bool:
        return span.view.name.endswith(b".receive_response")


class ClaudeAgentToolServer(GenAi):
    """The SDK serves the app's tools over MCP, whose own span repeats each call under a shorter name."""

    scopes = ("mcp-python-sdk",)

    def matches(self, span: Span) -> bool:
        near = [span.parent, *span.parent.children[:_NEAR]] if span.parent else []
        return any(other.scope.startswith(ClaudeAgent.scopes + ClaudeAgentOpenInference.scopes) for other in near)

    def tool_call(self, span: Span) -> None:
        return None


def _text(span: Span, key: str) -> str | Cut | None:
    return _checked(span.get(key), bool(span.get(f"{key}_truncated")))


def _checked(text: Any, is_cut: bool = False) -> str | Cut | None:
    if not isinstance(text, str) or text == "<REDACTED>":
        return None
    if is_cut or "[TRUNCATED" in text[-100:]:
        return Cut(to_json(text), "The SDK records no more, so put the whole text on a span of the app's")
    return text


def _without_heading(text: str | Cut | None) -> str | Cut | None:
    return text.partition("\n")[2] if isinstance(text, str) and text.startswith("[TOOL ") else text


def _logged_arguments(tool: Span) -> Any:
    call_id = as_str(tool.get("tool_use_id"))
    if not call_id or tool.parent is None:
        return None
    logs = (log.attributes for log in (*tool.logs, *tool.parent.logs) if call_id.encode() in log.raw)
    return next((log.get("tool_input") for log in logs if log.get("tool_use_id") == call_id), None)


def _reply(interaction: Span) -> str | Cut | None:
    """What the agent said last, unless it went on to a tool or failed."""
    steps = interaction.children
    for step in reversed(steps):
        if step.get("tool_name") == _OUTPUT_TOOL and step.inputs is not None:
            return as_text(step.inputs)
    calls = [step for step in steps if step.is_model_call and not step.dialect.is_aside(step)]
    if calls and (calls[-1].failed or _asks_for_tools(calls[-1])):
        return None
    if calls and calls[-1].recorded_outputs is not None:
        return _text(calls[-1], "response.model_output")
    # A reply is logged when its call ends. An earlier one only announced a tool.
    since = calls[-1].view.start if calls else 0
    logs = (log.attributes for log in reversed(interaction.logs) if log.body == _REPLY_LOG and log.view.time >= since)
    reply = next((log for log in logs if _is_main(log.get("query_source"))), {})
    return _checked(reply.get("response"))


def _is_main(source: Any) -> bool:
    return source is None or str(source).startswith(_MAIN_SOURCES)


def _asks_for_tools(call: Span) -> bool:
    return call.get("stop_reason") == "tool_use" or call.get("response.has_tool_call") is True


class AnthropicSdk(GenAi):
    """The spans that Anthropic's API client makes itself, which follow the GenAI conventions."""

    name = "Anthropic SDK"
    scopes = ("com.anthropic",)
    capture_switch = f"set {CAPTURE}=span_only, or add an instrumentation library that records Anthropic's messages"
