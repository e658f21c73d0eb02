"""Asks the brokers, several times a second, where the partitions end. Only their answer shows that we are current."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from confluent_kafka import KafkaException, TopicPartition

from tracegrade.errors import ConfigError
from tracegrade_collector.store.kafka.cluster import Cluster, cause_of, checked, ends
from tracegrade_collector.store.kafka.state import Bookmark
from tracegrade_collector.telemetry.logs import log, warn_rarely

_TIMEOUT = 2
_LONGEST_CREDIT = 0.4  # a slow answer may hide a short outage
_ELECTION_SECONDS = 1.5  # a new leader is no reason to refuse senders
_GRACE_SECONDS = 2  # after an outage, for writers to notice that it is over
_HORIZON_SECONDS, _REFRESH_SECONDS = 0.5, 60


class BrokerStatus(NamedTuple):
    """One answer of the brokers."""

    ends: dict[tuple[str, int], int]
    at: float  # on the wall clock
    healthy: float  # seconds since the last one in which records could have been written
    horizon: float  # the least of all the partitions' bookmarks


class Watch:
    """Tells whether the brokers answer, and what they say."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._consumer = cluster.consumer()  # its requests do not queue behind a fetch that waits
        self._thread = ThreadPoolExecutor(1, "kafka-watch")
        self._last = self._horizon_at = self._refreshed = self._trusted_from = time.monotonic()
        self._horizon, self._failed = 0.0, False
        self.trouble: str | None = None

    def distrust(self) -> None:
        self._trusted_from = time.monotonic() + _GRACE_SECONDS

    async def look(self, places: list[tuple[str, int]], *, horizon: bool) -> BrokerStatus | None:
        """None while the brokers do not answer."""
        cluster, start, at = self._cluster, time.monotonic(), time.time()
        try:
            found = await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, places, horizon)
        except KafkaException as error:
            cause = cluster.last_error.str() if cluster.last_error else cause_of(error)
            self._failed = True
            if time.monotonic() - self._last > _ELECTION_SECONDS:
                self.trouble = f"Kafka at {cluster.name} does not answer: {cause}"
                warn_rarely("kafka down", "%s. Trying again.", self.trouble)
            return None
        if self.trouble:
            log.info("Kafka at %s answers again.", cluster.name)
        if self._failed:
            self._failed = False
            self.distrust()
        self.trouble = cluster.last_error = None
        healthy, self._last = min(start - self._last, _LONGEST_CREDIT), start
        return BrokerStatus(found, at, healthy if start >= self._trusted_from else 0, self._horizon)

    def _ask(self, places: list[tuple[str, int]], horizon: bool) -> dict[tuple[str, int], int]:
        cluster, now = self._cluster, time.monotonic()
        self._consumer.poll(0)
        spans = cluster.topics.spans
        # Before the ends, so that these cover every turn that the horizon speaks of.
        if horizon and now - self._horizon_at > _HORIZON_SECONDS:
            asked = [TopicPartition(spans, number) for number in range(cluster.partitions[spans])]
            bookmarks = [Bookmark.decode(each.metadata) for each in checked(self._consumer.committed(asked, _TIMEOUT))]
            self._horizon, self._horizon_at = min(each.horizon if each else 0 for each in bookmarks), now
        found = ends(self._consumer, places or [(spans, 0)], _TIMEOUT)
        if now - self._refreshed > _REFRESH_SECONDS:
            self._refreshed = now
            with contextlib.suppress(KafkaException, ConfigError):  # what we knew still serves
                cluster.refresh()
        return found

    async def close(self) -> None:
        await asyncio.wait([asyncio.wrap_future(self._thread.submit(self._consumer.close))], timeout=1)
        self._thread.shutdown(wait=False)
