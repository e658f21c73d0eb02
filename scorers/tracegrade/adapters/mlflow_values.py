"""MLflow's traces and assessments as ours."""

import sys
from typing import Any

from tracegrade.assessments import AssessmentError, AssessmentSource, Expectation, Feedback
from tracegrade.text import bare_trace_id
from tracegrade.traces import Trace

_COPIED = ("trace_id", "span_id", "metadata", "rationale", "create_time_ms", "last_update_time_ms")


def convert(theirs: Any) -> Trace | Feedback | Expectation:
    if hasattr(theirs, "search_spans"):
        return Trace.from_json(theirs.to_json())
    # Not through its dict, where protobuf has turned every integer into a float.
    fields = {name: getattr(theirs, name) for name in _COPIED}
    fields["source"] = AssessmentSource(theirs.source.source_type, theirs.source.source_id)
    if theirs.expectation is not None:
        return Expectation(theirs.name, theirs.value, **fields)
    # Its `error` is writable, and may then differ from that of its `feedback`.
    error = getattr(theirs, "error", None) or theirs.feedback.error
    if hasattr(error, "stack_trace"):
        error = AssessmentError(error.error_code or "ASSESSMENT_ERROR", error.error_message, error.stack_trace)
    return Feedback(theirs.name, theirs.value, error, **fields)


def active_span(trace_id: str) -> Any:
    """MLflow's open span, if it is of this trace."""
    span = sys.modules["mlflow"].get_current_active_span() if "mlflow" in sys.modules else None
    return span if span is not None and bare_trace_id(span.trace_id) == trace_id else None
