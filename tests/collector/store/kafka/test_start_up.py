"""Connecting to the brokers, and the one message that says why it failed."""

import pytest

from tests.collector.store.kafka.support import PASSWORD, scores
from tests.support.servers import free_port
from tests.support.spans import rag
from tracegrade.errors import ConfigError
from tracegrade_collector.settings import load_settings
from tracegrade_collector.store import kafka


def refusal(collector):
    done = collector.run("serve")
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    return " ".join(line for line in (done.stdout + done.stderr).splitlines() if "Created" not in line)


def secure(broker, **changes):
    return {
        "kafka_brokers": f"127.0.0.1:{broker.ports['SECURE']}",
        "kafka_tls_ca": broker.folder / "ca.pem",
        "kafka_sasl_username": "grader",
        "kafka_sasl_password": PASSWORD,
        "log_level": "debug",
    } | changes


def test_without_the_extra_the_message_names_it(serve, tmp_path):
    (tmp_path / "confluent_kafka.py").write_text("raise ModuleNotFoundError('No module named confluent_kafka')")
    collector = serve(start=False, kafka_brokers=f"127.0.0.1:{free_port()}", environment={"PYTHONPATH": str(tmp_path)})
    assert "pip install 'tracegrade[kafka]'" in refusal(collector)


def test_without_a_broker_the_message_says_so(monkeypatch):
    monkeypatch.setattr("tracegrade_collector.store.kafka.cluster._PATIENCE", 0.5)
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(ConfigError, match=f"Cannot connect to Kafka at {address}") as caught:
        kafka.connect(load_settings(kafka_brokers=address))
    message = str(caught.value)
    assert "Connection refused" in message and "TRACEGRADE_KAFKA_BROKERS" in message


def test_a_url_for_the_brokers_is_refused_and_its_password_not_shown(serve):
    message = refusal(serve(start=False, kafka_brokers=f"sasl_ssl://grader:{PASSWORD}@127.0.0.1:{free_port()}"))
    assert "host:port" in message and PASSWORD not in message


def test_a_compacted_topic_is_refused(replicas, backend):
    replicas.broker.create(replicas.topic, 1, {"cleanup.policy": "compact"})
    assert "cleanup.policy" in refusal(replicas.new(backend))


def test_sasl_and_mutual_tls_carry_spans(replicas, backend, broker):
    [scorer] = replicas.start(1, backend, **secure(broker))
    mutual = {
        "kafka_brokers": f"127.0.0.1:{broker.ports['MUTUAL']}",
        "kafka_tls_ca": broker.folder / "ca.pem",
        "kafka_tls_certificate": broker.folder / "client.pem",
        "kafka_tls_key": broker.folder / "client.key",
    }
    [receiver] = replicas.start(1, role="receive", code=None, **mutual)
    receiver.send(trace := rag())
    backend.wait_for_all(trace)
    assert scores(backend, trace) == [3]
    assert PASSWORD not in scorer.log


@pytest.mark.parametrize(
    ("changes", "named"),
    [({"kafka_sasl_password": "wrong-" + PASSWORD}, "SASL_PASSWORD"), ({"kafka_tls_ca": None}, "KAFKA_TLS_CA")],
)
def test_bad_credentials_are_named_and_not_shown(replicas, backend, broker, changes, named):
    message = refusal(replicas.new(backend, **secure(broker, **changes)))
    assert message.count("Cannot connect to Kafka") == 1
    assert named in message and PASSWORD not in message


def test_a_replica_that_would_lose_the_groups_spans_does_not_start(replicas):
    assert "OTEL_EXPORTER_OTLP_ENDPOINT" in refusal(replicas.new())


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"ROLE": "receive"}, "KAFKA_BROKERS"),
        ({"KAFKA_TOPIC": "my spans"}, "KAFKA_TOPIC"),
        ({"KAFKA_SASL_PASSWORD": PASSWORD}, "KAFKA_SASL_USERNAME"),
        (
            {"KAFKA_SASL_USERNAME": "grader", "KAFKA_SASL_PASSWORD": PASSWORD, "KAFKA_SECURITY_PROTOCOL": "PLAINTEXT"},
            "would ignore",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(monkeypatch, variables, named):
    for name, value in variables.items():
        monkeypatch.setenv(f"TRACEGRADE_{name}", value)
    with pytest.raises(ConfigError, match=named) as caught:
        load_settings()
    assert PASSWORD not in str(caught.value)
