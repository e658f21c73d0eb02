"""Backends' exports as OTLP: the JSON of Jaeger's UI and `/api/traces`, and OTLP JSON that strays from the protocol.

Tempo has the field names of OTLP before 1.0 and leaves out an id's leading zeros, and protobuf's encoder writes ids as
base64. A sender's request is held to the protocol. A file is read in any of these forms.
"""

import base64
import re
from collections.abc import Iterator
from typing import Any

from tracegrade.otlp.groups import Group
from tracegrade.otlp.json_codec import from_base64
from tracegrade.otlp.wire import varint
from tracegrade.traces.formats.encoding import encode_origin, encode_span
from tracegrade.traces.values import from_json, whole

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
_KINDS = {"internal": 1, "server": 2, "client": 3, "producer": 4, "consumer": 5}
# Jaeger writes an attribute that is a list as JSON text.
_LISTS = ("gen_ai.response.finish_reasons",)


def standard(node: Any, levels: tuple[tuple[str, ...], ...], depth: int = 0) -> Any:
    """A request in the protocol's own form. Raises ValueError where items would be lost without a word."""
    if not isinstance(node, dict):
        return node  # the encoder names the fault
    if depth == len(levels):
        return _item(node, is_span=levels is SPANS)
    names = levels[depth]
    children: Any = next((node[name] for name in names if node.get(name)), [])
    unknown = [key for key, value in node.items() if value and isinstance(value, list) and key not in _KNOWN]
    if unknown and not children and depth:
        raise ValueError(f"{unknown[0][:40]!r} stands where {names[0]!r} belongs")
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


def jaeger_groups(trace: dict[str, Any]) -> Iterator[Group]:
    for span in trace["spans"]:
        process = span.get("process") or trace["processes"][span["processID"]]
        tags = _tags(span.get("tags"))
        library = tags.pop("otel.library.name", "")
        scope = tags.pop("otel.scope.name", library)
        status = {"OK": 1, "ERROR": 2}.get(tags.pop("otel.status_code", ""), 0)
        failed = tags.pop("error", False) in (True, "true")
        message, kind = tags.pop("otel.status_description", ""), tags.pop("span.kind", "")
        dropped = int(tags.pop("otel.dropped_attributes_count", 0))
        for key in ("otel.scope.version", "otel.library.version", "internal.span.format"):
            tags.pop(key, None)
        start = int(span["startTime"]) * 1000
        encoded = encode_span(
            trace_id=_id(span["traceID"], 16),
            span_id=_id(span["spanID"], 8),
            parent_id=_parent(span),
            name=span["operationName"],
            kind=_KINDS.get(kind, 0),
            start=start,
            end=start + int(span["duration"]) * 1000,
            attributes=tags,
            events=map(_event, span.get("logs") or ()),
            status=2 if failed else status,
            status_message=message,
        )
        resource = {"service.name": process["serviceName"]} | _tags(process.get("tags"))
        yield encode_origin(resource, scope), [encoded + (b"\x50" + varint(dropped) if dropped else b"")]


def _id(digits: str, size: int) -> bytes:
    return int(digits, 16).to_bytes(size)  # Jaeger leaves out leading zeros


def _parent(span: dict[str, Any]) -> bytes:
    for reference in span.get("references") or ():
        if reference["refType"] == "CHILD_OF" and _id(reference["traceID"], 16) == _id(span["traceID"], 16):
            return _id(reference["spanID"], 8)
    return b""


def _event(log: dict[str, Any]) -> tuple[int, str, dict[str, Any]]:
    fields = _tags(log.get("fields"))
    return int(log["timestamp"]) * 1000, str(fields.pop("event", "")), fields


def _tags(tags: list[dict[str, Any]] | None) -> dict[str, Any]:
    return {tag["key"]: _value(tag) for tag in tags or ()}


def _value(tag: dict[str, Any]) -> Any:
    kind, value = tag.get("type"), tag.get("value")
    if value is None:
        return None
    if kind == "binary":
        return base64.b64decode(value)
    if kind in ("int64", "float64"):
        return int(value) if kind == "int64" else float(value)
    return whole(from_json(value)) if tag["key"] in _LISTS else value
