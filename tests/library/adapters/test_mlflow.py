"""What was written for MLflow, unchanged, with the real MLflow."""

import pytest

from tests.library.adapters.helpers import ENVIRONMENT, findings, python_of
from tests.support import collector as collectors
from tests.support import spans
from tests.support.provider import Provider, verdict
from tests.support.servers import wait_until
from tracegrade import keys

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    with Provider() as provider:
        return findings("mlflow", "with_mlflow.py", tmp_path_factory.mktemp("mlflow"), provider)


def test_a_predict_fn_that_mlflow_traces_keeps_its_spans_and_expectations(found):
    assert found["spans_of_an_app_that_imports_mlflow_late"] == {
        "tools": [[f"look_up:Q{n} in agent", None] for n in range(3)],
        "facts": [[f"q{n}", None] for n in range(3)],
    }
    assert found["spans_under_other_settings"] == [{"tools": [["look_up:Q0 in agent", None]]}] * 2


def test_its_traces_are_data(found):
    assert "label" in found["traces_as_data"].pop("aligning")  # it read them, and found none
    assert found["traces_as_data"] == {
        "tools": [[f"look_up:Q{n} in agent" for n in range(3)]] * 3,
        "labelled": {"facts": [["logged in MLflow", None]]},
        "direct": "yes",
    }


def test_functions_classes_feedback_and_ensembles(found):
    results = dict(found["own_code"])
    assert "no luck" in results.pop("broken")[0]
    assert type(results["length"][0][0]) is int
    passed, failed = [[True, True]], [[False, False]]
    others = {"length": [[9, True]], "ours": [["no", False]]}
    assert results == others | {"one": passed, "longer": failed, "both": passed, "mixed": failed}


def test_its_judges_become_ours_with_their_arguments(found):
    assert len(found["every_built_in"]) >= 24 and set(found["every_built_in"].values()) == {True}
    assert found["custom_judges"] == [True] * 3


def test_judges_that_a_scorer_calls_are_ours_there_and_only_there(found):
    assert found["judges_inside_code"] == {
        "wrapping": [[" ".join(["tracegrade.assessments/openai:/scripted"] * 3), None]],
        "outside": "mlflow.entities.assessment",
    }


def test_a_file_registers_and_starts_scorers_here_and_not_in_mlflow(found):
    assert found["monitoring"] == [[["safe", 0.25, "status = 'OK'"]], ["fluency", "safe"], 0]
    assert found["registering"] == {"safe": [["yes", True]], "long": [[True, True]]}


def test_what_cannot_run_is_refused_by_name_and_line(found):
    model, level, metric, experiment, override, unchosen, offline = found["refusals"]
    assert "line 4: The mlflow scorer 'fluency'" in model and "gateway" in model
    assert "line 2: The mlflow scorer 'turns'" in level and "Remove `session_level=`" in level
    assert "line 3: The mlflow scorer 'latency'" in metric and "@scorer" in metric
    assert "line 2: " in experiment and "Remove `experiment_id=`" in experiment
    assert "line 6: The mlflow scorer 'safety'" in override and "`instructions`" in override
    assert unchosen is None
    assert "'safety'" in offline and "databricks" in offline


THEIRS = "from mlflow.entities import Feedback\nfrom mlflow.genai.scorers import Guidelines, Safety, scorer\n"
OURS = "from tracegrade import Feedback, Guidelines, Safety, scorer\n"
CHECKS = """
@scorer
def searches(trace, outputs):
    return Feedback(value=len(trace.search_spans(span_type="RETRIEVER")), rationale=outputs, metadata={"a": "b"})

safe = Safety()
brief = Guidelines(name="brief", guidelines=["Use five words at most."])
"""


def test_a_collector_gives_the_same_assessments_with_either_import(serve, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(collectors, "COMMAND", [python_of("mlflow"), *collectors.COMMAND[1:]])
    file = tmp_path / "checks.py"
    file.write_text(THEIRS + CHECKS)

    def assessed():
        collector.send(trace := spans.rag())
        collector.wait_until_settled(120)
        found = spans.assessments(backend.wait_for(trace[0]), *backend.evaluations(trace[0]))
        return {name: one | {keys.SCORER_VERSION: None} for name, one in found.items()}  # a hash of the file

    with Provider(answer=lambda call: verdict("no") if "five words" in call.prompt else None) as provider:
        collector = serve(backend, environment=ENVIRONMENT | provider.env(), scorers="checks.py", judge_cache_days=0)
        theirs = assessed()
        file.write_text(THEIRS + CHECKS.replace('"brief"', '"short"'))
        wait_until(lambda: "short" in assessed(), 120, lambda: collector.log)
        file.write_text(OURS + CHECKS)
        ours = wait_until(lambda: "brief" in (now := assessed()) and now, 120, lambda: collector.log)
    assert theirs == ours
    labels = {name: one.get("gen_ai.evaluation.score.label") for name, one in theirs.items()}
    assert labels == {"searches": None, "safety": "yes", "brief": "no"}
    assert theirs["searches"]["gen_ai.evaluation.score.value"] == 1
