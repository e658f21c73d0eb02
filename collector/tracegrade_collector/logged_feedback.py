"""Turns feedback that comes as a log record into the span that `log_feedback` sends."""

import os
import time

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tracegrade import keys
from tracegrade.feedback import SCOPE
from tracegrade.otlp.groups import Origin, join, regroup, scope_named, split
from tracegrade.otlp.wire import attribute

FROM_LOG = attribute(9, "tracegrade.from_log", True)
_EVENT, _SOURCE = keys.EVENT.encode(), keys.SOURCE.encode()


def feedback_in_logs(payload: bytes) -> bytes:
    """An export request for the feedback in a valid request of logs. Empty if it has none."""
    spans = []
    for origin, records in split(payload) if _EVENT in payload else ():
        for raw in records:
            if _SOURCE in raw and _is_feedback(record := LogRecord.FromString(raw)):
                spans.append((Origin(origin.resource, scope_named(SCOPE)), _span_of(record)))
    return join(regroup(spans))


def _is_feedback(record: LogRecord) -> bool:
    texts = {pair.key: pair.value.string_value for pair in record.attributes}
    is_result = keys.EVENT in (record.event_name, texts.get("event.name"))
    has_trace = len(record.trace_id) == 16 and any(record.trace_id)
    return is_result and has_trace and texts.get(keys.SOURCE, "").upper() == "HUMAN"


def _span_of(record: LogRecord) -> bytes:
    given = record.time_unix_nano or record.observed_time_unix_nano or time.time_ns()
    span = Span(
        trace_id=record.trace_id,
        span_id=os.urandom(8),
        parent_span_id=record.span_id if len(record.span_id) == 8 and any(record.span_id) else b"",
        name=keys.EVALUATION_SPAN,
        start_time_unix_nano=given,
        end_time_unix_nano=given,
        events=[Span.Event(time_unix_nano=given, name=keys.EVENT, attributes=record.attributes)],
    )
    return span.SerializeToString() + attribute(9, keys.SCORED_AT, "") + FROM_LOG
