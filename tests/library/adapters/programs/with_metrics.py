import sys
import threading
import warnings
from pathlib import Path

from finding import finding, graded, refusal

import tracegrade as tg
from tracegrade.loading import load_scorers

warnings.simplefilter("ignore", DeprecationWarning)
ASKED = {"inputs": {"question": "Capital of France?"}}
ROWS = [
    ASKED | {"outputs": "Paris", "expectations": {"expected_response": "Paris"}, "documents": ["Paris is it."]},
    ASKED | {"outputs": "Nice", "expectations": {"expected_response": "Paris"}, "documents": ["Break down."]},
    ASKED | {"outputs": "Lyon"},
]
CALLS = [
    ASKED
    | {"outputs": "Paris", "tool_calls": [{"name": name, "arguments": {"q": "France"}, "result": "Paris"}]}
    | {"expectations": {"expected_tool_calls": [{"name": "search", "arguments": {"q": "France"}}]}}
    for name in ("search", "guess")
]

import autoevals  # noqa: E402
import openai  # noqa: E402


@finding
def only_its_own_library_is_imported():
    graded(ROWS, [autoevals.ExactMatch()])
    return sorted({"mlflow", "ragas", "deepeval"} & set(sys.modules))


@finding
def of_autoevals():
    class Patchy(autoevals.score.Scorer):
        def _run_eval_sync(self, output, expected=None, **kwargs):
            given = {"Paris": {"score": float("nan")}, "Nice": {"score": 0, "error": ValueError("broke")}}
            return autoevals.Score("patchy", **given.get(output, {}))

    asking = {"model": "scripted", "client": openai.OpenAI(max_retries=0)}
    near = tg.scorer(autoevals.Levenshtein(), name="near", pass_if=lambda value: value > 0.5)
    metrics = [autoevals.ExactMatch(), near, Patchy(), autoevals.Factuality(**asking)]
    values = [ASKED | {"outputs": {"n": 1}, "expectations": {"expected_response": {"n": 1}}}]
    cells = [ASKED | {"outputs": text, "expectations": {"expected_response": text}} for text in ("4", '["a"]')]
    return (
        graded(ROWS, metrics)
        | graded(values, [autoevals.JSONDiff(), autoevals.ValidJSON()])
        | graded(cells, [autoevals.NumericDiff(), autoevals.ListContains()])
    )


from deepeval import metrics as deepeval  # noqa: E402
from deepeval.models import GPTModel  # noqa: E402
from deepeval.test_case import SingleTurnParams  # noqa: E402


@finding
def of_deepeval():
    class Patchy(deepeval.BaseMetric):
        threshold = 0.5

        def measure(self, test_case):
            self.score = float("nan") if test_case.actual_output == "Paris" else 0.0
            if test_case.actual_output == "Nice":
                self.error = "broke"
            elif test_case.actual_output == "Lyon":
                raise RuntimeError("down")

    model = GPTModel(model="gpt-4.1")
    fields = [SingleTurnParams.ACTUAL_OUTPUT, SingleTurnParams.EXPECTED_OUTPUT]
    right = deepeval.GEval(name="Is right", evaluation_steps=["Compare."], evaluation_params=fields, model=model)
    chat = [row | {"session_id": "s"} for row in ROWS]
    metrics = [deepeval.ExactMatchMetric(), Patchy(), right, deepeval.FaithfulnessMetric(model=model)]
    return (
        graded(ROWS, metrics)
        | graded(CALLS, [deepeval.ToolCorrectnessMetric(model=model)])
        | graded(chat, [deepeval.ConversationCompletenessMetric(model=model)])
    )


@finding
def state_under_concurrency():
    together = threading.Barrier(4, timeout=60)

    class Stateful(deepeval.BaseMetric):
        def __init__(self):
            self.threshold, self.seen, self.lock = 2, [], threading.Lock()

        def measure(self, test_case):
            self.seen.append(float(test_case.actual_output))
            self.score = sum(self.seen)
            together.wait()
            return self.score

    metric = Stateful()
    return graded([ASKED | {"outputs": str(n)} for n in range(4)], [metric]) | {"left": [metric.score, metric.seen]}


from ragas import metrics as older  # noqa: E402
from ragas.llms import llm_factory  # noqa: E402
from ragas.metrics import collections as ragas  # noqa: E402


@finding
def of_ragas():
    @older.numeric_metric(name="patchy", allowed_values=(0.0, 1.0))
    def patchy(response):
        return {"Paris": 0.5, "Nice": float("nan")}[response]

    llm = llm_factory("scripted", client=openai.AsyncOpenAI(max_retries=0))
    blocking = llm_factory("scripted", client=openai.OpenAI(max_retries=0))
    kind = older.DiscreteMetric(name="kind", prompt="Is {response} kind?")
    unready = refusal(lambda: graded(ROWS, [kind])), refusal(lambda: graded(ROWS, [older.Faithfulness()]))
    kind.llm = blocking
    critic = older.AspectCritic(name="critic", definition="Is it polite?", llm=llm)
    metrics = [ragas.ExactMatch(), ragas.Faithfulness(llm=llm), patchy, kind, critic, older.StringPresence()]
    return graded(ROWS, metrics) | graded(CALLS, [ragas.ToolCallAccuracy()]) | {"unready": unready}


@finding
def in_ensembles_and_files():
    members = [ragas.ExactMatch(), deepeval.ExactMatchMetric(), autoevals.Levenshtein()]
    least = tg.make_scorer_ensemble(name="least", scorers=members, ensemble_fn="minimum")
    both = tg.make_scorer_ensemble(name="both", scorers=[members[1], tg.PIIDetection()], ensemble_fn="agg_all")
    Path("checks.py").write_text(
        "from autoevals import Levenshtein\nfrom deepeval.metrics import PatternMatchMetric\n"
        "from ragas.metrics.collections import ExactMatch\n"
        "near = Levenshtein()\nothers = [ExactMatch(), PatternMatchMetric('P.*')]"
    )
    chosen = [one.name for one in load_scorers("checks.py:near,checks.py:pattern_match")]
    return graded(ROWS, [least, both, *load_scorers("checks.py")]) | {"chosen": chosen}


@finding
def directions():
    class Faults(deepeval.BaseMetric):
        threshold = 0.5

        def measure(self, test_case):
            return 0.1

        def is_successful(self):
            return self.score <= self.threshold

    llm = llm_factory("scripted", client=openai.AsyncOpenAI(max_retries=0))
    toxicity = deepeval.ToxicityMetric(model=GPTModel(model="gpt-4.1"))
    metrics = [Faults(), deepeval.ExactMatchMetric(), toxicity, ragas.NoiseSensitivity(llm=llm)]
    return [tg.scorer(metric)._greater_is_better() for metric in metrics]
