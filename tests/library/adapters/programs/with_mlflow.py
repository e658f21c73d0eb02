import os
from pathlib import Path
from typing import Literal

from finding import finding, graded, refusal

import tracegrade as tg
from tracegrade.loading import load, load_scorers
from tracegrade.registry.spec import read_sources

os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///mlflow.db"
ROWS = [{"inputs": {"question": f"q{number}"}, "outputs": "an answer"} for number in range(3)]


@tg.scorer
def tools(trace):
    return " ".join(f"{call.name}:{call.result}" for call in trace.tool_calls) + f" in {trace.root.name}"


def agent(question):
    import mlflow

    @mlflow.trace(span_type="TOOL")
    def look_up(text):
        return text.upper()

    with mlflow.start_span("agent", "AGENT") as span:
        span.set_inputs({"question": question})
        tg.log_expectation(trace_id=span.trace_id, name="facts", value=[question])
        span.set_outputs(answer := look_up(question))
    return answer


@finding
def spans_of_an_app_that_imports_mlflow_late():
    facts = tg.scorer(lambda expectations: expectations["facts"][0], name="facts")
    return graded(ROWS, [tools, facts], predict_fn=agent, concurrency=2)


import mlflow  # noqa: E402
from mlflow.entities import AssessmentSource, Feedback  # noqa: E402
from mlflow.genai import judges, scorers  # noqa: E402
from mlflow.genai.judges import is_safe  # noqa: E402


@finding
def traces_as_data():
    mlflow.flush_trace_async_logging()
    table = mlflow.search_traces(order_by=["timestamp_ms"])
    traces = mlflow.search_traces(order_by=["timestamp_ms"], return_type="list")
    forms = table, traces, [{"trace": trace} for trace in traces]
    mlflow.log_expectation(trace_id=traces[0].info.trace_id, name="facts", value=["logged in MLflow"])
    facts = tg.scorer(lambda expectations: expectations["facts"][0], name="facts")
    return {
        "tools": [sorted(value for value, _ in graded(data, [tools])["tools"]) for data in forms],
        "labelled": graded(mlflow.get_trace(traces[0].info.trace_id), [facts]),
        "aligning": refusal(lambda: tg.Safety().align(traces)),
        "direct": tg.RegexMatch(pattern="Q")(trace=traces[0]).value,
    }


@finding
def spans_under_other_settings():
    found = []
    for name, value in (("MLFLOW_TRACE_SAMPLING_RATIO", "0"), ("MLFLOW_USE_DEFAULT_TRACER_PROVIDER", "false")):
        os.environ[name] = value
        mlflow.tracing.reset()
        found.append(graded(ROWS[:1], [tools], predict_fn=agent))
        del os.environ[name]
    return found


@finding
def own_code():
    @scorers.scorer(pass_if=lambda value: value > 5)
    def length(outputs):
        return Feedback(value=len(outputs), source=AssessmentSource("CODE", "me"))

    @scorers.scorer
    def several(inputs):
        return [Feedback(name="one", value=True), Feedback(name="broken", error=ValueError("no luck"))]

    class Longer(scorers.Scorer):
        name: str = "longer"
        than: int

        def __call__(self, *, outputs):
            return len(outputs) > self.than

    @tg.scorer
    def ours(outputs):
        return Feedback(value="no")

    members = [Longer(than=1), scorers.RegexMatch(pattern="ANSWER", case_insensitive=True)]
    both = scorers.make_scorer_ensemble(name="both", scorers=members, ensemble_fn="agg_all")
    mixed = tg.make_scorer_ensemble(name="mixed", scorers=[Longer(than=99), ours], ensemble_fn="agg_any")
    return graded(ROWS[:1], [length, several, Longer(than=20), ours, both, mixed])


@finding
def judges_inside_code():
    tone = judges.make_judge("tone", "Is {{ outputs }} kind?", feedback_value_type=bool)

    @scorers.scorer
    def wrapping(inputs, outputs):
        results = is_safe(content=outputs), tone(outputs=outputs), scorers.Fluency()(outputs=outputs)
        return " ".join(f"{type(result).__module__}/{result.source.source_id}" for result in results)

    return graded(ROWS[:1], [wrapping]) | {"outside": type(scorers.RegexMatch(pattern="a")(outputs="a")).__module__}


@finding
def every_built_in():
    needed = {"Guidelines": {"guidelines": ["a"]}, "ConversationalGuidelines": {"guidelines": "a"}}
    needed |= {"RegexMatch": {"pattern": "a"}, "ResponseLength": {"max_length": 3, "unit": "words"}}
    needed |= {"ToolCallCorrectness": {"should_exact_match": True}, "PIIDetection": {"pii_types": ["email"]}}
    needed |= {"Safety": {"name": "safe", "model": "openai:/other", "inference_params": {"top_p": 0.5}}}
    kinds = [kind for kind in scorers.builtin_scorers._get_all_concrete_builtin_scorers() if kind.__name__[0] != "_"]
    pairs = [(kind, getattr(tg, kind.__name__), needed.get(kind.__name__, {})) for kind in kinds]
    return {ours.__name__: tg.scorer(theirs(**given)) == ours(**given) for theirs, ours, given in pairs}


@finding
def custom_judges():
    given = {"feedback_value_type": Literal["a", "b"], "inference_params": {"top_p": 0.5}, "description": "d"}
    given |= {"base_url": "http://127.0.0.1:1/v1", "extra_headers": {"X-Team": "a"}}
    return [
        tg.scorer(judges.make_judge("j", "{{ outputs }}", model, **given))
        == tg.make_judge("j", "{{ outputs }}", model, **given)
        for model in (None, "openai:/gpt-4.1-mini", "anthropic:/some")
    ]


def file_of(text):
    Path("checks.py").write_text("from mlflow.genai.scorers import *\n" + text)
    return "checks.py"


@finding
def monitoring():
    text = """
idle = Fluency()
safe = Safety().register(name="safe")
safe.start(sampling_config=ScorerSamplingConfig(sample_rate=0.25, filter_string="status = 'OK'"))
"""
    started = [[live.scorer.name, live.rate, live.filter_string] for live in load(read_sources(file_of(text), None))]
    registered = load_scorers(file_of("a = Safety()\nb = a.register(name='safe')\nc = Fluency()"))
    return [started, sorted(one.name for one in registered), len(scorers.list_scorers())]


@finding
def registering():
    text = """
from mlflow.genai.judges import is_safe
@scorer
def safe(outputs):
    return is_safe(content=outputs, name="safe")
class Long(Scorer):
    name: str = "long"
    def __call__(self, outputs):
        return len(outputs) > 3
"""
    names = [one.register().name for one in load_scorers(f"{file_of(text)}:safe,checks.py:Long")]
    return graded(ROWS[:1], [tg.get_scorer(name=name) for name in names])


@finding
def refusals():
    texts = [
        "all = [\n    Safety(),\n    Fluency(model='gateway:/mine'),\n]",
        "@scorer(session_level='task')\ndef turns(session):\n    return 1",
        "import mlflow.metrics\nold = mlflow.metrics.latency()\nnew = Safety()",
        "Safety().register(experiment_id='7')",
        "class Mine(Safety):\n    @property\n    def instructions(self):\n        return 'x'\nmine = Mine()",
    ]
    found = [refusal(lambda text=text: load_scorers(file_of(text))) for text in texts]
    found.append(refusal(lambda: load_scorers(file_of("a = Safety(model='databricks')\nb = Fluency()") + ":b")))
    return [*found, refusal(lambda: graded(ROWS, [scorers.Safety(model="databricks")]))]
