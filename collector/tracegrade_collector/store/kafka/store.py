"""The store of a replica: it writes to every partition, and reads those that the consumer group gives it."""

import asyncio
import contextlib
import math
import time
from collections.abc import Collection, Coroutine, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import msgspec
from confluent_kafka import TopicPartition

from tracegrade.otlp.groups import Packed
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.validation import trace_ids_of
from tracegrade_collector.logged_feedback import feedback_in_logs
from tracegrade_collector.offload import Offloaded
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import TURNS, Assigned, Checkpoint, Read, Revoked, TooLarge, Unavailable, until_taken
from tracegrade_collector.store.base import Store
from tracegrade_collector.store.disk.database import Database
from tracegrade_collector.store.formats import Gap, SavedResult
from tracegrade_collector.store.kafka.cluster import Cluster, Place
from tracegrade_collector.store.kafka.member import Member
from tracegrade_collector.store.kafka.parking import KafkaParking
from tracegrade_collector.store.kafka.partition import Cursor, JoinedRecord, Partition
from tracegrade_collector.store.kafka.reader import Reader
from tracegrade_collector.store.kafka.records import redaction_of
from tracegrade_collector.store.kafka.reread import reread
from tracegrade_collector.store.kafka.sessions import KafkaSessions
from tracegrade_collector.store.kafka.state import HandoverState
from tracegrade_collector.store.kafka.watch import GRACE_SECONDS, Watch
from tracegrade_collector.store.kafka.writer import Writer
from tracegrade_collector.supervision import spawn
from tracegrade_collector.telemetry.logs import log, warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

# After a crash, what left in the last checkpoint's time repeats.
_CHECKPOINT_SECONDS, _COMMIT_SECONDS = 0.2, 0.5
_BUSY_WATCH, _IDLE_WATCH = 0.1, 0.3
_RELAYING_BYTES = 16 * MIB
_ORDINARY_AT_ONCE = 128  # messages
_GROWTH_SECONDS = 60  # for every writer to hear of added partitions
_FLUSH_SECONDS, _LAST_WRITE_SECONDS, _LEAVE_SECONDS = 2, 3, 18


class KafkaStore(Store):
    """Kafka's topics, as one replica sees them."""

    label = "kafka"
    sessions: KafkaSessions

    def __init__(
        self, settings: Settings, database: Database, metrics: Metrics, redact: Offloaded | None, cluster: Cluster
    ) -> None:
        super().__init__(settings, database, metrics, redact)
        if database.connection.execute("SELECT 1 FROM records LIMIT 1").fetchone():
            log.warning(
                "%s holds unsent spans from a run without Kafka. To send them, run a collector on that directory "
                "without TRACEGRADE_KAFKA_BROKERS.",
                settings.data_dir,
            )
        self.name = f"Kafka at {cluster.name} (topic {cluster.topics.spans})"
        self._cluster, self._topics = cluster, cluster.topics.by_stream
        self._writer = Writer(cluster, redaction_of(settings))
        self._reader = Reader(cluster, metrics, redact, redaction_of(settings))
        self._watch = Watch(cluster)
        self._member = Member(cluster, self, self._wake_reader)
        self.parking = KafkaParking(cluster, self._writer)
        self.sessions = KafkaSessions(settings, database, self, metrics, self._writer)
        self.assembled = 1.0
        self._owned: dict[int, Partition] = {}
        self._former: dict[int, Partition] = {}  # what is done for them later, or in an outage, is still written
        self._cursors: dict[Place, Cursor] = {}  # those that are being read
        self._handovers: list[Read] = []  # that the reader has yet to hear of
        self._released = asyncio.Event()
        self._was_lost = False
        self._saved_keys: set[bytes] = set()
        self._passing_on: dict[asyncio.Task[None], list[JoinedRecord]] = {}
        self._count, self._counted_at = cluster.partitions[cluster.topics.spans], time.time()  # of partitions
        self._checkpointing = asyncio.Lock()
        self._lag = 0.0
        metrics.gauge("kafka_lag_records", "Unread records in this replica's partitions of spans.", self._unread)
        metrics.gauge("kafka_partitions", "Partitions of spans that this replica has.", lambda: len(self._owned))
        metrics.gauge("kafka_retention_seconds", "How long the topic of spans keeps them.", lambda: cluster.retention)

    # Records

    async def append(
        self, stream: str, payload: bytes, *, trace_ids: Sequence[bytes] | None = None, key: bytes | None = None
    ) -> None:
        if self.trouble:
            raise Unavailable(self.trouble)
        if key is None:
            await self._writer.append(Signal(stream), payload, trace_ids)
        else:
            await self._writer.put_keyed(stream, payload, key)

    async def read(self, timeout: float, lanes: Collection[str], assembled: float) -> list[Read]:
        self.assembled = assembled
        if not self._has_reader.is_set():
            self._has_reader.set()
            self._member.join()
        records = await self._next_records(timeout, lanes)
        handovers, self._handovers = self._handovers, []
        return [*handovers, *records]

    async def _next_records(self, timeout: float, lanes: Collection[str]) -> list[JoinedRecord]:
        member = self._member
        if sum(record.size for record in self._relaying()) > _RELAYING_BYTES:
            await asyncio.sleep(timeout)
            return []
        member.blocked = frozenset(topic for lane, topic in self._topics.items() if lane not in (*lanes, Signal.TRACES))
        inboxes = [member.inbox[self._topics[lane]] for lane in lanes]
        if not any(inboxes):
            await self._wait_for_arrival(timeout)
        if not (inboxes := [inbox for inbox in inboxes if inbox]):
            return []
        # They stay in the inbox meanwhile, where a rebalance can still take them away.
        redacted = await self._reader.redact(chain.from_iterable(inbox[0] for inbox in inboxes))
        messages = chain.from_iterable(inbox.popleft() for inbox in inboxes)
        ready, misplaced = self._reader.take(messages, self._cursors, redacted)
        for record in ready:
            if record.stream == Signal.TRACES:
                self._look_for_gaps(record)
        while self._reader.gaps:
            gap, trace_ids = self._reader.gaps.popitem()
            self.note_gap(trace_ids, gap)
        if misplaced:
            self._pass_on(self._relay(misplaced), misplaced)
        self._measure()
        member.room.set()
        return ready

    def _pass_on(self, write: Coroutine[Any, Any, None], records: list[JoinedRecord]) -> None:
        """Write to other partitions in the background. Our checkpoints wait for it."""
        self._passing_on[task := spawn(write)] = records
        task.add_done_callback(self._passing_on.pop)

    async def _until_passed_on(self) -> None:
        if self._passing_on:
            await asyncio.wait(self._passing_on)

    async def _relay(self, records: list[JoinedRecord]) -> None:
        for signal in Signal.TRACES, Signal.LOGS:
            if payload := b"".join([record.payload for record in records if record.stream is signal]):
                if signal is Signal.LOGS and (feedback := feedback_in_logs(payload)):  # no receiver has seen these
                    with contextlib.suppress(TooLarge):
                        await until_taken(partial(self._writer.append, Signal.TRACES, feedback))
                await until_taken(partial(self._writer.append, signal, payload, relayed=True))
        for record in records:
            record.marks = bytearray()
            record.cursor.update(record)

    def _relaying(self) -> Iterator[JoinedRecord]:
        return chain.from_iterable(self._passing_on.values())

    def clock(self, partition: int) -> float:
        return self._owned[partition].spans.clock.now if partition in self._owned else -math.inf

    # Progress

    def commit(self, checkpoint: Checkpoint) -> None:
        self._saved_keys.update(row.key for row in checkpoint.saved)
        finished = self._saved_keys.intersection(checkpoint.finished)
        self._saved_keys -= finished
        for row in [*checkpoint.saved, *map(SavedResult, finished)]:
            if partition := self._partition(self._cluster.partition_of(row.key[:16])):
                partition.saved.append(row)
        for number, rows in checkpoint.closed.items():
            if partition := self._partition(number):
                partition.closed += rows
        for record in checkpoint.records:
            assert isinstance(record, JoinedRecord)
            record.cursor.update(record)

    def _partition(self, number: int) -> Partition | None:
        return self._owned.get(number) or self._former.get(number)

    def note_turns(self, awaited: Mapping[int, float]) -> None:
        settle = self._settings.settle_seconds
        for cursor in self._reading(Signal.TRACES):
            # A trace under an entry span closes after twice the settle time. A turn is stamped after once.
            closed = min(cursor.clock.now - 2 * settle, awaited.get(cursor.number, math.inf) - 1e-6)
            if reached := cursor.clock.wall_time_at(closed):
                bookmark = self._owned[cursor.number].bookmark
                bookmark.horizon = max(bookmark.horizon, reached + settle)

    # Traces that lack a part

    def note_gap(self, trace_ids: Iterable[bytes], gap: Gap) -> None:
        elsewhere = []
        for trace_id in set(trace_ids):
            if partition := self._owned.get(self._cluster.partition_of(trace_id)):
                partition.note_gap([trace_id], gap)
            else:
                elsewhere.append(trace_id)
        if elsewhere:
            self._pass_on(until_taken(partial(self._writer.announce, elsewhere, gap)), [])

    def gap_in(self, trace_id: bytes) -> Gap | None:
        for partition in self._owned.values():
            if trace_id in partition.gaps:
                return partition.gaps[trace_id].gap
        return None

    def _look_for_gaps(self, record: JoinedRecord) -> None:
        partition, unseen = self._owned[record.partition], record.cursor.unseen
        if record.relayed:
            partition.await_relays(record)
        if partition.bookmark.partitions < self._count:
            self._note_repartitioned(record)
        if unseen and record.stamp < unseen.before + self._settings.max_trace_age_seconds:
            partition.note_gap(unseen.traces_in(record.payload), Gap.UNSEEN)

    def _note_repartitioned(self, record: JoinedRecord) -> None:
        """The rest of these traces goes to another partition now, so neither part is whole."""
        moved = [each for each in record.owner_ids if self._cluster.partition_of(each) != record.partition]
        self._owned[record.partition].note_gap(moved, Gap.REPARTITIONED)
        self.note_gap(moved, Gap.REPARTITIONED)

    def _follow_partitions(self) -> None:
        """Act on what the brokers have said, and bring the bookmarks up to date."""
        if (count := self._cluster.partitions[self._cluster.topics.spans]) > self._count:
            self._count, self._counted_at = count, time.time()
            for cursor in self._reading(Signal.TRACES):
                for record in cursor.open.values():
                    self._note_repartitioned(record)
        oldest_relay = min((record.stamp for record in self._relaying()), default=math.inf)
        for partition in self._owned.values():
            partition.check_relays()
            bookmark = partition.bookmark
            bookmark.read = min(partition.spans.clock.through, oldest_relay)
            if bookmark.read > self._counted_at + _GROWTH_SECONDS:
                bookmark.partitions = self._count

    # The group

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for loop in super().run(), self._writer.run(), self._keep_watch(), self._keep_checkpoints():
                tasks.create_task(loop)
            await self._has_reader.wait()
            await asyncio.shield(self._member.ended)  # for its failure

    async def leave(self) -> bool:
        await self._writer.flush(_FLUSH_SECONDS)
        self._member.leave()
        if self._has_reader.is_set() and not (await asyncio.wait([self._member.ended], timeout=_LEAVE_SECONDS))[0]:
            log.warning("Kafka did not confirm the hand-over. The next owner may repeat the last spans.")
        return True

    async def prepare(self) -> None:
        """After an outage, the progress that we and the other replicas made in it must be in Kafka first."""
        if self._was_lost:
            self._was_lost = False
            await asyncio.sleep(GRACE_SECONDS)
        await self._checkpoint()

    async def adopt(self, states: dict[int, HandoverState]) -> None:
        ordinary = {number: await self._keep_ordinary(state.ordinary) for number, state in states.items()}
        for number, state in states.items():
            streams = [stream for stream, topic in self._topics.items() if number < self._cluster.partitions[topic]]
            partition = self._owned[number] = Partition(number, streams, state, self._settings, time.time())
            self._former.pop(number, None)
            partition.bookmark.partitions = partition.bookmark.partitions or self._count
            self._cursors |= {(self._topics[stream], number): each for stream, each in partition.cursors.items()}
            if state.undecodable:
                self._metrics.damaged["kafka",] += state.undecodable
                text = "Skipped %d undecodable records of %s, partition %d. Spans that they speak of may repeat."
                log.warning(text, state.undecodable, self._cluster.topics.state, number)
            self._earlier |= state.saved
            self._saved_keys.update(state.saved)
            self._handovers.append(Assigned(number, [*state.closed, *state.passed], ordinary[number]))
        self.sessions.cursors = {cursor.number: cursor for cursor in self._reading(TURNS)}
        self._member.commits.append(self._offsets(self._owned.values()))
        log.info("Took over Kafka partitions %s.", _listed(states))

    async def _keep_ordinary(self, messages: list[Any]) -> list[tuple[int, bytes]]:
        kept = []
        for start in range(0, len(messages), _ORDINARY_AT_ONCE):
            payload = await self._reader.spans_in(messages[start : start + _ORDINARY_AT_ONCE])
            trace_ids = b"".join(set(trace_ids_of(payload)))
            kept.append((self.keep_ordinary(payload, trace_ids), trace_ids))
        return kept

    async def revoke(self, numbers: Collection[int], *, lost: bool) -> list[TopicPartition]:
        if not (partitions := [self._owned[number] for number in numbers if number in self._owned]):
            return []
        self._cursors = {place: cursor for place, cursor in self._cursors.items() if place[1] not in numbers}
        self.sessions.cursors = {cursor.number: cursor for cursor in self._reading(TURNS)}
        for messages in [messages for inbox in self._member.inbox.values() for messages in list(inbox)]:
            messages[:] = [message for message in messages if message.partition() not in numbers]
        self._released.clear()
        self._handovers.append(Revoked(frozenset(numbers), lost))
        await self._released.wait()
        for partition in partitions:
            self._former[partition.number] = self._owned.pop(partition.number)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_WRITE_SECONDS):
                await self._until_passed_on()
                await self._checkpoint()
        if lost:
            self._was_lost = True
            log.warning("Lost Kafka partitions %s: the group did not hear from us in time.", _listed(numbers))
        else:
            log.info("Handed over Kafka partitions %s.", _listed(numbers))
        # Without brokers, a commit would only block.
        return [] if self.trouble else self._offsets(partitions)

    async def reread(self, trace_id: bytes, root_id: bytes, start: float, end: float) -> Packed | None:
        return await reread(self._cluster, self._reader, self._settings, trace_id, root_id, start, end)

    def release(self, revoked: Revoked) -> None:
        self.sessions.forget(revoked.partitions)
        self._released.set()

    async def _keep_checkpoints(self) -> None:
        committed = 0.0
        while True:
            await asyncio.sleep(_CHECKPOINT_SECONDS)
            await self._checkpoint()
            if time.monotonic() - committed >= _COMMIT_SECONDS and not self.trouble:
                committed = time.monotonic()
                self._member.commits.append(self._offsets(self._owned.values()))

    async def _checkpoint(self) -> None:
        async with self._checkpointing:
            partitions, rate = [*self._owned.values(), *self._former.values()], self.assembled
            for partition in partitions:
                partition.checkpoint()
            await self._until_passed_on()
            await asyncio.gather(*[self._write_changes(each) for each in partitions if each.unwritten])
            for partition in self._owned.values():
                if not partition.unwritten:
                    partition.bookmark.rate = rate

    async def _write_changes(self, partition: Partition) -> None:
        topic = self._cluster.topics.state
        try:
            while partition.unwritten:
                change = msgspec.msgpack.encode(partition.unwritten[0][0])
                partition.written(await self._writer.put(topic, partition.number, change))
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

    # Load

    def lag_of(self, lane: str) -> float:
        if lane == Signal.TRACES:
            return self._lag
        return max((cursor.lag(time.time()) for cursor in self._reading(lane) if cursor.behind), default=0.0)

    @property
    def unread_bytes(self) -> int:
        return int(self._unread() * self._reader.mean_record_bytes)

    @property
    def trouble(self) -> str | None:
        return self._watch.trouble

    @property
    def share(self) -> float:
        # Never 0: work that was begun for a partition that has gone still needs a rate.
        return max(len(self._owned), 1) / self._count

    async def _keep_watch(self) -> None:
        while True:
            has_turns = self.sessions.in_use
            timed = (Signal.TRACES, TURNS) if has_turns else (Signal.TRACES,)
            cursors = {place: cursor for place, cursor in self._cursors.items() if cursor.stream in timed}
            has_relays = any(partition.relays for partition in self._owned.values())
            statuses = await self._watch.look(list(cursors), bookmarks=has_turns or has_relays)
            if self._writer.stalled:  # the rest of a trace may be what cannot be written
                self._watch.distrust()
            for place, cursor in cursors.items():
                if place in statuses and self._cursors.get(place) is cursor:
                    cursor.observe(statuses[place])
            self._follow_partitions()
            self._measure()
            if (age := self.oldest_age()) > self._cluster.retention / 2:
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

    def oldest_age(self) -> float:
        now = time.time()
        oldest = [next(iter(cursor.open.values())) for cursor in self._reading(Signal.TRACES) if cursor.open]
        return max([self._lag, *(now - record.stamp for record in oldest)])

    async def close(self) -> None:
        self._member.leave()
        self._writer.close()
        await self._watch.close()
        await super().close()


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, sorted(numbers)))
