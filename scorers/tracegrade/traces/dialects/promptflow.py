"""Microsoft's Prompt flow, whose keys have no namespace."""

from typing import Any

from tracegrade.traces import Dialect, Document, Span, SpanType
from tracegrade.traces.dialects.base import token_usage
from tracegrade.traces.documents import parse_documents
from tracegrade.traces.values import as_dict, as_list, from_json


class PromptFlow(Dialect):
    """A flow, a function, a retrieval or a model call."""

    name = "Prompt flow"
    markers = ("span_type",)
    type_key = "span_type"
    types = {"LLM": SpanType.LLM, "Embedding": SpanType.EMBEDDING, "Retrieval": SpanType.RETRIEVER}
    model_keys = ("llm.response.model",)
    capture_switch = "leave inputs and output on the spans that the app exports"
    default_type = SpanType.CHAIN

    def matches(self, span: Span) -> bool:
        return bool(span.get("framework") == "promptflow")

    def inputs(self, span: Span) -> Any:
        return from_json(span.get("inputs"))

    def outputs(self, span: Span) -> Any:
        return from_json(span.get("output"))

    def documents(self, span: Span) -> list[Document] | None:
        rows = as_list(from_json(span.get("retrieval.documents")))
        found = [{key.removeprefix("document."): value for key, value in as_dict(row).items()} for row in rows]
        return parse_documents(found) if found else super().documents(span)

    def usage(self, span: Span) -> dict[str, int] | None:
        return token_usage(span.under("llm.usage."))
