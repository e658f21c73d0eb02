"""Lets the collector see whether a scorer call is being served by its model, or only stands in a queue for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(slots=True)
class Progress:
    """Of one live scorer call, with the judges that run inside it. Only the judges' event loop writes it."""

    deadline: float  # on the monotonic clock
    has_asked: bool = False
    queued: int = 0  # requests that wait for a provider to have room
    accepted: int = 0  # requests that were sent and not refused, and so may be paid for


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
