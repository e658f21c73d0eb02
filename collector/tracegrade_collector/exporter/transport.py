"""One attempt to deliver one request, and the ways in which it fails."""

from typing import Any, Protocol

from tracegrade_collector.exporter.destination import Destination

USER_AGENT = "tracegrade"
MAX_REPLY = 4 * 2**20


class ExportError(Exception):
    pass


class TryAgain(ExportError):
    """The backend is down or busy."""

    def __init__(self, cause: str, after: float | None = None) -> None:
        super().__init__(cause)
        self.after = after


class Misconfigured(TryAgain):
    """Refused for our credentials or path, or for a fault of the backend. This says nothing about the payload."""


class NotServed(Misconfigured):
    """The backend does not take this signal here."""


class Refused(ExportError):
    """The backend will never take this payload."""


class Transport(Protocol):
    async def send(self, payload: bytes) -> tuple[int, str]:
        """How many items the backend rejected from an accepted request, and its message. Raises `ExportError`."""

    async def close(self) -> None: ...


def connect(destination: Destination) -> Transport:
    if destination.protocol == "grpc":
        from tracegrade_collector.exporter.grpc import GrpcTransport

        return GrpcTransport(destination)
    from tracegrade_collector.exporter.http import HttpTransport

    return HttpTransport(destination)


def partial_success(response: Any, destination: Destination) -> tuple[int, str]:
    partial = response.partial_success
    return getattr(partial, partial.DESCRIPTOR.fields_by_number[1].name), destination.scrub(partial.error_message)
