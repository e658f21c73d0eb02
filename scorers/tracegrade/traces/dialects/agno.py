"""Agno, under each library that records it.

A run that fails raises nothing, and has the text of the error where its answer would be. For Agno 1, OpenInference
records reprs on the way in, and the whole run on the way out.
"""

from typing import Any

from tracegrade.text import as_text
from tracegrade.traces import Dialect, Message, Span, SpanType, ToolCall
from tracegrade.traces.dialects.base import token_usage
from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.dialects.openinference import _Framework
from tracegrade.traces.dialects.openlit import OpenLit
from tracegrade.traces.dialects.traceloop import Traceloop
from tracegrade.traces.messages import parse_messages
from tracegrade.traces.parsing.repr_fields import read_repr
from tracegrade.traces.parsing.repr_signs import repr_degree
from tracegrade.traces.text import named_answer
from tracegrade.traces.values import Cut, as_dict, as_list, as_str

_REFERENCES = "\n\nUse the following references from the knowledge base"


class _Failures(Dialect):
    """Often only the span of the last model call shows that a run failed."""

    never_fails = True

    def outputs(self, span: Span) -> Any:
        ends_badly = any(last.failed and last.is_model_call for last in span.children[-1:])
        return None if span.failed or ends_badly else super().outputs(span)


class Agno(_Failures, _Framework):
    """The runs, model calls and tools that OpenInference records."""

    package = "agno"
    fingerprints = (b"agno.", b"from_history")
    namespaces = ("agno.",)
    harmless_keys = ("agno.agent", "agno.team", "agno.tools")
    has_app_values = False

    def question(self, span: Span) -> str | None:
        # A list of messages is recorded as one text, with a line feed after each. The prompt has them apart.
        text = as_str(span.inputs) or ""
        cuts = (step.recorded_inputs for step in span.children if isinstance(step.recorded_inputs, Cut))
        is_list = text.endswith("\n") or ("\n" in text and any(cut.also_cut(text) for cut in cuts))
        return None if is_list or "run_response" in as_dict(span.inputs) else super().question(span)

    def answer(self, span: Span) -> str | None:
        run = as_dict(span.outputs)
        if "content_type" in run and run.get("content") is not None:
            return named_answer(as_text(run["content"]))
        return super().answer(span)

    def input_messages(self, span: Span) -> list[Message]:
        items = as_list(as_dict(span.inputs).get("messages"))
        if items and all(isinstance(item, str) and item.startswith(("role=", "id=")) for item in items):
            messages = parse_messages([read_repr(item) for item in items])
        else:
            messages = super().input_messages(span)
        for message in messages:
            if message.role == "user" and message.content:
                message.content = message.content.partition(_REFERENCES)[0]
        return messages

    def usage(self, span: Span) -> dict[str, int] | None:
        return super().usage(span) or token_usage(as_dict(span.outputs).get("usage"))


class TraceloopAgno(_Failures, Traceloop):
    """OpenLLMetry's spans, which have reprs for structured answers and for tools' results."""

    scopes = ("opentelemetry.instrumentation.agno",)

    def outputs(self, span: Span) -> Any:
        value = super().outputs(span)
        # A structured answer is written as Python prints it. The model's span has its JSON.
        return None if span.span_type != SpanType.TOOL and isinstance(value, str) and repr_degree(value) else value

    def correct_call(self, call: ToolCall, span: Span) -> None:
        super().correct_call(call, span)
        if isinstance(call.result, str) and call.result.startswith("status='"):
            outcome = read_repr(call.result)
            call.result, call.exception = outcome.get("result"), call.exception or outcome.get("error")


class OpenLitAgno(_Failures, OpenLit):
    """OpenLIT's spans, which need only the rules for a failed run."""

    scopes = ("openlit.instrumentation.agno",)


class GenAiAgno(_Failures, GenAi):
    """The spans of OpenTelemetry's own package."""

    scopes = ("opentelemetry.instrumentation.genai.agno",)

    def outputs(self, span: Span) -> Any:
        # A team that streams is given its first member's answer. Its own is in the model call that follows.
        steps = span.children
        delegated = any("execute_tool delegate_task" in step.name for step in steps)
        return None if delegated and steps[-1].is_model_call else super().outputs(span)
