"""Export over OTLP/gRPC."""

import contextlib
import re
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from tracegrade_collector.exporter import transport
from tracegrade_collector.exporter.destination import Destination
from tracegrade_collector.exporter.replies import fit_for_log

_KINDS: dict[str, type[transport.ExportError]] = {
    "INVALID_ARGUMENT": transport.Refused,
    "UNAUTHENTICATED": transport.Denied,
    "PERMISSION_DENIED": transport.Denied,
    "UNIMPLEMENTED": transport.NotServed,
    "NOT_FOUND": transport.NotServed,
    "UNAVAILABLE": transport.Unavailable,
    "DEADLINE_EXCEEDED": transport.TimedOut,
}
_ABOUT_SIZE = re.compile(r"larger than max|exceeds maximum size|too[ _](large|big)", re.IGNORECASE)
_ABOUT_RATE = re.compile(r"(?<![a-z])rate|quota|throttl|too many|slow down|memory|overload|live.traces", re.IGNORECASE)
# The client library reports both of these as UNAVAILABLE.
_NOT_CONNECTED = re.compile(r"failed to connect to all|DNS resolution|errors resolving", re.IGNORECASE)
_CUT_OFF = re.compile(r"reset|socket closed|stream removed|broken pipe|end of TCP|\bEOF\b", re.IGNORECASE)


class GrpcTransport:
    """A `Transport` on one gRPC channel."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        options = {
            "grpc.primary_user_agent": transport.USER_AGENT,
            "grpc.max_receive_message_length": transport.MAX_REPLY,
            "grpc.initial_reconnect_backoff_ms": 200,
            "grpc.max_reconnect_backoff_ms": 2000,
            "grpc.enable_retries": 0,
            "grpc.enable_channelz": 0,
            # Otherwise channels share connections, and a new one would get the silent connection of the last.
            "grpc.use_local_subchannel_pool": 1,
        }
        target = str(destination.address)
        compression = grpc.Compression.Gzip if destination.gzip else None
        if destination.secure:
            destination.tls_context()  # for its clear error about a bad file
            files = destination.certificate, destination.client_key, destination.client_certificate
            credentials = grpc.ssl_channel_credentials(*(file.read_bytes() if file else None for file in files))
            self._channel = grpc.aio.secure_channel(target, credentials, list(options.items()), compression)
        else:
            self._channel = grpc.aio.insecure_channel(target, list(options.items()), compression)
        self._export: Any = self._channel.unary_unary(f"/{destination.signal.grpc_service}/Export")
        self._metadata = tuple(destination.headers.items())

    async def send(self, payload: bytes) -> tuple[int, str]:
        try:
            reply = await self._export(payload, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            code, details, delay = error.code().name, error.details() or "", _retry_delay(error)
            words = fit_for_log(details, self._destination, payload)
            raise _kind_of(code, details, delay)(f"gRPC {code}", delay, words=words) from None
        with contextlib.suppress(DecodeError):
            if reply:
                response = self._destination.signal.response.FromString(reply)
                return transport.partial_success(response, self._destination, payload)
        return 0, ""

    async def close(self) -> None:
        await self._channel.close()


def _kind_of(code: str, details: str, delay: float | None) -> type[transport.ExportError]:
    if code == "RESOURCE_EXHAUSTED":
        # OTLP calls this final unless it names a delay, but Tempo's rate limit names none.
        if delay is None and _ABOUT_SIZE.search(details):
            return transport.TooLarge
        return transport.Throttled if delay is not None or _ABOUT_RATE.search(details) else transport.Exhausted
    kind = _KINDS.get(code, transport.Fault)
    if issubclass(kind, transport.Fault) and (delay or _NOT_CONNECTED.search(details)):
        return transport.Down
    return transport.Fault if code == "UNAVAILABLE" and _CUT_OFF.search(details) else kind


def _retry_delay(error: grpc.aio.AioRpcError) -> float | None:
    trailers: Any = error.trailing_metadata()
    with contextlib.suppress(DecodeError):
        for detail in status_pb2.Status.FromString(
            (trailers and trailers.get("grpc-status-details-bin")) or b""
        ).details:
            info = error_details_pb2.RetryInfo()
            if detail.Unpack(info):
                return float(info.retry_delay.ToNanoseconds() / 1e9)
    return None
