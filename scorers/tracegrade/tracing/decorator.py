"""`@trace`, for functions, coroutines and generators."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, overload

from tracegrade.errors import ConfigError
from tracegrade.introspection import signature_of
from tracegrade.traces import SpanType
from tracegrade.tracing.spans import LiveSpan, Scope, ending

F = TypeVar("F", bound=Callable[..., Any])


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

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scope:
        scope = Scope(span_name, span_type, attributes)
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
_Begin = Callable[[tuple[Any, ...], dict[str, Any]], Scope]


def _binder(func: _Function) -> Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]:
    signature = signature_of(func)
    names = list(signature.parameters)
    is_plain = all(each.kind is each.POSITIONAL_OR_KEYWORD for each in signature.parameters.values())

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(zip(names, args, strict=False), **kwargs)
        if not (is_plain and list(arguments) == names):  # most calls give every argument in order, and need no more
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError:  # the call itself is about to say what is wrong
                return {"args": args, "kwargs": kwargs}
            bound.apply_defaults()
            arguments = bound.arguments
        return {key: value for key, value in arguments.items() if key not in ("self", "cls")}

    return bind


def _returned(span: LiveSpan, value: Any) -> Any:
    if not span._has_outputs:
        span.set_outputs(value)
    return value


def _wrap_function(func: _Function, begin: _Begin) -> _Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        scope = begin(args, kwargs)
        with ending(scope.span), scope:
            return _returned(scope.span, func(*args, **kwargs))

    return wrapper


def _wrap_coroutine(func: _Function, begin: _Begin) -> _Function:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        scope = begin(args, kwargs)
        with ending(scope.span), scope:
            return _returned(scope.span, await func(*args, **kwargs))

    return wrapper


@contextmanager
def _streaming(span: LiveSpan, reduce: _Function) -> Iterator[Callable[[Any], None]]:
    """Collects a generator's items. A stream that failed has no outputs, and one that was left has what it gave."""
    items: list[Any] = []
    with ending(span):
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
