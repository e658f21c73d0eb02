"""Kafka as the store, so that replicas behind any load balancer each see whole traces.

The consumer group shares out the partitions of the topic of spans. Whoever has partition n of it also has
partition n of the other topics (`cluster.Topics`). Nothing that a successor needs is only on a replica's disk.
"""

from typing import TYPE_CHECKING

from tracegrade.errors import ConfigError
from tracegrade_collector.settings import Settings

if TYPE_CHECKING:
    from tracegrade_collector.store.kafka.cluster import Cluster


def connect(settings: Settings) -> "Cluster":
    try:
        from tracegrade_collector.store.kafka.cluster import Cluster
    except ImportError:
        raise ConfigError(
            "TRACEGRADE_KAFKA_BROKERS is set, but the Kafka client is not installed. Run: pip install "
            "'tracegrade[kafka]'"
        ) from None
    return Cluster(settings)
