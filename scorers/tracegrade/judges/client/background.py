"""The one event loop on which a process makes all its judge calls.

Clients, limits and provider state belong to it, so they need no locks and are shared by every thread and loop that
calls a judge. Users' code never runs on it.
"""

import asyncio
import atexit
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
THREAD = "tracegrade-judges"


class _Background:
    def __init__(self) -> None:
        if sys.platform == "win32":
            self.loop = asyncio.new_event_loop()
        else:
            import uvloop

            self.loop = uvloop.new_event_loop()
        self.shared: dict[tuple[Any, ...], Any] = {}
        self.closers: list[Callable[[], Awaitable[None]]] = []
        threading.Thread(target=self.loop.run_forever, name=THREAD, daemon=True).start()


_starting = threading.Lock()
_by_process: dict[int, _Background] = {}  # a forked child has its parent's state, but not its thread


def _current() -> _Background:
    with _starting:
        if (pid := os.getpid()) not in _by_process:
            _by_process[pid] = _Background()
        return _by_process[pid]


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start `work` with a copy of the caller's context variables. Cancelling the future cancels it."""
    return asyncio.run_coroutine_threadsafe(work, _current().loop)


def run(work: Coroutine[Any, Any, T]) -> T:
    future = submit(work)
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C


def shared(make: Callable[..., T], *arguments: Any) -> T:
    """The loop's one `make(*arguments)`."""
    made, key = _current().shared, (make, *arguments)
    if key not in made:
        made[key] = make(*arguments)
    found: T = made[key]
    return found


def mute(logger: str) -> None:
    """Drop what a library logs on the judges' threads. The application's own use of it is logged as before."""
    logging.getLogger(logger).addFilter(_is_not_ours)


def _is_not_ours(record: logging.LogRecord) -> bool:
    return not (record.threadName or "").startswith(THREAD)


def close_at_exit(close: Callable[[], Awaitable[None]]) -> None:
    _current().closers.append(close)


@atexit.register
def _close() -> None:
    async def close_all(background: _Background) -> None:
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.gather(*(close() for close in background.closers), return_exceptions=True)

    if background := _by_process.get(os.getpid()):
        with contextlib.suppress(TimeoutError):
            submit(close_all(background)).result(timeout=1)
