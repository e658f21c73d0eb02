"""OTLP/gRPC. The handlers take and give raw bytes."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
import psutil
from google.rpc import error_details_pb2, status_pb2

from tracegrade.errors import ConfigError
from tracegrade.otlp.signals import Signal
from tracegrade_collector.receiver.bodies import GZIP, UPLOAD_SECONDS, ZLIB, Body, too_slow
from tracegrade_collector.receiver.intake import Intake
from tracegrade_collector.receiver.listeners import bind, connection_cap
from tracegrade_collector.receiver.refusals import RETRY_SECONDS, Refusal, Status
from tracegrade_collector.settings import Address, Settings
from tracegrade_collector.system.tuning import release_memory

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_AMPLE_CONNECTIONS = 4096
# gRPC does not say whether a message is compressed. Its first byte does: no request starts with either of these.
_CONTAINERS = {b"\x1f": GZIP, b"\x78": ZLIB}
_WATCH_SECONDS = 0.02
# So many reads go on when the rest are given up, unless they are old enough to be the cause.
_SPARED, _SPARED_SECONDS = 2, 5
_Task = asyncio.Task[Any]


class GrpcReceiver:
    """Serves `Export` for each signal."""

    def __init__(self, settings: Settings, intake: Intake) -> None:
        self._intake = intake
        self._reads = _Reads(2 * intake.room.size)
        # At the cap gRPC refuses new connections, and cannot be told to close another. A low cap needs short timeouts.
        cap = connection_cap(thirds=2)  # a gRPC sender keeps its connection, while HTTP ones can take turns
        handshake_seconds, idle_seconds = (3, 10) if cap < _AMPLE_CONNECTIONS else (10, 300)
        options = {
            "grpc.max_receive_message_length": intake.room.max_request,
            "grpc.per_message_decompression": 0,  # it would inflate a message whole, before its size can be counted
            "grpc.max_allowed_incoming_connections": cap,
            "grpc.server_handshake_timeout_ms": handshake_seconds * 1000,
            "grpc.max_connection_idle_ms": idle_seconds * 1000,
            "grpc.so_reuseport": 0,
            "grpc.max_concurrent_streams": 256,
            "grpc.http2.min_ping_interval_without_data_ms": 5000,
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.enable_channelz": 0,
            # A fixed window. One that grows lets a call upload its whole message before its token is checked.
            "grpc.http2.bdp_probe": 0,
            "grpc.http2.lookahead_bytes": 2**20,
            "grpc.http2.max_frame_size": 2**20,
            # Otherwise a connection keeps, for as long as it is open, a buffer as large as its largest burst.
            "grpc.experimental.tcp_max_read_buffer_size": 2**18,
        }
        self._server = grpc.aio.server(options=list(options.items()))
        for signal in Signal:
            # As a stream, the message is read only when we ask, after the token is checked.
            handler: Any = grpc.stream_unary_rpc_method_handler(partial(self._export, signal))
            service = grpc.method_handlers_generic_handler(signal.grpc_service, {"Export": handler})
            self._server.add_generic_rpc_handlers([service])
        self._listen(settings)

    def _listen(self, settings: Settings) -> None:
        # gRPC does not say why it cannot bind, so try first.
        probes = bind(settings.grpc_address, "TRACEGRADE_GRPC_ADDRESS")
        addresses = [str(Address(*probe.getsockname()[:2])) for probe in probes]
        for probe in probes:
            probe.close()
        try:
            for address in addresses:
                if settings.tls_certificate and settings.tls_key:
                    pair = settings.tls_key.read_bytes(), settings.tls_certificate.read_bytes()
                    authority = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
                    credentials = grpc.ssl_server_credentials([pair], authority, authority is not None)
                    self._server.add_secure_port(address, credentials)
                else:
                    self._server.add_insecure_port(address)
        except RuntimeError:
            raise ConfigError(f"Cannot listen on {settings.grpc_address}. Change TRACEGRADE_GRPC_ADDRESS.") from None

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)

    async def _export(self, signal: Signal, _: object, context: Any) -> bytes:
        intake = self._intake
        try:
            if intake.needs_token:
                intake.authorize(dict(context.invocation_metadata()).get("authorization"))
            message = await self._reads.read(context)
            with Body(intake.room, container=_CONTAINERS.get(message[:1])) as body:
                body.add(message)
                reply = await intake.accept(signal, body.whole())
        except Refusal as refusal:
            return self._refuse(refusal, context)
        return reply.SerializeToString() if reply else b""

    def _refuse(self, refusal: Refusal, context: Any) -> bytes:
        self._intake.note(refusal)
        status = status_pb2.Status(code=refusal.status.grpc, message=str(refusal))
        if refusal.status is Status.UNAVAILABLE:
            status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": RETRY_SECONDS}))
        # Not `abort`: its exception would keep the request alive until the next garbage collection.
        context.set_code(_CODES[status.code])
        context.set_details(status.message)
        context.set_trailing_metadata((("grpc-status-details-bin", status.SerializeToString()),))
        return b""


@dataclass(slots=True)
class _Seen:
    since: float
    least_memory: int  # of the process, since then


class _Reads:
    """The messages that are on their way in, all at once and in bounded memory.

    gRPC says nothing of a message's size or progress until it is whole, and taking turns would make every sender wait
    for the slow ones. So the process's own size is watched instead. When it has grown too much while messages were
    arriving, most of them are given up, and their senders are told to try again.
    """

    def __init__(self, room: float) -> None:
        self._room = room
        # Both have the oldest first. A read is usually over before the next look, and then costs only an entry here.
        self._reading: dict[_Task, None] = {}
        self._seen: dict[_Task, _Seen] = {}
        self._loop, self._process = asyncio.get_running_loop(), psutil.Process()
        self._next_look: asyncio.TimerHandle | None = None

    async def read(self, context: Any) -> bytes:
        if self._next_look is None:
            self._next_look = self._loop.call_later(_WATCH_SECONDS, self._watch)
        task: Any = asyncio.current_task(self._loop)
        self._reading[task] = None
        try:
            message = await context.read()
        except asyncio.CancelledError:  # as `asyncio.timeout` does it, which is too slow for every small call
            if task in self._reading or task.uncancel():
                raise
            raise too_slow() from None
        finally:
            self._reading.pop(task, None)
        if not isinstance(message, bytes):
            raise Refusal(Status.BAD_REQUEST, "the call carried no message")
        return message

    def _watch(self) -> None:
        self._next_look = None
        now, memory = self._loop.time(), self._process.memory_info().rss if self._reading else 0
        lasting = {task: seen for task, seen in self._seen.items() if task in self._reading}
        for seen in lasting.values():
            seen.least_memory = min(seen.least_memory, memory)
        if any(memory - seen.least_memory > self._room for seen in lasting.values()):
            spared = [task for task, seen in lasting.items() if now - seen.since < _SPARED_SECONDS][:_SPARED]
        else:
            spared = [task for task, seen in lasting.items() if now - seen.since < UPLOAD_SECONDS]
        if given_up := lasting.keys() - spared:
            for task in given_up:
                del self._reading[task]
                task.cancel()
            self._loop.call_later(_WATCH_SECONDS, release_memory)
        self._seen = {task: lasting.get(task) or _Seen(now, memory) for task in self._reading}
        if self._reading:
            self._next_look = self._loop.call_later(_WATCH_SECONDS, self._watch)
