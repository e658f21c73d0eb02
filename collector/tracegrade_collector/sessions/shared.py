"""Sessions whose turns come from several replicas, and whose partition may move.

The journal has the truth: the turns of every session that is kept, and which version of each was scored. The
store is only an index of it, built again by whoever takes a partition.
"""

import contextlib
import time
from collections.abc import Collection

import msgspec

from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.grading.grader import Grader
from tracegrade_collector.ledger import Ledger
from tracegrade_collector.processors.log_events import LogEvents
from tracegrade_collector.sessions.gatherer import AT_ONCE, Sessions, persistently
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import SCORED_SESSIONS, Record, SharedJournal
from tracegrade_collector.store.formats import DECODER, SCORED_DECODER
from tracegrade_collector.store.sessions.file import Arrival, Idle
from tracegrade_collector.telemetry.metrics import Metrics


class SharedSessions(Sessions):
    _FILE = "kafka-sessions.db"

    def __init__(
        self,
        settings: Settings,
        journal: SharedJournal,
        grader: Grader,
        outbox: Outbox,
        ledger: Ledger,
        log_events: LogEvents | None,
        metrics: Metrics,
    ) -> None:
        for path in settings.data_dir.glob(f"{self._FILE}*"):
            with contextlib.suppress(OSError):  # opening it will say what is wrong
                path.unlink()
        super().__init__(settings, journal, grader, outbox, ledger, log_events, metrics)
        self.roster.forget_stored()
        self._shared = journal
        self._drops = 0
        self._builds = 1  # of the store, as last seen: the first is that of start-up
        self._keep_all_until = 0.0

    async def drop(self, partitions: Collection[int]) -> None:
        await super().drop(partitions)
        self._drops += 1
        for partition in partitions if self._store.in_use else ():
            self._store.clear(partition)

    async def _keep(self, record: Record) -> None:
        if record.stream == SCORED_SESSIONS:
            await self._store.scored(*SCORED_DECODER.decode(record.payload))
        else:
            clock = next((read.clock for read in self._shared.turns_read() if read.partition == record.partition), 0)
            arrival = Arrival(record.partition, record.id, clock, self._shared.stamp(record))
            await self._add(DECODER.decode(record.payload), record.payload, arrival)

    async def _due(self) -> list[Idle]:
        # Until the horizon has passed, the next turn may wait in a partition whose owner lags or has died.
        idle, drops = self._settings.session_idle_seconds, self._drops
        times = [(read.partition, read.clock - idle, read.horizon - idle) for read in self._shared.turns_read()]
        sessions = await self._store.idle_since(times, AT_ONCE)
        ours = {read.partition for read in self._shared.turns_read()} if drops == self._drops else ()
        return [session for session in sessions if session.partition in ours]

    async def _scored(self, session: Idle, brought_back: bytes | None = None) -> None:
        mark = msgspec.msgpack.encode((session.key, session.version, brought_back))
        await persistently(lambda: self._shared.append(SCORED_SESSIONS, mark, key=session.key))
        await super()._scored(session, brought_back)

    async def _expire(self) -> None:
        # While a partition is read again, an old turn may be followed by one that keeps its session.
        if all(read.horizon for read in self._shared.turns_read()):
            await super()._expire()
        # A rebuilt store may not know where a session began, and the next owner must still get all its turns.
        if self._store.builds > self._builds:
            self._builds = self._store.builds
            self._keep_all_until = time.monotonic() + self._settings.session_ttl_seconds
        if time.monotonic() < self._keep_all_until:
            return
        drops = self._drops
        for read in self._shared.turns_read():
            first = await self._store.first_record(read.partition)
            if drops == self._drops:
                self._shared.keep_turns(read.partition, read.settled if first is None else min(first, read.settled))
