"""Feedback that reaches any replica, for a trace whose partition may have moved."""

import os

import pytest

from tests.collector.store.kafka.support import PARTITIONS, flat, trace_on
from tests.support.feedback import by_each_way, post, register_diagnosis, results_on
from tests.support.servers import wait_until


@pytest.mark.slow
def test_late_feedback_by_each_way_is_found_in_jaeger_although_its_partition_has_moved(replicas, jaeger):
    service, environment = f"shop-{os.urandom(4).hex()}", {"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.http_url}
    options = {"environment": environment, "scorers": "checks.py@0.5", "trace_timeout_seconds": 2}
    first, second, third = replicas.start(3, **options)
    traces = [trace_on(number % PARTITIONS) for number in range(3 * PARTITIONS)]
    roots, ids = [trace[0] for trace in traces], {trace[0].trace_id.hex() for trace in traces}
    first.send(flat(traces), service)
    for root in roots:
        post(third, root, "http", True)
    wait_until(lambda: jaeger.find(service, {"eval.http": "true"}) == ids, 60, replicas.logs)
    replicas.wait_until_settled()
    assert first.stop() == 0
    replicas.start(1, **options)

    by_each_way(second, roots)
    for root in roots:
        post(third, root, "http")
    for way in "python", "http", "log":
        wait_until(lambda way=way: jaeger.find(service, {f"eval.{way}": "false"}) == ids, 60, replicas.logs)
    replicas.wait_until_settled()
    for root in roots:
        late = [each for each in jaeger.spans(root.trace_id.hex()) if each["name"] == "evaluation"]
        assert {each.get("parentSpanId") for each in late} == {root.span_id.hex()}

    def total(metric, **labels):
        return sum(each.metric(metric, **labels) for each in replicas.scoring)

    assert total("feedback_total", value="false") == 3 * len(roots)
    assert (
        total("feedback_replaced_total", value="true")
        == total("feedback_outcomes_total", outcome="repeat")
        == len(roots)
    )


@pytest.mark.slow
def test_a_thumbs_down_gets_its_diagnosis_from_a_replica_that_never_had_the_trace(replicas, backend):
    first, second = (register_diagnosis(replicas.new(backend, code=None)) for _ in range(2))
    first.start()
    replicas.wait_for_balance()
    traces = [trace_on(number, answer=f"Answer {number}") for number in range(PARTITIONS)]
    for part in slice(1, 3), slice(0, 1):
        first.send(flat(trace[part] for trace in traces))
    backend.wait_for_all(flat(traces))
    replicas.wait_until_settled()
    assert first.stop() == 0
    second.start()
    for number, (root, *_) in enumerate(traces):
        post(second, root)
        [(holder, event)] = wait_until(
            lambda root=root: results_on(backend.trace(root.trace_id), "CODE"), 60, replicas.logs
        )
        assert (holder.parent_span_id, event["gen_ai.evaluation.score.label"]) == (
            root.span_id,
            f"3 spans: Answer {number}",
        )
