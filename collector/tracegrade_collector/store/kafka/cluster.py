"""The brokers and our topics on them. Everything here blocks, so it runs at start-up or on a thread."""

import contextlib
import math
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewPartitions, NewTopic  # type: ignore[attr-defined]

from tracegrade.errors import ConfigError
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import SCORES, TURNS
from tracegrade_collector.store.kafka.records import key_of, partition_of
from tracegrade_collector.store.kafka.sasl import Sasl
from tracegrade_collector.telemetry.logs import log

Place = tuple[str, int]  # a topic and a partition
_PATIENCE = 10
_FRAMING = 512  # of a record and its batch, with the key and our header
_BROKER = re.compile(r"((sasl_)?(plaintext|ssl)://)?[^/@\s]+", re.IGNORECASE)
_TLS_FIX = "Check TRACEGRADE_KAFKA_TLS_CA, _TLS_CERTIFICATE, _TLS_KEY and _SECURITY_PROTOCOL."


class Topics(NamedTuple):
    """The names of our topics."""

    spans: str  # and copies of GenAI log records, which must reach the same replica in the same order
    logs: str
    metrics: str
    turns: str
    state: str  # what is settled beyond the committed offsets
    parked: str
    scores: str | None  # only under TRACEGRADE_SCORE_API

    @property
    def names(self) -> list[str]:
        return [name for name in self if name]

    @property
    def by_stream(self) -> dict[str, str]:
        """Those that a partition's owner reads all the time."""
        always = {"traces": self.spans, "logs": self.logs, "metrics": self.metrics, TURNS: self.turns}
        return always | ({SCORES: self.scores} if self.scores else {})


class Cluster:
    """Reaches the brokers and creates the topics that are missing, or raises a `ConfigError` that says why not."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.name, self.group = _checked_brokers(settings.kafka_brokers), _group_of(settings)
        spans, own = settings.kafka_topic, f"{settings.kafka_topic}.{settings.kafka_group}"
        scores = f"{own}.scores" if settings.score_api else None
        self.topics = Topics(
            spans, f"{spans}.logs", f"{spans}.metrics", f"{own}.turns", f"{own}.state", f"{own}.parked", scores
        )
        self._sasl = Sasl(settings)
        self.ordinary_seconds = settings.hold_seconds + settings.settle_seconds  # how far back a new owner needs them
        self.partitions: dict[str, int] = {}  # how many each topic has
        self.retention = math.inf  # of spans, in seconds
        self.max_message = 1_000_000  # until the brokers say
        self.last_error: KafkaError | None = None
        try:
            self._admin = AdminClient(self.config())
        except KafkaException as error:
            raise ConfigError(f"Cannot set up the Kafka client: {cause_of(error)}. {_TLS_FIX}") from None
        self._reach()
        try:
            self.refresh()
        except KafkaException as error:
            raise ConfigError(
                f"Cannot set up the topics on Kafka at {self.name}: {cause_of(error)}. Create "
                f"{', '.join(self.topics.names)}, or allow this user to."
            ) from None
        # Fixed for the run, since a producer cannot change it.
        self.max_value = self.max_message - _FRAMING

    def partition_of(self, identity: bytes, topic: str | None = None) -> int:
        """Where a trace's id or a session's key belongs, by default in the topic of spans."""
        return partition_of(key_of(identity), self.partitions[topic or self.topics.spans])

    def config(self, more: Mapping[str, Any] | None = None) -> dict[str, Any]:
        settings = self._settings
        config = {
            "bootstrap.servers": self.name,
            "client.id": "tracegrade",
            "security.protocol": settings.kafka_security_protocol,
            "ssl.ca.location": settings.kafka_tls_ca and str(settings.kafka_tls_ca),
            "ssl.certificate.location": settings.kafka_tls_certificate and str(settings.kafka_tls_certificate),
            "ssl.key.location": settings.kafka_tls_key and str(settings.kafka_tls_key),
            **self._sasl.config,
            "socket.keepalive.enable": True,
            "reconnect.backoff.max.ms": 500,
            "topic.metadata.refresh.interval.ms": 1000,  # so that all replicas soon agree on added partitions
            "metadata.max.age.ms": 900_000,  # the default, which the line above would shorten
            "allow.auto.create.topics": False,  # they would get the broker's defaults
            "enable.metrics.push": False,
            "log_level": 0,  # it would write around our log, once for each attempt
            "error_cb": self._note,
        }
        return {name: value for name, value in config.items() if value is not None} | dict(more or {})

    def consumer(self, more: Mapping[str, Any] | None = None) -> Consumer:
        """One that commits nothing by itself. It joins the group only if it subscribes."""
        config = {
            "group.id": self.group,
            "group.protocol": "classic",  # the newer one, which is to become the default, refuses a member's settings
            "enable.auto.commit": False,
            "enable.auto.offset.store": False,
            "enable.partition.eof": True,
            "auto.offset.reset": "earliest",
            "queued.max.messages.kbytes": 16 * 1024,
            "fetch.max.bytes": 8 * 2**20,
            "fetch.queue.backoff.ms": 10,
        }
        return Consumer(self.config(config | dict(more or {})))

    def read(self, topic: str, starts: Mapping[int, int]) -> Iterator[Message]:
        """What these partitions hold now, each from its offset."""
        left = set(starts)
        with contextlib.closing(self.consumer({"fetch.wait.max.ms": 10})) as consumer:
            consumer.assign([TopicPartition(topic, *start) for start in starts.items()])
            deadline = time.monotonic() + _PATIENCE
            while left:
                messages = consumer.consume(1000, 0.02)
                for message in messages:
                    if (error := message.error()) is None:
                        yield message
                    elif error.code() == KafkaError._PARTITION_EOF:
                        left.discard(message.partition() or 0)
                    else:
                        raise KafkaException(error)
                if messages:
                    deadline = time.monotonic() + _PATIENCE
                elif time.monotonic() > deadline:
                    raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # which only repeats the one before, without its cause
            self.last_error = KafkaError(error.code(), self._sasl.fit_for_log(error.str()))

    def _reach(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        fixes = {KafkaError._AUTHENTICATION: self._sasl.fix, KafkaError._SSL: _TLS_FIX}
        while True:
            try:
                self.id = self._admin.list_topics(self.topics.spans, timeout=1).cluster_id or ""
                return
            except KafkaException as error:
                self._admin.poll(0)
                last = self.last_error or error.args[0]
                if last.code() in fixes or time.monotonic() > deadline:
                    fix = fixes.get(last.code()) or (
                        "Check that a broker runs there, and TRACEGRADE_KAFKA_BROKERS and _SECURITY_PROTOCOL."
                    )
                    raise ConfigError(f"Cannot connect to Kafka at {self.name}: {last.str()}. {fix}") from None

    def refresh(self) -> None:
        """Create what is missing, and learn the partitions and limits."""
        topics = self.topics
        self._admin.poll(0)
        # The broker's clock is the same for every sender.
        stamped = {"message.timestamp.type": "LogAppendTime"}
        counts = self._ensure({topics.spans: (self._settings.kafka_partitions, stamped)})
        count = counts[topics.spans]
        spans = self._configs([topics.spans]).get(topics.spans, {})
        alike = stamped | {name: spans[name] for name in ("retention.ms", "max.message.bytes") if name in spans}
        retention = int(spans.get("retention.ms", -1))
        for_turns = retention if retention < 0 else max(retention, int(2000 * self._settings.session_ttl_seconds))
        counts |= self._ensure(
            {
                topics.logs: (count, alike),
                topics.metrics: (count, alike),
                topics.state: (count, alike),
                topics.turns: (count, alike | ({"retention.ms": str(for_turns)} if spans else {})),
                topics.parked: (1, alike | {"cleanup.policy": "compact", "retention.ms": "-1"}),
            }
            | ({topics.scores: (count, alike)} if topics.scores else {})
        )
        if counts[topics.state] < count:  # the topic of spans has grown
            with _unless(KafkaError.INVALID_PARTITIONS):  # another replica was first
                self._admin.create_partitions([NewPartitions(topics.state, count)])[topics.state].result()
        for topic in topics.by_stream.values():
            if counts[topic] > count:
                raise ConfigError(
                    f"The topic {topic} has {counts[topic]} partitions and {topics.spans} has {count}, so some would "
                    f"never be read. Give {topics.spans} as many."
                )
        configs = self._configs(topics.names)
        if "compact" in configs.get(topics.spans, {}).get("cleanup.policy", ""):
            raise ConfigError(
                f"The topic {topics.spans} is compacted, so Kafka would keep only the last record of each trace. Set "
                "its cleanup.policy to delete."
            )
        limits = [int(each["max.message.bytes"]) for each in configs.values()]
        self.max_message = min(limits, default=self.max_message)
        self.partitions, self.retention = counts, math.inf if retention < 0 else retention / 1000

    def _ensure(self, wanted: Mapping[str, tuple[int, dict[str, str]]]) -> dict[str, int]:
        deadline, asked = time.monotonic() + _PATIENCE, False
        while True:
            found = {name: self._admin.list_topics(name, timeout=_PATIENCE).topics[name] for name in wanted}
            if not (missing := [name for name, topic in found.items() if not topic.partitions]):
                return {name: len(topic.partitions) for name, topic in found.items()}
            if not asked:
                asked, new = True, [NewTopic(name, wanted[name][0], config=wanted[name][1]) for name in missing]
                for name, created in self._admin.create_topics(new, request_timeout=_PATIENCE).items():
                    with _unless(KafkaError.TOPIC_ALREADY_EXISTS):
                        created.result()
                        log.info("Created the Kafka topic %s.", name)
            if time.monotonic() > deadline:
                raise KafkaException(found[missing[0]].error or KafkaError(KafkaError._TIMED_OUT))
            time.sleep(0.05)

    def _configs(self, names: list[str]) -> dict[str, dict[str, str]]:
        """Of those topics that this user may ask about."""
        resources = [ConfigResource(ConfigResource.Type.TOPIC, name) for name in names]
        configs = {}
        for resource, described in self._admin.describe_configs(resources, request_timeout=_PATIENCE).items():
            with _unless(KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.UNKNOWN_TOPIC_OR_PART):
                configs[resource.name] = {name: entry.value for name, entry in described.result().items()}
        return configs


def _checked_brokers(brokers: list[str]) -> str:
    if not all(map(_BROKER.fullmatch, brokers)):  # the value is not shown, since a URL may hold a password
        raise ConfigError(
            "Write TRACEGRADE_KAFKA_BROKERS as host:port,host:port, not as a URL. Credentials go in "
            "TRACEGRADE_KAFKA_SASL_USERNAME and _SASL_PASSWORD."
        )
    return ",".join(brokers)


def _group_of(settings: Settings) -> str:
    """By default each topic has its own. In a shared one, all replicas would wait for a dead one of any topic."""
    topic, group, fields = settings.kafka_topic, settings.kafka_group, Settings.model_fields
    if group == fields["kafka_group"].default and topic != fields["kafka_topic"].default:
        return f"{group}.{topic}"
    return group


def offsets_at(when: int, consumer: Consumer, places: list[Place], timeout: float) -> dict[Place, int]:
    """From each partition's leader. `when` is `OFFSET_BEGINNING`, `OFFSET_END` or a time in milliseconds."""
    found = consumer.offsets_for_times([TopicPartition(*place, when) for place in places], timeout)
    return {(each.topic, each.partition): each.offset for each in checked(found)}


def stamp_of(message: Message) -> float:
    return message.timestamp()[1] / 1000


def checked(partitions: list[TopicPartition]) -> list[TopicPartition]:
    for partition in partitions:
        if partition.error:
            raise KafkaException(partition.error)
    return partitions


def cause_of(error: KafkaException) -> str:
    return str(error.args[0].str()).rstrip(".")


@contextlib.contextmanager
def _unless(*codes: int) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        if error.args[0].code() not in codes:
            raise
