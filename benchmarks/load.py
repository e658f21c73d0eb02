"""The two ends of a run: senders that retry on push-back, and a sink that notes what arrives."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import grpc

from benchmarks.traffic import Request, Traffic
from tests.support.servers import free_port
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.views_pb2 import SpanIds

_RETRIED = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED
_PAUSE, _ATTEMPTS = 0.1, 600


class Failed(Exception):
    """The run does not count, and this is why."""


@dataclass
class Sent:
    spans: int = 0
    retries: int = 0
    at: dict[bytes, float] = field(default_factory=dict)  # when each stamp was first offered


class Sink:
    """OTLP/gRPC with no compression, for every collector. It reads only ids while a run lasts."""

    def __init__(self, keep_bodies: bool) -> None:
        self.port = free_port()
        self.span_ids: list[bytes] = []
        self.bodies: list[tuple[float, bytes]] = []
        self.last_arrival = 0.0
        self._keep_bodies = keep_bodies

    async def __aenter__(self) -> "Sink":
        self._server = grpc.aio.server(options=[("grpc.max_receive_message_length", 2**30)])
        export = {"Export": grpc.unary_unary_rpc_method_handler(self._export)}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(Signal.TRACES.grpc_service, export)]
        )
        self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        await self._server.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._server.stop(None)

    async def _export(self, body: bytes, _: object) -> bytes:
        self.last_arrival = time.monotonic()
        self.span_ids += SpanIds.FromString(body).resources.scopes.spans.span_id[:]
        if self._keep_bodies:
            self.bodies.append((self.last_arrival, body))
        return b""

    async def wait_for(self, spans: int, patience: float = 20) -> None:
        since = time.monotonic()
        while len(self.span_ids) < spans:
            if time.monotonic() - max(since, self.last_arrival) > patience:
                raise Failed(f"{spans - len(self.span_ids):,} of {spans:,} spans never arrived")
            await asyncio.sleep(0.01)

    def clear(self) -> None:
        self.span_ids, self.bodies = [], []


Post = Callable[[bytes], Awaitable[bool]]  # whether the request was taken


@contextlib.asynccontextmanager
async def connect(traffic: Traffic, port: int, headers: dict[str, str]) -> AsyncIterator[Post]:
    async def call(body: bytes) -> bool:
        try:
            await export(body, timeout=120)
        except grpc.aio.AioRpcError as error:
            if error.code() not in _RETRIED:
                raise Failed(f"gRPC {error.code().name}: {error.details()}") from None
            return False
        return True

    async def post(body: bytes) -> bool:
        try:
            async with session.post(f"http://127.0.0.1:{port}/v1/traces", data=body) as reply:
                text = await reply.read()
        except aiohttp.ClientConnectionError:
            return False
        if reply.status not in (200, 429, 502, 503, 504):
            raise Failed(f"HTTP {reply.status}: {text[:100]!r}")
        return reply.status == 200

    if traffic.protocol == "grpc":
        compression = grpc.Compression.Gzip if traffic.gzip else None
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", compression=compression) as channel:
            export: Any = channel.unary_unary(f"/{Signal.TRACES.grpc_service}/Export")
            yield call
    else:
        content = {"Content-Type": "application/json" if traffic.protocol == "json" else "application/x-protobuf"}
        content |= {"Content-Encoding": "gzip"} if traffic.gzip else {}
        async with aiohttp.ClientSession(headers=headers | content) as session:
            yield post


async def send(
    post: Post, requests: Iterator[Request], senders: int, *, seconds: float = math.inf, rate: float = math.inf
) -> Sent:
    """Each sender has one request in flight. They stop early after `seconds`, and keep to `rate` spans a second."""
    sent, start = Sent(), time.monotonic()

    async def sender() -> None:
        for request in requests:
            due = start + sent.spans / rate
            sent.spans += request.spans
            if due > time.monotonic():
                await asyncio.sleep(due - time.monotonic())
            # A paced request counts from when it was due, so that a stall cannot hide by holding senders up.
            sent.at.setdefault(request.stamp, due if rate < math.inf else time.monotonic())
            for _ in range(_ATTEMPTS):
                if await post(request.body):
                    break
                sent.retries += 1
                await asyncio.sleep(_PAUSE)
            else:
                raise Failed(f"a request was refused {_ATTEMPTS} times")
            if time.monotonic() - start > seconds:
                return

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(senders):
                group.create_task(sender())
    except* Failed as failures:
        raise failures.exceptions[0] from None
    return sent
