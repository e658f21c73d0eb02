"""The parts that a collector has in Kafka's versions."""

from tracegrade_collector.grading.grader import Grader
from tracegrade_collector.offload import Offloaded
from tracegrade_collector.settings import Settings
from tracegrade_collector.store.disk.database import Database
from tracegrade_collector.store.kafka.cluster import Cluster
from tracegrade_collector.store.kafka.ledger import SharedLedger, SharedReceipts
from tracegrade_collector.store.kafka.parking import KafkaParking
from tracegrade_collector.store.kafka.store import KafkaJournal
from tracegrade_collector.telemetry.logs import log
from tracegrade_collector.telemetry.metrics import Metrics


class Replica:
    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        database: Database,
        metrics: Metrics,
        redact: Offloaded | None,
    ) -> None:
        self._settings, self._database = settings, database
        if database.connection.execute("SELECT 1 FROM records LIMIT 1").fetchone():
            log.warning(
                "%s holds unsent spans from a run without Kafka. To send them, run a collector on that directory "
                "without TRACEGRADE_KAFKA_BROKERS.",
                settings.data_dir,
            )
        self.journal = KafkaJournal(cluster, settings, metrics, redact)
        self.parking = KafkaParking(cluster, self.journal.writer)

    def ledger(self, grader: Grader) -> SharedLedger:
        receipts = grader.receipts = SharedReceipts(self._database, self.journal)
        return SharedLedger(self._settings, self._database, self.journal, receipts)
