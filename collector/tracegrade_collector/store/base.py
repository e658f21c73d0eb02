"""The interface that the rest of the collector sees, and what is on the local disk with either store.

To store a new kind of thing, add a field to `Checkpoint` if it must commit together with the marks, and otherwise a
part beside `sessions` and `parking`.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from tracegrade.annotation import Result
from tracegrade.otlp.groups import Packed
from tracegrade.otlp.signals import Signal
from tracegrade_collector.offload import Offloaded
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import TURNS, Checkpoint, Read, Record, Revoked, until_taken
from tracegrade_collector.store.disk.data_dir import Quarantine
from tracegrade_collector.store.disk.database import Database
from tracegrade_collector.store.disk.table import ExpiringTable
from tracegrade_collector.store.formats import Gap, SavedResult, Turn
from tracegrade_collector.store.parking import Parking
from tracegrade_collector.store.sessions import Sessions
from tracegrade_collector.supervision import keep_running
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

T = TypeVar("T")
_PRUNE_SECONDS = 60


class Saved(NamedTuple):
    """What an earlier run or owner did for one trace or session."""

    results: list[Result]
    delivered: list[tuple[str, bytes]]


class Store(ABC):
    """The journal, the pipeline's progress, sessions and parked spans. Only the coroutines wait for I/O."""

    label: str  # in the metrics
    name: str | None = None  # for the start-up message, if spans pass through somewhere else
    parking: Parking
    sessions: Sessions

    def __init__(self, settings: Settings, database: Database, metrics: Metrics, redact: Offloaded | None) -> None:
        self.redact = redact  # what a request must pass before it is appended
        self._settings, self._db, self._metrics = settings, database, metrics
        self._quarantine = Quarantine(settings.data_dir)
        self._tables: list[ExpiringTable[Any]] = []
        room = settings.journal_mb * MIB / 2
        self._copies = self._table("copies", tuple[bytes, Packed], settings.trace_timeout_seconds, room)
        seconds = settings.hold_seconds + settings.settle_seconds
        self._ordinary = self._table("ordinary_spans", bytes, seconds, room)
        self._ordinary_ids = self._table("ordinary_ids", tuple[int, bytes], seconds, room)
        self._earlier: dict[bytes, list[SavedResult]] = {}  # until they are recalled
        self._loop = asyncio.get_running_loop()
        self._arrival: asyncio.Future[None] = self._loop.create_future()
        self._has_reader = asyncio.Event()
        metrics.gauge("oldest_span_age_seconds", "How long the oldest unsettled record has been here.", self.oldest_age)

    # Records

    @abstractmethod
    async def append(
        self, stream: str, payload: bytes, *, trace_ids: Sequence[bytes] | None = None, key: bytes | None = None
    ) -> None:
        """Return once the payload is durable, or raise `Unavailable` or `TooLarge`. `key` routes a turn."""

    async def append_turn(self, turn: Turn) -> None:
        await until_taken(lambda: self.append(TURNS, msgspec.msgpack.encode(turn), key=turn.session_key))

    @abstractmethod
    async def read(self, timeout: float, lanes: Collection[str], assembled: float) -> list[Read]:
        """The next records of these lanes, unsettled ones of an earlier run first. Empty after `timeout`.

        `assembled` is the share of traces that the reader assembles. A collector that never reads gets no partition.
        """

    async def _wait_for_arrival(self, timeout: float) -> None:
        self._arrival = self._loop.create_future()
        timer = self._loop.call_later(timeout, self._wake_reader)
        await self._arrival
        timer.cancel()

    def _wake_reader(self) -> None:
        if not self._arrival.done():
            self._arrival.set_result(None)

    @abstractmethod
    def clock(self, partition: int) -> float:
        """The arrival time up to which the lane of spans has been read. Downtime and lag do not move it."""

    async def set_aside(self, record: Record, payload: bytes) -> None:
        """Keep a damaged record's bytes apart. The caller settles it."""
        self._metrics.damaged[self.label,] += 1
        if record.stream in tuple(Signal):
            self._metrics.discarded[record.stream, "damaged_record"] += 1
        name = f"{record.stream}-{record.partition}-{record.id}"
        try:
            place = f"It is set aside as {await asyncio.to_thread(self._quarantine.keep, name, payload)}"
        except OSError as error:
            place = f"It could not be set aside in {self._quarantine.folder} ({error.strerror})"
        message = "A record of %s in the journal is damaged. %s. The others are delivered."
        warn_rarely(("damaged record", record.stream), message, record.stream, place, every=1)

    # Progress

    @abstractmethod
    def commit(self, checkpoint: Checkpoint) -> None:
        """Store it soon, and forget the records that are settled."""

    def recall(self, key: bytes) -> Saved | None:
        """The results that were saved under this key before the partition was ours. They are given once."""
        if not (rows := self._earlier.pop(key, None)):
            return None
        by_scorer = {row.result.scorer: row.result for row in rows if row.result}
        return Saved(list(by_scorer.values()), [each for row in rows for each in row.delivered])

    @abstractmethod
    def note_gap(self, trace_ids: Iterable[bytes], gap: Gap) -> None:
        """These traces lack a part, which whoever closes them must know."""

    @abstractmethod
    def gap_in(self, trace_id: bytes) -> Gap | None:
        """Why this trace lacks a part, if it is known to."""

    # Hand-overs. A single collector has none.

    def note_turns(self, awaited: Mapping[int, float]) -> None:  # noqa: B027
        """Every trace that was due has closed.

        `awaited` is the earliest arrival, by partition, of those that have yet to become turns.
        """

    async def reread(self, trace_id: bytes, root_id: bytes, start: float, end: float) -> Packed | None:
        """A trace that an earlier owner finished, by its root's id and times. None unless the journal has it whole."""
        return None

    def release(self, revoked: Revoked) -> None:  # noqa: B027
        """The reader has finished with these partitions, and committed."""

    @abstractmethod
    async def leave(self) -> bool:
        """At shutdown, while the reader still reads. True if what is unfinished has gone to other replicas."""

    # What stays on this collector's disk

    def _table(self, name: str, kind: type[T], seconds: float, max_bytes: float) -> ExpiringTable[T]:
        table = ExpiringTable(self._db, name, kind, seconds, max_bytes)
        self._tables.append(table)
        return table

    def keep_copy(self, trace_id: bytes, packed: Packed) -> int:
        """Keep a trace that has left, in case its true root comes. Gives the number for `copy_of`."""
        return self._copies.put((trace_id, packed))

    async def copy_of(self, trace_id: bytes, number: int) -> Packed | None:
        """None if it has expired, cannot be read, or is on another replica's disk."""
        if number and (stored := await self._copies.get(number)):
            stored_id, packed = stored
            return packed if stored_id == trace_id else None
        return None

    def keep_ordinary(self, payload: bytes, trace_ids: bytes) -> int:
        """Keep spans that have left, in case a GenAI span of their trace follows. Gives the number for `ordinary`."""
        number = self._ordinary.put(payload)
        self._ordinary_ids.put((number, trace_ids))
        return number

    async def ordinary(self, number: int) -> bytes | None:
        """None if they have expired, or cannot be read."""
        return await self._ordinary.get(number)

    def recall_state(self, key: str) -> bytes | None:
        """What `save_state` left. Call it at start-up only."""
        found = self._db.connection.execute("SELECT CAST(value AS BLOB) FROM state WHERE key = ?", [key]).fetchone()
        return found[0] if found else None

    def save_state(self, key: str, value: bytes) -> None:
        self._db.later(lambda db: db.execute("REPLACE INTO state VALUES (?, ?)", (key, value)))

    # Load

    @property
    def lag(self) -> float:
        return self.lag_of(Signal.TRACES)

    @abstractmethod
    def lag_of(self, lane: str) -> float:
        """Seconds that the oldest unread record of the lane has waited; 0 when there is none."""

    @abstractmethod
    def oldest_age(self) -> float:
        """Seconds for which the oldest unsettled record has been here."""

    @property
    @abstractmethod
    def unread_bytes(self) -> int:
        """The size of what waits to be read in the lane of spans. It may be an estimate."""

    @property
    @abstractmethod
    def trouble(self) -> str | None:
        """Why nothing can be written just now."""

    @property
    def fullness(self) -> float:
        """How near senders are to being refused, from 0 to 1."""
        return 0.0

    @property
    def has_parked_too_much(self) -> bool:
        return self.parking.size >= self._settings.parked_mb * MIB

    @property
    def is_refusing(self) -> bool:
        """Whether spans cannot get in. They may be the rest of a trace or a session, so this time is not quiet."""
        return False

    @property
    def crowded_by_turns(self) -> bool:
        """Whether unread turns take room that spans may need."""
        return False

    @property
    def share(self) -> float:
        """This replica's part of the traffic, and so of a budget or a rate limit."""
        return 1.0

    # Upkeep

    async def run(self) -> None:
        """The work in the background. If it raises, the collector must stop."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(keep_running("parking", self._watch_parking))
            tasks.create_task(keep_running("damaged", self._prune_damaged))
            await self._has_reader.wait()
            tasks.create_task(keep_running("sessions", self.sessions.run))
            while True:
                await asyncio.sleep(1)
                for table in self._tables:
                    table.expire(by_age=self.lag < 1)  # a backlog may still hold the late spans of an old trace

    async def _watch_parking(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self.parking.measure()

    async def _prune_damaged(self) -> None:
        while True:
            with contextlib.suppress(OSError):  # someone else is tidying it
                await asyncio.to_thread(self._quarantine.prune)
            await asyncio.sleep(_PRUNE_SECONDS)

    async def close(self) -> None:
        await self.sessions.close()
        await self.parking.close()
        await self._db.close()
