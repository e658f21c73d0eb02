"""The two event loops of evaluations. Neither is the caller's, which in a notebook is already running.

One runs our own code. Async scorers and applications run on the other, so that they cannot hold up the first. They
all share it, and it outlives a run, because an async client keeps connections that belong to one loop.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

from tracegrade.errors import TracegradeError

T = TypeVar("T")

THREAD = "tracegrade-evaluate"


class LoopBlocked(TracegradeError):
    """A call had begun on the shared loop when that was given up."""


class SharedLoop:
    """The loop of users' async code. One that is blocked is left to its thread, and a new one takes its place."""

    def __init__(self) -> None:
        self.loop = _started_loop()
        self.calls: set[Future[Any]] = set()
        self.given_up: str | None = None  # why

    def give_up(self, cause: str) -> None:
        """Call this on the engine's loop."""
        if not self.given_up:
            self.given_up = cause
            _shared_loop_of.cache_clear()
            for call in self.calls.copy():
                call.cancel()


def engine_loop() -> asyncio.AbstractEventLoop:
    return _engine_loop_of(os.getpid())


def shared_loop() -> SharedLoop:
    """Call this on the engine's loop."""
    return _shared_loop_of(os.getpid())


async def on_shared_loop(work: Callable[[], Awaitable[T]]) -> T:
    """Raises `LoopBlocked`. Work that has not begun by then moves to the next loop."""
    shared, has_begun = shared_loop(), False

    async def guarded() -> Any:
        nonlocal has_begun
        has_begun = True
        try:
            return (None, LoopBlocked(shared.given_up)) if shared.given_up else (await work(), None)
        except BaseException as error:  # as a value, since SystemExit would end the loop
            return None, error

    call = asyncio.run_coroutine_threadsafe(guarded(), shared.loop)
    shared.calls.add(call)
    try:
        result: T
        result, error = await asyncio.wrap_future(call)
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if not shared.given_up or (task and task.cancelling()):
            raise
        if has_begun:
            raise LoopBlocked(shared.given_up) from None
        return await on_shared_loop(work)
    finally:
        shared.calls.discard(call)
    if error is not None:
        raise error
    return result


async def give_up_if_blocked() -> None:
    """After a run was stopped. The next must not wait behind code that blocks for good."""
    try:
        await asyncio.wait_for(on_shared_loop(lambda: asyncio.sleep(0)), 1)
    except TimeoutError:
        shared_loop().give_up("async code of a run that was stopped blocks the event loop")


def _started_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=THREAD, daemon=True).start()
    return loop


@cache
def _engine_loop_of(_pid: int) -> asyncio.AbstractEventLoop:
    return _started_loop()


@cache
def _shared_loop_of(_pid: int) -> SharedLoop:
    return SharedLoop()
