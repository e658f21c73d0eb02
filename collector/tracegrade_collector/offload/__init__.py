"""Runs a transform so that it never keeps the event loop, or an ordinary request, waiting.

A small payload is tried on the loop, and a larger one in a helper process, each for about as long as a payload of its
size should take. One that overruns starts again in another helper, where it delays only its like. Very large payloads
have a helper of their own. Helpers start when they are needed, and end when they have been idle for a while.
"""

import asyncio
import contextlib
import pickle
import subprocess
import time
from collections.abc import Callable
from functools import partial

from tracegrade.otlp.signals import Signal
from tracegrade_collector.system.children import HEADER, read_message, start_child
from tracegrade_collector.system.cpu_limit import Overrun, within
from tracegrade_collector.telemetry.logs import warn_rarely

Transform = Callable[[Signal, bytes], bytes]

_LOOP_BYTES, _VERY_LARGE_BYTES = 128 * 2**10, 8 * 2**20
_UNTIMED_BYTES = 2 * 2**10  # our own code is never slow on so little, and a timer would cost more than the work
# CPU seconds: for any payload, and for each of its bytes.
_ON_LOOP, _IN_HELPER = (0.005, 200e-9), (0.05, 500e-9)
# After an overrun, only tiny payloads are tried on the loop, for so many times as long as the overrun took.
_WARY_BYTES, _WARY_TIMES = 2**10, 20
_IDLE_SECONDS = 60
_RETRY_SECONDS = 1


class Offloaded:
    """An awaitable `transform`, which must be a pure function that can be pickled.

    One that runs users' patterns could take any time, so it comes with a `rationed` form that limits itself.
    """

    def __init__(self, transform: Transform, rationed: Transform | None = None) -> None:
        self._transform, self._last_resort = transform, rationed or transform
        self._untimed_bytes = 0 if rationed else _UNTIMED_BYTES
        self._wary_until = 0.0
        self._ordinary, self._slow, self._large = _Helper(), _Helper(), _Helper()

    async def __call__(self, signal: Signal, payload: bytes) -> bytes:
        size = len(payload)
        if size <= self._untimed_bytes:
            return self._transform(signal, payload)
        started = time.monotonic()
        if size <= (_LOOP_BYTES if started > self._wary_until else _WARY_BYTES):
            try:
                return within(_seconds(_ON_LOOP, size), partial(self._transform, signal, payload))
            except Overrun:
                self._wary_until = started + _WARY_TIMES * (time.monotonic() - started)
        if size <= _VERY_LARGE_BYTES:
            with contextlib.suppress(Overrun, OSError, EOFError):
                return await self._ordinary.run(self._transform, signal, payload, _seconds(_IN_HELPER, size))
        helper = self._slow if size <= _VERY_LARGE_BYTES else self._large
        while True:
            try:
                return await helper.run(self._last_resort, signal, payload, None)
            except (OSError, EOFError) as error:
                warn_rarely("helper", "The process that redacts or strips failed, and is started again: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)


def _seconds(allowance: tuple[float, float], size: int) -> float:
    return allowance[0] + allowance[1] * size


class _Helper:
    """A process that takes one job at a time."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._retirement: asyncio.TimerHandle | None = None

    async def run(self, transform: Transform, signal: Signal, payload: bytes, seconds: float | None) -> bytes:
        """Raises `OSError` or `EOFError` if the process fails, `Overrun`, or what the transform raised."""
        async with self._turn:
            if self._retirement:
                self._retirement.cancel()
            try:
                if self._process is None:
                    process, connection = start_child(__name__)
                    self._reader, self._writer = await asyncio.open_connection(sock=connection, limit=2**20)
                    self._process = process
                job = pickle.dumps((transform, signal, seconds))
                self._writer.writelines([HEADER.pack(len(job)), job, HEADER.pack(len(payload)), payload])
                changed, error, warnings = pickle.loads(await read_message(self._reader))
            except BaseException:  # a cancelled job too: nobody waits for it, and the next must not get its answer
                self._stop()
                raise
            self._retirement = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._stop)
        for warning in warnings:
            warn_rarely(warning, "%s", warning)
        if error:
            raise error
        return payload if changed is None else bytes(changed)

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._writer.close()
            self._process = None
