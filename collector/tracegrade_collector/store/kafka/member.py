"""This replica's place in the consumer group. It has a thread, because a rebalance blocks whoever polls."""

import asyncio
import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Coroutine
from functools import partial
from typing import Any, Protocol, TypeVar

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Message, TopicPartition

from tracegrade.scoring.threads import in_thread
from tracegrade_collector.store.kafka.cluster import Cluster, Place, cause_of
from tracegrade_collector.store.kafka.handover import inherit
from tracegrade_collector.store.kafka.state import HandoverState
from tracegrade_collector.telemetry.logs import warn_rarely

T = TypeVar("T")
_CONFIG = {
    "partition.assignment.strategy": "cooperative-sticky",
    "session.timeout.ms": 10_000,  # how long a dead replica's partitions wait
    "heartbeat.interval.ms": 500,  # a hand-over takes up to two
    "fetch.min.bytes": 256 * 2**10,
    "fetch.wait.max.ms": 100,
}
_AT_ONCE, _POLL_SECONDS = 1000, 0.05
_UNPOLLED_SECONDS = 1  # pausing throws away what was fetched ahead, so a short wait goes without


class Owner(Protocol):
    """Whoever works on the partitions. Its coroutines run on the event loop, while the thread waits."""

    assembled: float  # the share of traces that this replica assembles

    async def prepare(self) -> None:
        """Partitions are about to be adopted."""

    async def adopt(self, states: dict[int, HandoverState]) -> None: ...

    async def revoke(self, numbers: Collection[int], *, lost: bool) -> list[TopicPartition]:
        """Gives the offsets to commit."""


class Member:
    """Fetches records into `inbox`, commits offsets, and tells its owner of each rebalance."""

    def __init__(self, cluster: Cluster, owner: Owner, arrived: Callable[[], None]) -> None:
        self._cluster, self._owner, self._arrived = cluster, owner, arrived
        self._topics = cluster.topics.by_stream
        self._loop = asyncio.get_running_loop()
        self.inbox: dict[str, deque[list[Message]]] = {topic: deque() for topic in self._topics.values()}
        self.room = threading.Event()  # set when something is taken out of the inbox
        self.blocked: frozenset[str] = frozenset()  # topics that the others must not wait for
        self.commits: deque[list[TopicPartition]] = deque(maxlen=1)
        self._leaving = threading.Event()
        self._assigned: set[Place] = set()
        self._paused: set[Place] = set()

    def join(self) -> None:
        self.ended = asyncio.wrap_future(in_thread(self._run))

    def leave(self) -> None:
        self._leaving.set()
        self.room.set()

    def _run(self) -> None:
        with contextlib.closing(self._cluster.consumer(_CONFIG)) as consumer:
            lose = partial(self._revoke, lost=True)
            consumer.subscribe([self._cluster.topics.spans], self._assign, self._revoke, lose)
            while not self._leaving.is_set():
                self._poll(consumer)

    def _poll(self, consumer: Consumer) -> None:
        self.room.clear()
        full = {place for place in self._assigned if len(self.inbox[place[0]]) > 1}
        worth_a_wait = any(topic not in self.blocked for topic, _ in full - self._paused)
        if worth_a_wait and self.room.wait(_UNPOLLED_SECONDS):
            return
        self._pause(consumer, full)
        if self.commits:
            self._commit(consumer, self.commits.pop())
        if messages := consumer.consume(_AT_ONCE, _POLL_SECONDS):
            self._deliver(messages)

    def _deliver(self, messages: list[Message]) -> None:
        by_topic: defaultdict[str | None, list[Message]] = defaultdict(list)
        for message in messages:
            by_topic[message.topic()].append(message)
        for topic, group in by_topic.items():  # an error may be of no topic
            self.inbox.get(topic or "", self.inbox[self._cluster.topics.spans]).append(group)
        self._loop.call_soon_threadsafe(self._arrived)

    def _commit(self, consumer: Consumer, offsets: list[TopicPartition], *, wait: bool = False) -> None:
        """If it fails, the next commit has them all. Or the successor starts earlier, and skips what has left."""
        if ours := [each for each in offsets if (each.topic, each.partition) in self._assigned]:
            with contextlib.suppress(KafkaException):
                consumer.commit(offsets=ours, asynchronous=not wait)  # type: ignore[call-overload]

    def _pause(self, consumer: Consumer, places: set[Place]) -> None:
        if more := places - self._paused:
            consumer.pause([TopicPartition(*place) for place in more])
        if fewer := self._paused - places:
            consumer.resume([TopicPartition(*place) for place in fewer])
        self._paused = places

    def _assign(self, consumer: Consumer, given: list[TopicPartition]) -> None:
        states: dict[int, HandoverState] = {}
        numbers = [each.partition for each in given]
        if numbers:
            self._on_loop(self._owner.prepare())
        while numbers and not states and not self._leaving.is_set():
            try:
                states = inherit(self._cluster, consumer, numbers, self._owner.assembled)
            except KafkaException as error:
                warn_rarely("inherit", "Cannot take over Kafka partitions yet: %s. Trying again.", cause_of(error))
                time.sleep(0.5)
        starts = [
            TopicPartition(topic, number, state.offsets.get(stream, OFFSET_BEGINNING))
            for number, state in states.items()
            for stream, topic in self._topics.items()
            if number < self._cluster.partitions[topic]
        ]
        if states:
            self._on_loop(self._owner.adopt(states))
        self._assigned |= {(each.topic, each.partition) for each in starts}
        consumer.incremental_assign(starts)

    def _revoke(self, consumer: Consumer, taken: list[TopicPartition], *, lost: bool = False) -> None:
        numbers = {each.partition for each in taken}
        offsets = self._on_loop(self._owner.revoke(numbers, lost=lost))
        self.commits.clear()
        if not lost:
            self._commit(consumer, offsets, wait=True)
        places = {place for place in self._assigned if place[1] in numbers}
        self._pause(consumer, self._paused - places)
        self._assigned -= places
        consumer.incremental_unassign([TopicPartition(*place) for place in places])

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()
