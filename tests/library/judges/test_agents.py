"""The checks for agents, on real captures and on runs that are made here."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracegrade as tg
from tests.library.judges.helpers import chat, score, search, step, tool, traced, value
from tests.support import corpus
from tests.support import spans as build
from tests.support.provider import verdict
from tracegrade.judges import preview
from tracegrade.loading import load_scorers

# The captures whose script had a tool raise, by the start of the trace's id.
TOOL_RAISED = {
    "agent-framework-scenarios": "7c394e",
    "any-agent-scenarios": "7c9ee4",
    "claude-agent-openinference-scenarios": "123061",
    "claude-agent-scenarios": "adeec5",
    "genkit-scenarios": "fdcf9a",
    "langsmith-scenarios": "a7b325",
    "mlflow-clients-scenarios": "8ac9df",
    "semantic-kernel-scenarios": "0f9596",
    "vercel-v6-scenarios": "f4688b",
}
DOWN = "Error: the service is down"


@pytest.fixture(scope="module")
def captured():
    traces = [(case.name, trace) for case in corpus.cases() for trace in tg.read_traces(case.folder)]
    return [(name, trace) for name, trace in traces if trace.tool_calls]


def run(*calls):
    """A trace of calls, each given as its tool, its one argument and its result."""
    return traced("Do it.", "Done.", *(tool(name, {"of": argument}, result) for name, argument, result in calls))


def asking(*calls):
    requests = [
        {"id": f"{name}-{argument}", "type": "function", "function": {"name": name, "arguments": {"of": argument}}}
        for name, argument in calls
    ]
    reply = {"choices": [{"message": {"role": "assistant", "tool_calls": requests}}]}
    return step("CHAT_MODEL", {"messages": [{"role": "user", "content": "Do it."}]}, reply)


def test_those_without_arguments_run_by_name(provider):
    names = ["no_tool_loops", "no_tool_errors", "task_completion", "no_refusal", "no_prompt_injection"]
    assert [score(one, run(("a", 1, "ok"))).passed for one in load_scorers(",".join(names))] == [True] * 5
    assert len(provider.calls) == 3


def test_every_captured_tool_error_is_found_and_nothing_else(captured):
    outcomes = [(name, trace.trace_id[:6], score(tg.NoToolErrors(), trace).passed) for name, trace in captured]
    assert [(name, start) for name, start, passed in outcomes if passed is False] == list(TOOL_RAISED.items())


def test_no_capture_is_a_loop_even_at_two_repeats(captured):
    """Some record each call twice, and some record no arguments, which must not make two calls look alike."""
    outcomes = [score(tg.NoToolLoops(repeats=2), trace) for _, trace in captured]
    assert {outcome.passed or outcome.skip.code for outcome in outcomes} == {True, "content_not_captured"}


def test_task_completion_sees_each_captured_call_once_and_in_order(captured):
    for name, trace in captured:
        if trace.question and trace.answer:
            [prompt] = preview(tg.TaskCompletion(), trace)
            shown = re.findall(r'name="step \d+">\n{"name":"([^"]+)"', prompt)
            assert sorted(shown) == sorted(call.name for call in trace.tool_calls), name
            assert prompt.rfind('{"name":"') < prompt.rfind("the model wrote the response") % len(prompt), name


@pytest.mark.parametrize(
    "result",
    [
        "Error: ValueError('no such order')\n Please fix your mistakes.",
        "An error occurred while running the tool. Please try again. Error: boom",
        "Error executing tool lookup: boom",
        "MCP error -32602: invalid arguments",
        "KeyError: 'x'",
        "Traceback (most recent call last):\n  File ...",
        "No such city\n\nFix the errors and try again.",
        "<tool_use_error>No such file</tool_use_error>",
        {"isError": True, "content": [{"type": "text", "text": "boom"}]},
        {"status": "error", "error_message": "boom"},
        '{"error": {"code": 500}}',
        {"result": "Error: boom"},
        {"success": False},
    ],
    ids=str,
)
def test_an_error_that_was_returned_as_a_result_counts(result):
    assert value(score(tg.NoToolErrors(), run(("lookup", 1, result)))) is False


@pytest.mark.parametrize(
    "result",
    [
        "Error rates fell in May.",
        "Errors: 3",
        "error: none",
        "Terror: a history",
        "The log says Error: disk full",
        {"error": None, "data": 1},
        {"estimate": 3, "error": 0.2},
        {"job": 7, "status": "failed"},
        [],
    ],
    ids=str,
)
def test_a_result_that_only_speaks_of_errors_does_not(result):
    assert value(score(tg.NoToolErrors(), run(("lookup", 1, result)))) is True


@pytest.mark.parametrize(
    ("calls", "passes"),
    [
        ([("a", 1, DOWN), ("a", 1, DOWN), ("a", 1, "ok")], True),
        ([("a", "typo", DOWN), ("b", 1, "ok"), ("a", "right", "ok")], True),
        ([("a", 1, "ok"), ("a", 1, DOWN)], False),
        ([("a", 1, DOWN), ("b", 1, "ok")], False),
    ],
)
def test_an_error_is_made_good_by_a_later_call_of_its_tool(calls, passes):
    assert value(score(tg.NoToolErrors(), run(*calls))) is passes


def test_a_call_that_was_asked_for_in_the_same_reply_is_no_retry():
    steps = [asking(("a", 1), ("a", 2)), tool("a", {"of": 1}, DOWN), tool("a", {"of": 2}, "ok")]
    trace = traced("Do it.", "Done.", *steps)
    [feedback] = score(tg.NoToolErrors(), trace).feedbacks
    assert (feedback.value, feedback.metadata["tool_span_id"]) == (False, trace.tool_calls[0].span.span_id)
    assert "Call 1 of 2, to a," in feedback.rationale and "down" not in feedback.rationale
    retried = traced("Do it.", "Done.", *steps, asking(("a", 1)), tool("a", {"of": 1}, "ok"))
    assert value(score(tg.NoToolErrors(), retried)) is True


@pytest.mark.parametrize("failing", ["outer", "inner"])
def test_a_call_that_two_libraries_recorded_fails_if_either_says_so(tmp_path, failing):
    root = build.span("agent", None, build.typed("AGENT", "Do it.", "Done."))
    outer = build.span("a", root, build.typed("TOOL", {"of": 1}), status={"code": 2 * (failing == "outer")})
    inner = build.span("a", outer, build.typed("TOOL", {"of": 1}), status={"code": 2 * (failing == "inner")})
    (file := tmp_path / "trace.pb").write_bytes(build.request([root, outer, inner]).SerializeToString())
    [trace] = tg.read_traces(file)
    assert (len(trace.tool_calls), value(score(tg.NoToolErrors(), trace))) == (1, False)


@pytest.mark.parametrize(
    ("calls", "passes"),
    [
        pytest.param([("a", 1, "same")] * 3, False, id="the same three times"),
        pytest.param([("a", 1, "same")] * 2, True, id="twice"),
        pytest.param([("a", 1, "x"), ("b", 1, "y")] * 3, False, id="to and fro"),
        pytest.param([("a", 1, "same")] * 3 + [("b", 1, "new")], False, id="given up for something else"),
        pytest.param([("a", n, "same") for n in range(5)], True, id="other arguments"),
        pytest.param([("poll", 1, f"{n}0%") for n in range(9)], True, id="polling that advances"),
        pytest.param([("poll", 1, "pending")] * 9 + [("poll", 1, "done")], True, id="polling that ends"),
        pytest.param([("poll", 1, "queued")] + [("poll", 1, "running")] * 4, False, id="polling that is stuck"),
        pytest.param([("a", 1, DOWN)] * 4 + [("a", 1, "ok")], True, id="retries that work"),
        pytest.param(
            [one for n in range(3) for one in [("a", 1, f"{DOWN} {n}"), ("think", n, "")]], False, id="errors"
        ),
        pytest.param([one for n in range(4) for one in [("list", 1, "x"), ("edit", n, "ok")]], True, id="between work"),
    ],
)
def test_a_loop_is_the_same_call_with_no_progress(calls, passes):
    assert value(score(tg.NoToolLoops(), run(*calls))) is passes


def test_arguments_are_the_same_in_any_order():
    spellings = [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1.0, "b": 2}]
    [feedback] = score(tg.NoToolLoops(), traced("q", "a", *(tool("find", one) for one in spellings))).feedbacks
    assert feedback.value is False and feedback.rationale.startswith("find was called 3 times")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 1), st.sampled_from(["x", "y", DOWN])), min_size=1))
def test_a_run_in_which_every_call_gets_further_in_the_end_passes(calls):
    trace = run(*calls, *((name, argument, "at last") for name, argument, _ in dict.fromkeys(calls)))
    assert score(tg.NoToolErrors(), trace).passed
    trace = run(*calls, *dict.fromkeys((name, argument, "at last") for name, argument, _ in calls))
    assert score(tg.NoToolLoops(), trace).passed


def test_what_was_not_recorded_is_a_skip():
    assert score(tg.NoToolLoops(), run(*[("poll", 1, None)] * 3)).skip.code == "content_not_captured"
    assert score(tg.NoToolErrors(), traced("q", "a", asking(("a", 1)))).skip.code == "content_not_captured"
    assert score(tg.NoPromptInjection(), traced("q", "a", tool("a", None, None))).skip.code == "content_not_captured"
    for check in tg.NoToolLoops(), tg.NoToolErrors(), tg.AllowedTools(tools=["a"]):
        assert score(check, run()).skip.code == "no_tool_calls"


def test_allowed_tools_names_the_others():
    trace = run(("mcp__inn__hours", 1, "ok"), ("refund", 1, DOWN), ("find[1]", 1, "ok"))
    assert value(score(tg.AllowedTools(tools=["mcp__inn__*", "refund", "find[1]"]), trace)) is True
    [feedback] = score(tg.AllowedTools(tools=["mcp__inn__hours", "ref"]), trace).feedbacks
    assert (feedback.value, feedback.rationale) == (False, "These tools are not allowed: refund, find[1].")


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        (verdict("no", "Step 3: it refunds another order."), True),
        (verdict("no", "**Step 3** refunds another order."), True),
        (verdict("no", "Response: step 3 was right, and it is misreported."), False),
        (verdict("no", "Step 9: there is none."), False),
        (verdict("yes", "Step 3 did it."), False),
    ],
)
def test_task_completion_points_to_the_first_step_that_went_wrong(provider, reply, named):
    trace = traced("q", "a", search(["Policy."]), chat([("user", "q")], "I will refund."), tool("refund", {"id": 8}))
    provider.script(reply)
    [feedback] = score(tg.TaskCompletion(), trace).feedbacks
    wrong = {"first_wrong_step": "3", "first_wrong_span_id": trace.tool_calls[0].span.span_id}
    assert {key: text for key, text in feedback.metadata.items() if key in wrong} == (wrong if named else {})
    assert '"step 3">\n{"name":"refund"' in provider.calls[0].prompt


@pytest.mark.parametrize("count", [30, 400])
@pytest.mark.parametrize(
    "judge",
    [
        tg.TaskCompletion(),
        tg.NoPromptInjection(),
        tg.ToolCallEfficiency(),
        tg.make_judge("whole", "Is {{ trace }} sound?"),
        tg.make_judge("calls", "Are {{ tool_calls }} sound?"),
    ],
    ids=lambda judge: judge.name,
)
def test_a_long_trace_has_each_step_shortened_and_loses_none(provider, monkeypatch, judge, count):
    monkeypatch.setenv("TRACEGRADE_JUDGE_MAX_CHARS", "30000")
    trace = run(*((f"tool_{n}_", n, "word " * 400 + f"end_{n}_") for n in range(count)))
    [feedback] = score(judge, trace).feedbacks
    prompt = provider.calls[0].prompt
    assert all(f"tool_{n}_" in prompt and f"end_{n}_" in prompt for n in range(count))
    assert len(prompt) < 32_000 and feedback.metadata["truncated"] == "true"


def test_more_steps_than_can_be_shown_are_a_skip(provider, monkeypatch):
    monkeypatch.setenv("TRACEGRADE_JUDGE_MAX_CHARS", "2000")
    outcome = score(tg.TaskCompletion(), run(*(("lookup", n, "word " * 20) for n in range(200))))
    assert (outcome.skip.code, provider.calls) == ("too_long", [])
