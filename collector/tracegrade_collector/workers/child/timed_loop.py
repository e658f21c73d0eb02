"""An event loop that knows whose code it is running, so that a scorer that holds it up has a name."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import partial
from time import perf_counter, thread_time
from typing import Any

from tracegrade.scoring.progress import progress, tracked
from tracegrade_collector.workers.protocol import SharedStatus


@dataclass(slots=True)
class Cost:
    """What one call has used of the event loop so far, in seconds."""

    job: int
    scorer: str
    cpu: float = 0.0
    on_loop: float = 0.0


# Set for a call's task, and so for each task that it starts.
current_cost: ContextVar[Cost | None] = ContextVar("tracegrade_cost", default=None)


class TimedLoop(asyncio.SelectorEventLoop):
    """Charges each step of a task to its call's `Cost`."""

    def __init__(self, status: SharedStatus) -> None:
        super().__init__()
        self._status = status
        self._executors: defaultdict[str, ThreadPoolExecutor] = defaultdict(ThreadPoolExecutor)

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override,unused-ignore]
        """`to_thread` and host look-ups come here. Each scorer has its own threads, so none can use up another's."""
        if executor is not None or (cost := current_cost.get()) is None:
            return super().run_in_executor(executor, func, *args)
        return super().run_in_executor(self._executors[cost.scorer], tracked, progress.get(), partial(func, *args))

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Context | None = None) -> asyncio.Handle:  # type: ignore[override,unused-ignore]
        """Each step of a task comes through here, with the task's context."""
        if context is None or (cost := context.get(current_cost)) is None:
            return super().call_soon(callback, *args, context=context)
        return super().call_soon(self._step, cost, callback, args, context=context)

    def _step(self, cost: Cost, callback: Callable[..., object], args: tuple[Any, ...]) -> None:
        self._status.job = cost.job
        self._status.ticks += 1
        wall, cpu = perf_counter(), thread_time()
        try:
            callback(*args)
        finally:
            self._status.job = 0
            cost.on_loop += perf_counter() - wall
            cost.cpu += thread_time() - cpu
