"""What the retrievers of a trace found."""

from typing import NamedTuple

from tracegrade.traces.documents import Document
from tracegrade.traces.graph import SpanGraph, start_order
from tracegrade.traces.reading.calls import TWIN_WINDOW, overlap
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import SpanType


class Retrieval(NamedTuple):
    """`documents` is [] when the retriever found nothing, and None when their text was not recorded."""

    span: Span
    documents: list[Document] | None


def retrievals(graph: SpanGraph) -> list[Retrieval]:
    """One for each retriever span that has none above it, in start order."""
    spans = [span for span in graph.spans if span.span_type == SpanType.RETRIEVER]
    if len(spans) > 1:
        outermost = graph.walk(graph.tops, lambda span: span.span_type != SpanType.RETRIEVER)
        spans = sorted((span for span in outermost if span.span_type == SpanType.RETRIEVER), key=start_order)
    found: list[Retrieval] = []
    for span in spans:
        documents = span.dialect.documents(span)
        retrieval = Retrieval(span, _below(graph, span) if documents is None else documents)
        if not any(_is_twin(other, retrieval) for other in found[-TWIN_WINDOW:]):
            found.append(retrieval)
    return found


def _below(graph: SpanGraph, outer: Span) -> list[Document] | None:
    """A wrapper that recorded nothing stands for the retrievers inside it."""
    recorded: dict[Span, list[Document]] = {}
    for span in graph.walk(graph.children.get(outer, ()), lambda span: span not in recorded):
        if span.span_type == SpanType.RETRIEVER and (documents := span.dialect.documents(span)) is not None:
            recorded[span] = documents
    return [document for span in sorted(recorded, key=start_order) for document in recorded[span]] if recorded else None


def _is_twin(earlier: Retrieval, later: Retrieval) -> bool:
    if earlier.span.origin.scope == later.span.origin.scope or not overlap(earlier.span, later.span):
        return False
    texts = [[document.page_content for document in retrieval.documents or ()] for retrieval in (earlier, later)]
    return bool(texts[0]) and texts[0] == texts[1]
