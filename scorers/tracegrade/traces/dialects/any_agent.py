"""any-agent, which writes the same spans over whichever framework it runs. Only a run's first call has its prompt."""

from bisect import bisect_right
from itertools import takewhile
from typing import Any

from tracegrade.text import as_text
from tracegrade.traces import Message, Span, SpanType, ToolCall
from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.messages import parse_tool_calls
from tracegrade.traces.parsing.react import INTERPRETER
from tracegrade.traces.values import as_dict, as_list, maybe_json, tool_value

_OUTPUT = "gen_ai.output"
_MAX_ROUND = 64  # keeps the time linear


class AnyAgent(GenAi):
    """A model call or a tool run that has its output."""

    name = "any-agent"
    markers: tuple[str, ...] = (_OUTPUT,)
    types = {**GenAi.types, "call_llm": SpanType.LLM}
    output_keys = (_OUTPUT,)
    capture_switch = "leave any-agent's span callbacks in place"
    loses_tool_spans = True
    output_tools = ("final_answer", "final_output")

    def outputs(self, span: Span) -> Any:
        value = span.get(_OUTPUT)
        if span.span_type == SpanType.TOOL:
            return tool_value(value)
        return super().outputs(span) if value is None else maybe_json(value)

    def output_messages(self, span: Span) -> list[Message]:
        text = span.get(_OUTPUT)
        if not span.is_model_call or not isinstance(text, str) or span.outputs is None:
            return super().output_messages(span)
        calls = _requested(span.outputs)
        if not calls:
            return [Message("assistant", text or None)]
        *earlier, last = calls
        if last.name not in self.output_tools or last.arguments is None:
            return [Message("assistant", None, calls)]
        answer = Message("assistant", as_text(as_dict(last.arguments).get("answer", last.arguments)))
        return [Message("assistant", None, earlier), answer] if earlier else [answer]

    def correct_call(self, call: ToolCall, span: Span) -> None:
        if not _ran_alone(span, call):
            call.result = call.exception = None

    def is_aside(self, span: Span) -> bool:
        # An agent that a tool runs is recorded beside that tool's span, and not below it.
        return span.span_type == SpanType.AGENT and span.parent is not None and span.parent.scope == span.scope


class AnyAgentWithoutOutput(AnyAgent):
    """A run, and a step that failed or was stripped."""

    scopes = ("any_agent",)
    markers = (GenAi.type_key,)


def _ran_alone(tool: Span, call: ToolCall) -> bool:
    """Of tools that run at the same time, only the last to start has a span, with the result of the first to end."""
    asker = next((other for other in tool.preceding if other.is_model_call), None)
    if asker is None:
        return True
    requests = [request for message in asker.output_messages for request in message.tool_calls]
    if any(request.name == INTERPRETER for request in requests):  # code calls its tools one by one
        return True
    spans = _count_tools_after(asker)
    # Over some frameworks only a reply's text or its first request is recorded, so a lone span must be that request's.
    return spans >= len(requests) and (spans > 1 or any(_is_same(request, call) for request in requests))


def _count_tools_after(asker: Span) -> int:
    siblings = asker.parent.children if asker.parent else []
    place = bisect_right(siblings, asker.view.start, key=lambda sibling: sibling.view.start)
    steps = takewhile(lambda step: not step.is_model_call, siblings[place : place + _MAX_ROUND])
    return sum(step.span_type == SpanType.TOOL for step in steps)


def _is_same(request: ToolCall, call: ToolCall) -> bool:
    asked, given = as_dict(request.arguments), as_dict(call.arguments)
    return request.name == call.name and all(asked[key] == given[key] for key in asked.keys() & given.keys())


def _requested(output: Any) -> list[ToolCall]:
    items = map(as_dict, as_list(output))
    return parse_tool_calls([{"name": item.get("tool.name"), "arguments": item.get("tool.args")} for item in items])
