"""Records the spans of a `predict_fn`, whichever library makes them and whether or not the app has a provider."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace as otel
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from tracegrade import keys
from tracegrade.errors import ConfigError
from tracegrade.evaluation.experiments import service_name
from tracegrade.otlp.groups import split
from tracegrade.otlp.wire import attribute
from tracegrade.text import to_json
from tracegrade.traces import SpanType, Trace
from tracegrade.traces.dialects import mlflow
from tracegrade.traces.span_types import SIDE_STEPS
from tracegrade.tracing.provider import has_endpoint, tracer_provider
from tracegrade.tracing.spans import LiveSpan, ending

_IN_ROW = otel_context.create_key("tracegrade.evaluating")
_lock = threading.Lock()


class _SpanSink(SpanProcessor):
    def __init__(self) -> None:
        self.open: dict[int, list[ReadableSpan]] = {}

    def on_end(self, span: ReadableSpan) -> None:
        if (spans := self.open.get(span.context.trace_id)) is not None:
            spans.append(span)


@cache
def _sink_of(provider: TracerProvider) -> _SpanSink:
    """One for each provider, since a processor cannot be removed."""
    sink = _SpanSink()
    provider.add_span_processor(sink)
    return sink


class _StandIn(otel.ProxyTracerProvider):
    """The global provider until the app sets one. Its tracers record only within a row."""

    def get_tracer(self, *arguments: Any, **options: Any) -> otel.Tracer:
        return _StandInTracer(arguments, options)


class _StandInTracer(otel.Tracer):
    def __init__(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._of = cache(lambda provider: provider.get_tracer(*arguments, **options))

    def _current(self) -> Any:
        provider = otel.get_tracer_provider()
        if not isinstance(provider, otel.ProxyTracerProvider):
            return self._of(provider)
        return self._of(tracer_provider()) if otel_context.get_value(_IN_ROW) else otel.NoOpTracer()

    def start_span(self, *arguments: Any, **options: Any) -> Any:
        return self._current().start_span(*arguments, **options)

    def start_as_current_span(self, *arguments: Any, **options: Any) -> Any:
        # Libraries also use this as a decorator, so the choice must wait until it is entered.
        return otel.ProxyTracer.start_as_current_span(self, *arguments, **options)  # type: ignore[arg-type]

    _tracer = property(_current)


class Recorder:
    """Opens a trace around each call of the application, and gives it back whole."""

    def __init__(self, run_id: str, name: str) -> None:
        with _lock:
            # Not set_tracer_provider(), which works once: the app must still be able to call it.
            if type(otel.get_tracer_provider()) is otel.ProxyTracerProvider:
                otel._TRACER_PROVIDER = _StandIn()
            provider = tracer_provider()
            self._sink = _sink_of(provider)
        self._tracer = provider.get_tracer("tracegrade.evaluate")
        if isinstance(self._tracer, otel.NoOpTracer):
            raise ConfigError("A predict_fn is traced, and OTEL_SDK_DISABLED turns tracing off. Unset it.")
        # Children follow their parent's decision, so every row is recorded whatever share the app samples.
        self._tracer.sampler = ALWAYS_ON  # type: ignore[attr-defined]
        self._name, self._run_id = name, run_id
        self.may_export = provider is otel.get_tracer_provider() or has_endpoint()

    @contextmanager
    def row(self, inputs: Any) -> Iterator[tuple[LiveSpan, list[ReadableSpan]]]:
        """A span around the call, and the list that holds the whole trace once the block is left."""
        context = otel_context.set_value(_IN_ROW, True, otel.set_span_in_context(otel.INVALID_SPAN))
        span = self._tracer.start_span(self._name, context, attributes={keys.RUN_ID: self._run_id})
        trace_id = span.get_span_context().trace_id
        spans = self._sink.open[trace_id] = []
        live = LiveSpan(span)
        live.set_span_type(SpanType.CHAIN)
        live.set_inputs(inputs)
        token = otel_context.attach(otel.set_span_in_context(span, context))
        try:
            with ending(live):
                yield live, spans
        finally:
            otel_context.detach(token)
            del self._sink.open[trace_id]

    def trace_of(self, spans: list[ReadableSpan], inputs: Any, outputs: Any) -> Trace:
        """Our span stays the root, unless the function has one topmost span that stands for all of it."""
        ours = next(span for span in spans if span.parent is None)
        whole = _encoded(spans, None)
        tops = [span for span in whole.data.spans if whole.root and span.parent_id == whole.root.span_id]
        if len(tops) != 1 or tops[0].span_type in SIDE_STEPS:
            return whole
        if not ours.status.is_ok and tops[0].status.status_code != "ERROR":
            return whole
        # The new root takes over the run's mark, and any labels that the function put on our span.
        own = (mlflow.TYPE, mlflow.INPUTS, mlflow.OUTPUTS)
        moved = {key: value for key, value in (ours.attributes or {}).items() if key not in own}
        if tops[0].inputs is None and tops[0].outputs is None:
            moved |= {key: to_json(value) for key, value in zip(own[1:], (inputs, outputs), strict=True)}
        return _encoded([span for span in spans if span is not ours], (bytes.fromhex(tops[0].span_id), moved))


def _encoded(spans: list[ReadableSpan], new_root: tuple[bytes, dict[str, Any]] | None) -> Trace:
    request = encode_spans(spans)
    for resource in request.resource_spans:
        for pair in resource.resource.attributes:
            if pair.key == "service.name" and pair.value.string_value.startswith("unknown_service"):
                pair.value.string_value = service_name()
        for span in (span for scope in resource.scope_spans for span in scope.spans):
            if new_root and span.span_id == new_root[0]:
                span.ClearField("parent_span_id")
                taken = {pair.key for pair in span.attributes}
                added = (attribute(9, key, value) for key, value in new_root[1].items() if key not in taken)
                span.MergeFromString(b"".join(added))
    return Trace(split(request.SerializeToString()))
