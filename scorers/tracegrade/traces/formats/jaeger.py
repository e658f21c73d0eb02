"""The JSON of Jaeger's UI and of its `/api/traces`, turned back into OTLP."""

import base64
from collections.abc import Iterator
from typing import Any

from tracegrade.otlp.groups import Group
from tracegrade.otlp.wire import varint
from tracegrade.traces.formats.encoding import encode_origin, encode_span
from tracegrade.traces.values import from_json, whole

_KINDS = {"internal": 1, "server": 2, "client": 3, "producer": 4, "consumer": 5}
# Jaeger writes an attribute that is a list as JSON text.
_LISTS = ("gen_ai.response.finish_reasons",)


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
