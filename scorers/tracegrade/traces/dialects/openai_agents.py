"""The OpenAI Agents SDK, under each library that records it. Its root span never fails."""

from typing import Any

from tracegrade.traces import Span, SpanType, ToolCall
from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.dialects.openinference import _Framework
from tracegrade.traces.dialects.openlit import OpenLit
from tracegrade.traces.dialects.traceloop import Traceloop
from tracegrade.traces.values import as_dict

_TRACELOOP_SCOPE = "opentelemetry.instrumentation.openai_agents"


class OpenAiAgents(_Framework):
    """The runs, hand-offs, model calls and tools that OpenInference records."""

    package = "openai_agents"
    fingerprints = (b"handoff", b"__fake_id__")
    handoff_prefixes = ("transfer_to_",)

    def hides_errors(self, span: Span) -> bool:
        return span.scope.endswith(self.package)

    def outputs(self, span: Span) -> Any:
        value = super().outputs(span)
        # A streamed chat completion is recorded as a list that holds one response of the Responses API.
        is_wrapped = isinstance(value, list) and len(value) == 1 and as_dict(value[0]).get("object") == "response"
        return value[0] if is_wrapped else value

    def tool_call(self, span: Span) -> ToolCall | None:
        if span.name.startswith("handoff") and "tool.name" not in span.view.attributes:
            return None  # The model's request names the call, and this span does not.
        return super().tool_call(span)


class TraceloopOpenAiAgents(Traceloop):
    """OpenLLMetry's spans of a run and its agents."""

    scopes = (_TRACELOOP_SCOPE,)
    never_fails = True

    def is_aside(self, span: Span) -> bool:
        """A guardrail has no span, and the agent that it runs is recorded beside the agent that waits for it."""
        if span.span_type != SpanType.AGENT:
            return False
        return any(other.span_type == SpanType.AGENT and other.view.end >= span.view.end for other in span.preceding)


class TraceloopOpenAiAgentsModel(GenAi):
    """OpenLLMetry's span of a model call, which may lack the output of a chat completion."""

    scopes = (_TRACELOOP_SCOPE,)

    def switch(self, span: Span) -> str:
        if span.inputs is None:
            return super().switch(span)
        return "add OpenLLMetry's OpenAI instrumentation, since that of the Agents SDK drops chat completions"


class OpenLitOpenAiAgents(OpenLit):
    """OpenLIT's spans of a run."""

    scopes = ("openlit.instrumentation.openai_agents",)
    never_fails = True


class GenAiOpenAiAgents(GenAi):
    """The spans of OpenTelemetry's own package."""

    scopes = ("opentelemetry.instrumentation.genai.openai_agents",)
    never_fails = True
