"""`TRACEGRADE_EXPORT_LOG_EVENTS`: each assessment as the log event that the GenAI conventions define."""

import time
from collections.abc import Iterable

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tracegrade.annotation import Result
from tracegrade.otlp.groups import Origin, join, scope_named
from tracegrade.otlp.signals import Signal
from tracegrade_collector.assembler import LiveTrace
from tracegrade_collector.exporter.outbox import Outbox

_SCOPE = scope_named("tracegrade")


class LogEvents:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    def process(self, trace: LiveTrace) -> None:
        if trace.grading and trace.root and not trace.waiting and self not in trace.seen_by:
            trace.seen_by += (self,)
            self.emit(trace.grading.results, trace.trace_id, trace.root.span_id, trace.root.origin)

    def emit(self, results: Iterable[Result], trace_id: bytes, root_id: bytes, origin: Origin) -> None:
        records = [
            LogRecord(
                time_unix_nano=event.time_unix_nano,
                observed_time_unix_nano=time.time_ns(),
                event_name=event.name,
                attributes=event.attributes,
                trace_id=trace_id,
                span_id=target or root_id,
            ).SerializeToString()
            for result in results
            for target, mark in result.marks.items()
            for event in Span.FromString(mark).events
        ]
        if records:
            self._outbox.offer(Signal.LOGS, join([(Origin(origin.resource, _SCOPE), records)]), len(records))
