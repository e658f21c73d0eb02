"""Brings the spans that MLflow records during a row of `evaluate()` into that row's trace.

MLflow has a tracer provider and a context of its own, so its spans form other traces. It replaces that provider
at will, and an application may import it only when it is called. So its tracers are met where the SDK hands them out.
"""

import copy
import functools
import os
import sys
import threading
from typing import Any, NamedTuple

from opentelemetry import context as otel_context
from opentelemetry import trace as otel
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from tracegrade import keys

ROW = otel_context.create_key("tracegrade.evaluating")
_lock = threading.Lock()
_KEPT = ("name", "attributes", "events", "links", "kind", "status", "start_time", "end_time", "instrumentation_scope")


class OpenRow(NamedTuple):
    """What the context holds under `ROW` while the application is called."""

    root: Any
    spans: list[ReadableSpan]
    run_id: str


class _Adopter(SpanProcessor):
    def __init__(self) -> None:
        self._homes: dict[int, tuple[OpenRow, otel.SpanContext]] = {}  # by the id of MLflow's trace

    def on_start(self, span: Span, parent_context: otel_context.Context | None = None) -> None:
        row = otel_context.get_value(ROW)
        scope = span.instrumentation_scope
        if span.parent is None and isinstance(row, OpenRow) and scope and scope.name.startswith("mlflow"):
            span.set_attribute(keys.RUN_ID, row.run_id)  # MLflow may export it, and it is no live traffic
            above = otel.get_current_span().get_span_context()
            is_inside = above.trace_id == row.root.context.trace_id
            self._homes[span.context.trace_id] = row, above if is_inside else row.root.context

    def on_end(self, span: ReadableSpan) -> None:
        find = self._homes.get if span.parent else self._homes.pop
        if home := find(span.context.trace_id, None):
            row, above = home
            context = otel.SpanContext(above.trace_id, span.context.span_id, is_remote=False)
            kept = {name: getattr(span, name) for name in _KEPT}
            row.spans.append(
                ReadableSpan(context=context, parent=span.parent or above, resource=row.root.resource, **kept)
            )


@functools.cache
def _watch(provider: TracerProvider) -> None:
    provider.add_span_processor(_Adopter())


@functools.cache
def _meet_tracers() -> None:
    get_tracer = TracerProvider.get_tracer

    @functools.wraps(get_tracer)
    def watching(provider: TracerProvider, instrumenting_module_name: str, *arguments: Any, **options: Any) -> Any:
        tracer = get_tracer(provider, instrumenting_module_name, *arguments, **options)
        if str(instrumenting_module_name).startswith("mlflow") and otel_context.get_value(ROW):
            with _lock:
                _watch(provider)
            tracer = copy.copy(tracer)
            vars(tracer)["sampler"] = ALWAYS_ON
        return tracer

    TracerProvider.get_tracer = watching  # type: ignore[method-assign,assignment]


def follow_mlflow() -> None:
    """Call it before the provider for a run's own spans is chosen."""
    _meet_tracers()
    shares_provider = os.environ.get("MLFLOW_USE_DEFAULT_TRACER_PROVIDER", "").lower() in ("false", "0")
    if shares_provider and (theirs := sys.modules.get("mlflow.tracing.provider")):
        # MLflow then records only below a root that it has seen start.
        theirs.get_bridged_tracer_provider()
