"""The Langfuse SDK. Strings are written as they are, and everything else as JSON."""

from typing import Any

from tracegrade.text import as_text
from tracegrade.traces import Dialect, Message, Span, SpanType
from tracegrade.traces.dialects.base import USUAL_TYPES, costs, token_usage
from tracegrade.traces.values import as_dict, as_list, from_json, maybe_json


class Langfuse(Dialect):
    """An observation of any type."""

    name = "Langfuse"
    precedence = 80
    markers = ("langfuse.observation.type", "langfuse.observation.input", "langfuse.trace.input")
    type_key = "langfuse.observation.type"
    types = USUAL_TYPES | {"generation": SpanType.LLM, "span": SpanType.CHAIN}
    input_keys = ("langfuse.observation.input", "langfuse.trace.input")
    output_keys = ("langfuse.observation.output", "langfuse.trace.output")
    model_keys = ("langfuse.observation.model.name",)
    session_keys = ("langfuse.session.id",)
    user_keys = ("langfuse.user.id",)
    metadata_keys = ("langfuse.trace.metadata", "langfuse.observation.metadata")
    metadata_prefixes = ("langfuse.trace.metadata.", "langfuse.observation.metadata.")
    internal_metadata = ("is_langchain_root",)
    namespaces = ("langfuse.",)
    harmless_keys = (
        *("langfuse.environment", "langfuse.release", "langfuse.observation.level"),
        *("langfuse.observation.usage_details", "langfuse.observation.cost_details"),
    )
    capture_switch = (
        "unset LANGFUSE_OBSERVE_DECORATOR_IO_CAPTURE_ENABLED, and leave capture_input and capture_output on in @observe"
    )

    def outputs(self, span: Span) -> Any:
        value = span.get(*self.output_keys)
        return None if value == "null" else maybe_json(value)

    def output_messages(self, span: Span) -> list[Message]:
        found = super().output_messages(span)
        if not found and span.is_model_call and isinstance(span.outputs, dict) and span.outputs:
            return [Message("assistant", as_text(span.get(*self.output_keys)))]  # a streamed structured answer
        return found

    def tools(self, span: Span) -> Any:
        # The LangChain handler appends the definitions to the prompt, as messages with the role tool.
        contents = (as_dict(message).get("content") for message in as_list(span.inputs))
        return [content for content in contents if "function" in as_dict(content)] or super().tools(span)

    def usage(self, span: Span) -> dict[str, int] | None:
        counts = as_dict(from_json(span.get("langfuse.observation.usage_details")))
        # Langfuse counts each token under one name only: "input" is what "input_cache_read" and the like leave over.
        figures = {key: count for key, count in counts.items() if type(count) is int and not key.startswith("total")}
        sums = {side: sum(count for key, count in figures.items() if side in key) for side in ("input", "output")}
        if "input" in figures and "input_tokens" not in figures and counts.get("total") in (None, sum(sums.values())):
            return token_usage(sums)
        return token_usage(counts, cache_apart="cache_read_input_tokens" in counts)

    def cost(self, span: Span) -> dict[str, float] | None:
        return costs(from_json(span.get("langfuse.observation.cost_details")))
