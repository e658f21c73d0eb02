"""Open spans, and which of them is current."""

import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace as otel

from tracegrade import keys
from tracegrade.errors import ConfigError
from tracegrade.text import as_text, encodable, to_json
from tracegrade.traces import SpanEvent, SpanStatus, SpanType
from tracegrade.traces.dialects import mlflow
from tracegrade.traces.info import USER
from tracegrade.tracing.provider import tracer

# The innermost and the outermost of our spans in the current context.
_CURRENT = otel_context.create_key("tracegrade.current")
_OUTERMOST = otel_context.create_key("tracegrade.outermost")
# Phoenix knows a span's kind only by OpenInference's attribute.
_KINDS = {name: name for name in ("LLM", "CHAIN", "AGENT", "TOOL", "RETRIEVER", "EMBEDDING", "RERANKER")}
_KINDS |= {"GUARDRAIL": "GUARDRAIL", "EVALUATOR": "EVALUATOR", "CHAT_MODEL": "LLM", "WORKFLOW": "CHAIN"}
_UNSET, _OK = otel.Status(), otel.Status(otel.StatusCode.OK)


class _LastEnded(threading.local):
    """The trace of the span that ended last. A thread that has ended none sees the value on the class."""

    trace_id = 0


_last_ended = _LastEnded()


class LiveSpan:
    """A span that is still open. Values are recorded in their JSON form."""

    def __init__(self, span: otel.Span) -> None:
        self._span = span
        self._has_outputs = False
        self._status: otel.Status | None = None

    @property
    def trace_id(self) -> str:
        return otel.format_trace_id(self._span.get_span_context().trace_id)

    @property
    def span_id(self) -> str:
        return otel.format_span_id(self._span.get_span_context().span_id)

    @property
    def name(self) -> str:
        return getattr(self._span, "name", "")

    def set_inputs(self, inputs: Any) -> None:
        self.set_attribute(mlflow.INPUTS, inputs)

    def set_outputs(self, outputs: Any) -> None:
        self._has_outputs = True
        self.set_attribute(mlflow.OUTPUTS, outputs)

    def set_span_type(self, span_type: str) -> None:
        self._span.set_attributes(_typed(span_type))

    def set_attribute(self, key: str, value: Any) -> None:
        if self._span.is_recording():
            self._span.set_attribute(key, mlflow.encode_attribute(key, value))

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        for key, value in attributes.items():
            self.set_attribute(key, value)

    def set_status(self, status: SpanStatus | str, description: str | None = None) -> None:
        """`status` is "OK", "ERROR" or a `SpanStatus`."""
        if isinstance(status, SpanStatus):
            description = status.description
            status = status.status_code
        code = otel.StatusCode.__members__.get(status.upper())
        if code is None:
            raise ConfigError(f'A span\'s status is "OK", "ERROR" or "UNSET", not {status!r}.')
        # The SDK never lets go of OK, so that is set only at the end, when nothing has been raised.
        self._status = otel.Status(code, description if code is otel.StatusCode.ERROR else None)

    def add_event(self, event: SpanEvent) -> None:
        self._span.add_event(event.name, event.attributes, event.timestamp)

    def record_exception(self, error: BaseException) -> None:
        """Add an `exception` event, and mark the span as failed."""
        kind, message = type(error).__name__, encodable(str(error))
        stack = encodable("".join(traceback.format_exception(error)))
        self._span.add_event(
            "exception", {"exception.type": kind, "exception.message": message, "exception.stacktrace": stack}
        )
        self.set_status("ERROR", f"{kind}: {message}")

    def _end(self, error: BaseException | None) -> None:
        # A consumer that stops reading a stream has not made it fail.
        if error is not None and not isinstance(error, GeneratorExit):
            self.record_exception(error)
        if self._status is not None:
            self._span.set_status(self._status)
        elif getattr(self._span, "status", _UNSET).is_unset:
            self._span.set_status(_OK)
        self._span.end()
        _last_ended.trace_id = _LastEnded.trace_id = self._span.get_span_context().trace_id


class Scope:
    """Opens a span, and makes it the current one each time it is entered."""

    def __init__(self, name: str, span_type: str, attributes: Mapping[str, Any] | None) -> None:
        outer = otel_context.get_current()
        span = tracer().start_span(name, outer, attributes=_typed(span_type))
        self.span = LiveSpan(span)
        if attributes:
            self.span.set_attributes(attributes)
        self._context = otel_context.set_value(_CURRENT, self.span, otel.set_span_in_context(span, outer))
        outermost = _open(outer.get(_OUTERMOST))
        if outermost is None or outermost._span.get_span_context().trace_id != span.get_span_context().trace_id:
            self._context = otel_context.set_value(_OUTERMOST, self.span, self._context)

    def __enter__(self) -> None:
        self._token = otel_context.attach(self._context)

    def __exit__(self, *_: object) -> None:
        # A generator may pause inside a span of its own, which must be current again when it resumes.
        self._context = otel_context.get_current()
        _detach(self._token)


def _typed(span_type: str) -> dict[str, str]:
    attributes = {mlflow.TYPE: to_json(name := str(span_type))}
    return attributes | {"openinference.span.kind": _KINDS[name]} if name in _KINDS else attributes


def _detach(token: Any) -> None:
    try:
        token.var.reset(token)
    except ValueError:
        # A generator was resumed in another thread or task, as web servers do. Its old context is gone.
        token.var.set(otel_context.Context() if token.old_value is token.MISSING else token.old_value)


def _open(span: object) -> LiveSpan | None:
    return span if isinstance(span, LiveSpan) and span._span.is_recording() else None


@contextmanager
def start_span(
    name: str = "span", span_type: str = SpanType.UNKNOWN, attributes: Mapping[str, Any] | None = None
) -> Iterator[LiveSpan]:
    """Record a block as a span. An exception marks it as failed, and propagates."""
    scope = Scope(name, span_type, attributes)
    with ending(scope.span), scope:
        yield scope.span


@contextmanager
def ending(span: LiveSpan) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        span._end(error)
        raise
    span._end(None)


def get_current_active_span() -> LiveSpan | None:
    """The innermost open span, or None outside any."""
    span = otel.get_current_span()
    ours = otel_context.get_value(_CURRENT)
    if isinstance(ours, LiveSpan) and (ours._span is span or not span.is_recording()):
        return ours
    # Inputs and outputs on another library's span would hide what that library records.
    return _open(ours) or (LiveSpan(span) if span.is_recording() else None)


def get_active_trace_id() -> str | None:
    """The id of the trace that is open, whichever library made its spans. None outside any."""
    context = otel.get_current_span().get_span_context()
    return otel.format_trace_id(context.trace_id) if context.is_valid else None


def get_last_active_trace_id(thread_local: bool = False) -> str | None:
    """The id of the trace in which a `@trace` call or `start_span` block ended last in this thread.

    A thread in which none has ended gets that of any thread, unless `thread_local` is set.
    """
    trace_id = vars(_last_ended).get("trace_id") if thread_local else _last_ended.trace_id
    return otel.format_trace_id(trace_id) if trace_id else None


def update_current_trace(
    tags: Mapping[str, Any] | None = None,
    metadata: Mapping[str, Any] | None = None,
    *,
    session_id: str | None = None,
    user: str | None = None,
    expectations: Mapping[str, Any] | None = None,
    client_request_id: str | None = None,
) -> None:
    """Label the open trace. `expectations` are the ground truth that scorers get. Outside a trace, nothing happens."""
    ours = _open(otel_context.get_value(_OUTERMOST))
    span = ours._span if ours else otel.get_current_span()
    metadata = dict(metadata or {})
    session_id, user = metadata.pop(keys.SESSION, session_id), metadata.pop(USER, user)
    if client_request_id is not None:
        metadata["client_request_id"] = client_request_id
    for prefix, labels in ((mlflow.TAG_PREFIX, tags or {}), (mlflow.METADATA_PREFIX, metadata)):
        span.set_attributes({f"{prefix}{key}": encodable(as_text(value)) for key, value in labels.items()})
    for name, value in (expectations or {}).items():
        span.set_attribute(mlflow.EXPECTATION_PREFIX + name, to_json(value))
    for key, value in (("session.id", session_id), ("user.id", user)):
        if value is not None:
            span.set_attribute(key, mlflow.encode_attribute(key, str(value)))
