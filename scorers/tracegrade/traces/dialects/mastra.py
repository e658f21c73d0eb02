"""Mastra's OpenTelemetry exporter. An agent's run holds a generation, which holds a step for each model call."""

from typing import Any

from tracegrade.text import as_text, to_json
from tracegrade.traces import Message, Span, SpanType
from tracegrade.traces.dialects.base import outermost_below
from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.dialects.openinference import OpenInference
from tracegrade.traces.messages import final_text, parse_messages, parse_tool_calls, user_text
from tracegrade.traces.values import Cut, as_dict, as_list, as_str, maybe_json, tool_value

_TYPE = "mastra.span.type"
_METADATA = "mastra.metadata."
_GENERATIONS = ("model_generation", "llm_generation")
# How Mastra ends a text and a list that are over its limits.
_CUT_TEXT, _CUT_LIST = "[truncated]", " more items]"


class Mastra(GenAi):
    """Any span of an agent or a workflow."""

    name = "Mastra"
    markers = (_TYPE,)
    type_key = _TYPE
    types = {
        **dict.fromkeys(("tool_call", "mcp_tool_call", "client_tool_call", "provider_tool_call"), SpanType.TOOL),
        **dict.fromkeys(("workflow_run", "workflow_step", "model_step", *_GENERATIONS), SpanType.CHAIN),
        **dict.fromkeys(("scorer_run", "scorer_step"), SpanType.EVALUATOR),
        "agent_run": SpanType.AGENT,
        "model_inference": SpanType.LLM,
        "processor_run": SpanType.GUARDRAIL,
        "memory_operation": SpanType.MEMORY,
        "rag_embedding": SpanType.EMBEDDING,
    }
    has_app_values = True
    session_keys = (_METADATA + "threadId", _METADATA + "sessionId", "threadId")
    user_keys = (_METADATA + "userId", _METADATA + "resourceId", "resourceId")
    own_keys = ("threadId", "resourceId")
    metadata_prefixes = (_METADATA,)
    internal_metadata = tuple(
        _METADATA + key for key in ("headers", "body", "modelMetadata", "providerMetadata", "toolCallId", "toolName")
    )
    namespaces = ("mastra.",)
    # The telemetry of version 0 also wraps methods, and records their arguments and results.
    content_keys = (
        "*.argument.[0-9]",
        *(f"{owner}.*.result" for owner in ("agent", "mastra", "memory", "storage", "vector", "workflow")),
    )
    capture_switch = "leave hideInput and hideOutput off in the call's tracingOptions"
    lost_inputs = f"only later steps of the workflow have their input. To record the workflow's, {capture_switch}"

    def span_type(self, span: Span) -> str:
        kind = str(span.get(_TYPE))
        # Before each call had a span of its own, the generation stood for them all.
        if kind in _GENERATIONS and "gen_ai.request.model" in span.view.attributes:
            return SpanType.LLM
        return self.types.get(kind, SpanType.UNKNOWN)

    def inputs(self, span: Span) -> Any:
        value = _recorded(span, "input")
        value = super().inputs(span) if value is None else value
        if value is None and self.has_several_requests(span):
            # The first step is given the workflow's input. Empty inputs keep a later step's from standing in.
            value = _workflow_steps(span)[0].recorded_inputs or {}
        if span.span_type == SpanType.TOOL:
            return value
        last = next(reversed(as_list(as_dict(value).get("messages", value))), None)
        asked = as_str(value) or user_text(parse_messages(value)) or ""
        return _cut(asked) if asked.endswith(_CUT_TEXT) or (as_str(last) or "").endswith(_CUT_LIST) else value

    def outputs(self, span: Span) -> Any:
        value = _recorded(span, "output")
        value = super().outputs(span) if value is None else value
        if span.span_type == SpanType.TOOL:
            return value
        if value is not None and (step := _last_of_steps(span)) is not None and step.outputs is None:
            return step.recorded_outputs  # Only the last step's text shows where the answer begins.
        text = as_str(as_dict(value).get("text")) or final_text(parse_messages(value)) or ""
        return _cut(text) if text.endswith(_CUT_TEXT) else value

    def output_messages(self, span: Span) -> list[Message]:
        if not _is_generated(span) or span.outputs is None:
            return super().output_messages(span)
        if "object" not in as_dict(span.outputs) and (rewritten := _rewritten(span)) is not None:
            return [Message("assistant", None if rewritten.endswith(_CUT_TEXT) else rewritten or None)]
        reply = _reply(span.outputs) or super().output_messages(span)
        if reply and reply[-1].content == "":  # what a call that failed leaves
            reply[-1].content = None
        step = None if "object" in as_dict(span.outputs) else _last_of_steps(span)
        last = _reply(step.outputs) if step else []
        # The text of a run is that of all its steps, joined, unless a processor has rewritten it.
        if reply and last and (reply[-1].content or "").endswith(last[0].content or ""):
            return last
        return reply

    def has_several_requests(self, span: Span) -> bool:
        """Whether a workflow and its first prompt have lost their input, while a later step has kept its own."""
        if span.get(_TYPE) != "workflow_run" or _recorded(span, "input") is not None:
            return False
        steps = _workflow_steps(span)
        call = next(outermost_below(span, lambda step: step.is_model_call), None)
        if len(steps) < 2 or super().inputs(span) is not None or (call is not None and _has_input(call)):
            return False
        return any(_has_input(step) or any(outermost_below(step, _has_input)) for step in steps[1:])

    def is_aside(self, span: Span) -> bool:
        """A run's second generation names its thread, and nobody waits for it."""
        if span.get(_TYPE) not in _GENERATIONS or span.parent is None or span.view.end <= span.parent.view.end:
            return False
        return any(other.get(_TYPE) in _GENERATIONS for other in span.preceding)

    def answer(self, span: Span) -> str | None:
        if _is_generated(span):
            return final_text(span.output_messages)
        return super().answer(span) or _agents_text_in(span)


class MastraRun(Mastra):
    """Mastra's exporter for Phoenix adds OpenInference's keys, in which a run's text is not split into its steps."""

    precedence = OpenInference.precedence + 1

    def matches(self, span: Span) -> bool:
        attributes = span.view.attributes
        return _is_generated(span) and "openinference.span.kind" in attributes and "llm.model_name" not in attributes


def _is_generated(span: Span) -> bool:
    return span.get(_TYPE) in ("agent_run", "model_step", *_GENERATIONS)


def _agents_text_in(workflow: Span) -> str | None:
    """The last agent's answer, if it is a field of a workflow's output. A model's own span may not have that text."""
    runs = list(outermost_below(workflow, lambda step: step.span_type == SpanType.AGENT))
    text = final_text(runs[-1].output_messages) if runs else None
    return text if text in as_dict(workflow.outputs).values() else None


def _workflow_steps(workflow: Span) -> list[Span]:
    return [child for child in workflow.children if str(child.get(_TYPE)).startswith("workflow_")]


def _has_input(span: Span) -> bool:
    return span.recorded_inputs is not None


def _last_of_steps(span: Span) -> Span | None:
    """The last step of a run or a generation that has several."""
    if span.span_type == SpanType.AGENT:
        span = next((child for child in span.children if child.get(_TYPE) in _GENERATIONS), span)
    if span.get(_TYPE) not in _GENERATIONS:
        return None
    steps = [child for child in span.children if child.get(_TYPE) == "model_step"]
    return steps[-1] if len(steps) > 1 else None


def _rewritten(run: Span) -> str | None:
    """The answer as a run's output processors left it, if one changed it. The run's own output is from before them."""
    for step in reversed(run.children if run.span_type == SpanType.AGENT else ()):
        if step.get(_TYPE) == "processor_run":
            before, after = (_last_text(_recorded(step, side)) for side in ("input", "output"))
            if None not in (before, after) and before != after:
                return after
    return None


def _last_text(recorded: Any) -> str | None:
    """The last text of the assistant's message, if that ends the messages which a processor took or returned."""
    message = as_dict(next(reversed(as_list(as_dict(recorded).get("messages"))), None))
    parts = as_list(as_dict(message.get("content")).get("parts")) if message.get("role") == "assistant" else []
    return next((as_str(part.get("text")) for part in map(as_dict, parts[::-1]) if part.get("type") == "text"), None)


def _recorded(span: Span, side: str) -> Any:
    value = span.get(f"mastra.{span.get(_TYPE)}.{side}", side)
    return tool_value(value) if span.span_type == SpanType.TOOL else maybe_json(value)


def _cut(text: str) -> Cut:
    return Cut(to_json(text), "Raise the limits in the serializationOptions of Mastra's observability config")


def _reply(output: Any) -> list[Message]:
    """The message in the output of a run, a generation or a step."""
    fields = as_dict(output)
    text, structured = as_str(fields.get("text")), fields.get("object")
    if structured is not None and maybe_json(text) != structured:
        return [Message("assistant", as_text(structured))]
    calls = parse_tool_calls(fields.get("toolCalls"))
    return [Message("assistant", text or None, calls)] if text is not None or calls else []
