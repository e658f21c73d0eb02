"""Logfire's OpenAI and Anthropic spans. A stream's output comes later, on a log of its own beside the request."""

from typing import Any

from tracegrade.traces import Span, SpanType
from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.values import as_dict, from_json


class Logfire(GenAi):
    """A model call, in the conventions' keys or in the provider's own shapes."""

    name = "Logfire"
    markers = ("request_data",)
    # Logfire turns a function's arguments and a message's fields into attributes, and lists them in a schema.
    namespaces = ("logfire.json_schema",)
    content_keys = ("logfire.msg", "logfire.scrubbed")
    harmless_keys = ("logfire.span_type", "logfire.msg_template", "operation.cost")
    request_keys = ("fastapi.arguments.values",)
    cost_keys = ("operation.cost",)
    capture_switch = "let the messages through Logfire's scrubbing, with ScrubbingOptions(callback=...)"

    def matches(self, span: Span) -> bool:
        return "logfire.span_type" in span.view.attributes and (
            span.scope.startswith(("logfire.openai", "logfire.anthropic")) or self.type_key in span.view.attributes
        )

    def span_type(self, span: Span) -> str:
        if self.type_key in span.view.attributes:
            return super().span_type(span)
        return SpanType.EMBEDDING if span.view.name.startswith(b"Embedding") else SpanType.LLM

    # Earlier versions have the provider's own request and response instead of the conventions' keys.
    def inputs(self, span: Span) -> Any:
        if (messages := super().inputs(span)) is not None:
            return messages
        request = from_json(span.get("request_data"))
        return None if as_dict(request).keys() == {"model"} else request

    def outputs(self, span: Span) -> Any:
        if (messages := super().outputs(span)) is not None:
            return messages
        response = from_json(span.get("response_data"))
        return as_dict(response).get("combined_chunk_content", response)

    def is_sequel(self, span: Span) -> bool:
        return bool(span.get("logfire.span_type") == "log")
