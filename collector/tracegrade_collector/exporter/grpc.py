"""Export over OTLP/gRPC."""

import contextlib
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from tracegrade_collector.exporter import transport
from tracegrade_collector.exporter.destination import Destination

_RETRYABLE = ("CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS")


class GrpcTransport:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        options = {
            "grpc.primary_user_agent": transport.USER_AGENT,
            "grpc.max_receive_message_length": transport.MAX_REPLY,
            "grpc.initial_reconnect_backoff_ms": 200,
            "grpc.max_reconnect_backoff_ms": 2000,
            "grpc.enable_retries": 0,
            "grpc.enable_channelz": 0,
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
            reply = await self._export(payload, timeout=self._destination.timeout, metadata=self._metadata)
        except grpc.aio.AioRpcError as error:
            raise self._classified(error) from None
        with contextlib.suppress(DecodeError):
            if reply:
                return transport.partial_success(self._destination.signal.response.FromString(reply), self._destination)
        return 0, ""

    def _classified(self, error: grpc.aio.AioRpcError) -> transport.ExportError:
        code, delay = error.code().name, _retry_delay(error)
        cause = f"gRPC {code}: {self._destination.scrub(error.details() or '')}"
        if code in _RETRYABLE or (code == "RESOURCE_EXHAUSTED" and delay is not None):
            return transport.TryAgain(cause, delay)
        if code in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"):
            return transport.Refused(cause)
        return (transport.NotServed if code in ("UNIMPLEMENTED", "NOT_FOUND") else transport.Misconfigured)(cause)

    async def close(self) -> None:
        await self._channel.close()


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
