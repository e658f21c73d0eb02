"""What can still be learned from a record that is damaged, or that our own code fails on."""

import contextlib
import re
from collections.abc import Iterator

import msgspec
from google.protobuf.message import DecodeError
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tracegrade.otlp.groups import Origin, regroup
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.validation import check
from tracegrade.traces import Trace
from tracegrade_collector.store import SCORED_SESSIONS, TRACE_LOGS, TURNS, Integrity, Record, lane_of
from tracegrade_collector.store.formats import DECODER, SCORED_DECODER, Loss, Turn, rootless_stand_in

_LENGTH = rb"([\x80-\xff]{0,4}[\x00-\x7f])"
# A span in its scope, as far as its trace id and the tag of its own id.
_SPAN = re.compile(rb"\x12" + _LENGTH + rb"(?=\x0a\x10(.{16})\x12\x08)", re.DOTALL)
# A `ResourceSpans`, as far as the content of its resource.
_RESOURCE = re.compile(rb"\x0a" + _LENGTH + rb"\x0a" + _LENGTH)
# The trace id of a log record, and the tag of its span id.
_LOG_TRACE_ID = re.compile(rb"\x4a\x10(.{16})\x52\x08", re.DOTALL)


def is_intact(record: Record, payload: bytes) -> bool:
    """Whether its checksum, if it has one, holds, and it can be decoded."""
    if record.integrity is Integrity.DAMAGED:
        return False
    try:
        if lane_of(record.stream) == TURNS:
            (SCORED_DECODER if record.stream == SCORED_SESSIONS else DECODER).decode(payload)
            return True
        checked = check(Signal.LOGS if record.stream == TRACE_LOGS else Signal(record.stream), payload)
    except (ValueError, msgspec.DecodeError):
        return False
    return checked.count > 0 and not checked.rejected


def traces_in(record: Record, payload: bytes) -> list[bytes]:
    """The ids of the traces that have a part in it."""
    if record.stream == TRACE_LOGS:
        return record.owner_ids + _LOG_TRACE_ID.findall(payload)
    found = _SPAN.findall(payload) if record.stream == Signal.TRACES else []
    return record.owner_ids + [trace_id for _, trace_id in found]


def stand_ins(record: Record, payload: bytes) -> list[Turn]:
    """One for each trace in it that is seen to be a turn. It may raise, if reading these very spans is what failed."""
    by_trace: dict[bytes, list[tuple[Origin, bytes]]] = {}
    if record.stream == Signal.TRACES:
        for origin, trace_id, span in _readable_spans(payload):
            by_trace.setdefault(trace_id, []).append((origin, span))
    turns = []
    for trace_id, spans in by_trace.items():
        part = Trace(regroup(spans))
        if part.session_id and part.is_genai:
            turns.append(rootless_stand_in(trace_id, part, part.session_id, Loss.DAMAGED))
    return turns


def _readable_spans(payload: bytes) -> Iterator[tuple[Origin, bytes, bytes]]:
    """The spans of a damaged request that still parse, each with its trace id. They may be wrong."""
    origin, origin_end = Origin(b"", b""), 0
    for found in _SPAN.finditer(payload):
        while origin_end < found.start() and (head := _RESOURCE.match(payload, origin_end)):
            origin = Origin(payload[head.end(1) : head.end() + _number(head[2])], b"")
            origin_end = head.end(1) + _number(head[1])
        span = payload[found.end() : found.end() + _number(found[1])]
        with contextlib.suppress(DecodeError):
            Span.FromString(span)
            yield origin, found[2], span


def _number(varint: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint))
