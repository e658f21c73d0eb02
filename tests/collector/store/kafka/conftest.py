import os
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from tests.collector.store.kafka.support import CHECKS, PARTITIONS, PASSWORD
from tests.support.collector import Collector
from tests.support.servers import wait_until

pytest.importorskip("confluent_kafka")


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """Besides plain text, it has listeners with TLS and a password, with TLS and tokens, and with mutual TLS."""
    from tests.support.kafka import Broker

    folder, authority = tmp_path_factory.mktemp("kafka"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name in "server", "client":
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        (folder / f"{name}.key").write_bytes(_as_pkcs8(issued.private_key_pem.bytes()))
    (folder / "keystore.pem").write_bytes((folder / "server.key").read_bytes() + (folder / "server.pem").read_bytes())
    properties = f"""
        ssl.keystore.type=PEM
        ssl.keystore.location={folder}/keystore.pem
        ssl.truststore.type=PEM
        ssl.truststore.location={folder}/ca.pem
        listener.name.mutual.ssl.client.auth=required
        listener.name.secure.sasl.enabled.mechanisms=PLAIN
        listener.name.secure.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule \\
            required user_grader="{PASSWORD}";
        listener.name.oauth.sasl.enabled.mechanisms=OAUTHBEARER
        listener.name.oauth.oauthbearer.connections.max.reauth.ms=3600000
        listener.name.oauth.oauthbearer.sasl.jaas.config=\\
            org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule \\
            required unsecuredLoginStringClaim_sub="broker";
    """
    server = Broker(folder, {"SECURE": "SASL_SSL", "OAUTH": "SASL_SSL", "MUTUAL": "SSL"}, textwrap.dedent(properties))
    server.folder = folder
    yield server
    server.kill()


def _as_pkcs8(pem):
    from cryptography.hazmat.primitives import serialization as s

    return s.load_pem_private_key(pem, None).private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption())


class Replicas:
    """Collectors that share a topic of their own. Each has an empty disk."""

    def __init__(self, broker, folder):
        self.broker, self._folder, self.all = broker, folder, []
        self.topic = f"spans-{os.urandom(4).hex()}"
        self.group = f"tracegrade.{self.topic}"

    def new(self, backend=None, code=CHECKS, **options):
        (folder := self._folder / f"replica-{len(self.all)}").mkdir()
        kafka = {"kafka_brokers": self.broker.address, "kafka_topic": self.topic, "kafka_partitions": PARTITIONS}
        self.all.append(Collector(folder, backend, code=code, **kafka | options))
        return self.all[-1]

    def start(self, count, backend=None, **options):
        """More replicas, once the group has shared out the partitions."""
        with ThreadPoolExecutor(count) as threads:
            started = list(threads.map(Collector.start, [self.new(backend, **options) for _ in range(count)]))
        self.wait_for_balance()
        return started

    @property
    def scoring(self):
        running = [each for each in self.all if each.process and each.process.poll() is None]
        return [each for each in running if each.settings.get("role") != "receive"]

    def wait_for_balance(self, timeout=60):
        def balanced():
            counts = [each.metric("kafka_partitions") for each in self.scoring]
            return not counts or (sum(counts) == PARTITIONS and max(counts) - min(counts) <= 1)

        wait_until(balanced, timeout, self.logs)

    def uncommitted(self):
        return self.broker.uncommitted(self.topic, self.group)

    def wait_until_settled(self):
        wait_until(lambda: self.uncommitted() == 0, 60, self.logs)

    def logs(self):
        return "\n".join(each.log for each in self.all)


@pytest.fixture
def replicas(broker, tmp_path):
    group = Replicas(broker, tmp_path)
    yield group
    for collector in group.all:
        collector.kill()
    print(group.logs())
    assert "Traceback" not in group.logs()
