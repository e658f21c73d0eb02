"""Writes to Kafka, and returns only once every in-sync replica of the partition has it."""

import asyncio
import contextlib
import random
import time
from collections.abc import Iterable, Sequence

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from tracegrade.otlp.groups import count_items, fitted, split
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.validation import trace_ids_of
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade_collector.store import TooLarge, Unavailable, lane_of
from tracegrade_collector.store.formats import Gap
from tracegrade_collector.store.kafka import records
from tracegrade_collector.store.kafka.cluster import Cluster, cause_of

_BY_KEY = -1
_POLL_SECONDS = 0.003
_STALLED_SECONDS = 1
# Topic, partition, key, value and headers
Outgoing = tuple[str, int, bytes | None, bytes | None, records.Headers | None]


class _Write:
    """Messages that one caller waits for."""

    def __init__(self) -> None:
        self.left, self.since = 0, time.monotonic()
        self.error: str | None = None
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.last: Message | None = None

    def delivered(self, error: KafkaError | None, message: Message) -> None:
        self.left -= 1
        if error is not None:
            self.error = error.str()
        elif not self.left:
            self.last = message


def producer_for(cluster: Cluster) -> Producer:
    config = {
        "enable.idempotence": True,
        "partitioner": "fnv1a_random",
        "sticky.partitioning.linger.ms": 0,
        "linger.ms": 5,
        "message.timeout.ms": 8000,  # SDKs give up on a request after 10 s
        "message.max.bytes": min(max(cluster.max_message, 1000), 10**9),
        "batch.size": min(cluster.max_value, 10**6),
        "queue.buffering.max.messages": 0,  # the intake bounds what waits
        "queue.buffering.max.kbytes": 2**21,
    }
    return Producer(cluster.config(config))


def _is_root(request: bytes) -> bool:
    return not any(any(SpanHead.FromString(span).parent_span_id) for _, spans in split(request) for span in spans)


class Writer:
    """This replica's producer. Its coroutines raise `Unavailable` if the brokers do not take the write."""

    def __init__(self, cluster: Cluster, redaction: str) -> None:
        self._cluster, self._redaction = cluster, redaction
        self._producer = producer_for(cluster)
        self._writes: list[_Write] = []
        self._wake = asyncio.Event()

    @property
    def stalled(self) -> bool:
        return bool(self._writes) and time.monotonic() - self._writes[0].since > _STALLED_SECONDS

    async def append(
        self, signal: Signal, payload: bytes, trace_ids: Sequence[bytes] | None = None, *, relayed: bool = False
    ) -> None:
        """Write an export request. Raises `TooLarge`, once the rest is written, for items that no record can hold."""
        topics = self._cluster.topics
        outgoing: list[Outgoing] = []
        if signal is Signal.TRACES:
            traces = records.spans_by_trace(payload, trace_ids or trace_ids_of(payload))
            left_out = self._fit(outgoing, topics.spans, _BY_KEY, records.RELAYED if relayed else signal, traces)
        else:
            topic = topics.logs if signal is Signal.LOGS else topics.metrics
            partition = random.randrange(self._cluster.partitions[topic])
            left_out = self._fit(outgoing, topic, partition, signal, [(None, payload, count_items(payload))])
            if signal is Signal.LOGS:
                self._fit(outgoing, topics.spans, _BY_KEY, signal, records.genai_logs_by_trace(payload))
        await self._send(outgoing)
        if left_out:
            cause = f"an item is larger than the Kafka topic's max.message.bytes, {self._cluster.max_message:,}"
            raise TooLarge(cause, left_out, count_items(payload) - left_out)

    async def announce(self, trace_ids: Iterable[bytes], gap: Gap) -> None:
        """Tell the owners of these traces that they lack a part."""
        cluster = self._cluster
        await self._send([self._notice(cluster.partition_of(each), records.key_of(each), gap) for each in trace_ids])

    def _notice(self, partition: int, key: bytes, gap: Gap) -> Outgoing:
        headers = records.headers_of(records.GAP + gap, 0, self._redaction)
        return self._cluster.topics.spans, partition, key, b"", headers

    async def put(self, topic: str, partition: int, value: bytes, stream: str | None = None) -> int:
        """Write a value of our own format. Gives the offset of its first piece, or one before that."""
        headers = records.headers_of(stream, 1, self._redaction) if stream else None
        first, *rest = [(topic, partition, *piece, headers) for piece in records.cut(value, self._cluster.max_value)]
        message = await self._send([first])
        await self._send(rest)
        # A retry that the broker took for a repeat may be reported without its offset.
        return max((message and message.offset()) or 0, 0)

    async def put_keyed(self, stream: str, value: bytes, key: bytes) -> None:
        """In the partition of a session's key or a trace's id."""
        topic = self._cluster.topics.by_stream[lane_of(stream)]
        await self.put(topic, self._cluster.partition_of(key, topic), value, stream)

    def _fit(
        self,
        outgoing: list[Outgoing],
        topic: str,
        partition: int,
        stream: str,
        requests: Iterable[tuple[bytes | None, bytes, int]],
    ) -> int:
        """Add the requests to `outgoing` in pieces that fit, and give the number of items that fit in none."""
        limit, left_out = self._cluster.max_value, 0
        for key, request, count in requests:
            for piece in fitted(request, limit):
                items = count if piece is request else count_items(piece)
                if len(piece) <= limit:
                    outgoing.append((topic, partition, key, piece, records.headers_of(stream, items, self._redaction)))
                    continue
                left_out += items
                if key and (stream == Signal.LOGS or not _is_root(piece)):  # a missing root shows by itself
                    outgoing.insert(0, self._notice(partition, key, Gap.TOO_LARGE))
        return left_out

    async def _send(self, outgoing: Sequence[Outgoing]) -> Message | None:
        if not outgoing:
            return None
        write, produce = _Write(), self._producer.produce
        delivered = write.delivered
        try:
            for topic, partition, key, value, headers in outgoing:
                produce(topic, value, key, partition, delivered, headers=headers)
                write.left += 1
        except BufferError:
            write.error = "too much is waiting for the brokers"
        except KafkaException as error:
            write.error = cause_of(error)
        self._writes.append(write)
        self._wake.set()
        await write.done
        if write.error:
            raise Unavailable(f"Kafka at {self._cluster.name} did not take it: {write.error}")
        return write.last

    async def run(self) -> None:
        """Collects delivery reports. On a thread, each of them would wait its turn for the interpreter's lock."""
        while True:
            if not self._writes:
                self._wake.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        await self._wake.wait()
            await asyncio.sleep(_POLL_SECONDS)
            self._producer.poll(0)  # raises if the producer has failed for good
            for write in self._writes:
                if not write.left and not write.done.done():
                    write.done.set_result(None)
            self._writes = [write for write in self._writes if write.left]

    async def flush(self, timeout: float) -> None:
        """Let the requests that are being written get their answers."""
        if self._writes:
            await asyncio.wait([write.done for write in self._writes], timeout=timeout)

    def close(self) -> None:
        """What is still unwritten was never acknowledged."""
        self._producer.purge(blocking=False)
        self._producer.poll(0)
