"""One attempt to deliver one request, and the ways in which it fails."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

from tracegrade_collector.exporter.destination import Destination
from tracegrade_collector.exporter.replies import fit_for_log

USER_AGENT = "tracegrade"
MAX_REPLY = 4 * 2**20


class ExportError(Exception):
    """Its text is fit for the log."""


class Down(ExportError):
    """The backend takes nothing now. This says nothing about the payload. `after` is the wait that it asks for."""

    def __init__(self, cause: str, after: float | None = None) -> None:
        super().__init__(cause)
        self.after = after if after and after > 0 else None


class Throttled(Down):
    """The backend limits our rate."""


class Exhausted(Throttled):
    """A limit on rate or on size: gRPC has one status for both, and the backend did not say which."""


class Misconfigured(Down):
    """Refused for our credentials or path."""


class Denied(Misconfigured):
    """Refused for our credentials."""


class NotServed(Misconfigured):
    """The backend does not take this signal here."""


class Fault(ExportError):
    """About the backend or about the payload. Whether other payloads get through tells which."""


class Unavailable(Fault):
    """The backend says that it is down or busy, which is nearly always true."""


class TimedOut(Fault):
    """We gave up waiting, or a gateway did."""


class Refused(ExportError):
    """The backend will never take this payload."""


class TooLarge(Refused):
    """Nor any other of this size."""


class Transport(Protocol):
    """A protocol by which requests reach a backend."""

    async def send(self, payload: bytes) -> tuple[int, str]:
        """How many items the backend rejected from an accepted request, and its message. Raises `ExportError`.

        It has no time limit: the caller cancels it.
        """

    async def close(self) -> None: ...


class Connection:
    """Puts a time limit on a transport, and replaces one that has gone silent.

    A firewall or a dead peer can drop a connection without a word, and gRPC would go on using it for ever.
    """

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


def connect(destination: Destination) -> Transport:
    if destination.protocol == "grpc":
        from tracegrade_collector.exporter.grpc import GrpcTransport

        return GrpcTransport(destination)
    from tracegrade_collector.exporter.http import HttpTransport

    return HttpTransport(destination)


def partial_success(response: Any, destination: Destination, payload: bytes) -> tuple[int, str]:
    partial = response.partial_success
    rejected = getattr(partial, partial.DESCRIPTOR.fields_by_number[1].name)
    return rejected, fit_for_log(partial.error_message, destination, payload)
