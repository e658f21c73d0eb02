"""`@trace` and `start_span`: a thin layer on the OpenTelemetry SDK that writes spans as MLflow does.

Spans go to the app's global tracer provider. An app that has set none gets a private one, which exports to
`OTEL_EXPORTER_OTLP_ENDPOINT` if that is set. The global slot is never taken, since the app may fill it later.
"""

import functools
import inspect
import os
import threading
import traceback
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from opentelemetry import context as otel_context
from opentelemetry import trace as otel

from tracegrade import keys
from tracegrade.errors import ConfigError
from tracegrade.traces import SpanEvent, SpanStatus, SpanType
from tracegrade.traces.dialects import mlflow
from tracegrade.traces.info import USER
from tracegrade.traces.values import as_text, to_json

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

__all__ = ["LiveSpan", "get_current_active_span", "start_span", "trace", "update_current_trace"]

F = TypeVar("F", bound=Callable[..., Any])

# The innermost and the outermost of our spans in the current context.
_CURRENT = otel_context.create_key("tracegrade.current")
_OUTERMOST = otel_context.create_key("tracegrade.outermost")
_lock = threading.Lock()
_private: "TracerProvider | None" = None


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
        self.set_attribute(mlflow.TYPE, span_type)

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
        kind, message = type(error).__name__, _encodable(str(error))
        stack = _encodable("".join(traceback.format_exception(error)))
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
        elif getattr(self._span, "status", otel.Status()).is_unset:
            self._span.set_status(otel.StatusCode.OK)
        self._span.end()


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


class _Scope:
    """Opens a span, and makes it the current one each time it is entered."""

    def __init__(self, name: str, span_type: str, attributes: Mapping[str, Any] | None) -> None:
        span = _tracer(_provider()).start_span(name, attributes={mlflow.TYPE: to_json(str(span_type))})
        self.span = LiveSpan(span)
        self.span.set_attributes(attributes or {})
        self._context = otel_context.set_value(_CURRENT, self.span, otel.set_span_in_context(span))
        outermost = _open(otel_context.get_value(_OUTERMOST))
        if outermost is None or outermost.trace_id != self.span.trace_id:
            self._context = otel_context.set_value(_OUTERMOST, self.span, self._context)

    def __enter__(self) -> None:
        self._token = otel_context.attach(self._context)

    def __exit__(self, *_: object) -> None:
        # A generator may pause inside a span of its own, which must be current again when it resumes.
        self._context = otel_context.get_current()
        _detach(self._token)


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
    scope = _Scope(name, span_type, attributes)
    with _ending(scope.span), scope:
        yield scope.span


@contextmanager
def _ending(span: LiveSpan) -> Iterator[None]:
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
        span.set_attributes({f"{prefix}{key}": _encodable(as_text(value)) for key, value in labels.items()})
    for name, value in (expectations or {}).items():
        span.set_attribute(mlflow.EXPECTATION_PREFIX + name, to_json(value))
    for key, value in (("session.id", session_id), ("user.id", user)):
        if value is not None:
            span.set_attribute(key, mlflow.encode_attribute(key, str(value)))


@overload
def trace(func: F, /) -> F: ...
@overload
def trace(
    func: F,
    name: str | None = None,
    span_type: str = ...,
    attributes: Mapping[str, Any] | None = None,
    output_reducer: Callable[[list[Any]], Any] | None = None,
) -> F: ...
@overload
def trace(
    *,
    name: str | None = None,
    span_type: str = ...,
    attributes: Mapping[str, Any] | None = None,
    output_reducer: Callable[[list[Any]], Any] | None = None,
) -> Callable[[F], F]: ...
def trace(
    func: Any = None,
    name: str | None = None,
    span_type: str = SpanType.UNKNOWN,
    attributes: Mapping[str, Any] | None = None,
    output_reducer: Callable[[list[Any]], Any] | None = None,
) -> Any:
    """Record each call of a function as a span, with its arguments by name and what it returns.

    The outputs of a generator are what `output_reducer` makes of the list of its items. Without one, chunks of
    text are joined, and other items stay a list.
    """
    if func is None:
        return functools.partial(
            trace, name=name, span_type=span_type, attributes=attributes, output_reducer=output_reducer
        )
    if isinstance(func, classmethod | staticmethod):
        return type(func)(trace(func.__func__, name, span_type, attributes, output_reducer))
    if not callable(func):
        raise ConfigError(f"@trace takes its options by keyword: write @trace(name={func!r}).")
    span_name = name or getattr(func, "__name__", type(func).__name__)
    bind = _binder(func)

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Scope:
        scope = _Scope(span_name, span_type, attributes)
        if scope.span._span.is_recording():
            scope.span.set_inputs(bind(args, kwargs))
        return scope

    def reduce(items: list[Any]) -> Any:
        if output_reducer is not None:
            return output_reducer(items)
        is_text = span_type != SpanType.RETRIEVER and all(isinstance(item, str) for item in items)
        return "".join(items) if is_text else items

    def is_kind(test: Callable[[Any], bool]) -> bool:
        return test(func) or test(type(func).__call__)

    if is_kind(inspect.isasyncgenfunction):
        wrapper = _wrap_async_generator(func, begin, reduce)
    elif is_kind(inspect.isgeneratorfunction):
        wrapper = _wrap_generator(func, begin, reduce)
    else:
        wrapper = (_wrap_coroutine if is_kind(inspect.iscoroutinefunction) else _wrap_function)(func, begin)
    return functools.wraps(func)(wrapper)


_Function = Callable[..., Any]
_Begin = Callable[[tuple[Any, ...], dict[str, Any]], _Scope]


def _binder(func: _Function) -> Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]:
    try:
        signature = inspect.signature(func)
    except ValueError:  # a built-in
        signature = inspect.Signature()

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:  # the call itself is about to say what is wrong
            return {"args": args, "kwargs": kwargs}
        bound.apply_defaults()
        return {key: value for key, value in bound.arguments.items() if key not in ("self", "cls")}

    return bind


def _returned(span: LiveSpan, value: Any) -> Any:
    if not span._has_outputs:
        span.set_outputs(value)
    return value


def _wrap_function(func: _Function, begin: _Begin) -> _Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        scope = begin(args, kwargs)
        with _ending(scope.span), scope:
            return _returned(scope.span, func(*args, **kwargs))

    return wrapper


def _wrap_coroutine(func: _Function, begin: _Begin) -> _Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        scope = begin(args, kwargs)
        with _ending(scope.span), scope:
            return _returned(scope.span, await func(*args, **kwargs))

    return wrapper


@contextmanager
def _streaming(span: LiveSpan, reduce: _Function) -> Iterator[Callable[[Any], None]]:
    """Collects a generator's items. A stream that failed has no outputs, and one that was left has what it gave."""
    items: list[Any] = []
    with _ending(span):
        try:
            yield items.append if span._span.is_recording() else lambda _: None
        except GeneratorExit:
            _returned(span, _reduced(reduce, items))
            raise
        _returned(span, _reduced(reduce, items))


def _reduced(reduce: _Function, items: list[Any]) -> Any:
    try:
        return reduce(items)
    except Exception:  # tracing must not break the app
        return items


# A generator's span is current only while its code runs, never while the consumer's does.
def _wrap_generator(func: _Function, begin: _Begin, reduce: _Function) -> _Function:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        scope = begin(args, kwargs)
        with _streaming(scope.span, reduce) as keep:
            inner = func(*args, **kwargs)
            step, sent = inner.send, None
            while True:
                try:
                    with scope:
                        item = step(sent)
                except StopIteration as stop:
                    return stop.value
                keep(item)
                try:
                    step, sent = inner.send, (yield item)
                except GeneratorExit:
                    with scope:
                        inner.close()
                    raise
                except BaseException as thrown:
                    step, sent = inner.throw, thrown

    return wrapper


def _wrap_async_generator(func: _Function, begin: _Begin, reduce: _Function) -> _Function:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        scope = begin(args, kwargs)
        with _streaming(scope.span, reduce) as keep:
            inner = func(*args, **kwargs)
            step, sent = inner.asend, None
            while True:
                try:
                    with scope:
                        item = await step(sent)
                except StopAsyncIteration:
                    return
                keep(item)
                try:
                    step, sent = inner.asend, (yield item)
                except GeneratorExit:
                    with scope:
                        await inner.aclose()
                    raise
                except BaseException as thrown:
                    step, sent = inner.athrow, thrown

    return wrapper


def tracer_provider() -> "TracerProvider":
    """The SDK provider that `@trace` uses from now on, for `evaluate()` to add its span processor to."""
    global _private
    provider = otel.get_tracer_provider()
    if hasattr(provider, "add_span_processor"):
        return cast("TracerProvider", provider)
    with _lock:
        if _private is None:
            from opentelemetry.sdk.trace import TracerProvider

            private = TracerProvider()  # it flushes at exit
            if _has_endpoint():
                private.add_span_processor(_exporting_processor())
            _private = private
    return _private


def _provider() -> otel.TracerProvider:
    provider = otel.get_tracer_provider()
    if not isinstance(provider, otel.ProxyTracerProvider | otel.NoOpTracerProvider):
        return provider
    if _private is None and isinstance(provider, otel.ProxyTracerProvider) and _has_endpoint():
        return tracer_provider()
    return _private or provider


@functools.lru_cache(maxsize=4)
def _tracer(provider: otel.TracerProvider) -> otel.Tracer:
    return provider.get_tracer("tracegrade")


def _setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _has_endpoint() -> bool:
    return bool(_setting("ENDPOINT")) and os.environ.get("OTEL_TRACES_EXPORTER") != "none"


def _exporting_processor() -> "SpanProcessor":
    from importlib import import_module
    from urllib.parse import urlsplit

    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    endpoint = _setting("ENDPOINT")
    address = urlsplit(endpoint if "//" in endpoint else f"//{endpoint}").netloc
    is_grpc = _setting("PROTOCOL") == "grpc" or (not _setting("PROTOCOL") and address.endswith("4317"))
    module = import_module(f"opentelemetry.exporter.otlp.proto.{'grpc' if is_grpc else 'http'}.trace_exporter")
    return BatchSpanProcessor(module.OTLPSpanExporter())
