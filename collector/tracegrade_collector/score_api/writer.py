"""Puts assessments in the journal as they leave, and writes them from there to the product."""

import asyncio
import time
from collections.abc import Callable, Collection
from itertools import islice

import msgspec

from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.exporter.transport import ExportError, Misconfigured, Refused, TimedOut
from tracegrade_collector.processors import Departure
from tracegrade_collector.score_api.backlog import Backlog, Batch
from tracegrade_collector.score_api.langfuse import Langfuse
from tracegrade_collector.score_api.mlflow import MLflow
from tracegrade_collector.score_api.phoenix import Phoenix
from tracegrade_collector.score_api.product import HEADERS, URL, Missing, Product
from tracegrade_collector.score_api.scores import Note, notes_of, scores_in
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import SCORES, Record, Unavailable
from tracegrade_collector.store.base import Store
from tracegrade_collector.supervision import contained, report, spawn
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

_PRODUCTS: dict[str | None, type[Product]] = {"phoenix": Phoenix, "mlflow": MLflow, "langfuse": Langfuse}
_NOTE = msgspec.msgpack.Decoder(Note)
_REQUESTS = 4  # at once
_TICK = 0.1
_LATE_SECONDS = 5


class ScoreWriter:
    """Both ends of the journal's stream of scores. With Kafka, the other end may be another replica's."""

    def __init__(
        self, settings: Settings, store: Store, outbox: Outbox, settle: Callable[[Record], None], metrics: Metrics
    ) -> None:
        self._store, self._outbox, self._settle, self._strip = store, outbox, settle, settings.strip_content
        self._product = _PRODUCTS[settings.score_api](settings, outbox.destination)
        self._backlog = Backlog(self._product.batch)
        self._outcomes = metrics.score_writes
        self.name = f"{self._product.name} at {self._product.destination}"
        metrics.gauge(
            "score_write_wait_seconds",
            "How long the collector has been trying to write the oldest score.",
            lambda: self._backlog.oldest_age(time.monotonic()),
        )

    # Into the journal

    def keep(self, departure: Departure) -> asyncio.Task[None] | None:
        """Gives the work of storing its assessments, if it has any. That never fails."""
        notes = list(notes_of(departure))
        return spawn(self._append_all(notes)) if notes else None

    async def _append_all(self, notes: list[Note]) -> None:
        with contained("score_api"):
            await asyncio.gather(*map(self._append, notes))

    async def _append(self, note: Note) -> None:
        while True:
            try:
                return await self._store.append(SCORES, msgspec.msgpack.encode(note), key=note.trace_id)
            except Unavailable as error:
                # While the whole journal is out, no span is settled either. Otherwise none may wait for this.
                if not self._store.trouble:
                    return self._lose("no_room", len(list(scores_in(note, strip=False))), error)
            await asyncio.sleep(1)

    # Out of it

    @property
    def has_room(self) -> bool:
        return not self._backlog.full

    @property
    def idle(self) -> bool:
        return not self._backlog and not self._store.lag_of(SCORES)

    def add(self, record: Record) -> None:
        scores = filter(self._product.takes, scores_in(_NOTE.decode(record.payload), strip=self._strip))
        self._backlog.add(record, list(scores), time.monotonic())
        record.payload = b""
        self._settle_finished()

    def revoked(self, partitions: Collection[int]) -> None:
        self._backlog.forget(partitions)

    async def run(self) -> None:
        while True:
            now = time.monotonic()
            if self._outbox.stuck_seconds > _LATE_SECONDS:
                self._backlog.spans_are_late(now)
            if batches := list(islice(self._backlog.due(now), _REQUESTS)):
                await asyncio.gather(*map(self._write, batches))
            else:
                await asyncio.sleep(_TICK)

    async def close(self) -> None:
        await self._product.close()

    async def _write(self, batch: Batch) -> None:
        try:
            async with asyncio.timeout(self._product.destination.timeout):
                refused = await self._product.write([score for _, score in batch], alone=batch[0][0].alone)
        except TimeoutError:
            self._failed(batch, TimedOut("no reply in time"))
        except ExportError as error:
            self._failed(batch, error)
        except Exception as error:  # which would be raised again after every restart
            report("score_api", error)
            self._failed(batch, Refused("it could not be encoded"))
        else:
            self._backlog.written(batch, time.monotonic())
            self._outcomes["written",] += len(batch) - refused
            self._lose("refused", refused, "HTTP 207")
        self._settle_finished()

    def _failed(self, batch: Batch, error: ExportError) -> None:
        given_up = self._backlog.failed(batch, error, time.monotonic())
        self._lose("no_trace" if isinstance(error, Missing) else "refused", given_up, error)
        if not isinstance(error, Missing | Refused):
            self._outcomes["failed",] += len(batch) - given_up
            fix = f"Check {URL} and {HEADERS}. " if isinstance(error, Misconfigured) else ""
            topic = SCORES, type(error).__name__, error.status
            warn_rarely(topic, "Cannot write scores to %s (%s). %sTrying again.", self.name, error, fix)

    def _lose(self, outcome: str, count: int, cause: object) -> None:
        if count:
            self._outcomes[outcome,] += count
            message = "A score is not written to %s (%s). It is counted, and is still on its span."
            warn_rarely((SCORES, outcome), message, self.name, cause)

    def _settle_finished(self) -> None:
        while self._backlog.settled:
            self._settle(self._backlog.settled.pop())
