"""A replica's store, with no collector around it, learns which traces and sessions lack a part."""

import asyncio
import contextlib
import os
import time

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions

from tests.collector.store.kafka.support import record
from tests.support.spans import rag, request, span
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import LANES, SCORES, SENT, SETTLED, TURNS, Checkpoint, Record, Revoked, TooLarge
from tracegrade_collector.store.formats import Gap, Loss, Turn
from tracegrade_collector.store.kafka.records import key_of, partition_of
from tracegrade_collector.store.opening import open_store
from tracegrade_collector.telemetry.metrics import Metrics


class Replica:
    """A store, and a reader that keeps its records and settles none."""

    def __init__(self, store, assembled):
        self.store, self.assembled, self.records, self.partitions = store, assembled, [], set()

    async def read(self):
        while True:
            for value in await self.store.read(0.02, [lane for lane in LANES if lane != SCORES], self.assembled):
                if isinstance(value, Record):
                    self.records.append(value)
                elif isinstance(value, Revoked):
                    self.partitions -= value.partitions
                    self.store.release(value)
                else:
                    self.partitions.add(value.partition)
            self.store.note_turns({})

    async def send(self, spans):
        await self.store.append("traces", request(spans).SerializeToString())

    def has_read(self, *traces):
        return {trace[0].trace_id for trace in traces} <= {each for one in self.records for each in one.owner_ids}

    def gaps(self, *traces):
        return [self.store.gap_in(trace[0].trace_id) for trace in traces]

    def mark_all(self, mark):
        for each in self.records:
            each.marks = bytearray([mark]) * len(each.trace_ids)
        self.store.commit(Checkpoint(set(self.records)))


@pytest.fixture
def replica(replicas, tmp_path):
    """Gives a context in which a new replica of a topic with two partitions runs, and has one of them at least."""

    @contextlib.asynccontextmanager
    async def running(assembled=1, **options):
        (folder := tmp_path / os.urandom(4).hex()).mkdir()
        kafka = {"kafka_brokers": replicas.broker.address, "kafka_topic": replicas.topic, "kafka_partitions": 2}
        store = open_store(Settings(data_dir=folder, **kafka, **options), Metrics(), lambda _: None, for_backend=True)
        one = Replica(store, assembled)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(store.run()), group.create_task(one.read())]
            try:
                await until(lambda: one.partitions)
                yield one
            finally:
                await store.leave()
                for task in tasks:
                    task.cancel()
        await store.close()

    return running


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def trace_on(*places):
    """A trace that belongs on each (partition, of how many)."""
    while True:
        trace_id = os.urandom(16)
        if all(partition_of(key_of(trace_id), count) == number for number, count in places):
            return rag(trace_id=trace_id)


def test_gaps_and_late_marks_reach_the_partitions_owner_and_its_successor(replica, replicas):
    async def run():
        async with replica() as first:
            await first.send(left := trace_on((0, 2)) + trace_on((1, 2)))
            await until(lambda: first.has_read(left[:3], left[3:]))
            async with replica() as second:
                # As when an export lands, or the brokers come back, after the partition has gone.
                first.mark_all(SENT)
                [theirs] = second.partitions
                large, unkeyed, damaged, whole = (trace_on((theirs, 2)) for _ in range(4))
                with pytest.raises(TooLarge):
                    await first.send([*large, span("scan", large[0], {"image": "x" * 1_200_000}), *whole])
                junk = record(damaged, value=b"\x0a\xff")
                replicas.broker.write(replicas.topic, [record(unkeyed[1:], key=None, partition=1 - theirs), junk])
                await until(lambda: second.gaps(large, unkeyed, damaged, whole) == expected)
        async with replica() as third:
            await until(lambda: third.has_read(left[:3], left[3:], whole))
            assert third.gaps(large, unkeyed, damaged, whole) == expected
            assert [each.marks[:3] for each in third.records if each.id == 0] == [bytes([SENT] * 3)] * 2

    expected = [Gap.TOO_LARGE, Gap.UNKEYED, Gap.DAMAGED, None]
    asyncio.run(run())


def test_added_partitions_split_only_the_traces_that_move(replica, replicas):
    moves, stays = trace_on((0, 2), (2, 3)), trace_on((0, 2), (0, 3))

    async def run():
        async with replica() as one:
            await one.send(moves[1:] + stays[1:])
            await until(lambda: one.has_read(moves, stays))
            admin = AdminClient(replicas.broker.config())
            admin.create_partitions([NewPartitions(replicas.topic, 3)])[replicas.topic].result()
            await until(lambda: len(one.partitions) == 3 and one.gaps(moves, stays) == [Gap.REPARTITIONED, None])
            # By a notice in the topic, unless the replica had that partition by the time that it saw the change.
            await until(lambda: moves[0].trace_id in one.store._owned[2].gaps)

    asyncio.run(run())


def test_what_began_before_the_records_that_a_new_owner_sees_is_not_whole(replica, replicas, monkeypatch):
    for name in "_LOOK_BACK_RECORDS", "_LEAST_LOOK_BACK":
        monkeypatch.setattr(f"tracegrade_collector.store.kafka.handover.{name}", 2)
    far_back, deleted = trace_on((0, 2)), trace_on((1, 2))
    turns = f"{replicas.topic}.tracegrade.turns"

    def turn(session):
        return Turn("shop", session, os.urandom(16), time.time_ns(), True, ([], []))

    async def run():
        async with replica(assembled=0) as old:
            for spans in [far_back[1:], *(trace_on((0, 2)) for _ in range(3))]:
                await old.send(spans)
            await until(lambda: old.has_read(spans))
            old.mark_all(SETTLED)
            await old.send(deleted[1:])
            for _ in range(2):
                await old.store.append_turn(last := turn("long"))
        admin = AdminClient(replicas.broker.config())
        places = (replicas.topic, 1), (turns, partition_of(key_of(last.session_key), 2))
        for done in admin.delete_records([TopicPartition(*place, 1) for place in places]).values():
            done.result()

        async with replica(settle_seconds=0, session_idle_seconds=0) as new:
            fresh = trace_on((0, 2)), trace_on((1, 2))
            await new.send([far_back[0], deleted[0], *fresh[0], *fresh[1]])
            await new.store.append_turn(turn("fresh"))
            await until(lambda: new.has_read(far_back, deleted, *fresh))
            assert new.gaps(far_back, deleted, *fresh) == [Gap.UNSEEN, Gap.UNSEEN, None, None]

            await until(lambda: len([each for each in new.records if each.stream == TURNS]) == 2)
            for each in [each for each in new.records if each.stream == TURNS]:
                await new.store.sessions.add(each)
                each.marks = bytearray()
                new.store.commit(Checkpoint({each}))
            async with asyncio.timeout(60):
                while len(due := await new.store.sessions.due()) < 2:
                    await asyncio.sleep(0.05)
            losses = {each.key == last.session_key: (await new.store.sessions.load(each)).loss for each in due}
            assert losses == {True: Loss.DELETED, False: None}

    asyncio.run(run())
