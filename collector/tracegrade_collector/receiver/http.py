"""OTLP/HTTP, as protobuf or JSON, with the health probes and `/metrics`."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf.message import Message
from google.rpc import status_pb2
from isal import isal_zlib

from tracegrade.otlp import json_codec
from tracegrade.otlp.signals import Signal
from tracegrade_collector.metrics import Metrics
from tracegrade_collector.receiver.intake import RETRY_SECONDS, Intake, Refusal, Status
from tracegrade_collector.receiver.listeners import bind, tls_context
from tracegrade_collector.settings import MIB, Settings

PROTOBUF, JSON = "application/x-protobuf", "application/json"
_SIGNALS = {signal.value: signal for signal in Signal}
_BODY_SECONDS = 60
_InflateError: Any = isal_zlib.error  # its stub declares an instance
_GZIP_OR_ZLIB = {"gzip": 31, "x-gzip": 31, "deflate": 15}


class HttpReceiver:
    def __init__(self, settings: Settings, intake: Intake, metrics: Metrics) -> None:
        self._intake, self._metrics = intake, metrics
        self._origins = {origin.rstrip("/").lower() for origin in settings.allowed_origins}
        self._needs_certificate = settings.tls_client_ca is not None
        self._tls = tls_context(settings)
        self._sockets = bind(settings.http_address, "TRACEGRADE_HTTP_ADDRESS")
        server = web.Server(self._handle, access_log=None, auto_decompress=False, read_bufsize=MIB)
        self._runner = web.ServerRunner(server, shutdown_timeout=1)

    async def start(self) -> None:
        await self._runner.setup()
        for opened in self._sockets:
            await web.SockSite(self._runner, opened, ssl_context=self._tls, backlog=1024).start()

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        origin = request.headers.get("Origin")
        allowed = origin is None or "*" in self._origins or origin.lower() in self._origins
        try:
            if not allowed:
                raise Refusal(Status.ORIGIN_NOT_ALLOWED, "a web page's origin must be in TRACEGRADE_ALLOWED_ORIGINS")
            response = await self._route(request)
        except Refusal as refusal:
            self._intake.note(refusal)
            response = _refused(request, refusal)
        if origin and allowed:
            response.headers.update(
                {
                    "Access-Control-Allow-Origin": origin,
                    "Access-Control-Allow-Credentials": "true",
                    "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
                    "Access-Control-Expose-Headers": "Retry-After",
                    "Vary": "Origin",
                }
            )
        return response

    async def _route(self, request: web.BaseRequest) -> web.Response:
        path = request.path
        if path == "/healthz":
            return web.Response(text="ok\n")
        if path == "/readyz":
            blocker = self._intake.why_not_ready()
            return web.Response(status=503 if blocker else 200, text=f"{blocker or 'ok'}\n")
        if request.method == "OPTIONS" and "Origin" in request.headers:
            return web.Response(status=204)
        if self._needs_certificate and not request.get_extra_info("peercert"):
            raise Refusal(Status.UNAUTHENTICATED, "present a client certificate signed by TRACEGRADE_TLS_CLIENT_CA")
        self._intake.authorize(request.headers.get("Authorization"))
        if path == "/metrics":
            page, content_type = self._metrics.render(request.headers.get("Accept", ""))
            return web.Response(body=page, headers={"Content-Type": content_type})
        # Some SDKs post under a prefix of their own.
        _, found, name = path.rstrip("/").rpartition("/v1/")
        if not found or name not in _SIGNALS:
            raise Refusal(Status.NOT_FOUND, "post to /v1/traces, /v1/logs or /v1/metrics")
        if request.method != "POST":
            raise Refusal(Status.WRONG_METHOD, "use POST")
        if _type_of(request) not in (PROTOBUF, JSON):
            raise Refusal(Status.UNSUPPORTED_TYPE, f"the Content-Type must be {PROTOBUF} or {JSON}")
        return _reply(request, await self._export(_SIGNALS[name], request))

    async def _export(self, signal: Signal, request: web.BaseRequest) -> Message | None:
        intake = self._intake
        intake.check_size(request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks, size = [], 0
        try:
            try:
                async with asyncio.timeout(_BODY_SECONDS):
                    async for chunk in self._decoded(request):
                        chunks.append(chunk)
                        size += len(chunk)
                        intake.reserve(len(chunk))
                        intake.check_size(size)
            except (HttpProcessingError, web.RequestPayloadError, _InflateError, EOFError) as error:
                raise Refusal(
                    Status.BAD_REQUEST, f"the body does not fit its encoding ({type(error).__name__})"
                ) from None
            except OSError:
                raise Refusal(Status.UNAVAILABLE, "the body did not arrive in time") from None
            body = b"".join(chunks)
            chunks.clear()
            return await intake.accept(signal, body, is_json=_type_of(request) == JSON) if body else None
        finally:
            intake.release(size)

    async def _decoded(self, request: web.BaseRequest) -> AsyncIterator[bytes]:
        """The body in pieces, so that one that inflates past the limit is refused at the limit."""
        encoding = request.headers.get("Content-Encoding", "").strip().lower()
        if encoding in ("", "identity", "none"):
            while chunk := await request.content.readany():
                yield chunk
            return
        if encoding not in _GZIP_OR_ZLIB:
            raise Refusal(Status.UNSUPPORTED_TYPE, "the Content-Encoding must be gzip, or none")
        inflater = None
        while chunk := await request.content.readany():
            self._intake.check_size(request.content.total_bytes)
            while chunk or (inflater and not inflater.eof):
                if inflater is None or inflater.eof:
                    inflater = isal_zlib.decompressobj(_GZIP_OR_ZLIB[encoding])
                piece = inflater.decompress(chunk, MIB)
                chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                if piece:
                    yield piece
                elif not chunk:
                    break
        if inflater and not inflater.eof:
            raise EOFError


def _type_of(request: web.BaseRequest) -> str:
    return request.headers.get("Content-Type", "").partition(";")[0].strip().lower()


def _reply(request: web.BaseRequest, message: Message | None, status: int = 200) -> web.Response:
    if _type_of(request) == PROTOBUF:
        return web.Response(status=status, body=message.SerializeToString() if message else b"", content_type=PROTOBUF)
    body = msgspec.json.encode(json_codec.to_document(message)) if message else b"{}"
    return web.Response(status=status, body=body, content_type=JSON)


def _refused(request: web.BaseRequest, refusal: Refusal) -> web.Response:
    response = _reply(request, status_pb2.Status(code=refusal.status.grpc, message=str(refusal)), refusal.status.http)
    if refusal.status is Status.UNAVAILABLE:
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    elif refusal.status is Status.UNAUTHENTICATED:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif refusal.status is Status.WRONG_METHOD:
        response.headers["Allow"] = "POST"
    return response
