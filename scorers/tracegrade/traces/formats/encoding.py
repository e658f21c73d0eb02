"""Encodes the spans that do not come to us as OTLP: answer-sheet rows, and those of Jaeger's and MLflow's files."""

from collections.abc import Iterable, Mapping
from typing import Any

from tracegrade.otlp.groups import Origin, scope_named
from tracegrade.otlp.wire import attribute, field, fixed64, text, varint


def encode_origin(resource: Mapping[str, Any], scope: str) -> Origin:
    return Origin(field(1, _attributes(1, resource)), scope_named(scope))


def encode_span(
    *,
    trace_id: bytes,
    span_id: bytes,
    parent_id: bytes = b"",
    name: str,
    kind: int = 1,
    start: int,
    end: int,
    attributes: Mapping[str, Any],
    events: Iterable[tuple[int, str, Mapping[str, Any]]] = (),
    status: int = 0,
    status_message: str = "",
) -> bytes:
    """`events` holds the time, name and attributes of each."""
    parts = [field(1, trace_id), field(2, span_id), field(4, parent_id) if parent_id else b"", field(5, text(name))]
    parts += [b"\x30", varint(kind), b"\x39", fixed64(start), b"\x41", fixed64(end), _attributes(9, attributes)]
    for time, event, fields in events:
        parts.append(field(11, b"\x09" + fixed64(time) + field(2, text(event)) + _attributes(3, fields)))
    parts.append(field(15, (field(2, text(status_message)) if status_message else b"") + b"\x18" + varint(status)))
    return b"".join(parts)


def _attributes(number: int, attributes: Mapping[str, Any]) -> bytes:
    return b"".join([attribute(number, key, value) for key, value in attributes.items()])
