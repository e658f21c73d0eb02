"""Counts the model calls made during one scorer call, including those of judges that it wraps."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any

import msgspec

TOKEN_KINDS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")


class ModelCall(msgspec.Struct, array_like=True, gc=False):
    """What one request to a model cost. Stored as an array, so add fields only at the end."""

    model: str  # <provider>:/<model>
    input_tokens: int = 0
    output_tokens: int = 0  # with those spent on thinking
    cached_tokens: int = 0  # the part of input_tokens that a cache served
    seconds: float = 0.0
    ok: bool = True
    cache_write_tokens: int = 0  # the part of input_tokens that was written to a cache
    shared: bool = False  # a share of a request that another scorer's record counts

    def share(self, index: int, count: int) -> "ModelCall":
        """One of `count` even shares of its tokens, which add up to the whole."""
        tokens = {kind: (getattr(self, kind) + count - 1 - index) // count for kind in TOKEN_KINDS}
        return msgspec.structs.replace(self, shared=index > 0, **tokens)


class Meter:
    """Collects the model calls of one scorer call, and passes them on to the scorer call around it.

    A call that ends after its scorer call did, say on a thread that timed out, goes to `late`. The scorer's next
    meter reports it.
    """

    __slots__ = ("_calls", "_late", "_outer", "_token")

    def __init__(self, late: deque[ModelCall]) -> None:
        self._outer = _meter.get()
        self._late = deque(maxlen=0) if self._outer else late  # only the outermost meter keeps late calls
        self._calls: list[ModelCall] | None = []

    def __enter__(self) -> "Meter":
        self._token = _meter.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _meter.reset(self._token)

    def record(self, call: ModelCall) -> None:
        calls = self._calls
        (self._late if calls is None else calls).append(call)
        if self._outer:
            self._outer.record(call)

    def read(self) -> list[ModelCall]:
        """The calls so far. Later ones are late."""
        calls, self._calls = self._calls or [], None
        while self._late:
            with contextlib.suppress(IndexError):  # another thread was first
                calls.append(self._late.popleft())
        return calls


_meter: ContextVar[Meter | None] = ContextVar("tracegrade_meter", default=None)


def record_call(call: ModelCall) -> None:
    if meter := _meter.get():
        meter.record(call)


def meter_threads() -> None:
    """Count the calls that a scorer makes on threads of its own, which Python starts with an empty context.

    It patches the standard library, so it is for processes that only run scorers.
    """
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    def metered_start(thread: threading.Thread) -> None:
        if meter := _meter.get():
            thread.run = partial(_metered, meter, thread.run)  # type: ignore[method-assign]
        start(thread)

    def metered_submit(pool: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return submit(pool, _metered, _meter.get(), work, *args, **kwargs)

    threading.Thread.start = metered_start  # type: ignore[method-assign,assignment]
    ThreadPoolExecutor.submit = metered_submit  # type: ignore[method-assign,assignment]


def _metered(meter: Meter | None, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _meter.set(meter)
    return work(*args, **kwargs)
