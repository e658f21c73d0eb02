"""`on_spans` on several replicas."""

import pytest

from tests.collector.store.kafka.support import flat
from tests.support.spans import assessments, attributes
from tests.support.team import CHECKS, REFUNDS, read, team
from tracegrade import scorer


@pytest.mark.slow
def test_three_replicas_score_the_spans_that_one_process_would(replicas, backend, monkeypatch):
    monkeypatch.setenv("TRACEGRADE_MAX_SCORED_SPANS", "4")
    collectors = replicas.start(3, backend, code=CHECKS, settle_seconds=3)
    traces = [team(*range(98, 104), said="Sorry." if number % 2 else "Pay up.") for number in range(36)]
    # Each trace comes in by all three, and its root last.
    for number, collector in enumerate(collectors):
        collector.send([one for trace in traces for one in trace[1:][number::3]])
    collectors[0].send([trace[0] for trace in traces])
    backend.wait_for_all(flat(traces))
    replicas.wait_until_settled()

    def scored(one):
        return assessments(backend.wait_for(one), *backend.evaluations(one))

    small = scorer(lambda inputs: "true" if inputs["amount"] <= 100 else "false", on_spans=REFUNDS)
    for number, (root, agent, _, *refunds) in enumerate(traces):
        results = {one.span_id.hex(): scored(one).get("refund_is_small") for one in refunds}
        labels = {span_id: found["gen_ai.evaluation.score.label"] for span_id, found in results.items() if found}
        assert labels == {each.span_id: each.value for each in small.run(trace=read(traces[number]))}
        assert len(labels) == 4
        polite = "yes" if number % 2 else "no"
        assert scored(agent)["billing_is_polite"]["gen_ai.evaluation.score.label"] == polite
        assert attributes([backend.wait_for(root), *backend.evaluations(root)][-1])["eval.billing_is_polite"] == polite
    assert backend.repeats() == 0
    assert all(collector.metric("results_total") for collector in collectors)
