"""Makes a request valid, or says why it cannot be. One bad item does not cost its neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.metrics.v1.metrics_pb2 import Metric
from opentelemetry.proto.trace.v1.trace_pb2 import Span, TracesData

from tracegrade.otlp import json_codec
from tracegrade.otlp.groups import Origin, count_items, join, split
from tracegrade.otlp.json_spans import usual_spans
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.views_pb2 import SpanIds

_ITEM: dict[Signal, Any] = {Signal.TRACES: Span, Signal.LOGS: LogRecord, Signal.METRICS: Metric}
_REQUEST = {signal: signal.request for signal in Signal}
_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)
_NOWHERE = Origin(b"", b"")


# A parsed message takes 50 to 150 bytes however small it was, so a size limit alone does not bound memory.
_MAX_ITEMS, _MAX_TINY_FIELDS, _MAX_JSON_CONTAINERS, _MAX_REJECTED = 1_000_000, 8_000_000, 4_000_000, 50_000
# A tiny field is a length-delimited tag ("t") and then a length of at most 8 ("s"; the byte 2 is no valid tag).
_BYTE_CLASSES = bytes(ord("s") if byte <= 8 else ord("t") if byte & 7 == 2 else 0 for byte in range(256))


def _merged_spans() -> Any:
    """OTLP's own schema, with all spans merged into one whose ids are lists. One parse checks them and gives those."""
    pool, schema = DescriptorPool(), TracesData.DESCRIPTOR
    for file in *schema.file.dependencies, schema.file:
        copy = FileDescriptorProto.FromString(file.serialized_pb)
        for message in copy.message_type:
            for each in message.field:
                is_id = message.name == "Span" and each.name.endswith("_id")
                each.label = each.LABEL_REPEATED if is_id else each.LABEL_OPTIONAL
        pool.Add(copy)
    return GetMessageClass(pool.FindMessageTypeByName(schema.full_name))


_WHOLE = _REQUEST | {Signal.TRACES: _merged_spans()}


class TooDense(ValueError):
    """The request has more parts than can be parsed in bounded memory."""

    def __init__(self) -> None:
        super().__init__(
            f"the request has over {_MAX_ITEMS:,} items, or millions of tiny values. Send smaller batches."
        )


class BadRequest(ValueError):
    """The request cannot be decoded, so sending it again will not help."""


@dataclass(slots=True)
class Checked:
    """The valid part of a request, as protobuf, and what was left out of it."""

    payload: bytes = b""
    count: int = 0
    trace_ids: Sequence[bytes] | None = None
    rejected: int = 0
    causes: set[str] = field(default_factory=set)

    def reject(self, cause: str) -> None:
        self.rejected += 1
        if self.rejected > _MAX_REJECTED:
            raise BadRequest(f"over {_MAX_REJECTED:,} of its items are invalid: {cause}")
        if len(self.causes) < 5:
            self.causes.add(cause)


def check(signal: Signal, body: bytes, *, is_json: bool = False) -> Checked:
    checked = Checked(body)
    try:
        if is_json:
            if len(body) > 2 * _MAX_JSON_CONTAINERS and body.count(b"{") + body.count(b"[") > _MAX_JSON_CONTAINERS:
                raise TooDense
            usual = usual_spans(body) if signal is Signal.TRACES else None
            checked.payload = usual or json_codec.to_protobuf(json_codec.loads(body), _REQUEST[signal], checked.reject)
        elif len(body) > 2 * _MAX_TINY_FIELDS and body.translate(_BYTE_CLASSES).count(b"ts") > _MAX_TINY_FIELDS:
            raise TooDense
        if not _all_valid(signal, checked):
            _drop_bad_items(signal, checked)
            if not _all_valid(signal, checked):
                raise DecodeError("a resource or scope is malformed")
    except json_codec.BadJson as error:
        raise BadRequest(f"the body is not OTLP/JSON: {error}") from None
    except DecodeError as error:
        raise BadRequest(f"the body is not an OTLP protobuf request for {signal} ({error})") from None
    return checked


def trace_ids_of(payload: bytes) -> list[bytes]:
    """The trace id of each span of a valid request."""
    return SpanIds.FromString(payload).resources.scopes.spans.trace_id[:]


def _all_valid(signal: Signal, checked: Checked) -> bool:
    """The usual case, with no Python code for each item."""
    checked.count = count_items(checked.payload)
    if checked.count > _MAX_ITEMS:
        raise TooDense
    try:
        request = _WHOLE[signal].FromString(checked.payload)
    except DecodeError:
        return False
    if signal is not Signal.TRACES:
        return True
    ids = request.resource_spans.scope_spans.spans
    trace_ids, span_ids = ids.trace_id[:], ids.span_id[:]
    distinct: dict[bytes, bytes] = {}
    # With one object for each trace, they take less memory and are quicker to compare.
    checked.trace_ids = list(map(distinct.setdefault, trace_ids, trace_ids))
    return (
        len(checked.trace_ids) == len(span_ids) == checked.count
        and set(map(len, distinct)) <= {16}
        and set(map(len, span_ids)) <= {8}
        and set(map(len, ids.parent_span_id[:])) <= {0, 8}
        and _NO_TRACE not in distinct
        and _NO_SPAN not in span_ids
    )


def _drop_bad_items(signal: Signal, checked: Checked) -> None:
    groups = []
    for origin, items in split(checked.payload):
        kept = []
        for raw in items:
            try:
                item = _ITEM[signal].FromString(raw)
                # The runtime limits nesting, and a request adds three levels to its items'.
                _REQUEST[signal].FromString(join([(_NOWHERE, [raw])]))
            except DecodeError:
                checked.reject("malformed protobuf, text that is not UTF-8, or values nested too deeply")
                continue
            if cause := _id_fault(item) if signal is Signal.TRACES else None:
                checked.reject(cause)
            else:
                kept.append(item.SerializeToString())
        if kept:
            groups.append((origin, kept))
    checked.payload = join(groups)


def _id_fault(span: Span) -> str | None:
    if len(span.trace_id) != 16 or span.trace_id == _NO_TRACE:
        return "a trace id must be 16 bytes (32 hex digits in JSON), not all zero"
    if len(span.span_id) != 8 or span.span_id == _NO_SPAN:
        return "a span id must be 8 bytes (16 hex digits in JSON), not all zero"
    if len(span.parent_span_id) not in (0, 8):
        return "a parent span id must be 8 bytes (16 hex digits in JSON), or empty"
    return None
