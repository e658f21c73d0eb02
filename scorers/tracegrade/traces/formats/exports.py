"""OTLP JSON as backends and protobuf's own encoder write it, which is not quite what the protocol says.

Tempo has the field names of OTLP before 1.0 and leaves out an id's leading zeros, and protobuf's encoder writes ids as
base64. A sender's request is held to the protocol. A file is read in any of these forms.
"""

import re
from typing import Any

from tracegrade.otlp.json_codec import from_base64

_ID_SIZES = {"traceId": 16, "trace_id": 16, "spanId": 8, "span_id": 8, "parentSpanId": 8, "parent_span_id": 8}
_HEX = re.compile("[0-9a-fA-F]*")
# For each signal, the names of a request's resources, of a resource's scopes, and of a scope's items. The first is
# the protocol's.
SPANS = (
    ("resourceSpans", "resource_spans", "batches"),
    ("scopeSpans", "scope_spans", "instrumentationLibrarySpans", "instrumentation_library_spans"),
    ("spans",),
)
LOGS = (
    ("resourceLogs", "resource_logs"),
    ("scopeLogs", "scope_logs", "instrumentationLibraryLogs", "instrumentation_library_logs"),
    ("logRecords", "log_records", "logs"),
)
_SCOPE = ("scope", "instrumentationLibrary", "instrumentation_library")
_KNOWN = ("resource", "schemaUrl", "schema_url", *_SCOPE)


def standard(node: Any, levels: tuple[tuple[str, ...], ...], depth: int = 0) -> Any:
    """A request in the protocol's own form. Raises ValueError where items would be lost without a word."""
    if not isinstance(node, dict):
        return node  # the encoder names the fault
    if depth == len(levels):
        return _item(node, is_span=levels is SPANS)
    names = levels[depth]
    children: Any = next((node[name] for name in names if node.get(name)), [])
    unknown = next(
        (key for key, value in node.items() if value and isinstance(value, list) and key not in _KNOWN), None
    )
    if unknown and not children and depth:
        raise ValueError(f"{unknown[:40]!r} stands where {names[0]!r} belongs")
    if isinstance(children, list):
        children = [standard(child, levels, depth + 1) for child in children]
    scope = next((node[name] for name in _SCOPE if name in node), None)
    return {key: node[key] for key in _KNOWN if key in node} | {"scope": scope, names[0]: children}


def _item(item: dict[str, Any], is_span: bool) -> dict[str, Any]:
    item = _with_hex_ids(item)
    for name, other_name in (("traceId", "trace_id"), ("spanId", "span_id")) if is_span else ():
        if not item.get(name) and not item.get(other_name):
            raise ValueError(f"the span {str(item.get('name'))[:80]!r} has no {name}")
    if isinstance(item.get("links"), list):
        item["links"] = [_with_hex_ids(link) if isinstance(link, dict) else link for link in item["links"]]
    return item


def _with_hex_ids(item: dict[str, Any]) -> dict[str, Any]:
    return item | {key: _hex(key, item[key]) for key in _ID_SIZES if item.get(key) and isinstance(item[key], str)}


def _hex(key: str, text: str) -> str:
    size, digits = _ID_SIZES[key], text.removeprefix("0x")
    if _HEX.fullmatch(digits):
        return digits.zfill(max(2 * size, len(digits) + len(digits) % 2))
    try:
        decoded = from_base64(text)
    except ValueError:
        decoded = b""
    if len(decoded) != size:
        raise ValueError(f"{key} {text[:40]!r} is neither hex nor the base64 of {size} bytes")
    return decoded.hex()
