"""The time limit of one scorer call: on the wall clock, or on the call's own time where a run keeps that."""

import asyncio
import types
from collections.abc import Awaitable, Callable, Generator
from contextvars import ContextVar
from functools import partial
from typing import Any, Self, TypeVar

from tracegrade.scoring.stopwatch import Stopwatch, Timekeeper
from tracegrade.scoring.threads import in_thread

T = TypeVar("T")

timekeeper: ContextVar[Timekeeper | None] = ContextVar("tracegrade_timekeeper", default=None)
# Told, on the timekeeper's thread, of a call that is out of time and still holds its event loop.
on_blocking: ContextVar[Callable[[Stopwatch], object] | None] = ContextVar("tracegrade_on_blocking", default=None)
_stopwatch: ContextVar[Stopwatch | None] = ContextVar("tracegrade_stopwatch", default=None)


class TimeLimit:
    """Like `asyncio.timeout`. The call's code runs through `on_loop` or `on_thread`."""

    def __init__(self, seconds: float | None) -> None:
        self._timeout = asyncio.timeout(seconds)

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._timeout.__aexit__(*error)

    def expired(self) -> bool:
        return self._timeout.expired()

    def on_loop(self, call: Awaitable[T]) -> Awaitable[T]:
        return call

    def on_thread(self, function: Callable[[], T]) -> Awaitable[T]:
        return asyncio.wrap_future(in_thread(function))


class _OwnTimeLimit(TimeLimit):
    def __init__(self, seconds: float | None, keeper: Timekeeper) -> None:
        super().__init__(None)
        loop = asyncio.get_running_loop()
        self._keeper = keeper
        self._is_open = True
        self._has_thread = False
        self._watch = Stopwatch(loop, _stopwatch.get())
        self._watch.on_expiry = partial(loop.call_soon_threadsafe, self._expire)
        self._watch.restart(seconds)

    async def __aenter__(self) -> Self:
        self._keeper.watches.add(self._watch)
        self._token = _stopwatch.set(self._watch)
        return await super().__aenter__()

    async def __aexit__(self, kind: Any = None, *error: Any) -> None:
        self._is_open = False
        _stopwatch.reset(self._token)
        if not self._has_thread:  # a thread stays watched, so that it is stopped if it spins
            self._keeper.watches.discard(self._watch)
        await super().__aexit__(kind, *error)
        if kind is None and self.expired():  # the call ran over without awaiting, so nothing could cancel it
            raise TimeoutError

    def _expire(self) -> None:
        if self._is_open:
            self._timeout.reschedule(0)

    def expired(self) -> bool:
        watch = self._watch
        return watch.expired or bool(watch.limit and watch.cpu() > watch.limit)

    def on_loop(self, call: Awaitable[T]) -> Awaitable[T]:
        self._watch.on_blocking = on_blocking.get()
        return _in_steps(call.__await__(), self._watch)

    def on_thread(self, function: Callable[[], T]) -> Awaitable[T]:
        self._has_thread, self._watch.on_blocking = True, None
        return super().on_thread(partial(self._keeper.watch, self._watch, function))


def time_limit(seconds: float | None) -> TimeLimit:
    keeper = timekeeper.get()
    return TimeLimit(seconds) if keeper is None or keeper.closed else _OwnTimeLimit(seconds, keeper)


@types.coroutine
def _in_steps(call: Generator[Any, Any, T], watch: Stopwatch) -> Generator[Any, Any, T]:
    """`await`, with the stopwatch knowing when the call has the loop."""
    resume: Callable[[Any], Any] = call.send
    value = None
    while True:
        try:
            awaited = watch.run(resume, value)
        except StopIteration as returned:
            result: T = returned.value
            return result
        try:
            resume, value = call.send, (yield awaited)
        except BaseException as error:
            resume, value = call.throw, error
