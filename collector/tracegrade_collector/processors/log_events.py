"""`TRACEGRADE_EXPORT_LOG_EVENTS`: each assessment as the log event that the GenAI conventions define."""

import time

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tracegrade.otlp.groups import Origin, join, scope_named
from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.processors import Departure
from tracegrade_collector.results import Root

_SCOPE = scope_named("tracegrade")


def log_events(outbox: Outbox, departure: Departure) -> None:
    for origin, span, note in departure.feedback:
        _emit(outbox, Root.of(origin, span), [(b"", note)])
    if departure.root:
        _emit(outbox, departure.root, [each for result in departure.results for each in result.additions.items()])


def _emit(outbox: Outbox, span: Root, notes: list[tuple[bytes, bytes]]) -> None:
    """Each note comes with the id of the span that it is about, or with none for `span` itself."""
    records = [
        LogRecord(
            time_unix_nano=event.time_unix_nano,
            observed_time_unix_nano=time.time_ns(),
            event_name=event.name,
            attributes=event.attributes,
            trace_id=span.trace_id,
            span_id=target or span.span_id,
        ).SerializeToString()
        for target, note in notes
        for event in Span.FromString(note).events
    ]
    if records:
        outbox.offer(Signal.LOGS, join([(Origin(span.resource, _SCOPE), records)]), len(records))
