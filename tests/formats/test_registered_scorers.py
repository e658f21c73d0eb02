"""Every kind of scorer that an earlier release registered loads and scores. `app/register.py` defines them."""

import sys

import pytest

import tracegrade
from tests.formats.samples import each_release, restore
from tests.formats.write import APP, as_trace
from tests.support.provider import Provider
from tests.support.spans import rag, span, typed
from tracegrade.scoring.case import Case
from tracegrade.scoring.runner import Runner

pytestmark = each_release

WRITTEN_BY = {"1": (3, 11)}  # scorers that are stored by value hold that Python's bytecode
BUILT_IN = """
completeness conversation_completeness conversational_guidelines conversational_role_adherence conversational_safety
conversational_tool_call_efficiency correctness equivalence expectations_guidelines fluency guidelines
knowledge_retention pii_detection regex_match relevance_to_query response_length retrieval_groundedness
retrieval_sufficiency safety summarization tool_call_correctness tool_call_efficiency
"""
# The last value of each, and whether it passes.
BY_REFERENCE = {
    **dict.fromkeys([*BUILT_IN.split(), "retrieval_relevance"], ("yes", True)),
    **dict.fromkeys(["aligned", "emails", "exact_calls", "judge_text", "own_retention", "tuned"], ("yes", True)),
    **dict.fromkeys(["judge_bool", "judge_session", "judge_trace", "module_class", "module_function"], (True, True)),
    **dict.fromkeys(["agg_all", "agg_any", "panel"], (True, True)),
    **dict.fromkeys(["maximum", "mean", "minimum", "module_async"], (4, None)),
    "majority_vote": ("yes", True),
    "module_ensemble": (4, True),
    "user_frustration": ("none", True),
    "judge_grade": (5, True),
    "judge_list": (["yes"], None),
    "judge_optional": (1.0, None),
}
BY_VALUE = {
    **dict.fromkeys(["script_async_judge", "script_judge", "script_subclass"], ("yes", True)),
    **dict.fromkeys(["script_class", "script_documents"], (True, True)),
    "script_ensemble": (2, None),
    "script_function": (1, None),
    "script_grade": (5, False),
    "script_pass_if": (4, False),
    "script_public_names": ("all", None),
    "script_session": (2, None),
}
EXPECTATIONS = {
    "expected_response": "30 days",
    "guidelines": ["Is kind."],
    "expected_tool_calls": [{"name": "look_up"}],
}


@pytest.fixture
def provider(release, tmp_path, monkeypatch):
    restore(release / "scorers", tmp_path / "data")
    monkeypatch.syspath_prepend(APP)
    monkeypatch.delitem(sys.modules, "shop_checks", raising=False)  # other tests have a module of this name
    with Provider() as server:
        yield server.use(monkeypatch)
    sys.modules.pop("shop_checks", None)


@pytest.fixture
def expected(release):
    return BY_REFERENCE | (BY_VALUE if sys.version_info[:2] == WRITTEN_BY[release.name] else {})


def turn():
    spans = rag(session="chat")
    return [*spans, span("look_up", spans[0], typed("TOOL", {"topic": "returns"}, "30 days"))]


def result_of(scorer):
    if scorer.is_session_level_scorer:
        case = Case(None, session=[as_trace(turn()), as_trace(turn())])
    else:
        case = Case(as_trace(turn()), expectations=EXPECTATIONS)
    outcome = Runner(scorer).score(case)
    return outcome.skip or outcome.error or (outcome.feedbacks[-1].value, outcome.passed)


def test_each_scores_as_it_did(provider, expected):
    assert {scorer.name: result_of(scorer) for scorer in tracegrade.list_scorers()} == expected


def test_each_can_be_shown_and_registered_again(provider, expected):
    for scorer in tracegrade.list_scorers():
        assert scorer.name in repr(scorer)
        scorer.register()
    assert {scorer.name: result_of(scorer) for scorer in tracegrade.list_scorers()} == expected


def test_settings_versions_and_lessons_are_kept(provider):
    assert tracegrade.get_scorer(name="response_length", version=1).max_length == 1
    assert tracegrade.get_scorer(name="response_length").scorer_version == 2
    aligned = tracegrade.get_scorer(name="aligned")
    assert (aligned.alignment.before, aligned.alignment.after) == (0, 1)
    aligned(outputs="It is late.")
    tracegrade.get_scorer(name="tuned")(outputs="It is late.")
    taught, tuned = provider.calls
    assert "Apologise for a delay." in taught.prompt and "No apology." in taught.prompt
    assert (tuned.body["model"], tuned.body["temperature"], tuned.headers["team"]) == ("other", 0.5, "shop")


def test_the_collector_loads_each(provider, expected, serve, backend):
    collector = serve(backend, environment={"PYTHONPATH": str(APP)})
    assert {name for name in expected if collector.metric("scorer_sample_rate", scorer=name) != 1} == set()
