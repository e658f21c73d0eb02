"""A short cut from OTLP/JSON to protobuf, for requests of spans as SDKs write them.

It parses into typed structs, and writes by hand what nearly every span has. `json_codec` encodes the other fields. It
also takes the whole request if anything here fails, so it alone decides what is invalid.
"""

import struct
from binascii import unhexlify
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span

from tracegrade.otlp.json_codec import LONGEST_CACHED_KEY, attribute_head, to_protobuf
from tracegrade.otlp.wire import field, varint


class _Node(msgspec.Struct, rename="camel", forbid_unknown_fields=True, gc=False):
    """Each subclass is the OTLP message of its name."""


class _AnyValue(_Node):
    string_value: str | None = None
    int_value: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    bool_value: Any = None
    double_value: Any = None
    array_value: Any = None
    kvlist_value: Any = None
    bytes_value: Any = None


class _KeyValue(_Node):
    key: Annotated[str, msgspec.Meta(max_length=LONGEST_CACHED_KEY)]
    value: _AnyValue


class _Status(_Node):
    code: int | str = 0
    message: str = ""


class _Span(_Node):
    trace_id: Annotated[str, msgspec.Meta(min_length=32, max_length=32)]
    span_id: Annotated[str, msgspec.Meta(min_length=16, max_length=16)]
    start_time_unix_nano: int
    end_time_unix_nano: int
    parent_span_id: str = ""
    trace_state: str = ""
    name: str = ""
    kind: int | str = 0
    flags: int = 0
    status: _Status | None = None
    attributes: tuple[_KeyValue, ...] = ()
    events: tuple[Any, ...] = ()
    links: tuple[Any, ...] = ()
    dropped_attributes_count: int = 0
    dropped_events_count: int = 0
    dropped_links_count: int = 0


class _ScopeSpans(_Node):
    spans: list[_Span]
    scope: Any = None
    schema_url: Any = None


class _ResourceSpans(_Node):
    scope_spans: list[_ScopeSpans]
    resource: Any = None
    schema_url: Any = None


class _Request(_Node):
    resource_spans: list[_ResourceSpans]


_decode = msgspec.json.Decoder(_Request, strict=False).decode  # not strict, since 64-bit integers come as strings
_tagged_times = struct.Struct("<BQBQ").pack


def usual_spans(body: bytes) -> bytes | None:
    """The request as protobuf, or None if `json_codec` must read it."""
    try:
        return b"".join(map(_resource, _decode(body).resource_spans))
    except (ValueError, msgspec.DecodeError, struct.error, RecursionError):
        return None


def _resource(node: _ResourceSpans) -> bytes:
    envelope = to_protobuf({"resource": node.resource, "schemaUrl": node.schema_url}, ResourceSpans)
    return field(1, b"".join([envelope, *map(_scope, node.scope_spans)]))


def _scope(node: _ScopeSpans) -> bytes:
    envelope = to_protobuf({"scope": node.scope, "schemaUrl": node.schema_url}, ScopeSpans)
    return field(2, b"".join([envelope, *map(_span, node.spans)]))


def _span(span: _Span) -> bytes:
    """The numbers and tags are those of the fields of `Span`."""
    parts = [b"\x0a\x10", unhexlify(span.trace_id), b"\x12\x08", unhexlify(span.span_id)]
    if span.parent_span_id:
        parts.append(field(4, unhexlify(span.parent_span_id)))
    parts += field(5, span.name.encode()), _tagged_times(0x39, span.start_time_unix_nano, 0x41, span.end_time_unix_nano)
    for pair in span.attributes:
        if (string := pair.value.string_value) is not None:
            content = string.encode()
            parts += attribute_head(9, pair.key, len(content)), content
        elif (number := pair.value.int_value) is not None:
            content = varint(number)
            parts += attribute_head(9, pair.key, len(content), True), content
        else:
            parts.append(field(9, to_protobuf({"key": pair.key, "value": asdict(pair.value)}, KeyValue)))
    status = span.status
    dropped = span.dropped_attributes_count, span.dropped_events_count, span.dropped_links_count
    parts.append(_numbers(span.kind, span.flags, status and status.code, dropped))
    if span.events or span.links or span.trace_state or (status and status.message):
        rare = {"events": list(span.events), "links": list(span.links), "traceState": span.trace_state}
        parts.append(to_protobuf(rare | {"status": status and asdict(status)}, Span))
    return field(2, b"".join(parts))


@lru_cache(maxsize=256)
def _numbers(kind: int | str, flags: int, code: int | str | None, dropped: tuple[int, int, int]) -> bytes:
    counts = zip(("droppedAttributesCount", "droppedEventsCount", "droppedLinksCount"), dropped, strict=True)
    numbers = {name: number for name, number in [("kind", kind), ("flags", flags), *counts] if number}
    return to_protobuf(numbers | {"status": None if code is None else {"code": code}}, Span)
