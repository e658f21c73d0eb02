"""any-agent, which writes the same spans over whichever framework it runs. Only a run's first call has its prompt."""

from typing import TYPE_CHECKING, Any

from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.messages import Message, ToolCall, parse_tool_calls
from tracegrade.traces.span_types import SpanType
from tracegrade.traces.values import as_dict, as_list, as_text, from_json_or_repr, maybe_json

if TYPE_CHECKING:
    from tracegrade.traces.span import Span

_OUTPUT = "gen_ai.output"
# Some of the frameworks end a run by calling one of these with the answer.
_OUTPUT_TOOLS = ("final_answer", "final_output")


class AnyAgent(GenAi):
    name = "any-agent"
    markers: tuple[str, ...] = (_OUTPUT,)
    types = {**GenAi.types, "call_llm": SpanType.LLM}
    output_keys = (_OUTPUT,)
    capture_switch = "leave any-agent's span callbacks in place"

    def outputs(self, span: "Span") -> Any:
        value = span.get(_OUTPUT)
        if span.span_type == SpanType.TOOL:
            return from_json_or_repr(value)
        return super().outputs(span) if value is None else maybe_json(value)

    def output_messages(self, span: "Span") -> list[Message]:
        text = span.get(_OUTPUT)
        if not span.is_model_call or not isinstance(text, str) or span.outputs is None:
            return super().output_messages(span)
        calls = _requested(span.outputs)
        if not calls:
            return [Message("assistant", text or None)]
        *earlier, last = calls
        if last.name not in _OUTPUT_TOOLS or last.arguments is None:
            return [Message("assistant", None, calls)]
        answer = Message("assistant", as_text(as_dict(last.arguments).get("answer", last.arguments)))
        return [Message("assistant", None, earlier), answer] if earlier else [answer]

    def is_output_tool(self, span: "Span", name: str) -> bool:
        return name in _OUTPUT_TOOLS

    def is_aside(self, span: "Span") -> bool:
        # An agent that a tool runs is recorded beside that tool's span, and not below it.
        return span.span_type == SpanType.AGENT and span.parent is not None and span.parent.scope == span.scope


class AnyAgentWithoutOutput(AnyAgent):
    """A run, and a step that failed or was stripped."""

    name = "any-agent without an output"
    scopes = ("any_agent",)
    markers = (GenAi.type_key,)


def _requested(output: Any) -> list[ToolCall]:
    items = map(as_dict, as_list(output))
    return parse_tool_calls([{"name": item.get("tool.name"), "arguments": item.get("tool.args")} for item in items])
