"""Runs a scorer's code on threads, and lets the collector see what a call is doing: waiting, served or computing."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from threading import get_ident
from time import thread_time
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(slots=True)
class Progress:
    """What one live scorer call, with the judges inside it, is doing now."""

    deadline: float  # on the monotonic clock
    has_asked: bool = False
    queued: int = 0  # requests that wait for a provider to have room
    accepted: int = 0  # requests that were sent and not refused, and so may be paid for
    threads: set[int] = field(default_factory=set)  # those that run its code now
    thread_cpu: float = 0.0


progress: ContextVar[Progress | None] = ContextVar("tracegrade_progress", default=None)


@contextmanager
def queueing() -> Iterator[None]:
    """Wraps a wait for a model to have room."""
    current = progress.get() or Progress(0)
    current.has_asked = True
    current.queued += 1
    try:
        yield
    finally:
        current.queued -= 1


def tracked(current: Progress | None, function: Callable[[], T]) -> T:
    """Call `function` on this thread, as a part of that scorer call."""
    if current is None:
        return function()
    start = thread_time()
    current.threads.add(get_ident())
    try:
        return function()
    finally:
        current.threads.discard(get_ident())
        current.thread_cpu += thread_time() - start


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Call `function` on a thread of its own. Not on a pool: a hung call would block it, and the program's exit."""
    future: Future[T] = Future()
    context = copy_context()

    def run() -> None:
        with suppress(InvalidStateError):  # the caller gave up waiting
            try:
                future.set_result(context.run(tracked, context.get(progress), function))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, name="tracegrade-scorer", daemon=True).start()
    return future


def on_own_loop(work: Coroutine[Any, Any, T]) -> T:
    """Wait for async work that may run users' code. The caller's thread may have a running loop already."""
    return in_thread(lambda: asyncio.run(work)).result()
