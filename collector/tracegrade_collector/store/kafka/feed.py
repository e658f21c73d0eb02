"""The feed of results as topics. Only partition 0 of each is used, so that all replicas read one order."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from hashlib import blake2s

from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec  # type: ignore[attr-defined]

from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import Unavailable
from tracegrade_collector.store.feed import Feed, Parcel, Positions, Stream
from tracegrade_collector.store.kafka.cluster import Cluster, cause_of, offsets_at
from tracegrade_collector.telemetry.logs import log, warn_rarely

_PATIENCE = 5
_RETRY_SECONDS = 10  # for a topic that is missing
_DAY_MS, _HOUR_MS = 86_400_000, 3_600_000


class KafkaFeed(Feed):
    """A topic that is missing costs only what would go in it."""

    is_shared = True

    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        self._cluster, self._settings = cluster, settings
        self._names = {stream: f"{settings.kafka_topic}.{settings.kafka_group}.{stream}" for stream in Stream}
        place = blake2s(f"{cluster.id} {self._names[Stream.RESULTS]}".encode(), digest_size=6).hexdigest()
        self.file_name = f"results-{place}.db"
        config = {
            "enable.idempotence": True,
            "linger.ms": 0,
            "compression.type": "lz4",
            "message.timeout.ms": 600_000,  # an outage for so long loses nothing that fits in the queue
            "queue.buffering.max.kbytes": 32 * 1024,
        }
        self._admin = AdminClient(cluster.config())
        self._producer = Producer(cluster.config(config))
        self._consumer = cluster.consumer({"queued.max.messages.kbytes": 2048, "fetch.max.bytes": 2 * MIB})
        self._on_lost: Callable[[int], None] = lambda rows: None
        self._has_failed = False
        self._tried_at = -math.inf
        self._ends: dict[str, int] = {}  # of each topic that exists, as far as we know
        self._positions: Positions | None = None  # those that the consumer follows
        with self._explained():
            self._find_topics()

    # The topics

    def _find_topics(self, expected: Collection[str] = ()) -> None:
        """A topic that was just made has no leader for a moment. `expected` may not even be listed yet."""
        deadline = time.monotonic() + _PATIENCE
        for name in self._names.values():
            while name not in self._ends:
                is_late = time.monotonic() > deadline
                try:
                    if self._admin.list_topics(name, _PATIENCE).topics[name].partitions:
                        self._ends, self._positions = self._ends | self._ends_of([name]), None
                        break
                    if is_late or name not in expected:
                        break
                except KafkaException:
                    if is_late:
                        raise
                time.sleep(0.05)

    def _ends_of(self, names: Iterable[str]) -> dict[str, int]:
        """Not asked of the consumer, whose connection is busy waiting for records."""
        wanted = {TopicPartition(name, 0): OffsetSpec.latest() for name in names}  # type: ignore[no-untyped-call]
        found = self._admin.list_offsets(wanted, request_timeout=_PATIENCE) if wanted else {}
        return {place.topic: end.result().offset for place, end in found.items()}

    def keep_up(self, on_lost: Callable[[int], None]) -> None:
        self._on_lost, settings = on_lost, self._settings
        self._admin.poll(0)
        days = dict.fromkeys(Stream, settings.results_days) | {Stream.RATIONALES: settings.rationale_days}
        wanted = [stream for stream in Stream if days[stream] or stream is Stream.RESULTS]  # alerts need that one
        missing = [stream for stream in wanted if self._names[stream] not in self._ends]
        if not missing or time.monotonic() - self._tried_at < _RETRY_SECONDS:
            return
        self._tried_at = time.monotonic()
        configs = {self._names[stream]: self._config(days[stream]) for stream in missing}
        new = [NewTopic(name, 1, config=config) for name, config in configs.items()]
        refusals = {}
        for name, created in self._admin.create_topics(new, request_timeout=_PATIENCE).items():
            if (error := created.exception()) is None:
                log.info("Created the Kafka topic %s.", name)
            elif error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                refusals[name] = str(error.args[0].str()).rstrip(".")
        with self._explained():
            self._find_topics(expected=configs.keys() - refusals.keys())
        for name in refusals.keys() - self._ends.keys():
            options = " ".join(f"--config {key}={value}" for key, value in configs[name].items())
            warn_rarely(
                ("results topic", name),
                "Cannot create the Kafka topic %s (%s), so what belongs in it is lost. Spans and their scores go on as "
                "usual. Let this user read and write it, and create it with: kafka-topics.sh --bootstrap-server %s "
                "--create --topic %s --partitions 1 %s",
                *(name, refusals[name], self._cluster.name, name, options),
                every=600,
            )

    def _config(self, days: float) -> dict[str, str]:
        retention, cap = int(days * _DAY_MS) or _HOUR_MS, int(self._settings.results_mb * MIB)
        # Kafka deletes only whole segments.
        limits = {
            "retention.ms": retention,
            "retention.bytes": cap,
            "segment.ms": max(retention // 20, 600_000),
            "segment.bytes": min(max(cap // 10, 64 * MIB), 1024 * MIB),
        }
        return {key: str(value) for key, value in limits.items()}

    # Writing

    def send(self, parcels: Iterable[Parcel], seconds: float) -> bool:
        self._has_failed = False
        for stream, data, rows in parcels:
            if (name := self._names[stream]) not in self._ends:
                self._lose(rows)
                continue
            try:
                self._producer.produce(name, data, partition=0, on_delivery=partial(self._delivered, name, rows))
            except (BufferError, KafkaException) as error:
                self._lose(rows, name, cause_of(error) if isinstance(error, KafkaException) else "too much is waiting")
        with self._explained():
            return self._producer.flush(seconds) == 0 and not self._has_failed

    def _delivered(self, name: str, rows: int, error: KafkaError | None, message: Message) -> None:
        if error is None:
            self._ends[name] = max(self._ends[name], (message.offset() or 0) + 1)
        else:
            self._lose(rows, name, error.str())

    def _lose(self, rows: int, name: str = "", cause: str = "") -> None:
        self._has_failed = True
        self._on_lost(rows)
        if cause:
            warn_rarely(
                ("results lost", name), "Cannot write to the Kafka topic %s: %s. Only results are lost.", name, cause
            )

    # Reading

    def receive(self, positions: Positions) -> list[bytes]:
        received = []
        with self._explained():
            if positions is not self._positions:
                self._consumer.assign(
                    [TopicPartition(name, 0, positions.get(name, OFFSET_BEGINNING)) for name in self._ends]
                )
                self._positions = positions
            for message in self._consumer.consume(200, 0):
                name, offset, error = message.topic() or "", message.offset() or 0, message.error()
                if error is None:
                    received.append(message.value() or b"")
                    positions[name] = offset + 1
                    end = self._consumer.get_watermark_offsets(TopicPartition(name, 0), cached=True)[1]
                    self._ends[name] = max(self._ends[name], end)
                elif error.code() == KafkaError._PARTITION_EOF:
                    positions[name] = offset
                else:
                    warn_rarely(("results unread", name), "Cannot read the Kafka topic %s: %s.", name, error.str())
        return received

    def look_ahead(self) -> None:
        with self._explained():
            self._ends = self._ends_of(self._ends)

    @property
    def behind(self) -> bool:
        positions = self._positions or {}
        return any(positions.get(name, 0) < end for name, end in list(self._ends.items()))

    def rest(self, positions: Positions, since: float) -> Iterator[bytes]:
        if self._names[Stream.RESULTS] not in self._ends:
            raise Unavailable(
                f"Kafka at {self._cluster.name} has no topic {self._names[Stream.RESULTS]} that this user may read. "
                "Check TRACEGRADE_KAFKA_TOPIC and _GROUP. If a collector could not create it, its log says how to."
            )
        with self._explained():
            for name in self._names[Stream.RESULTS], self._names[Stream.RATIONALES]:
                if name in self._ends and positions.get(name) != self._ends[name]:
                    [first] = offsets_at(int(max(since, 0) * 1000), self._consumer, [(name, 0)], _PATIENCE).values()
                    if first >= 0:
                        messages = self._cluster.read(name, {0: max(first, positions.get(name, 0))})
                        yield from (message.value() or b"" for message in messages)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            raise Unavailable(f"Cannot use the topics of results at {self._cluster.name}: {cause_of(error)}.") from None

    def close(self) -> None:
        self._producer.purge(blocking=False)
        self._consumer.close()
