"""Sessions whose turns come from several replicas, and whose partition may move.

The topic of turns has the truth: the turns of every session that is kept, and which version of each was scored. The
local file is only an index of it, built again by whoever takes a partition.
"""

import asyncio
import contextlib
import time
from collections.abc import Collection

import msgspec

from tracegrade_collector.settings import Settings
from tracegrade_collector.store import SCORED_SESSIONS, Record, until_taken
from tracegrade_collector.store.disk.database import Database
from tracegrade_collector.store.formats import DECODER, SCORED_DECODER, Loss
from tracegrade_collector.store.kafka.partition import Cursor, JoinedRecord
from tracegrade_collector.store.kafka.writer import Writer
from tracegrade_collector.store.sessions import Delays, Sessions
from tracegrade_collector.store.sessions.file import Arrival, Idle
from tracegrade_collector.supervision import spawn
from tracegrade_collector.telemetry.metrics import Metrics

_FILE = "kafka-sessions.db"


class KafkaSessions(Sessions):
    """The sessions of this replica's partitions."""

    def __init__(self, settings: Settings, journal: Database, delays: Delays, metrics: Metrics, writer: Writer) -> None:
        for path in settings.data_dir.glob(f"{_FILE}*"):
            with contextlib.suppress(OSError):  # opening it will say what is wrong
                path.unlink()
        super().__init__(settings.data_dir / _FILE, settings, journal, delays, metrics)
        self._stored.clear()
        self._writer = writer
        self.cursors: dict[int, Cursor] = {}  # on the topic of turns, by partition
        self._builds = 1  # of the file, as last seen: the first is that of start-up
        self._keep_all_until = 0.0

    @property
    def in_use(self) -> bool:
        return self._file.db.is_open and self._file.in_use

    def forget(self, partitions: Collection[int]) -> None:
        for partition in partitions if self._file.in_use else ():
            self._file.clear(partition)

    async def add(self, record: Record) -> None:
        assert isinstance(record, JoinedRecord)
        if record.stream == SCORED_SESSIONS:
            await until_taken(lambda: self._file.scored(*SCORED_DECODER.decode(record.payload)))
        else:
            arrival = Arrival(record.partition, record.id, record.cursor.clock.now, record.stamp)
            if self._may_lack_turns(record):
                self.lose(record, Loss.DELETED)
            await self._add(DECODER.decode(record.payload), record.payload, arrival)

    def _may_lack_turns(self, record: JoinedRecord) -> bool:
        """Whether this turn was there when we took the partition, and came soon enough to follow a deleted one."""
        cursor, ttl = record.cursor, self._settings.session_ttl_seconds
        if cursor.unseen is None or record.stamp >= min(cursor.unseen.before + ttl, cursor.since):
            return False
        self._keep_all_until = time.monotonic() + ttl  # so that the next owner notices the deletion too
        return True

    async def _idle(self) -> list[Idle]:
        # Until the horizon has passed, the next turn may wait in a partition whose owner lags or has died.
        idle, cursors = self._settings.session_idle_seconds, dict(self.cursors)
        times = [(each.number, each.clock.now - idle, each.horizon - idle) for each in cursors.values()]
        sessions = await self._file.idle(times)
        return sessions if cursors == self.cursors else []

    async def scored(self, session: Idle, brought_back: bytes | None = None) -> None:
        mark = msgspec.msgpack.encode((session.key, session.version, brought_back))
        # The next owner must hear of it, even if the partition is lost while the brokers are down.
        await asyncio.shield(spawn(until_taken(lambda: self._writer.put_keyed(SCORED_SESSIONS, mark, session.key))))
        await super().scored(session, brought_back)

    async def _expire(self) -> None:
        # While a partition is read again, an old turn may be followed by one that keeps its session.
        if all(cursor.horizon for cursor in self.cursors.values()):
            await super()._expire()
        # A rebuilt file may not know where a session began, and the next owner must still get all its turns.
        if self._file.builds > self._builds:
            self._builds = self._file.builds
            self._keep_all_until = time.monotonic() + self._settings.session_ttl_seconds
        if time.monotonic() < self._keep_all_until:
            return
        for cursor in list(self.cursors.values()):
            settled = cursor.floor
            first = await self._file.first_record(cursor.number)
            if self.cursors.get(cursor.number) is cursor:
                cursor.kept_from = settled if first is None else min(first, settled)
