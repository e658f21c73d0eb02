"""Lets the collector see what a scorer call is doing: waiting for a model, being served, or running on threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import get_ident
from time import thread_time
from typing import TypeVar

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
