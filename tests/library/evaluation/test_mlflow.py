"""The same program, run by MLflow 3 and by tracegrade, with only its import changed."""

import json
import os

import pytest

from tests.library.evaluation.helpers import python
from tests.support.servers import INSTALLED, missing

MLFLOW = """
from mlflow import trace
from mlflow.entities import AssessmentSource, Document, Feedback, SpanType
from mlflow.genai import evaluate
from mlflow.genai.scorers import Scorer, scorer
"""
TRACEGRADE = "from tracegrade import AssessmentSource, Document, Feedback, Scorer, SpanType, evaluate, scorer, trace"
PROGRAM = """
import json

def spread(values):
    return max(values) - min(values)

@scorer
def exact(outputs, expectations):
    return outputs == expectations["expected_response"]

@scorer(aggregations=["min", "max", "mean", "median", "variance", "p90", spread])
def words(outputs):
    return len(outputs.split())

@scorer
def several(inputs, outputs):
    source = AssessmentSource("LLM_JUDGE", "me")
    echoes = Feedback(name="echoes", value="Yes" if inputs["question"][-1] in outputs else "no", source=source)
    return [echoes, Feedback(name="ratio", value=len(outputs) / 7), Feedback(name="kind", value="pass")]

@scorer
def patchy(outputs):
    if "3" in outputs:
        raise ValueError("broke")
    return None if "1" in outputs else Feedback(value=0.25, rationale="why")

class Longer(Scorer):
    name: str = "longer"
    than: int = 0

    def __call__(self, *, outputs):
        return len(outputs) > self.than

@scorer
def retrieved(trace):
    return sum(len(span.outputs) for span in trace.search_spans(span_type=SpanType.RETRIEVER))

@trace(span_type=SpanType.RETRIEVER)
def retrieve(count):
    return [Document(page_content="text")] * count

@trace
def app(question):
    count = int(question[-1])
    if count == 4:
        raise ValueError("down")
    return "word " * len(retrieve(count)) + str(count % 4)

rows = [{"inputs": {"question": f"q{n}"}, "expectations": {"expected_response": "word 1"}} for n in range(7)]
answers = [row | {"outputs": "word " * (n * n % 5) + str(n % 5)} for n, row in enumerate(rows)]
scorers = [exact, words, several, patchy, Longer(than=8), retrieved]
results = evaluate(data=answers, scorers=scorers), evaluate(data=rows, scorers=scorers, predict_fn=app)
print(json.dumps([{key: float(value) for key, value in result.metrics.items()} for result in results]))
"""


def test_scorers_written_for_mlflow_give_the_same_metrics(tmp_path):
    if not (executable := INSTALLED / "mlflow/bin/python").exists():
        missing("MLflow", f"make a virtual environment in {executable.parents[1]}, with mlflow==3.19.0")
    environment = os.environ | {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
        "MLFLOW_GENAI_EVAL_MAX_WORKERS": "2",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
    }
    theirs = json.loads(python(MLFLOW + PROGRAM, executable, env=environment, cwd=tmp_path).splitlines()[-1])
    ours = json.loads(python(TRACEGRADE + PROGRAM).splitlines()[-1])
    assert [metrics.pop("kind/mean") for metrics in ours] == [1, 1]  # in MLflow, "pass" counts as nothing
    assert len(theirs[0]) == 14 and ours == [pytest.approx(metrics) for metrics in theirs]
