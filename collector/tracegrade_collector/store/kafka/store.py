"""The journal of a replica: it writes to every partition, and reads those that the consumer group gives it."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

import msgspec
from confluent_kafka import TopicPartition

from tracegrade.otlp.signals import Signal
from tracegrade_collector.offload import Offloaded
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import LANES, TURNS, Record, TurnsRead, Unavailable, until_taken
from tracegrade_collector.store.kafka.cluster import Cluster
from tracegrade_collector.store.kafka.member import Member
from tracegrade_collector.store.kafka.partition import Batch, Cursor, Partition
from tracegrade_collector.store.kafka.reader import Reader
from tracegrade_collector.store.kafka.records import key_of, partition_of, redaction_of
from tracegrade_collector.store.kafka.state import Legacy
from tracegrade_collector.store.kafka.watch import Watch
from tracegrade_collector.store.kafka.writer import Writer
from tracegrade_collector.supervision import spawn
from tracegrade_collector.telemetry.logs import log, warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

# After a crash, what left in the last checkpoint's time repeats.
_CHECKPOINT_SECONDS, _COMMIT_SECONDS = 0.2, 0.5
_BUSY_WATCH, _IDLE_WATCH = 0.1, 0.3
_MOVING_BYTES = 16 * MIB
_LAST_WRITE_SECONDS, _LEAVE_SECONDS = 3, 18


class KafkaJournal:
    on_revoke: Callable[[Collection[int]], Awaitable[None]] | None = None
    on_adopt: Callable[[int, Legacy], None] | None = None
    fullness = 0.0  # Kafka has no cap, but a retention
    crowded_by_turns = False

    def __init__(self, cluster: Cluster, settings: Settings, metrics: Metrics, redact: Offloaded | None) -> None:
        self._cluster, self._settings, self._metrics, topics = cluster, settings, metrics, cluster.topics
        self._topics: dict[str, str] = {
            Signal.TRACES.value: topics.spans,
            Signal.LOGS.value: topics.logs,
            Signal.METRICS.value: topics.metrics,
            TURNS: topics.turns,
        }
        self.writer = Writer(cluster, redaction_of(settings))
        self._reader = Reader(cluster, metrics, redact, redaction_of(settings))
        self._watch = Watch(cluster)
        self._arrived = asyncio.Event()
        self._member = Member(cluster, self._topics, self, self._arrived.set)
        self.owned: dict[int, Partition] = {}
        self._cursors: dict[tuple[str, int], Cursor] = {}  # those that are being read
        self._moving: dict[asyncio.Task[None], int] = {}
        self._checkpointing = asyncio.Lock()
        self._lag = 0.0
        self._has_turns = self._joined = False
        self.lost = False
        self.assembly_rate: Callable[[], float] = lambda: 1.0
        metrics.gauge("kafka_lag_records", "Unread records in this replica's partitions of spans.", self._unread)
        metrics.gauge("kafka_partitions", "Partitions of spans that this replica has.", lambda: len(self.owned))
        metrics.gauge("kafka_retention_seconds", "How long the topic of spans keeps them.", lambda: cluster.retention)
        metrics.gauge("oldest_span_age_seconds", "How long the oldest unsettled record has been here.", self._age)

    def tell_partial_traces(self, note: Callable[[list[bytes]], None]) -> None:
        """`note` hears of each trace that has lost a part to an undecodable record."""
        self._reader.on_partial = note

    @property
    def trouble(self) -> str | None:
        return self._watch.trouble

    async def append(
        self, stream: str, payload: bytes, *, trace_ids: Sequence[bytes] | None = None, key: bytes | None = None
    ) -> None:
        if key is None:
            await self.writer.append(Signal(stream), payload, trace_ids)
        else:
            topic = self._cluster.topics.turns
            await self.writer.put(topic, partition_of(key_of(key), self._cluster.partitions[topic]), payload, stream)

    async def read(self, timeout: float, lanes: Collection[str]) -> list[Record]:
        member = self._member
        if sum(self._moving.values()) > _MOVING_BYTES:
            await asyncio.sleep(timeout)
            return []
        member.blocked = frozenset(self._topics[lane] for lane in LANES if lane not in lanes and lane != Signal.TRACES)
        inboxes = [member.inbox[self._topics[lane]] for lane in lanes]
        if not any(inboxes):
            self._arrived.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._arrived.wait()
        if not (inboxes := [inbox for inbox in inboxes if inbox]):
            return []
        # They stay in the inbox meanwhile, where a rebalance can still take them away.
        redacted = await self._reader.redact(chain.from_iterable(inbox[0] for inbox in inboxes))
        messages = chain.from_iterable(inbox.popleft() for inbox in inboxes)
        ready, misplaced = self._reader.take(messages, self._cursors, redacted)
        self._measure()
        member.room.set()
        if misplaced:
            task = spawn(self._move(misplaced))
            self._moving[task] = sum(batch.size for batch in misplaced)
            task.add_done_callback(self._moving.pop)
        return [*ready]

    async def _move(self, batches: list[Batch]) -> None:
        for signal in Signal.TRACES, Signal.LOGS:
            if payload := b"".join([batch.payload for batch in batches if batch.stream is signal]):
                await until_taken(partial(self.writer.append, signal, payload))
        for batch in batches:
            batch.marks = bytearray()
        self.update(batches)

    def clock(self, partition: int) -> float:
        return self.owned[partition].spans.clock.now if partition in self.owned else -math.inf

    def update(self, records: Iterable[Record]) -> None:
        for record in records:
            assert isinstance(record, Batch)
            record.cursor.update(record)

    @property
    def lag(self) -> float:
        return self._lag

    def lag_of(self, lane: str) -> float:
        if lane == Signal.TRACES:
            return self._lag
        return max((cursor.lag(time.time()) for cursor in self._reading(lane) if cursor.behind), default=0.0)

    @property
    def unread_bytes(self) -> int:
        return int(self._unread() * self._reader.mean_record_bytes)

    @property
    def share(self) -> float:
        # Never 0: work that was begun for a partition that has gone still needs a rate.
        return max(len(self.owned), 1) / self._cluster.partitions[self._cluster.topics.spans]

    def owner_of(self, identity: bytes) -> Partition | None:
        """The partition of a trace or a session, if it is ours."""
        return self.owned.get(partition_of(key_of(identity), self._cluster.partitions[self._cluster.topics.spans]))

    # Sessions

    def note_turns(self, awaited: Mapping[int, float]) -> None:
        settle = self._settings.settle_seconds
        for cursor in self._reading(Signal.TRACES):
            # A trace under an entry span closes after twice the settle time. A turn is stamped after once.
            closed = min(cursor.clock.now - 2 * settle, awaited.get(cursor.number, math.inf) - 1e-6)
            if reached := cursor.clock.wall_time_at(closed):
                bookmark = self.owned[cursor.number].bookmark
                bookmark.horizon = max(bookmark.horizon, reached + settle)

    def turns_read(self) -> list[TurnsRead]:
        self._has_turns = True
        return [TurnsRead(each.number, each.clock.now, each.horizon, each.floor) for each in self._reading(TURNS)]

    def keep_turns(self, partition: int, first: int) -> None:
        if cursor := self._cursors.get((self._cluster.topics.turns, partition)):
            cursor.kept_from = first

    def stamp(self, record: Record) -> float:
        assert isinstance(record, Batch)
        return record.stamp

    # The group

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.writer.run())
            tasks.create_task(self._keep_watch())
            if self.on_revoke:
                self._joined = True
                self._member.join()
                tasks.create_task(self._keep_checkpoints())
                await asyncio.shield(self._member.ended)  # for its failure

    async def leave(self) -> None:
        self._member.leave()
        if self._joined and not (await asyncio.wait([self._member.ended], timeout=_LEAVE_SECONDS))[0]:
            log.warning("Kafka did not confirm the hand-over. The next owner may repeat the last spans.")

    async def adopt(self, legacies: dict[int, Legacy]) -> None:
        for number, legacy in legacies.items():
            streams = [stream for stream, topic in self._topics.items() if number < self._cluster.partitions[topic]]
            partition = self.owned[number] = Partition(number, streams, legacy, self._settings, time.time())
            self._cursors |= {(self._topics[stream], number): each for stream, each in partition.cursors.items()}
            if legacy.undecodable:
                self._metrics.damaged["kafka",] += legacy.undecodable
                text = "Skipped %d undecodable records of %s, partition %d. Spans that they speak of may repeat."
                log.warning(text, legacy.undecodable, self._cluster.topics.state, number)
            if self.on_adopt:
                self.on_adopt(number, legacy)
        self._member.commits.append(self._offsets(self.owned.values()))
        log.info("Took over Kafka partitions %s.", _listed(legacies))

    async def release(self, numbers: Collection[int], *, lost: bool) -> list[TopicPartition]:
        if not (partitions := [self.owned[number] for number in numbers if number in self.owned]):
            return []
        self._cursors = {place: cursor for place, cursor in self._cursors.items() if place[1] not in numbers}
        for messages in [messages for inbox in self._member.inbox.values() for messages in list(inbox)]:
            messages[:] = [message for message in messages if message.partition() not in numbers]
        self.lost = lost
        if self.on_revoke:
            await self.on_revoke(numbers)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WRITE_SECONDS):
                if self._moving:
                    await asyncio.wait(self._moving)
                await self._checkpoint(partitions)
        for partition in partitions:
            del self.owned[partition.number]
        if lost:
            log.warning("Lost Kafka partitions %s: the group did not hear from us in time.", _listed(numbers))
        else:
            log.info("Handed over Kafka partitions %s.", _listed(numbers))
        # Without brokers, a commit would only block.
        return [] if self.trouble else self._offsets(partitions)

    async def _keep_checkpoints(self) -> None:
        committed = 0.0
        while True:
            await asyncio.sleep(_CHECKPOINT_SECONDS)
            await self._checkpoint(list(self.owned.values()))
            if time.monotonic() - committed >= _COMMIT_SECONDS and not self.trouble:
                committed = time.monotonic()
                self._member.commits.append(self._offsets(self.owned.values()))

    async def _checkpoint(self, partitions: list[Partition]) -> None:
        async with self._checkpointing:
            for partition in partitions:
                partition.checkpoint()
            rate = self.assembly_rate()
            await asyncio.gather(*[self._write_changes(each) for each in partitions if each.unwritten])
            for partition in partitions:
                if not partition.unwritten:
                    partition.bookmark.rate = rate

    async def _write_changes(self, partition: Partition) -> None:
        topic = self._cluster.topics.state
        try:
            while partition.unwritten:
                change = msgspec.msgpack.encode(partition.unwritten[0][0])
                partition.written(await self.writer.put(topic, partition.number, change))
        except Unavailable as error:
            warn_rarely("checkpoint", "Cannot write progress to %s: %s. Trying again.", topic, error)

    def _offsets(self, partitions: Iterable[Partition]) -> list[TopicPartition]:
        return [
            TopicPartition(self._topics[stream], each.number, offset, each.bookmark.encode())
            if stream == Signal.TRACES
            else TopicPartition(self._topics[stream], each.number, offset)
            for each in partitions
            for stream, offset in each.committable.items()
        ]

    # Lag

    async def _keep_watch(self) -> None:
        while True:
            timed = (Signal.TRACES, TURNS) if self._has_turns else (Signal.TRACES,)
            cursors = {place: cursor for place, cursor in self._cursors.items() if cursor.stream in timed}
            sighting = await self._watch.look(list(cursors), horizon=self._has_turns)
            if self.writer.stalled:  # the rest of a trace may be what cannot be written
                self._watch.distrust()
            for place, cursor in cursors.items():
                if sighting and self._cursors.get(place) is cursor:
                    cursor.observe(sighting.ends[place], sighting.at, sighting.healthy, sighting.horizon)
            self._measure()
            if (age := self._age()) > self._cluster.retention / 2:
                text = "The oldest unsettled span is %.0f s old, and Kafka deletes it at %.0f s. Raise retention.ms."
                warn_rarely("retention", text, age, self._cluster.retention)
            busy = any(cursor.open for cursor in cursors.values())
            await asyncio.sleep(_BUSY_WATCH if busy else _IDLE_WATCH)

    def _reading(self, stream: str) -> Iterator[Cursor]:
        return (cursor for cursor in self._cursors.values() if cursor.stream == stream)

    def _measure(self) -> None:
        now, unsure = time.time(), self.trouble is not None
        lags = [each.lag(now) for each in self._reading(Signal.TRACES) if each.behind or each.end is None or unsure]
        self._lag = max(*lags, 1e-6) if lags else 0.0

    def _unread(self) -> int:
        return sum(cursor.behind for cursor in self._reading(Signal.TRACES))

    def _age(self) -> float:
        now = time.time()
        oldest = [next(iter(cursor.open.values())) for cursor in self._reading(Signal.TRACES) if cursor.open]
        return max([self._lag, *(now - batch.stamp for batch in oldest)])

    async def close(self) -> None:
        self._member.leave()
        self.writer.close()
        await self._watch.close()


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, sorted(numbers)))
