"""One attempt to deliver one request, and the ways in which it fails."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from tracegrade_collector.exporter.destination import Destination
from tracegrade_collector.exporter.replies import fit_for_log

USER_AGENT = "tracegrade"
MAX_REPLY = 4 * 2**20


class ExportError(Exception):
    """Its text is fit for the log. Replies of one kind have one `status`, and `after` is a wait that is asked for."""

    def __init__(self, status: str, after: float | None = None, *, words: str = "") -> None:
        super().__init__(f"{status}: {words}" if words else status)
        self.status, self.after = status, max(after or 0, 0)


class Down(ExportError):
    """The backend takes nothing now. This says nothing about the payload."""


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


Wrap = Callable[[Transport], Transport]


class Connection:
    """Puts a time limit on a transport, and replaces one that has gone silent.

    A firewall or a dead peer can drop a connection without a word, and gRPC would go on using it for ever.
    """

    def __init__(self, destination: Destination | None, wrap: Wrap | None = None) -> None:
        """With no destination it prints. `wrap` goes around either transport."""
        self.destination, self._wrap = destination, wrap
        self._requests: dict[Transport, int] = {}  # in flight, on each that is open
        self._connect()

    def _connect(self) -> None:
        if self.destination is None:
            from tracegrade_collector.exporter.console import ConsoleTransport

            self._current: Transport = ConsoleTransport()
        elif self.destination.protocol == "grpc":
            from tracegrade_collector.exporter.grpc import GrpcTransport

            self._current = GrpcTransport(self.destination)
        else:
            from tracegrade_collector.exporter.http import HttpTransport

            self._current = HttpTransport(self.destination)
        if self._wrap:
            self._current = self._wrap(self._current)
        self._requests[self._current] = 0

    async def send(self, payload: bytes, seconds: float | None) -> tuple[int, str]:
        transport = self._current
        self._requests[transport] += 1
        try:
            async with asyncio.timeout(seconds):
                return await transport.send(payload)
        except TimeoutError:
            if transport is self._current:
                self._connect()
            raise TimedOut("no reply in time", words=f"{seconds:.3g} s") from None
        finally:
            self._requests[transport] -= 1
            if transport is not self._current and not self._requests[transport]:
                del self._requests[transport]
                await transport.close()

    async def aclose(self) -> None:
        for transport in list(self._requests):
            await transport.close()


def partial_success(response: Any, destination: Destination, payload: bytes) -> tuple[int, str]:
    partial = response.partial_success
    rejected = getattr(partial, partial.DESCRIPTOR.fields_by_number[1].name)
    return rejected, fit_for_log(partial.error_message, destination, payload)
