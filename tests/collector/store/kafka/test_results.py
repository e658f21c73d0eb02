"""Results and alerts of a group of replicas."""

import pytest

from tests.collector.store.kafka.support import PARTITIONS
from tests.support.results import CHECKS, Webhook, stored, traffic, turn, wait_for_rows
from tests.support.servers import wait_until
from tests.support.spans import assessments
from tracegrade.errors import TracegradeError
from tracegrade_collector.results import Label, Verdict
from tracegrade_collector.results.access import write_results
from tracegrade_collector.settings import Settings


@pytest.mark.slow
def test_a_group_has_one_set_of_results_and_sends_one_alert(replicas, backend):
    with Webhook() as webhook:
        group = replicas.start(3, backend, code=CHECKS, alert_webhook=webhook.url)
        outsider = replicas.new()  # which never runs, and has an empty disk
        for replica in group:
            traffic(replica, 150)
        wait_for_rows(outsider, 450)
        failures = traffic(group[0], 150, version="2", bad_tier="gold")
        assert set(webhook.wait_for(1)["trace_ids"]) <= failures
        for reader in outsider, *group:
            wait_for_rows(reader, 600)
            results = stored(reader)
            helpful = results.scorers["helpful"]
            assert len(results) == 600
            assert helpful.verdicts.count(Verdict.FAILED) == len(helpful.rationales) == 18 + len(failures)
            assert all(results.attributes["customer.tier"].codes)
        assert not outsider.settings["data_dir"].exists()
        wait_until(lambda: all(replica.metric("quality_dropped") for replica in group))

        label = Label(results.trace_id(0), "thumbs", False, b"", b"", 1.0)
        write_results(Settings(kafka_brokers=replicas.broker.address, kafka_topic=replicas.topic), labels=[label])
        assert stored(group[1]).labels == [label]

        for replica in group:
            assert replica.stop() == 0
        [newcomer] = replicas.start(1, backend, code=CHECKS, alert_webhook=webhook.url)
        traffic(newcomer, 400, every=400)
        assert webhook.wait_for(2)["status"] == "resolved"
        wait_for_rows(outsider, 1000)
        assert len(webhook.messages) == 2


def test_a_topic_that_cannot_be_created_costs_only_results(replicas, backend):
    topic = f"{replicas.topic}.tracegrade.results"
    # Kafka refuses a name that differs from another only in its dots and underscores.
    replicas.broker.create(topic.replace(".", "_"), PARTITIONS)
    [replica] = replicas.start(1, backend, code=CHECKS)
    replica.send(trace := turn())
    assert "helpful" in assessments(backend.wait_for(trace[0]))
    replica.wait_for_log(f"--create --topic {topic} --partitions 1")
    wait_until(lambda: replica.metric("results_lost_total") == 1)
    with pytest.raises(TracegradeError, match=f"no topic {topic}"):
        stored(replica)
