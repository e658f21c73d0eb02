"""`TRACEGRADE_EXPORT_LOG_EVENTS`: each assessment as the log event that the GenAI conventions define."""

import time

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tracegrade.otlp.groups import Origin, join, scope_named
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.processors import Departure

_SCOPE = scope_named("tracegrade")


def log_events(outbox: Outbox, departure: Departure) -> None:
    if departure.root is None:
        return
    origin, root = departure.root[0], SpanHead.FromString(departure.root[1])
    records = [
        LogRecord(
            time_unix_nano=event.time_unix_nano,
            observed_time_unix_nano=time.time_ns(),
            event_name=event.name,
            attributes=event.attributes,
            trace_id=root.trace_id,
            span_id=target or root.span_id,
        ).SerializeToString()
        for result in departure.results
        for target, note in result.additions.items()
        for event in Span.FromString(note).events
    ]
    if records:
        outbox.offer(Signal.LOGS, join([(Origin(origin.resource, _SCOPE), records)]), len(records))
