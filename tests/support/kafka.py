"""A real Kafka broker, and a real OpenTelemetry Collector that writes to it. Both listen on loopback only."""

import contextlib
import os
import string
import subprocess

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.servers import CONFIGS, free_port, installed, listening, wait_until

# Starting fast matters more than running fast.
_JAVA = ["java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
_NO_COORDINATOR = (
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
)


class Broker:
    """`listeners` maps more listeners' names to their security protocols. `properties` are added as they are."""

    def __init__(self, folder, listeners=None, properties=""):
        self._java = [*_JAVA, "-cp", f"{installed('kafka')}/*"]
        listeners = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT"} | (listeners or {})
        self.ports = {name: free_port() for name in listeners}
        self.address = f"127.0.0.1:{self.ports['PLAINTEXT']}"
        base = string.Template((CONFIGS / "kafka.properties").read_text()).safe_substitute(
            KAFKA_PORT=self.ports["PLAINTEXT"], CONTROLLER_PORT=self.ports["CONTROLLER"], DATA_DIR=folder / "data"
        )
        self._file, self._log = folder / "kafka.properties", folder / "kafka.log"
        self._file.write_text(
            f"{base}\nlisteners={','.join(f'{name}://127.0.0.1:{port}' for name, port in self.ports.items())}\n"
            f"listener.security.protocol.map={','.join(map(':'.join, listeners.items()))}\n{properties}"
        )
        storage = [*self._java, "kafka.tools.StorageTool", "format", "-t", "5L6g3nShT-eMCtK--X86sw", "-c", self._file]
        subprocess.run(storage, check=True, capture_output=True)
        self.start()

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen([*self._java, "kafka.Kafka", self._file], stdout=log, stderr=log)
        wait_until(lambda: self.process.poll() is not None or listening(self.ports["PLAINTEXT"]), 90)
        assert self.process.poll() is None, self._log.read_text()
        Producer(self.config()).list_topics(timeout=60)

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def config(self, **more):
        return {"bootstrap.servers": self.address, "log_level": 0} | {k.replace("_", "."): v for k, v in more.items()}

    def create(self, topic, partitions, config=None):
        admin = AdminClient(self.config())
        admin.create_topics([NewTopic(topic, partitions, config=config or {})])[topic].result()

    def write(self, topic, records):
        """Each record is the keywords of `Producer.produce`. The partitioner is the Collector's."""
        producer, errors = Producer(self.config(partitioner="fnv1a_random", enable_idempotence=True)), []
        for record in records:
            producer.produce(topic, **record, on_delivery=lambda error, _: errors.append(error))
        assert producer.flush(30) == 0 and not any(errors), errors

    def read(self, topic):
        """Every record of a topic."""
        with contextlib.closing(self._consumer("reader")) as consumer:
            left, messages = set(consumer.list_topics(topic, 30).topics[topic].partitions), []
            consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in left])
            while left:
                if (message := consumer.poll(30)).error() is None:
                    messages.append(message)
                else:
                    assert message.error().code() == KafkaError._PARTITION_EOF, message.error()
                    left.discard(message.partition())
            return messages

    def uncommitted(self, topic, group):
        """How many records lie beyond the group's offsets."""
        with contextlib.closing(self._consumer(group)) as consumer:
            partitions = [TopicPartition(topic, n) for n in consumer.list_topics(topic, 30).topics[topic].partitions]
            offsets = wait_until(lambda: _committed(consumer, partitions), 60, "the group has a coordinator")
            return sum(consumer.get_watermark_offsets(each, 30)[1] - max(each.offset, 0) for each in offsets)

    def _consumer(self, group):
        return Consumer(
            self.config(group_id=group, enable_auto_commit=False, enable_partition_eof=True, fetch_wait_max_ms=10)
        )


def _committed(consumer, partitions):
    """None while a broker that has just started is loading its groups."""
    try:
        return consumer.committed(partitions, 30)
    except KafkaException as error:
        if error.args[0].code() not in _NO_COORDINATOR:
            raise
        return None


@contextlib.contextmanager
def otelcol(broker, topic, folder, *settings):
    """The Go Collector with its Kafka exporter. Gives its gRPC address."""
    port = free_port()
    settings = "service.pipelines.traces.exporters=[kafka]", f"exporters.kafka.traces.topic={topic}", *settings
    variables = {"GRPC_PORT": str(port), "KAFKA_PORT": str(broker.ports["PLAINTEXT"]), "QUEUE_DIR": str(folder / "q")}
    log_file = folder / f"otelcol-{port}.log"
    with log_file.open("wb") as log:
        command = [installed("otelcol"), "--config", CONFIGS / "otelcol.yaml", *(f"--set={each}" for each in settings)]
        process = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
    try:
        wait_until(lambda: listening(port), what=log_file.read_text)
        yield f"127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()
