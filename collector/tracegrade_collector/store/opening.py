"""Chooses between the two stores. The Kafka client is an extra, so its modules are imported only when it is chosen."""

from collections.abc import Callable, Iterator
from itertools import chain

from tracegrade_collector.offload import Offloaded
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import kafka
from tracegrade_collector.store.base import Store
from tracegrade_collector.store.disk.schema import open_journal_database, stored_salt
from tracegrade_collector.store.parking import Parked, parked_on_disk
from tracegrade_collector.store.sqlite.store import SqliteStore
from tracegrade_collector.telemetry.metrics import Metrics


def open_store(
    settings: Settings, metrics: Metrics, redactor: Callable[[bytes], Offloaded | None], *, for_backend: bool
) -> Store:
    """It blocks, and raises `ConfigError`. `redactor` is given a salt that every restart and replica shares."""
    cluster = kafka.connect(settings) if settings.kafka_brokers else None
    database = open_journal_database(settings.data_dir, metrics)
    if cluster is None:
        return SqliteStore(settings, database, metrics, redactor(stored_salt(database)), for_backend=for_backend)
    from tracegrade_collector.store.kafka.store import KafkaStore

    return KafkaStore(settings, database, metrics, redactor(cluster.id.encode()), cluster)


def open_parked(settings: Settings) -> tuple[str, Iterator[Parked]]:
    """Where a collector with these settings parks, and all that waits for `resend`."""
    if not settings.kafka_brokers:
        return str(settings.data_dir), parked_on_disk(settings.data_dir)
    cluster = kafka.connect(settings)
    from tracegrade_collector.store.kafka.parking import parked_in_kafka

    return "Kafka", chain(parked_on_disk(settings.data_dir), parked_in_kafka(cluster))
