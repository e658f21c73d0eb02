"""What reaches the backend for a scored trace."""

import pytest

from tests.support.spans import assessments, attributes, rag

CHECKS = """
@scorer
def mentions_days(outputs: str):
    return Feedback(value="days" in outputs, rationale="Looked for days.", metadata={"looked_for": "days"})

@scorer
def word_count(outputs: str):
    return len(outputs.split())

@scorer
async def tone(inputs: str, outputs: str):
    return Feedback(value="yes", source=AssessmentSource("llm_judge", "fake:/model"))
"""


@pytest.mark.parametrize("backend", ["http", "grpc"], indirect=True)
def test_results_are_events_and_attributes_on_the_root(serve, backend):
    collector = serve(backend, code=CHECKS)
    root, *children = trace = rag()
    collector.send(trace)

    got = backend.wait_for(root)
    events = assessments(got)
    assert events["mentions_days"].pop("tracegrade.scorer_version")
    assert events["mentions_days"] == {
        "gen_ai.evaluation.name": "mentions_days",
        "gen_ai.evaluation.score.value": 1.0,
        "gen_ai.evaluation.score.label": "true",
        "gen_ai.evaluation.explanation": "Looked for days.",
        "tracegrade.source": "CODE",
        "tracegrade.source_id": "default",
        "tracegrade.sample_rate": 1.0,
        "tracegrade.metadata.looked_for": "days",
    }
    assert events["word_count"]["gen_ai.evaluation.score.value"] == 4.0
    assert "gen_ai.evaluation.score.label" not in events["word_count"]
    assert (events["tone"]["tracegrade.source"], events["tone"]["tracegrade.source_id"]) == ("LLM_JUDGE", "fake:/model")
    added = {key: value for key, value in attributes(got).items() if key not in attributes(root)}
    assert added == {"eval.mentions_days": True, "eval.word_count": 4, "eval.tone": "yes", "tracegrade.verdict": "pass"}
    assert [backend.wait_for(child) for child in children] == children
    collector.wait_until_settled()
    assert len(backend.spans) == 3
