"""Calls the application for one row."""

import asyncio
import inspect
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from tracegrade.errors import ConfigError
from tracegrade.evaluation.datasets.columns import HISTORY, SESSION_ID
from tracegrade.evaluation.engine.capture import Recorder
from tracegrade.evaluation.engine.loops import on_shared_loop
from tracegrade.introspection import signature_of
from tracegrade.scoring.threads import in_thread
from tracegrade.traces import Trace

T = TypeVar("T")

_GROW_SECONDS = 0.01


class Prediction(NamedTuple):
    """What one call of the application returned or raised, and its trace."""

    trace: Trace
    outputs: Any
    error: str | None


class _Threads:
    """Threads that each serve many rows. A `ThreadPoolExecutor` would let a hung call block the program's exit."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._started = self._busy = 0
        self._finished: deque[tuple[asyncio.Future[Any], Any]] = deque()
        self._is_growing = self._is_due = False

    async def run(self, function: Callable[[], T]) -> T:
        """`function` must not raise."""
        loop, context = asyncio.get_running_loop(), copy_context()
        done: asyncio.Future[T] = loop.create_future()

        def job() -> None:
            self._finished.append((done, context.run(function)))
            if not self._is_due:  # waking the loop costs a switch of threads, so results share one
                self._is_due = True
                loop.call_soon_threadsafe(self._deliver)

        self._jobs.put(job)
        self._busy += 1
        if not self._is_growing:
            self._grow()
        return await done

    def close(self) -> None:
        self._jobs.put(None)

    def _deliver(self) -> None:
        self._is_due = False
        while self._finished:
            done, result = self._finished.popleft()
            self._busy -= 1
            if not done.cancelled():
                done.set_result(result)

    def _grow(self) -> None:
        """Double the threads for as long as calls queue. An application that never waits is served by a few."""
        self._is_growing = self._busy > self._started and not (self._started and self._jobs.empty())
        if self._is_growing:
            for _ in range(min(self._started or 1, self._busy - self._started)):
                self._started += 1
                in_thread(self._serve)
            asyncio.get_running_loop().call_later(_GROW_SECONDS, self._grow)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
        self.close()  # for the next thread


class Predictor:
    """Calls a `predict_fn` of any kind, on at most `concurrency` rows at once."""

    def __init__(self, function: Callable[..., Any], run_id: str, concurrency: int) -> None:
        if not callable(function):
            raise ConfigError(f"predict_fn is a {type(function).__name__}. Give the function, without calling it.")
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        self._slots = asyncio.Semaphore(concurrency)
        self.threads = _Threads()
        self._name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self.recorder = Recorder(run_id, self._name)
        self._signature = signature_of(function)

    def wanted(self, inputs: Any) -> dict[str, bool]:
        """The parameters for a conversation that these inputs leave to us, and whether each is required."""
        parameters = self._signature.parameters
        filled = inputs if isinstance(inputs, dict) else list(parameters)[:1]
        names = (name for name in (SESSION_ID, HISTORY) if name in parameters and name not in filled)
        return {name: parameters[name].default is inspect.Parameter.empty for name in names}

    def check(self, all_inputs: Sequence[Any]) -> None:
        """Refuse inputs that the function cannot take, before any call is paid for."""
        signature = self._signature
        fitting = set()
        for number, inputs in enumerate(all_inputs, 1):
            if inputs is None:
                raise ConfigError(f"Row {number} is a trace without recorded inputs, so predict_fn cannot run on it.")
            arguments, options = _arguments(inputs)
            if (shape := (len(arguments), *options)) not in fitting:
                try:
                    signature.bind(*arguments, **options, **self.wanted(inputs))
                except TypeError as error:
                    given = f"the keys {', '.join(map(str, options))}" if options else "no keys"
                    raise ConfigError(
                        f"The inputs of row {number} have {given}, which do not fit {self._name}{signature}: {error}. "
                        "It is called as predict_fn(**inputs), so rename the keys or wrap the function."
                    ) from None
                fitting.add(shape)

    async def predict(self, inputs: Any, conversation: dict[str, Any]) -> Prediction:
        """`conversation` has the arguments that `wanted` names."""
        outputs = error = None
        async with self._slots:
            try:
                with self.recorder.row(inputs) as (span, spans):
                    if (outputs := await self._call(inputs, conversation)) is not None:
                        span.set_outputs(outputs)
            except BaseException as raised:
                task = asyncio.current_task()
                if isinstance(raised, KeyboardInterrupt) or (task and task.cancelling()):
                    raise
                error = f"{type(raised).__name__}: {raised}"
        return Prediction(self.recorder.trace_of(spans, inputs, outputs), outputs, error)

    async def _call(self, inputs: Any, conversation: dict[str, Any]) -> Any:
        arguments, options = _arguments(_copied(inputs))

        def call() -> tuple[Any, BaseException | None]:
            try:
                returned = self._function(*arguments, **options, **conversation)
                return _joined(list(returned)) if inspect.isgenerator(returned) else returned, None
            except BaseException as error:  # as a value, since a future cannot carry StopIteration
                return None, error

        returned, error = call() if self._is_async else await self.threads.run(call)
        if error is not None:
            raise error
        if inspect.isawaitable(returned) or inspect.isasyncgen(returned):
            return await on_shared_loop(partial(_finished, returned))
        return returned


async def _finished(returned: Any) -> Any:
    if inspect.isawaitable(returned):
        returned = await returned
    return _joined([chunk async for chunk in returned]) if inspect.isasyncgen(returned) else returned


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Inputs that are no dict, such as the plain question of many production traces, are the one argument."""
    return ((), inputs) if isinstance(inputs, dict) else ((inputs,), {})


def _copied(value: Any) -> Any:
    """Agents append to the messages that they are given, which must not change the data set."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value


def _joined(chunks: list[Any]) -> Any:
    return "".join(chunks) if all(isinstance(chunk, str) for chunk in chunks) else chunks
