"""Retrieved documents, in every shape that retrievers return them."""

from dataclasses import dataclass, field
from typing import Any

from tracegrade.traces.parsing.repr_signs import is_repr
from tracegrade.traces.values import as_dict, first_of, is_placeholder, maybe_json

_TEXT_KEYS = (
    "page_content",
    "content",
    "text",
    "pageContent",
    "document",
    "chunk",
    "chunk_text",
    "passage",
    "snippet",
    "body",
)
_LIST_KEYS = (
    *("documents", "docs", "results", "matches", "hits", "nodes", "chunks", "passages", "points", "data"),
    *("output", "outputs", "result", "context"),
)
# Where LangChain, LlamaIndex, Qdrant, Elasticsearch, Weaviate and Pinecone keep a hit's own fields.
_INNER_KEYS = ("kwargs", "node", "document", "text_resource", "payload", "_source", "properties", "metadata")


@dataclass(slots=True)
class Document:
    """A retrieved text. `metadata["doc_uri"]` names its origin."""

    page_content: str
    metadata: dict[str, Any] = field(default_factory=dict)
    id: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"page_content": self.page_content, "metadata": self.metadata, "id": self.id}


def parse_documents(value: Any) -> list[Document] | None:
    """The documents in a retriever's output: [] if it found nothing, None if their text is not there."""
    for _ in range(3):
        if isinstance(value, dict) and (inner := first_of(value, *_LIST_KEYS)) is not None:
            value = value if isinstance(inner, str) and _document(value) else inner
    if not isinstance(value, list):
        value = [value]
    elif len(value) == 1 and isinstance(value[0], list) and not _is_scored(value[0]):
        value = value[0]  # Chroma answers with one list for each query
    documents = [document for item in value if (document := _document(item))]
    return documents if documents or not value else None


def _is_scored(item: list[Any]) -> bool:
    return len(item) == 2 and isinstance(item[1], (int, float))


def _document(item: Any, depth: int = 0) -> Document | None:
    if isinstance(item, list) and _is_scored(item):
        item = item[0]
    if isinstance(item, str):
        return Document(item) if item and not is_placeholder(item) and not is_repr(item) else None
    if not isinstance(item, dict):
        return None
    document: Document | None
    for key in _TEXT_KEYS:
        if isinstance(text := item.get(key), str):
            if is_placeholder(text):
                return None
            metadata = item.get("metadata") or item.get("meta")
            document = Document(text, as_dict(maybe_json(metadata)) if metadata else {})
            break
    else:
        inner = (item[key] for key in _INNER_KEYS if depth < 2 and isinstance(item.get(key), dict))
        if (document := next(filter(None, (_document(fields, depth + 1) for fields in inner)), None)) is None:
            return None
    if len(item) == 1:
        return document
    identity = first_of(item, "id", "id_", "_id")
    if document.id is None and isinstance(identity, (str, int)):
        document.id = str(identity)
    if isinstance(score := item.get("score"), (int, float)):
        document.metadata = {"score": score} | document.metadata
    return document
