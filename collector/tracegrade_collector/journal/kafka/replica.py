"""The parts that a collector has in Kafka's versions."""

from collections.abc import Callable

from tracegrade.otlp.signals import Signal
from tracegrade_collector.grading.grader import Grader
from tracegrade_collector.journal.database import Database
from tracegrade_collector.journal.kafka.cluster import Cluster
from tracegrade_collector.journal.kafka.intake import ReplicaIntake
from tracegrade_collector.journal.kafka.journal import KafkaJournal
from tracegrade_collector.journal.kafka.ledger import SharedLedger, SharedReceipts
from tracegrade_collector.journal.kafka.parking import KafkaParking
from tracegrade_collector.logs import log
from tracegrade_collector.metrics import Metrics
from tracegrade_collector.settings import Settings


class Replica:
    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        database: Database,
        metrics: Metrics,
        redact: Callable[[Signal, bytes], bytes] | None,
    ) -> None:
        self._settings, self._database, self._metrics, self._redact = settings, database, metrics, redact
        if database.connection.execute("SELECT 1 FROM records LIMIT 1").fetchone():
            log.warning(
                "%s holds unsent spans from a run without Kafka. To send them, run a collector on that directory "
                "without TRACEGRADE_KAFKA_BROKERS.",
                settings.data_dir,
            )
        self.journal = KafkaJournal(cluster, settings, metrics, redact)
        self.parking = KafkaParking(cluster, self.journal.writer)

    def intake(self, blocker: Callable[[], str | None]) -> ReplicaIntake:
        return ReplicaIntake(self._settings, self.journal, self._metrics, self._redact, blocker)

    def ledger(self, grader: Grader) -> SharedLedger:
        receipts = grader.receipts = SharedReceipts(self._database, self.journal)
        return SharedLedger(self._settings, self._database, self.journal, receipts)
