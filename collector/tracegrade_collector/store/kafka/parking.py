"""What the backend refused for good, in a compacted topic: it outlives every replica's disk."""

import time
from collections.abc import Iterable, Iterator
from functools import partial

import msgspec
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition

from tracegrade.errors import TracegradeError
from tracegrade.otlp.signals import Signal
from tracegrade_collector.store import until_taken
from tracegrade_collector.store.kafka.cluster import Cluster, cause_of
from tracegrade_collector.store.kafka.records import Joiner
from tracegrade_collector.store.kafka.state import FORMAT
from tracegrade_collector.store.kafka.writer import Writer, producer_for
from tracegrade_collector.store.parking import Parked
from tracegrade_collector.telemetry.logs import log


class _Parked(msgspec.Struct):
    format: int
    signal: Signal
    at: float
    cause: str
    payload: bytes


class KafkaParking:
    """The collector's side. Its `size` is that of the whole group."""

    def __init__(self, cluster: Cluster, writer: Writer) -> None:
        self._topic, self._writer = cluster.topics.parked, writer
        self._sizes: dict[bytes | None, int] = {}
        self.size = 0
        self._consumer: Consumer = cluster.consumer()
        self._consumer.assign([TopicPartition(self._topic, 0, OFFSET_BEGINNING)])

    async def measure(self) -> None:
        while messages := self._consumer.consume(1000, 0):
            for message in messages:
                if message.error() is None:
                    self.size += len(message) - self._sizes.pop(message.key(), 0)
                    if len(message):
                        self._sizes[message.key()] = len(message)

    async def park(self, signal: Signal, payload: bytes, status: str) -> None:
        value = msgspec.msgpack.encode(_Parked(FORMAT, signal, time.time(), status, payload))
        await until_taken(lambda: self._writer.put(self._topic, 0, value))

    async def close(self) -> None:
        self._consumer.close()


def parked_in_kafka(cluster: Cluster) -> Iterator[Parked]:
    """The side of `tracegrade resend`, which can run anywhere."""
    topic, producer, joiner = cluster.topics.parked, producer_for(cluster), Joiner()

    def remove(keys: Iterable[bytes]) -> None:
        errors: list[KafkaError | None] = []
        for key in keys:
            producer.produce(topic, None, key, 0, lambda error, _: errors.append(error))
        producer.flush()
        for error in filter(None, errors):
            raise TracegradeError(f"Cannot write to the Kafka topic {topic}: {error.str()}.")

    try:
        # Twice, so that memory holds only keys. A removal is a later record without a value.
        kept = {each.key(): len(each) > 0 for each in cluster.read(topic, {0: OFFSET_BEGINNING})}
        for message in cluster.read(topic, {0: OFFSET_BEGINNING}):
            key, offset = message.key(), message.offset() or 0
            if kept.get(key) and (whole := joiner.add(key, message.value(), offset, 0)):
                try:
                    parked = msgspec.msgpack.decode(whole.value, type=_Parked)
                    yield Parked(parked.signal, parked.payload, parked.cause, partial(remove, whole.pieces))
                except msgspec.DecodeError:
                    log.warning("The record at offset %d of %s is damaged, and is skipped.", offset, topic)
    except KafkaException as error:
        raise TracegradeError(f"Cannot read the Kafka topic {topic}: {cause_of(error)}.") from None
