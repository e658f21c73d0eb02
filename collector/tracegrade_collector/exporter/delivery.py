"""Gets one request to a backend: retries what may pass, and isolates what never will."""

import asyncio
import contextlib
import itertools
import math
import random
import time
from collections.abc import Awaitable, Callable

from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.batches import count_items, halves
from tracegrade_collector.exporter.transport import Misconfigured, NotServed, Refused, Transport, TryAgain
from tracegrade_collector.logs import log, warn_rarely
from tracegrade_collector.metrics import Metrics

_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED = 0.1, 5.0, 300.0
_NOT_SERVED_SECONDS = 60
_SURELY_SMALL = 128 * 2**10


class Delivery:
    def __init__(
        self,
        signal: Signal,
        transport: Transport,
        name: str,
        metrics: Metrics,
        park: Callable[[Signal, bytes, str], Awaitable[None]],
        attempts: float = math.inf,
    ) -> None:
        self.signal, self.transport = signal, transport
        self._name, self._metrics, self._park, self._attempts = name, metrics, park, attempts
        self.failing = False
        self._not_served_until = 0.0
        self._hurry = asyncio.Event()
        self._deadline = math.inf
        self.latency = 0.0  # of the last request that was accepted

    def hurry(self, deadline: float) -> None:
        """Shutdown has begun: try again now and often, but start nothing that would be cut off, and so repeat."""
        self._deadline = deadline
        self._hurry.set()

    async def deliver(self, payload: bytes, count: int | None = None) -> None:
        """Return once every item is accepted, parked or let go. Raises `TryAgain` only when `attempts` run out."""
        count = count_items(payload) if count is None else count
        if time.monotonic() < self._not_served_until:
            self._metrics.discarded[self.signal, "not_served"] += count
            return
        try:
            await self._send(payload, count)
            return
        except Refused as refusal:
            cause = str(refusal)
        # Logs and metrics are split only in case their size was the cause. Parked, they would crowd out spans.
        parts = halves(payload) if self.signal is Signal.TRACES or len(payload) > _SURELY_SMALL else []
        for part in parts:
            await self.deliver(part)
        if not parts and self.signal is Signal.TRACES:
            await self._park(self.signal, payload, cause)
        elif not parts:
            self._let_go(count, "refused", cause)

    async def _send(self, payload: bytes, count: int) -> None:
        for attempt in itertools.count(1):
            if (start := time.monotonic()) + 1.5 * self.latency + 0.5 > self._deadline:
                await asyncio.Event().wait()  # until the process ends; the journal has these
            try:
                rejected, message = await self.transport.send(payload)
                self.latency = time.monotonic() - start
            except TryAgain as error:
                if attempt >= self._attempts:
                    raise
                if isinstance(error, NotServed) and self.signal is not Signal.TRACES and self._attempts == math.inf:
                    self._not_served_until = time.monotonic() + _NOT_SERVED_SECONDS
                    return self._let_go(count, "not_served", str(error))
                wait = self._failed(error, attempt)
            else:
                return self._accepted(count, min(max(rejected, 0), count), message)
            if self._hurry.is_set():
                await asyncio.sleep(min(wait, 1))
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._hurry.wait(), wait)
        return None

    def _accepted(self, count: int, rejected: int, message: str) -> None:
        if self.failing:
            self.failing = False
            log.info("%s takes %s again.", self._name, self.signal)
        self._metrics.exported[self.signal,] += count - rejected
        if rejected or message:
            # OTLP forbids sending these again, and does not say which they are.
            self._metrics.discarded[self.signal, "rejected_by_backend"] += rejected
            warn_rarely((self._name, "partial"), "%s rejected %d %s: %s", self._name, rejected, self.signal, message)

    def _let_go(self, count: int, reason: str, cause: str) -> None:
        self.failing = False
        self._metrics.discarded[self.signal, reason] += count
        message = "%s does not take %s (%s). They are counted and let go."
        warn_rarely((self.signal, reason), message, self._name, self.signal, cause, every=math.inf)

    def _failed(self, error: TryAgain, attempt: int) -> float:
        """Count and log the failure, and give the time to wait."""
        self.failing = True
        self._metrics.export_failures[self.signal,] += 1
        slow = isinstance(error, Misconfigured)
        fix = "Check OTEL_EXPORTER_OTLP_ENDPOINT, _PROTOCOL and _HEADERS. " if slow else ""
        topic = self.signal, slow, str(error)[:8]
        warn_rarely(topic, "Cannot export %s to %s (%s). %sTrying again.", self.signal, self._name, error, fix)
        backoff = min(_FIRST_WAIT * 2.0 ** min(attempt + (2 if slow else -1), 10), _LONGEST_WAIT)
        asked = error.after if error.after and error.after > 0 else 0
        return min(asked, _LONGEST_ASKED) or backoff * random.uniform(0.5, 1)
