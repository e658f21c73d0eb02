"""The real Ragas, DeepEval and autoevals. Their model is scripted, so this proves the plumbing alone."""

import json
from unittest.mock import ANY

import pytest

from tests.library.adapters.helpers import ENVIRONMENT, findings, python_of
from tests.support import collector as collectors
from tests.support import spans
from tests.support.provider import Provider, Reply, failure

pytestmark = pytest.mark.slow

# Every field that the metrics under test ask their model for.
SAID = {
    "reason": "Scripted.",
    "score": 8,
    "value": "pass",
    "verdict": 1,
    "truths": ["t"],
    "claims": ["c"],
    "intentions": ["i"],
    "verdicts": [{"verdict": "yes"}],
    "statements": ["s"],
}


def answer(call):
    if "Break down." in call.prompt or "[Submission]: Nice" in call.prompt:
        return failure(400, "refused")
    if "tools" in call.body:
        function = {"name": "select_choice", "arguments": json.dumps({"choice": "C", "reasons": "The same."})}
        message = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
        return Reply(body={"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]})
    if "judge the faithfulness" in call.prompt:
        return json.dumps({"statements": [{"statement": "s", "reason": "r", "verdict": n} for n in (1, 0)]})
    return json.dumps(SAID | {"verdict": "yes"} if call.body["model"] == "gpt-4.1" else SAID)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    with Provider(answer=answer) as provider:
        return findings("metrics", "with_metrics.py", tmp_path_factory.mktemp("metrics"), provider)


class Says:
    def __init__(self, start, part):
        self.start, self.part = start, part

    def __eq__(self, text):
        return isinstance(text, str) and text.startswith(self.start) and self.part in text

    def __repr__(self):
        return f"{self.start}: ...{self.part}..."


NO_LABEL, NO_DOCUMENTS = Says("skip", "expected_response"), Says("skip", "")
REFUSED, NAN = Says("error", "refused"), Says("error", "nan")


def test_no_library_is_imported_for_the_metric_of_another(found):
    assert found["only_its_own_library_is_imported"] == []


def test_autoevals(found):
    assert found["of_autoevals"] == {
        "exact_match": [[1, None], [0, None], NO_LABEL],
        "near": [[1, True], [pytest.approx(0, abs=0.3), False], NO_LABEL],
        "patchy": [NAN, Says("error", "broke"), Says("skip", "no score")],
        "factuality": [[1, None], REFUSED, NO_LABEL],
        "json_diff": [[1, None]],
        "valid_json": [[1, None]],
        "numeric_diff": [[1, None], Says("error", "list with list")],
        "list_contains": [Says("error", "int with int"), [1, None]],
    }


def test_deepeval(found):
    assert found["of_deepeval"] == {
        "exact_match": [[1, True], [0, False], NO_LABEL],
        "patchy": [NAN, Says("error", "broke"), Says("error", "down")],
        "is_right": [[0.8, True], [0.8, True], NO_LABEL],
        "faithfulness": [[1, True], REFUSED, NO_DOCUMENTS],
        "tool_correctness": [[1, True], [0, False]],
        "conversation_completeness": [[1, True]],
    }


def test_calls_that_overlap_do_not_share_a_metrics_state(found):
    scores = [[0, False], [1, False], [2, True], [3, True]]
    assert found["state_under_concurrency"] == {"stateful": scores, "left": [None, []]}


def test_ragas(found):
    assert found["of_ragas"] == {
        "exact_match": [[1, None], [0, None], NO_LABEL],
        "faithfulness": [[0.5, None], REFUSED, NO_DOCUMENTS],
        "patchy": [[0.5, None], Says("error", ""), Says("error", "Lyon")],
        "kind": [["pass", True]] * 3,
        "critic": [[1, True], REFUSED, [1, True]],
        "string_present": [[1, None], [0, None], NO_LABEL],
        "tool_call_accuracy": [[1, None], [0, None]],
        "unready": [Says("The ragas scorer 'kind'", "metric.llm ="), Says("The ragas scorer 'faithfulness'", "LLM")],
    }


def test_metrics_serve_in_ensembles_and_scorer_files(found):
    assert found["in_ensembles_and_files"] == {
        "least": [[1, None], [0, None], NO_LABEL],
        "both": [[True, True], [False, False], NO_LABEL],
        "levenshtein": [[1, None], ANY, NO_LABEL],
        "exact_match": [[1, None], [0, None], NO_LABEL],
        "pattern_match": [[1, True], [0, False], [0, False]],
        "chosen": ["levenshtein", "pattern_match"],
    }


def test_a_metric_says_which_way_is_better(found):
    assert found["directions"] == [False, True, True, False]  # in DeepEval 4.3, a toxicity of 1 is a clean answer


LIVE = """
import autoevals, openai
from deepeval.metrics import FaithfulnessMetric
from deepeval.models import GPTModel
from ragas.llms import llm_factory
from ragas.metrics.collections import Faithfulness

of_ragas = scorer(Faithfulness(llm=llm_factory("scripted", client=openai.AsyncOpenAI())), name="of_ragas")
of_deepeval = FaithfulnessMetric(model=GPTModel(model="gpt-4.1"))
of_autoevals = autoevals.ValidJSON()
"""


def test_a_collector_runs_a_metric_of_each_library(serve, backend, monkeypatch):
    monkeypatch.setattr(collectors, "COMMAND", [python_of("metrics"), *collectors.COMMAND[1:]])
    with Provider(answer=answer) as provider:
        collector = serve(backend, environment=ENVIRONMENT | provider.env(), code=LIVE)
        for _ in range(2):  # the second finds the clients' connections open
            collector.send(trace := spans.rag())
            collector.wait_until_settled(120)
            found = spans.assessments(backend.wait_for(trace[0]), *backend.evaluations(trace[0]))
            values = {name: one.get("gen_ai.evaluation.score.value") for name, one in found.items()}
            assert values == {"of_ragas": 0.5, "faithfulness": 1, "valid_json": 0}, (found, collector.log)
