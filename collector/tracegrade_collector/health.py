"""Notices when spans have stopped moving, and says so on `/readyz`, in the log and in a metric.

A collector that is not ready loses its traffic. That helps if the fault is its own, since another replica will do
better. But replicas share a backend, and the journal is there to ride out its outages, so that cause counts later.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.pipeline.loop import Pipeline
from tracegrade_collector.telemetry.logs import log, warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

_NOTICE_SECONDS = 30
_STALLED_SECONDS = 60  # of the collector's own faults, before it is not ready
_POLL_SECONDS = 1


class Stoppage(NamedTuple):
    """For how long spans have not moved, and why."""

    seconds: float
    cause: str
    patience: float  # seconds until the collector is not ready; 0 for never

    @property
    def noticed(self) -> bool:
        return self.seconds >= min(_NOTICE_SECONDS, self.patience or _NOTICE_SECONDS)

    @property
    def too_long(self) -> bool:
        return 0 < self.patience <= self.seconds

    def __str__(self) -> str:
        return f"forwarding is stuck: for {self.seconds:.0f} s, {self.cause}"


class Health:
    """Decides whether the collector is ready, and logs when forwarding stops and resumes."""

    def __init__(self, why_refusing: Callable[[], str | None], backend_patience: float, metrics: Metrics) -> None:
        self._why_refusing, self._backend_patience = why_refusing, backend_patience
        self._forwarding: tuple[Outbox, Pipeline] | None = None
        description = "How long spans have waited with none forwarded."
        metrics.gauge("forwarding_stuck_seconds", description, lambda: self._stoppage().seconds)

    def watch(self, outbox: Outbox, pipeline: Pipeline) -> None:
        """For a collector that forwards."""
        self._forwarding = outbox, pipeline

    def readiness(self) -> tuple[bool, str]:
        """The answer to `/readyz`."""
        if cause := self._why_refusing():
            return False, cause
        if (stoppage := self._stoppage()).too_long:
            return False, str(stoppage)
        return True, f"ok, but {stoppage}" if stoppage.noticed else "ok"

    async def run(self) -> None:
        was_stuck = False
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if (stoppage := self._stoppage()).noticed:
                consequence = "/readyz fails" if stoppage.too_long else "Senders are still served"
                text = "Forwarding is stuck: for %.0f s, %s. The spans are safe in the journal. %s."
                warn_rarely(("stuck", stoppage.too_long), text, stoppage.seconds, stoppage.cause, consequence)
            elif was_stuck:
                log.info("Forwarding has resumed.")
            was_stuck = stoppage.noticed

    def _stoppage(self) -> Stoppage:
        if self._forwarding is None:
            return Stoppage(0, "", 0)
        outbox, pipeline = self._forwarding
        # One span that keeps getting a 500 may be at fault itself, and only further traffic can show that.
        patience = self._backend_patience if outbox.failing else 0
        stoppages = (
            Stoppage(outbox.stuck_seconds, "the backend has taken no span", patience),
            Stoppage(pipeline.stalled_seconds, "the collector has not read its journal", _STALLED_SECONDS),
        )
        return max(stoppages, key=lambda each: (each.too_long, each.seconds))
