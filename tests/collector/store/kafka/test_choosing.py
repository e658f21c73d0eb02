"""Rules and suspects on several replicas."""

import pytest

from tests.collector.store.kafka.support import flat
from tests.support.spans import assessments, rag
from tracegrade.scoring.sampling import sample_point

CODE = """
@scorer
def polite(outputs: str):
    return "rude" not in outputs

@scorer
def judge(outputs: str):
    return "sorry" not in outputs

polite.register().start(sampling_config=ScorerSamplingConfig(1))
config = ScorerSamplingConfig(0.1, also_when="feedback.polite = 'false'", suspect_rate=0.3)
judge.register().start(sampling_config=config)
"""


@pytest.mark.slow
def test_three_replicas_sample_and_follow_rules_as_one_would_and_share_the_suspects(replicas, backend):
    group = replicas.start(3, backend, code=CODE)
    answers = ["A rude one.", "I am sorry.", *(f"It takes {days} days." for days in range(8))] * 45
    traces = list(map(rag, answers))
    for number, replica in enumerate(group):
        replica.send(flat(traces[number::3]))
    replicas.wait_until_settled()

    suspects = []
    for trace, answer in zip(traces, answers, strict=True):
        way = assessments(backend.wait_for(trace[0])).get("judge", {}).get("tracegrade.selected_by")
        if sample_point(trace[0].trace_id) < 0.1:
            assert way == "sample"
        elif "rude" in answer:
            assert way == "rule"
        elif way:
            assert way == "suspect"
            suspects.append(answer)
    assert len(suspects) == pytest.approx(0.3 * len(traces), rel=0.15)
    assert all(replica.metric("targeted_results_total", selected_by="suspect") for replica in group)


CASCADE = """
for number in range(8):
    quick = Guidelines(name=f"rule{number}", guidelines=f"It keeps rule {number}.", model_api="decisions")
    quick.register().start(sampling_config=ScorerSamplingConfig(1))
Safety().register().start(sampling_config=ScorerSamplingConfig(also_when="feedback.rule7 = 'no'"))
"""


@pytest.mark.slow
def test_three_replicas_ask_a_decision_model_once_a_trace_and_a_chat_model_where_it_fails(replicas, backend, provider):
    provider.decide = lambda question, call: "no" if "rude" in call.prompt else None
    group = replicas.start(3, backend, code=CASCADE, environment=provider.env(), hold_seconds=120)
    answers = [f"A {'kind' if number % 5 else 'rude'} one, number {number}." for number in range(30)]
    traces = list(map(rag, answers))
    for number, replica in enumerate(group):
        replica.send(flat(traces[number::3]))
    replicas.wait_until_settled()

    for trace, answer in zip(traces, answers, strict=True):
        found = assessments(backend.wait_for(trace[0]))
        assert len(found) == 8 + ("rude" in answer)
        assert "rude" not in answer or found["safety"]["tracegrade.selected_by"] == "rule"
        [asked] = [call for call in provider.calls if call.path.endswith("/decisions") and answer in call.prompt]
        assert (len(asked.body["questions"]), asked.prompt.count(answer)) == (8, 1)
    assert len(provider.calls) == 30 + 6
