"""The metadata that an app gave to its framework, such as LangChain's `config={"metadata": ...}`."""

from collections.abc import Iterator
from typing import Any

from tracegrade.text import as_text
from tracegrade.traces.dialects import declared
from tracegrade.traces.span import Span
from tracegrade.traces.values import as_dict, from_json, is_placeholder, maybe_structure


def app_metadata(spans: list[Span]) -> dict[str, str]:
    """Of several values for a key, the one on the earliest span counts. Any that is not text is given as JSON."""
    internal = declared("internal_metadata")
    found: dict[str, str] = {}
    for span in spans:
        for key, value in _entries(span):
            if key not in found and value is not None and not key.startswith(internal) and not is_placeholder(value):
                found[key] = as_text(value)
    return found


def _entries(span: Span) -> Iterator[tuple[str, Any]]:
    for prefix in declared("metadata_prefixes"):
        for key, value in span.under(prefix).items():
            if (prefix + key).startswith(declared("internal_metadata")):
                continue
            unquoted = from_json(value) if isinstance(value, str) and value.startswith('"') else None
            yield key, unquoted if isinstance(unquoted, str) else value
    for key in declared("metadata_keys"):
        yield from as_dict(maybe_structure(span.get(key))).items()
