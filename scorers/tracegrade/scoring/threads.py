"""Runs code that may never return."""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

from tracegrade.scoring.progress import progress, tracked

T = TypeVar("T")


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Call `function` on a thread of its own. Not on a pool: a hung call would block it, and the program's exit."""
    future: Future[T] = Future()
    context = contextvars.copy_context()

    def run() -> None:
        with contextlib.suppress(InvalidStateError):  # the caller gave up waiting
            try:
                future.set_result(context.run(tracked, context.get(progress), function))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, name="tracegrade-scorer", daemon=True).start()
    return future


def on_own_loop(work: Coroutine[Any, Any, T]) -> T:
    """Wait for async work that may run users' code. The caller's thread may have a running loop already."""
    return in_thread(lambda: asyncio.run(work)).result()
