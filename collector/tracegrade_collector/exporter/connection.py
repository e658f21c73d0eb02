"""Puts a time limit on a transport, and replaces one that has gone silent."""

import asyncio
from collections import Counter
from collections.abc import Callable

from tracegrade_collector.exporter.transport import TimedOut, Transport


class Connection:
    """A firewall or a dead peer can drop a connection without a word, and gRPC would go on using it for ever."""

    def __init__(self, connect: Callable[[], Transport]) -> None:
        self._connect = connect
        self._current = connect()
        self._requests: Counter[Transport] = Counter({self._current: 0})  # in flight, on each that is open

    async def send(self, payload: bytes, seconds: float | None) -> tuple[int, str]:
        transport = self._current
        self._requests[transport] += 1
        try:
            async with asyncio.timeout(seconds):
                return await transport.send(payload)
        except TimeoutError:
            if transport is self._current:
                self._current = self._connect()
                self._requests[self._current] = 0
            raise TimedOut(f"no reply in time: {seconds:.3g} s") from None
        finally:
            self._requests[transport] -= 1
            if transport is not self._current and not self._requests[transport]:
                del self._requests[transport]
                await transport.close()

    async def close(self) -> None:
        for transport in list(self._requests):
            await transport.close()
