"""OTLP/HTTP, as protobuf or JSON, with feedback, the health probes and `/metrics`."""

import asyncio
from collections.abc import Callable
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf.message import Message
from google.rpc import status_pb2

from tracegrade.otlp import json_codec
from tracegrade.otlp.signals import Signal
from tracegrade_collector.receiver.bodies import GZIP, UPLOAD_SECONDS, ZLIB, Body, Room, badly_encoded, too_slow
from tracegrade_collector.receiver.connections import Connections
from tracegrade_collector.receiver.feedback import FeedbackRoom, feedback_in_json
from tracegrade_collector.receiver.intake import Intake
from tracegrade_collector.receiver.listeners import bind, connection_cap, tls_context
from tracegrade_collector.receiver.refusals import RETRY_SECONDS, Refusal, Status
from tracegrade_collector.settings import Settings
from tracegrade_collector.telemetry.metrics import Metrics

PROTOBUF, JSON = "application/x-protobuf", "application/json"
_SIGNALS = {signal.value: signal for signal in Signal}
_CONTAINERS = {"": None, "identity": None, "none": None, "gzip": GZIP, "x-gzip": GZIP, "deflate": ZLIB}


class HttpReceiver:
    """Routes each HTTP request, and answers it in its own content type."""

    def __init__(
        self, settings: Settings, intake: Intake, metrics: Metrics, readiness: Callable[[], tuple[bool, str]]
    ) -> None:
        self._intake, self._metrics, self._readiness = intake, metrics, readiness
        self._origins = {origin.rstrip("/").lower() for origin in settings.allowed_origins}
        self._feedback_room = FeedbackRoom()
        self._needs_certificate = settings.tls_client_ca is not None
        self._connections = Connections(self._handle, tls_context(settings), connection_cap(thirds=1))
        self._sockets = bind(settings.http_address, "TRACEGRADE_HTTP_ADDRESS")

    async def start(self) -> None:
        for opened in self._sockets:
            self._connections.listen(opened)

    async def stop(self) -> None:
        await self._connections.close(grace=1)

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        self._connections.heard(request)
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
            ready, text = self._readiness()
            return web.Response(status=200 if ready else 503, text=f"{text}\n")
        if request.method == "OPTIONS" and "Origin" in request.headers:
            return web.Response(status=204)
        if self._needs_certificate and not request.get_extra_info("peercert"):
            raise Refusal(Status.UNAUTHENTICATED, "present a client certificate signed by TRACEGRADE_TLS_CLIENT_CA")
        # Some SDKs post under a prefix of their own.
        _, found, name = path.rstrip("/").rpartition("/v1/")
        if found and name == "feedback":
            return await self._take_feedback(request)
        self._intake.authorize(request.headers.get("Authorization"))
        if path == "/metrics":
            page, content_type = self._metrics.render(request.headers.get("Accept", ""))
            return web.Response(body=page, headers={"Content-Type": content_type})
        if not found or name not in _SIGNALS:
            raise Refusal(Status.NOT_FOUND, "post to /v1/traces, /v1/logs, /v1/metrics or /v1/feedback")
        if request.method != "POST":
            raise Refusal(Status.WRONG_METHOD, "use POST")
        if (content_type := _type_of(request)) not in (PROTOBUF, JSON):
            raise Refusal(Status.UNSUPPORTED_TYPE, f"the Content-Type must be {PROTOBUF} or {JSON}")
        with Body(self._intake.room, request.content_length or 0, _container_of(request)) as body:
            await self._receive(request, body, self._intake.room)
            payload, is_json = body.whole(), content_type == JSON
            reply = await self._intake.accept(_SIGNALS[name], payload, is_json=is_json) if payload else None
        return _response(content_type, reply)

    async def _take_feedback(self, request: web.BaseRequest) -> web.Response:
        """Of any content type, since a browser's `sendBeacon` and a plain `curl -d` each name their own."""
        self._intake.authorize_feedback(request.headers.get("Authorization"))
        if request.method != "POST":
            raise Refusal(Status.WRONG_METHOD, "use POST")
        with Body(self._feedback_room, request.content_length or 0, _container_of(request)) as body:
            await self._receive(request, body, self._feedback_room)
            await self._intake.accept(Signal.TRACES, feedback_in_json(body.whole()))
        return _response(JSON, None)

    async def _receive(self, request: web.BaseRequest, body: Body, room: Room) -> None:
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            if request.content.is_eof():  # as small bodies do, it came with its headers
                body.add(request.content.read_nowait())
                return
            async with asyncio.timeout(UPLOAD_SECONDS) as deadline:
                body.arrives_slowly(partial(_expire, deadline))
                while chunk := await request.content.readany():
                    self._connections.heard(request)
                    room.check_size(request.content.total_bytes)
                    body.add(chunk)
        except (HttpProcessingError, web.RequestPayloadError) as error:
            raise badly_encoded(type(error).__name__) from None
        except OSError:
            raise too_slow() from None


def _expire(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)


def _container_of(request: web.BaseRequest) -> int | None:
    encoding = request.headers.get("Content-Encoding", "").strip().lower()
    if encoding not in _CONTAINERS:
        raise Refusal(Status.UNSUPPORTED_TYPE, "the Content-Encoding must be gzip, or none")
    return _CONTAINERS[encoding]


def _type_of(request: web.BaseRequest) -> str:
    return request.headers.get("Content-Type", "").partition(";")[0].strip().lower()


def _response(content_type: str, message: Message | None, status: int = 200) -> web.Response:
    if content_type == PROTOBUF:
        return web.Response(status=status, body=message.SerializeToString() if message else b"", content_type=PROTOBUF)
    body = msgspec.json.encode(json_codec.to_document(message)) if message else b"{}"
    return web.Response(status=status, body=body, content_type=JSON)


def _refused(request: web.BaseRequest, refusal: Refusal) -> web.Response:
    status = status_pb2.Status(code=refusal.status.grpc, message=str(refusal))
    response = _response(_type_of(request), status, refusal.status.http)
    if refusal.status is Status.UNAVAILABLE:
        response.headers["Retry-After"] = str(RETRY_SECONDS)
    elif refusal.status is Status.UNAUTHENTICATED:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif refusal.status is Status.WRONG_METHOD:
        response.headers["Allow"] = "POST"
    return response
