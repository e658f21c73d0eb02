"""smolagents, whose agents end a run by calling the tool `final_answer`, under each library that records it."""

import re
from typing import Any

from tracegrade.text import as_text
from tracegrade.traces import Message, Span, SpanType, ToolCall
from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.dialects.mlflow import TYPE, MLflow
from tracegrade.traces.dialects.openinference import _Framework
from tracegrade.traces.dialects.openlit import OpenLit
from tracegrade.traces.messages import parse_messages, parse_tool_calls
from tracegrade.traces.parsing.react import INTERPRETER
from tracegrade.traces.parsing.repr_fields import read_repr
from tracegrade.traces.text import named_answer
from tracegrade.traces.values import as_dict, as_list, as_str, first_of, from_json, from_repr, unwrapped, whole

_FINAL = "final_answer"
_GAVE_UP = "Error in generating final LLM output"
_EVENTS = r"(ChatMessageStreamDelta|ToolCall|ToolOutput|ActionOutput|ActionStep|PlanningStep)\("
_PLANNING_PROMPT = r"You are a world expert at analyzing (?>.*?Here is your task:\n```\n)(.*)\n```\nFirst in part 1"
_MANAGED_PROMPT = (
    r"(?:New task:\n)?You're a helpful agent named (?>.*?\n---\nTask:\n)(.*)\n---\nYou're helping your manager"
)
_CODE = r"<code>|```py"
_OPENLIT_STEP = re.compile(r"invoke_agent .* step_\d+")


class Smolagents(_Framework):
    """The runs, steps, model calls and tools that OpenInference records."""

    package = "smolagents"
    fingerprints = (b"smolagents.", b"sanitize_inputs_outputs", b'"memory_step"', b"tools_to_call_from")
    namespaces = ("smolagents.",)
    harmless_keys = ("smolagents.tools_names",)
    has_app_values = False
    prompt_frames = (_MANAGED_PROMPT, r"New task:\n(.*)", _PLANNING_PROMPT)
    answer_tools = (_FINAL,)
    answer_tool_descriptions = ("Provides a final answer to the given problem.",)

    def inputs(self, span: Span) -> Any:
        value = super().inputs(span)
        return None if "memory_step" in as_dict(value) else value  # a step's record, while it is still empty

    def outputs(self, span: Span) -> Any:
        value = super().outputs(span)
        return None if isinstance(value, str) and value.startswith(_GAVE_UP) else value

    def hides_errors(self, span: Span) -> bool:
        return span.span_type == SpanType.AGENT

    def question(self, span: Span) -> str | None:
        return as_str(as_dict(span.inputs).get("task")) or super().question(span)

    def answer(self, span: Span) -> str | None:
        if span.span_type in (SpanType.CHAIN, SpanType.TOOL):
            return None  # A step's output is what its code printed or its tools returned.
        if span.is_model_call or span.outputs is None:
            return super().answer(span)
        return named_answer(_result(as_text(span.outputs)))

    def arguments(self, span: Span) -> Any:
        given = as_dict(span.inputs)
        if "sanitize_inputs_outputs" not in given:
            return super().arguments(span)
        args, kwargs = as_list(given.get("args")), as_dict(given.get("kwargs"))
        names = as_dict(from_json(span.get("tool.parameters")))
        if len(args) == 1 and isinstance(args[0], dict) and args[0].keys() <= names.keys():
            return args[0] | kwargs  # a tool also takes its arguments as one dict
        if len(args) > len(names):
            return [*args, kwargs] if kwargs else args
        return dict(zip(names, args, strict=False)) | kwargs

    def input_messages(self, span: Span) -> list[Message]:
        messages: list[Message] = []
        for item in as_list(as_dict(span.inputs).get("messages")):
            messages += _message(read_repr(item) if isinstance(item, str) else as_dict(item), messages)
        return messages or super().input_messages(span)

    def output_messages(self, span: Span) -> list[Message]:
        messages = super().output_messages(span)
        if not span.is_model_call or not messages:
            return messages
        last = messages[-1]
        if [call.name for call in last.tool_calls] == [_FINAL]:
            arguments = last.tool_calls[0].arguments
            answer = as_dict(arguments).get("answer", arguments)
            return messages if answer is None else [Message("assistant", as_text(answer))]
        # Code for the agent to run is a step, however much text stands around it.
        is_step = span.parent is not None and span.parent.name.startswith("Step ")
        if is_step and not last.tool_calls and re.search(_CODE, last.content or ""):
            return [Message("assistant", last.content, [ToolCall(INTERPRETER)])]
        return messages

    def is_output_tool(self, span: Span, name: str) -> bool:
        # The tools that the code calls have spans of their own.
        is_code = name == INTERPRETER and span.is_model_call and not span.under("llm.output_messages.0.message.tool")
        return is_code or name == _FINAL


class GenAiSmolagents(GenAi):
    """The spans of OpenTelemetry's own package, whose output is `str()` of what a run returned."""

    scopes: tuple[str, ...] = ("opentelemetry.instrumentation.genai.smolagents",)
    output_tools: tuple[str, ...] = (_FINAL, INTERPRETER)

    def question(self, span: Span) -> str | None:
        task = super().question(span)
        return task and task.partition("\nYou have been provided with these additional arguments")[0]

    def answer(self, span: Span) -> str | None:
        text = span.output_messages[-1].content if span.output_messages else None
        return named_answer(_result(text)) if text else super().answer(span)


class OpenLitSmolagents(OpenLit, GenAiSmolagents):
    """OpenLIT's spans, which are read like those of OpenTelemetry's package."""

    scopes = ("openlit.instrumentation.smolagents",)

    def span_type(self, span: Span) -> str:
        return SpanType.CHAIN if _OPENLIT_STEP.fullmatch(span.name) else super().span_type(span)

    def outputs(self, span: Span) -> Any:
        # A step is recorded as an agent, and what its tools returned as that agent's reply.
        is_last = any(child.name.endswith(_FINAL) for child in span.children)
        return None if _OPENLIT_STEP.fullmatch(span.name) and not is_last else super().outputs(span)


class MLflowSmolagents(MLflow):
    """MLflow's spans of a run and of its tools."""

    scopes = ("mlflow",)
    markers = (TYPE,)
    output_tools = (_FINAL, "FinalAnswerTool.__call__")

    def matches(self, span: Span) -> bool:
        if not span.view.name.endswith((b"Agent.run", b"Tool.__call__")):
            return False
        return b"sanitize_inputs_outputs" in span.raw or "final_answer_checks" in span.view.attributes

    def outputs(self, span: Span) -> Any:
        return unwrapped(super().outputs(span), "_value")  # an `AgentText`

    def question(self, span: Span) -> str | None:
        return as_str(as_dict(span.inputs).get("task"))

    def arguments(self, span: Span) -> Any:
        return as_dict(span.inputs).get("kwargs") or super().arguments(span)


def _result(text: str) -> str | None:
    """The answer in `str()` of what `run` gave: the answer itself, a `RunResult`, or all the events of a stream."""
    if text.startswith("RunResult("):
        value = read_repr(text).get("output")
    elif text.endswith(")") and (start := text.rfind("FinalAnswerStep(")) >= 0:
        value = first_of(read_repr(text[start:]), "output", _FINAL)
    elif re.match(_EVENTS, text):
        value = None
    else:
        value = whole(from_repr(text)) if text.startswith(("{'", "['", "[{'")) else text
    return None if value is None else as_text(value)


def _message(fields: dict[str, Any], earlier: list[Message]) -> list[Message]:
    """smolagents has roles of its own for tool calls and for their results, and writes both as text."""
    role = fields.get("role")
    messages = parse_messages([fields]) or [Message("unknown")]
    text = messages[-1].content or ""
    if role == "tool-call":
        return [Message("assistant", None, parse_tool_calls(from_repr(text.partition("\n")[2])))]
    if role == "tool-response":
        calls = earlier[-1].tool_calls if earlier else []
        return [Message("tool", text.removeprefix("Observation:\n"), [], calls[0].id if len(calls) == 1 else None)]
    return messages
