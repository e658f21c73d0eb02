"""No failure in the background goes unnoticed, and each costs as little as it can.

| Work | Use | If it raises |
|---|---|---|
| a task that spans depend on | `spawn` | the collector exits: the journal has everything, and a restart is safe |
| a loop that spans can do without | `keep_running` | it is reported, and starts again |
| the handling of one record, trace or session | `contained`, or `report` in an `except` | it is reported |
| a callback of the event loop | | it is reported |
"""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

T = TypeVar("T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_FRAMES_LOGGED = 4
_spawned: set[asyncio.Task[Any]] = set()  # the event loop holds its tasks only weakly


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that nobody awaits. If it raises, the collector stops."""
    task = asyncio.create_task(work)
    _spawned.add(task)
    task.add_done_callback(_spawned_ended)
    return task


def _spawned_ended(task: asyncio.Task[Any]) -> None:
    _spawned.discard(task)
    if not task.cancelled() and (error := task.exception()):
        task.get_loop().call_exception_handler({"message": "A task failed", "exception": error, "fatal": True})


async def keep_running(part: str, loop: Callable[[], Awaitable[None]]) -> None:
    """Run `loop`, and start it again whenever it raises."""
    pause = _FIRST_PAUSE
    while True:
        with contained(part):
            return await loop()
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def report(part: str, error: Exception) -> None:
    """Count and log an error that nobody foresaw. `part` is a metric's label, such as "sessions"."""
    asyncio.get_running_loop().call_exception_handler({"message": f"Error in {part}", "exception": error, "part": part})


class contained:
    """Report what the block raises, and go on after it. A generator would cost three times as much, for every trace."""

    def __init__(self, part: str) -> None:
        self._part = part

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if isinstance(error, Exception):
            report(self._part, error)
        return isinstance(error, Exception)


class Supervisor:
    """Hears of every failure on the running event loop."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        loop = asyncio.get_running_loop()
        self._failed: asyncio.Future[BaseException] = loop.create_future()
        loop.set_exception_handler(self._handle)

    async def run(self, loops: Iterable[Coroutine[Any, Any, None]]) -> None:
        """Run these until one of them ends or a spawned task fails, and raise what it raised."""
        tasks = [asyncio.create_task(loop) for loop in loops]
        watched: list[asyncio.Future[Any]] = [*tasks, self._failed]
        done, _ = await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=1)
        if self._failed in done:
            raise self._failed.result()
        for ended in done:
            ended.result()

    def _handle(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if error is None:
            loop.default_exception_handler(context)
        elif context.get("fatal") and not self._failed.done():
            self._failed.set_result(error)
        elif "transport" not in context:  # a peer that breaks its connection is no fault of ours
            part = context.get("part", "callback")
            self._metrics.internal_errors[part,] += 1
            message = "Internal error in %s: %s. The collector goes on. Please report this."
            warn_rarely(("internal", part, type(error).__name__), message, part, _without_content(error))


def _without_content(error: BaseException) -> str:
    """An error's type and place. Its message may quote a trace."""
    frames = traceback.extract_tb(error.__traceback__)[-_FRAMES_LOGGED:]
    places = [f"{frame.name} ({frame.filename}:{frame.lineno})" for frame in reversed(frames)]
    return f"{type(error).__name__} in {', from '.join(places)}"
