"""Asks the brokers, several times a second, where the partitions end. Only their answer shows that we are current."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import OFFSET_END, KafkaException, TopicPartition

from tracegrade.errors import ConfigError
from tracegrade_collector.store.kafka.cluster import Cluster, Place, cause_of, checked, offsets_at
from tracegrade_collector.store.kafka.partition import BrokerStatus
from tracegrade_collector.store.kafka.state import Bookmark
from tracegrade_collector.telemetry.logs import log, warn_rarely

_TIMEOUT = 2
_LONGEST_CREDIT = 0.4  # a slow answer may hide a short outage
_ELECTION_SECONDS = 1.5  # a new leader is no reason to refuse senders
GRACE_SECONDS = 2  # after an outage, for writers to notice that it is over
_BOOKMARK_SECONDS, _COUNT_SECONDS, _REFRESH_SECONDS = 0.5, 1, 60


class Watch:
    """Tells whether the brokers answer, and what they say."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._consumer = cluster.consumer()  # its requests do not queue behind a fetch that waits
        self._thread = ThreadPoolExecutor(1, "kafka-watch")
        self._last = self._bookmarks_at = self._counted_at = self._refreshed = self._trusted_from = time.monotonic()
        self._horizon = self._all_read = 0.0
        self._failed = False
        self.trouble: str | None = None

    def distrust(self) -> None:
        self._trusted_from = time.monotonic() + GRACE_SECONDS

    async def look(self, places: list[Place], *, bookmarks: bool) -> dict[Place, BrokerStatus]:
        """Empty while the brokers do not answer."""
        cluster, start, at = self._cluster, time.monotonic(), time.time()
        try:
            found = await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, places, bookmarks)
        except KafkaException as error:
            cause = cluster.last_error.str() if cluster.last_error else cause_of(error)
            self._failed = True
            if time.monotonic() - self._last > _ELECTION_SECONDS:
                self.trouble = f"Kafka at {cluster.name} does not answer: {cause}"
                warn_rarely("kafka down", "%s. Trying again.", self.trouble)
            return {}
        if self.trouble:
            log.info("Kafka at %s answers again.", cluster.name)
        if self._failed:
            self._failed = False
            self.distrust()
        self.trouble = cluster.last_error = None
        healthy, self._last = min(start - self._last, _LONGEST_CREDIT), start
        healthy = healthy if start >= self._trusted_from else 0
        return {place: BrokerStatus(end, at, healthy, self._horizon, self._all_read) for place, end in found.items()}

    def _ask(self, places: list[Place], bookmarks: bool) -> dict[Place, int]:
        cluster, consumer, now = self._cluster, self._consumer, time.monotonic()
        consumer.poll(0)
        spans = cluster.topics.spans
        # Before the ends, so that these cover every record that the bookmarks speak of.
        if bookmarks and now - self._bookmarks_at > _BOOKMARK_SECONDS:
            asked = [TopicPartition(spans, number) for number in range(cluster.partitions[spans])]
            marks = [Bookmark.decode(each.metadata) for each in checked(consumer.committed(asked, _TIMEOUT))]
            self._horizon = min(each.horizon if each else 0 for each in marks)
            self._all_read = min(each.read if each else 0 for each in marks)
            self._bookmarks_at = now
        found = offsets_at(OFFSET_END, consumer, places or [(spans, 0)], _TIMEOUT)
        with contextlib.suppress(KafkaException, ConfigError):  # what we knew still serves
            if now - self._refreshed > _REFRESH_SECONDS or self._topic_has_grown(now):
                self._refreshed = now
                cluster.refresh()
        return found

    def _topic_has_grown(self, now: float) -> bool:
        if now - self._counted_at < _COUNT_SECONDS:
            return False
        self._counted_at, spans = now, self._cluster.topics.spans
        found = self._consumer.list_topics(spans, _TIMEOUT).topics[spans].partitions
        return len(found) > self._cluster.partitions[spans]

    async def close(self) -> None:
        await asyncio.wait([asyncio.wrap_future(self._thread.submit(self._consumer.close))], timeout=1)
        self._thread.shutdown(wait=False)
