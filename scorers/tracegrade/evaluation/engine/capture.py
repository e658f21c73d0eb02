"""Records the spans of a `predict_fn`, whichever library makes them and whether or not the app has a provider."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import MappingProxyType
from typing import Any, cast

from opentelemetry import context as otel_context
from opentelemetry import trace as otel
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.trace.v1.trace_pb2 import Span, SpanFlags
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from tracegrade import keys
from tracegrade.adapters.mlflow_spans import ROW, OpenRow, follow_mlflow
from tracegrade.errors import ConfigError
from tracegrade.evaluation.experiments import service_name
from tracegrade.otlp.groups import Origin, regroup, split
from tracegrade.text import to_json
from tracegrade.traces import SpanType, Trace
from tracegrade.traces.dialects import mlflow
from tracegrade.traces.formats.encoding import encode_span
from tracegrade.traces.span_types import SIDE_STEPS
from tracegrade.tracing.provider import has_endpoint, tracer_provider
from tracegrade.tracing.spans import LiveSpan, ending

_OWN_KEYS = (mlflow.TYPE, mlflow.INPUTS, mlflow.OUTPUTS)
_RARE_FIELDS = ("links", "trace_state", "dropped_attributes_count", "dropped_events_count", "dropped_links_count")
_FLAGS = Span(flags=SpanFlags.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK).SerializeToString()  # the parent is not remote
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
        return self._of(tracer_provider()) if otel_context.get_value(ROW) else otel.NoOpTracer()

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
            follow_mlflow()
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
        self._name = name
        self._attributes = {keys.RUN_ID: run_id, mlflow.TYPE: to_json(SpanType.CHAIN)}
        self._origins: dict[tuple[int, int], tuple[Origin, ReadableSpan]] = {}
        self.may_export = provider is otel.get_tracer_provider() or has_endpoint()

    @contextmanager
    def row(self, inputs: Any) -> Iterator[tuple[LiveSpan, list[ReadableSpan]]]:
        """A span around the call, and the list that holds the whole trace once the block is left."""
        context = otel.set_span_in_context(otel.INVALID_SPAN)
        span = self._tracer.start_span(self._name, context, attributes=self._attributes)
        trace_id = span.get_span_context().trace_id
        spans = self._sink.open[trace_id] = []
        live = LiveSpan(span)
        live.set_inputs(inputs)
        context = otel_context.set_value(ROW, OpenRow(span, spans, self._attributes[keys.RUN_ID]), context)
        token = otel_context.attach(otel.set_span_in_context(span, context))
        try:
            with ending(live):
                yield live, spans
        finally:
            otel_context.detach(token)
            del self._sink.open[trace_id]

    def trace_of(self, spans: list[ReadableSpan], inputs: Any, outputs: Any) -> Trace:
        """Our span stays the root, unless the function has one topmost span that stands for all of it."""
        ours = next(span for span in reversed(spans) if span.parent is None)  # feedback has no parent either
        tops = [span for span in spans if span.parent and span.parent.span_id == ours.context.span_id]
        if len(tops) == 1 and (ours.status.is_ok or not tops[0].status.is_ok):
            # The new root takes over the run's id, and any labels that the function put on our span.
            moved = {key: value for key, value in _attributes(ours).items() if key not in _OWN_KEYS}
            theirs = [span for span in spans if span is not ours]
            trace = self._trace(theirs, tops[0], moved)
            if trace.root and trace.root.span_type not in SIDE_STEPS:
                if trace.root.inputs is not None or trace.root.outputs is not None:
                    return trace
                values = {mlflow.INPUTS: to_json(inputs), mlflow.OUTPUTS: to_json(outputs)}
                return self._trace(theirs, tops[0], moved | values)
        return self._trace(spans, ours, {})

    def _trace(self, spans: list[ReadableSpan], root: ReadableSpan, added: dict[str, Any]) -> Trace:
        return Trace(regroup((self._origin(span), _encoded(span, added if span is root else None)) for span in spans))

    def _origin(self, span: ReadableSpan) -> Origin:
        key = id(span.resource), id(span.instrumentation_scope)  # a resource's own hash writes it out as JSON
        if key not in self._origins:
            request = encode_spans([span])
            for pair in request.resource_spans[0].resource.attributes:
                if pair.key == "service.name" and pair.value.string_value.startswith("unknown_service"):
                    pair.value.string_value = service_name()
            [(origin, _)] = split(request.SerializeToString())
            self._origins[key] = origin, span  # the span keeps both ids taken
        return self._origins[key][0]


def _attributes(span: ReadableSpan) -> dict[str, Any]:
    """The SDK's mapping is slow to read key by key."""
    return cast("MappingProxyType[str, Any]", span.attributes).copy()


def _encoded(span: ReadableSpan, as_root: dict[str, Any] | None) -> bytes:
    """With `as_root`, it has no parent, and gets those attributes unless it has its own."""
    context, parent = span.context, span.parent if as_root is None else None
    encoded = encode_span(
        trace_id=context.trace_id.to_bytes(16),
        span_id=context.span_id.to_bytes(8),
        parent_id=parent.span_id.to_bytes(8) if parent else b"",
        name=span.name,
        kind=span.kind.value + 1,  # OTLP keeps 0 for "unspecified"
        start=span.start_time or 0,
        end=span.end_time or 0,
        attributes=(as_root or {}) | _attributes(span),
        events=[(event.timestamp, event.name, event.attributes or {}) for event in span.events],
        status=span.status.status_code.value,
        status_message=span.status.description or "",
    )
    if span.links or context.trace_state or span.dropped_attributes or span.dropped_events or span.dropped_links:
        # The SDK's encoder is several times slower, so it writes only these rare fields.
        whole = encode_spans([span]).resource_spans[0].scope_spans[0].spans[0]
        encoded += Span(**{name: getattr(whole, name) for name in _RARE_FIELDS}).SerializeToString()
    return encoded + _FLAGS
