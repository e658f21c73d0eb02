"""The export queue of one signal. It never refuses: the pipeline stops reading the journal while it is `full`."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.batches import MAX_BATCH, fitted
from tracegrade_collector.exporter.delivery import Delivery

_SENDERS = 4
_FULL_BYTES = 16 * 2**20
_PARCEL_BYTES = 500  # what a queued parcel costs besides its payload
# Small parcels wait a moment for company. Larger ones go alone, which saves copying them.
_GOOD_BATCH = 256 * 2**10
_LINGER = 0.02
_SLOW_BACKEND = 0.25  # seconds a request, beyond which fewer requests matter more than copies


@dataclass(slots=True)
class Parcel:
    payload: bytes
    count: int | None
    done: Callable[[], None]  # called once the backend has it all, or it is parked
    reload: Callable[[], Awaitable[bytes]] | None = None  # lets a long queue drop the payload
    size: int = 0


class ExportQueue:
    def __init__(self, delivery: Delivery, transform: Callable[[Signal, bytes], bytes] | None) -> None:
        """`transform` sees everything on its way out."""
        self.delivery, self._transform = delivery, transform
        self._parcels: deque[Parcel] = deque()
        self._bytes = 0  # queued and in flight
        self._wake = asyncio.Event()
        self._moved = 0.0

    @property
    def full(self) -> bool:
        return self._bytes >= _FULL_BYTES

    @property
    def idle(self) -> bool:
        return not self._bytes

    @property
    def stuck_seconds(self) -> float:
        return 0.0 if self.idle else time.monotonic() - self._moved

    def put(self, parcel: Parcel) -> None:
        if self.idle:
            self._moved = time.monotonic()
        parcel.size = len(parcel.payload) + _PARCEL_BYTES
        if self.full and parcel.reload:
            parcel.payload = b""
        self._bytes += parcel.size
        self._parcels.append(parcel)
        self._wake.set()

    async def run(self) -> None:
        free = asyncio.Semaphore(_SENDERS)
        async with asyncio.TaskGroup() as senders:
            while True:
                await free.acquire()
                if not self._parcels:
                    self._wake.clear()
                    await self._wake.wait()
                if self._parcels[0].size < _GOOD_BATCH and len(self._parcels) < 256:
                    await asyncio.sleep(_LINGER)
                senders.create_task(self._send(self._take(), free))

    def _take(self) -> list[Parcel]:
        batch = [self._parcels.popleft()]
        size = batch[0].size
        limit = MAX_BATCH if self.delivery.latency > _SLOW_BACKEND else 4 * _GOOD_BATCH
        while self._parcels and size + self._parcels[0].size < limit:
            batch.append(self._parcels.popleft())
            size += batch[-1].size
        return batch

    async def _send(self, batch: list[Parcel], free: asyncio.Semaphore) -> None:
        payload = b"".join([parcel.payload or (await parcel.reload() if parcel.reload else b"") for parcel in batch])
        if self._transform:
            payload = self._transform(self.delivery.signal, payload)
        counts = [parcel.count for parcel in batch if parcel.count is not None]
        pieces = fitted(payload)
        for piece in pieces:
            if piece:
                await self.delivery.deliver(
                    piece, sum(counts) if (len(pieces), len(counts)) == (1, len(batch)) else None
                )
        for parcel in batch:
            self._bytes -= parcel.size
            parcel.done()
        self._moved = time.monotonic()
        free.release()
