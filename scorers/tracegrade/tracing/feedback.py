"""Sends feedback as a span, by the way that the app's other spans take."""

import copy
import time

from opentelemetry import trace as otel
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from tracegrade import keys
from tracegrade.assessments import Feedback
from tracegrade.feedback import (
    SCOPE,
    check_feedback,
    checked_span_id,
    checked_trace_id,
    event_attributes,
    span_attributes,
)
from tracegrade.tracing.provider import tracer_provider


class _InTrace(RandomIdGenerator):
    """Puts a span that has no parent into a given trace."""

    def __init__(self, trace_id: int) -> None:
        self._trace_id = trace_id

    def generate_trace_id(self) -> int:
        return self._trace_id


def send_feedback(trace_id: str, feedback: Feedback) -> None:
    """Queue it with the provider's span processors. Raises ConfigError for feedback that a collector would refuse."""
    trace, parent = int.from_bytes(checked_trace_id(trace_id)), int.from_bytes(checked_span_id(feedback.span_id))
    check_feedback(feedback)
    # A copy, since the provider shares its tracers between threads. The app's sampler is for requests.
    tracer = copy.copy(tracer_provider().get_tracer(SCOPE))
    vars(tracer).update(sampler=ALWAYS_ON, id_generator=_InTrace(trace))
    context = Context()
    if parent:
        context = otel.set_span_in_context(otel.NonRecordingSpan(otel.SpanContext(trace, parent, False)), context)
    now = time.time_ns()
    span = tracer.start_span(keys.EVALUATION_SPAN, context, attributes=span_attributes(feedback), start_time=now)
    span.add_event(keys.EVENT, event_attributes(feedback), now)
    span.end(now + 1000)
