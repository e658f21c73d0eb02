"""Scores that wait for a backend's API are in Kafka, and not on a replica's disk."""

import pytest

from tests.collector.store.kafka.support import PARTITIONS, flat, trace_on
from tests.support.score_api import ScriptedApi
from tests.support.servers import wait_until


@pytest.mark.slow
def test_the_next_owner_writes_what_a_killed_replica_had_not(replicas, backend):
    api = ScriptedApi(lambda call: (503, ""))
    first, second = replicas.start(2, backend, **api.settings)
    traces = [trace_on(number % PARTITIONS) for number in range(12)]
    first.send(flat(traces))
    backend.wait_for_all(flat(traces))
    replicas.wait_until_settled()
    wait_until(lambda: first.metric("score_writes_total", outcome="failed"))
    first.kill()
    api.script = lambda call: None

    wait_until(lambda: replicas.broker.uncommitted(f"{replicas.topic}.tracegrade.scores", replicas.group) == 0, 120)
    api.stop()
    assert [[each["value"] for each in api.scores(trace[0])] for trace in traces] == [[3]] * 12
    assert second.metric("score_writes_total", outcome="written") == 12 and backend.repeats() == 0
