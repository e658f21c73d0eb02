"""How fast a backlog drains to a backend of limited capacity, and how much of it is stored twice.

python -m benchmarks.drain [MB_PER_SECOND ...]

The collector has its default settings. The backend is down while the backlog builds, and time runs from the first
request after its return. It stores a request even if the sender has given up on it. The exit status is 1 if a cell
drains at under 80% of the capacity, or repeats 5% of its spans.
"""

import asyncio
import itertools
import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc
import uvloop
from aiohttp import web

from benchmarks.load import Failed, connect, send
from benchmarks.traffic import Traffic
from tests.support.collector import Collector
from tests.support.servers import free_port
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.views_pb2 import SpanIds

RATES = (0.2, 1, 5, 50)
LEAST_SHARE, MOST_REPEATED = 0.8, 0.05
_SECONDS, _MOST_MB = 30, 400  # a backlog is this long at the backend's rate, but no larger than this
_BUSY_RATE = 10  # from here on a cell needs the CPU, so it runs alone
_SLICE_SECONDS, _PATIENCE = 0.02, 30
_starting = asyncio.Lock()  # a start takes a whole core


class Cell(NamedTuple):
    rate: float  # MB a second
    protocol: str
    serves: str  # "in turn", or "together": requests then share the rate


class LimitedBackend:
    """Stores `cell.rate` MB a second, once it is up."""

    def __init__(self, cell: Cell) -> None:
        self.port, self.is_up = free_port(), False
        self.span_ids: set[bytes] = set()
        self.stored = 0
        self.first_request = self.last_stored = 0.0
        self._cell, self._free_at = cell, 0.0

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        if self._cell.protocol == "grpc":
            server = grpc.aio.server()
            export = {"Export": grpc.unary_unary_rpc_method_handler(self._grpc)}
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(Signal.TRACES.grpc_service, export)])
            server.add_insecure_port(f"127.0.0.1:{self.port}")
            await server.start()
            try:
                yield
            finally:
                await server.stop(None)
        else:
            app = web.Application(client_max_size=4 * 2**20)
            app.router.add_post("/v1/traces", self._http)
            runner = web.AppRunner(app)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", self.port).start()
            try:
                yield
            finally:
                await runner.cleanup()

    async def wait_for(self, spans: int) -> None:
        since = time.monotonic()
        while len(self.span_ids) < spans:
            if time.monotonic() - max(since, self.last_stored) > _PATIENCE:
                raise Failed(f"{spans - len(self.span_ids):,} of {spans:,} spans never arrived")
            await asyncio.sleep(0.05)

    async def _grpc(self, body: bytes, context: grpc.aio.ServicerContext) -> bytes:
        if not self.is_up:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "down")
        await asyncio.shield(self._store(body))
        return b""

    async def _http(self, request: web.Request) -> web.Response:
        body = await request.read()
        if not self.is_up:
            return web.Response(status=503)
        await asyncio.shield(self._store(body))
        return web.Response()

    async def _store(self, body: bytes) -> None:
        self.first_request = self.first_request or time.monotonic()
        seconds, since = len(body) / (self._cell.rate * 1e6), time.monotonic()
        while seconds > 0:
            turn = seconds if self._cell.serves == "in turn" else min(seconds, _SLICE_SECONDS)
            # From when the last turn was due to end, so that a timer that is late costs no capacity.
            self._free_at = since = max(self._free_at, since) + turn
            await asyncio.sleep(since - time.monotonic())
            seconds -= turn
        span_ids = SpanIds.FromString(body).resources.scopes.spans.span_id
        self.span_ids.update(span_ids)
        self.stored += len(span_ids)
        self.last_stored = time.monotonic()


async def drain(cell: Cell, folder: str) -> tuple[float, float, float]:
    """The backlog in MB, the share of the capacity at which it drained, and the share of spans that repeated."""
    backend, traffic, size = LimitedBackend(cell), Traffic(), 0
    environment = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{backend.port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": cell.protocol,
    }
    collector = Collector(Path(tempfile.mkdtemp(dir=folder)), environment=environment, settle_seconds=None)

    def backlog():
        nonlocal size
        for request in traffic.requests(sys.maxsize):
            if size >= min(cell.rate * _SECONDS, _MOST_MB) * 1e6:
                return
            size += len(request.body)
            yield request

    async with backend.listening():
        try:
            async with _starting:
                await asyncio.to_thread(collector.start)
            async with connect(traffic, collector.grpc_port, {}) as post:
                sent = await send(post, backlog(), senders=2)
            backend.is_up = True
            await backend.wait_for(sent.spans)
            seconds = backend.last_stored - backend.first_request
            await asyncio.to_thread(collector.wait_until_settled)  # repeats may still be on their way
        finally:
            collector.kill()
    return size / 1e6, size / 1e6 / seconds / cell.rate, backend.stored / sent.spans - 1


async def measure(cell: Cell, folder: str) -> bool:
    """Print the cell's row, and say whether it meets the target."""
    name = f"| {cell.rate:g} | {cell.protocol} | {cell.serves} |"
    try:
        megabytes, share, repeated = await drain(cell, folder)
    except Failed as failure:
        print(f"{name} FAILED: {failure} | | |", flush=True)
        return False
    print(f"{name} {megabytes:.0f} | {share:.0%} | {repeated:.1%} |", flush=True)
    return share >= LEAST_SHARE and repeated < MOST_REPEATED


async def main(rates: list[float]) -> int:
    print("| Capacity, MB/s | Protocol | Serves | Backlog, MB | Capacity used | Spans repeated |")
    print("|---" * 6 + "|")
    cells = [Cell(*each) for each in itertools.product(rates, ["grpc", "http/protobuf"], ["in turn", "together"])]
    quiet = [cell for cell in cells if cell.rate < _BUSY_RATE]
    groups = [[cell for cell in quiet if cell.protocol == protocol] for protocol in ("grpc", "http/protobuf")]
    met = []
    for group in groups + [[cell] for cell in cells if cell not in quiet]:
        with tempfile.TemporaryDirectory() as folder:
            met += await asyncio.gather(*(measure(cell, folder) for cell in group))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(uvloop.run(main([float(rate) for rate in sys.argv[1:]] or list(RATES))))
