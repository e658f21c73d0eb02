"""LiteLLM's callback, which follows the GenAI conventions and repeats each call as Python reprs in a child span.

Under a span of the app's, it writes the conventions' keys on that span instead of making one, from another thread
and possibly too late. Then only the children say what happened.
"""

from typing import Any

from tracegrade.traces import Dialect, Span, SpanType
from tracegrade.traces.dialects.base import token_usage
from tracegrade.traces.dialects.genai import CAPTURE, GenAi
from tracegrade.traces.values import as_dict, from_repr, whole


class LiteLLM(GenAi):
    """The span that has the conventions' keys, whether it is LiteLLM's or the app's."""

    name = "LiteLLM"
    precedence = 45
    metadata_keys = ("metadata.requester_metadata",)
    namespaces = ("litellm",)
    markers = ("litellm.call_id",)
    capture_switch = f"leave litellm.turn_off_message_logging off, and set {CAPTURE}=span_only"
    may_be_stale = True

    def matches(self, span: Span) -> bool:
        return "gen_ai.prompt.0.role" not in span.view.attributes


class LiteLLMRaw(Dialect):
    """The child span with the provider's own request and response."""

    name = "LiteLLM's raw request"
    precedence = 0
    capture_switch = LiteLLM.capture_switch
    has_app_values = False

    def matches(self, span: Span) -> bool:
        return span.view.name == b"raw_gen_ai_request"

    def span_type(self, span: Span) -> str:
        return SpanType.EMBEDDING if "data" in _fields(span) else SpanType.LLM

    def inputs(self, span: Span) -> Any:
        return _values(span, "messages", "contents", "system", "tools")

    def outputs(self, span: Span) -> Any:
        return _values(span, "choices", "candidates", "content", "role")

    def model(self, span: Span) -> str | None:
        return str(_fields(span).get("model", "")) or None

    def usage(self, span: Span) -> dict[str, int] | None:
        counts = as_dict(from_repr(_fields(span).get("usage")))
        return token_usage(counts, cache_apart="cache_read_input_tokens" in counts)


def _fields(span: Span) -> dict[str, Any]:
    """The attributes `llm.<provider>.<field>`, by field."""
    return {key.partition(".")[2]: value for key, value in span.under("llm.").items()}


def _values(span: Span, *names: str) -> dict[str, Any] | None:
    fields = _fields(span)
    values = {name: whole(from_repr(fields.get(name))) for name in names}
    return {name: value for name, value in values.items() if value and not _is_unread(value)} or None


def _is_unread(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("[", "{"))
