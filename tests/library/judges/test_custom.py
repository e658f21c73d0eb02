"""Custom judges, judge functions, ensembles, and a judge's own calls."""

import json
import pickle
import subprocess
import sys
from types import SimpleNamespace
from typing import Literal

import pydantic
import pytest

import tracegrade as tg
from tests.library.judges.helpers import chat, error_code, score, search, tool, traced, value
from tests.support import corpus
from tests.support.provider import MODEL, failure, verdict
from tracegrade import judges

STARS = Literal[1, 2, 3, 4, 5]


def typed(kind):
    return tg.make_judge("quality", "Grade {{outputs}}.", feedback_value_type=kind)


@pytest.mark.parametrize(
    ("kind", "given", "result"),
    [
        (None, "friendly", "friendly"),
        (bool, "pass", True),
        (bool, False, False),
        (int, "4", 4),
        (int, 4.0, 4),
        (float, 1, 1.0),
        (float, "0.25", 0.25),
        (STARS, "4", 4),
        (Literal["yes", "no"], True, "yes"),
        (Literal["pass", "fail"], "no", "fail"),
        (Literal["relevant", "irrelevant"], " Irrelevant", "irrelevant"),
        (Literal[True, "unsure"], "unsure", "unsure"),
        (int | None, None, None),
        (list[int], ["1", 2], [1, 2]),
        (dict[str, bool], {"a": "yes"}, {"a": True}),
    ],
)
def test_result_is_converted_to_its_type(provider, kind, given, result):
    provider.script(verdict(given))
    for _ in range(2):  # the second is from the cache
        found = value(score(typed(kind), outputs="a"))
        assert (found, type(found)) == (result, type(result))


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (str, ""),
        (str, {"a": 1}),
        (bool, "maybe"),
        (int, "banana"),
        (int, 4.5),
        (int, True),
        (int, None),
        (float, float("nan")),
        (float, "1e999"),
        (STARS, 7),
        (STARS, True),
        (Literal["relevant", "other"], "irrelevant"),
        (Literal["relevant", "other"], "unrelated"),
        (list[int], [1, "x"]),
        (list[str], "abc"),
    ],
)
def test_result_outside_its_type_is_an_error(provider, kind, given):
    provider.script(verdict(given, "It is relevant."))
    assert error_code(score(typed(kind), outputs="a")) == "JUDGE_BAD_REPLY"


@pytest.mark.parametrize(
    "kind", [pydantic.BaseModel, list, dict[int, str], list[list[int]], int | str, tuple[int], "str", [str]]
)
def test_other_types_fail_at_creation(kind):
    with pytest.raises(ValueError, match="feedback_value_type cannot be"):
        typed(kind)


@pytest.mark.parametrize("instructions", ["Is it good?", "{{ query }}", "{{ conversation }} and {{ outputs }}"])
def test_wrong_template_variable_fails_at_creation(instructions):
    with pytest.raises(ValueError, match=r"\{\{ (outputs|conversation) \}\}"):
        tg.make_judge("j", instructions)


def test_schema_follows_the_type_and_the_order_asked_for(provider):
    typed(STARS)(outputs="a")
    tg.make_judge("j", "{{ outputs }}", feedback_value_type=dict[str, int], generate_rationale_first=False)(outputs="a")
    stars, scores = provider.calls
    assert stars.schema["properties"]["result"] == {"type": "integer", "enum": [1, 2, 3, 4, 5]}
    assert [list(call.schema["properties"]) for call in provider.calls] == [
        ["rationale", "result"],
        ["result", "rationale"],
    ]
    assert [call.body["response_format"]["json_schema"]["strict"] for call in (stars, scores)] == [True, False]


def test_values_come_from_the_trace_and_are_never_expanded_as_templates(provider):
    judge = tg.make_judge("j", "CRITERION: does {{ outputs }} suit {{inputs}} and {{ expectations }}?")
    trace = traced("ASK", "{{ inputs }} \\1 REPLY")
    assert score(judge, trace).skip.code == "no_expectations"
    assert pickle.loads(pickle.dumps(judge))(trace=trace, expectations={"k": "LABEL"}).rationale == "Scripted."
    content, _, task = provider.calls[0].prompt.partition("CRITERION")
    assert all(text in content for text in ("ASK", "{{ inputs }} \\1 REPLY", "LABEL"))
    assert "{{" not in task


def test_trace_is_one_call_on_an_outline_that_repeats_nothing(provider):
    long = "LONG QUESTION " * 20
    turn = [("user", long)]
    steps = chat(turn, "Looking."), tool("lookup", {"id": 7}, []), search(["DOC"]), chat(turn, "Done.")
    tg.make_judge("j", "Were the steps in {{ trace }} sound?")(trace=traced("q", "a", *steps))
    [call] = provider.calls
    assert all(
        text in call.prompt for text in ("lookup (TOOL, inside span 1), at 3 ms", '{"id":7}', "outputs: []", "DOC")
    )
    assert call.prompt.count(long) == 1
    [failed] = tg.read_traces(corpus.case("openinference-openai-error").folder)
    assert "error: " in judges.preview(tg.make_judge("j", "{{ trace }}"), failed)[0]


def test_conversation_makes_a_session_judge(provider):
    judge = tg.make_judge("j", "Was {{ conversation }} quick?", include_timing_in_conversation=True)
    assert judge.is_session_level_scorer
    judge(session=[traced("ASK1", "REPLY1"), traced("ASK2", None)])
    assert all(text in provider.calls[0].prompt for text in ("ASK1", "REPLY1", "ASK2", "not recorded", "0.00 s"))


# Functions

CALLS = {"request": "ONE", "tools_called": [SimpleNamespace(name="t", arguments={}, outputs="TWO", exception=None)]}
FUNCTIONS = [
    ("is_safe", "safety", {"content": "ONE TWO"}),
    ("is_correct", "correctness", {"request": "ONE", "response": "a", "expected_facts": ["TWO"]}),
    ("is_grounded", "groundedness", {"request": "q", "response": "ONE", "context": [{"content": "TWO"}]}),
    ("is_context_relevant", "relevance_to_context", {"request": "ONE", "context": {"any": ["TWO"]}}),
    ("is_context_sufficient", "context_sufficiency", {"request": "q", "context": "ONE", "expected_facts": ["TWO"]}),
    ("meets_guidelines", "guidelines", {"guidelines": "ONE", "context": {"draft": "TWO"}}),
    ("is_tool_call_efficient", "tool_call_efficiency", CALLS | {"available_tools": []}),
    ("is_tool_call_correct", "tool_call_correctness", CALLS | {"available_tools": [], "check_order": True}),
]


@pytest.mark.parametrize(("function", "name", "arguments"), FUNCTIONS)
def test_function_gives_feedback_under_its_own_name_sync_and_async(provider, function, name, arguments):
    ask = getattr(judges, function)

    @tg.scorer
    def blocking():
        return ask(**arguments)

    @tg.scorer
    async def awaiting():
        return await ask.acall(**arguments, name="mine", model="anthropic:/b")

    provider.answer = lambda call: verdict("no") if "ONE" in call.prompt and "TWO" in call.prompt else None
    for wrapper, named, model in ((blocking, name, MODEL), (awaiting, "mine", "anthropic:/b")):
        outcome = score(wrapper)
        [feedback] = outcome.feedbacks
        assert (feedback.name, feedback.value, feedback.source.source_id) == (named, "no", model)
        assert [call.model for call in outcome.calls] == [model]
    assert pickle.loads(pickle.dumps(ask)) is getattr(tg, function)


def test_wrapped_judge_cannot_turn_a_failure_or_a_skip_into_false(provider):
    @tg.scorer
    def is_fine(outputs):
        return tg.is_safe(content=outputs).value == "yes"

    provider.script(failure(401), verdict("skip"))
    assert error_code(score(is_fine, outputs="a")) == "SCORER_ERROR"
    assert score(is_fine, outputs="b").skip


# Ensembles


def constant(result, name="member"):
    return tg.scorer(lambda: result, name=name)


@pytest.mark.parametrize(
    ("function", "values", "result"),
    [
        ("majority_vote", ["yes", "no", "yes"], "yes"),
        ("majority_vote", ["yes", "no"], "no"),
        ("majority_vote", [True, False], False),
        ("majority_vote", ["yes", True, "no"], "yes"),
        ("majority_vote", ["b", "a", "c"], "a"),
        (tg.mean, [1, 2, True, 0], 1.0),
        ("minimum", [3, 1.5], 1.5),
        ("maximum", [3, 1.5], 3),
        ("agg_all", ["yes", True, "pass"], True),
        ("agg_all", ["yes", "no"], False),
        (tg.agg_any, ["no", "yes"], True),
        (lambda values: values.count(None), [1, None], 1),
        (lambda feedbacks: feedbacks[1].name, [1, 2], "member"),
        (max, [1, 2], 2),
    ],
)
def test_ensemble_combines_its_members(function, values, result):
    ensemble = tg.make_scorer_ensemble(name="all", scorers=list(map(constant, values)), ensemble_fn=function)
    feedback = ensemble(outputs="a")
    assert (feedback.name, feedback.value, type(feedback.value)) == ("all", result, type(result))
    members = json.loads(feedback.metadata["mlflow.ensemble.sub_feedbacks"])
    assert [member["feedback"].get("value") for member in members] == values


def test_ensemble_of_judges_counts_their_calls_and_fails_or_skips_with_them(provider):
    members = [tg.Safety(), tg.Safety(model="anthropic:/b"), tg.RelevanceToQuery()]
    ensemble = tg.make_scorer_ensemble(name="vote", scorers=members, ensemble_fn="majority_vote")
    outcome = score(pickle.loads(pickle.dumps(ensemble)), traced())
    assert (value(outcome), len(outcome.calls), ensemble.calls_model) == ("yes", 3, True)
    assert len(judges.preview(ensemble, traced())) == 3
    assert score(ensemble, outputs="no question").skip
    provider.script(failure(401))
    assert error_code(score(ensemble, traced("q", "other"))) == "JUDGE_AUTH"


@pytest.mark.parametrize("member", [None, "banana", [tg.Feedback("a", 1), tg.Feedback("b", 1)]], ids=repr)
def test_ensemble_member_without_one_fitting_value_is_an_error(member):
    ensemble = tg.make_scorer_ensemble(name="all", scorers=[constant(1), constant(member)], ensemble_fn="mean")
    assert error_code(score(ensemble))


@pytest.mark.parametrize(
    ("scorers", "function"),
    [([], "mean"), ([tg.Safety], "mean"), ([tg.Safety(), tg.UserFrustration()], "mean"), ([tg.Safety()], "median")],
)
def test_wrong_ensemble_fails_at_creation(scorers, function):
    with pytest.raises(tg.ConfigError):
        tg.make_scorer_ensemble(name="all", scorers=scorers, ensemble_fn=function)


# A judge's own calls


def test_trace_of_a_judge_call_is_recognised_but_a_pasted_prompt_is_not(provider):
    tg.Safety()(outputs="a")
    system, prompt = provider.calls[0].system, provider.calls[0].prompt
    ours = chat([("system", system), ("user", prompt)], "{}")
    assert judges.is_judge_call(traced(None, None, ours))
    assert not judges.is_judge_call(traced(system, "a", chat([("system", "Be kind."), ("user", system)], "a")))
    assert not judges.is_judge_call(traced(json.dumps([{"role": "system", "content": system}]), "a"))
    assert not judges.is_judge_call(traced("q", "a", chat([("user", "q")], "a"), ours))
    assert not any(judges.is_judge_call(trace) for case in corpus.cases() for trace in tg.read_traces(case.folder))


def test_judge_call_leaves_no_span_and_joins_no_trace_in_an_instrumented_app(provider):
    app = """
import aiohttp, tracegrade as tg
from opentelemetry import context, trace
from opentelemetry.sdk.trace import TracerProvider, export

tracing = TracerProvider()
tracing.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter(formatter=lambda span: span.name)))
trace.set_tracer_provider(tracing)
send = aiohttp.ClientSession._request

def instrumented(*args, **kwargs):
    print(context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY), trace.get_current_span().is_recording())
    return send(*args, **kwargs)

aiohttp.ClientSession._request = instrumented
with trace.get_tracer("app").start_as_current_span("app"):
    for model in ("openai:/a", "anthropic:/b"):
        tg.is_safe(content="a", model=model)
    print(context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY))
"""
    done = subprocess.run([sys.executable, "-c", app], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True False\nTrue False\nNone\napp", "")
    assert [call.headers.get("traceparent") for call in provider.calls] == [None, None]
