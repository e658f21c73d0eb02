"""`@trace` and `start_span`: a thin layer on the OpenTelemetry SDK that writes spans as MLflow does."""

from tracegrade.tracing.decorator import trace
from tracegrade.tracing.spans import (
    LiveSpan,
    get_active_trace_id,
    get_current_active_span,
    get_last_active_trace_id,
    start_span,
    update_current_trace,
)

__all__ = [
    "LiveSpan",
    "get_active_trace_id",
    "get_current_active_span",
    "get_last_active_trace_id",
    "start_span",
    "trace",
    "update_current_trace",
]
