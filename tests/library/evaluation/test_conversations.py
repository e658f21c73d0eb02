"""A `predict_fn` that holds conversations, and `assert_passed()`."""

import json
import threading
from collections import defaultdict

import pytest

from tests.library.evaluation.helpers import given, sheet, trace_of
from tests.support import spans
from tracegrade import Feedback, evaluate, load_run, scorer

pytestmark = pytest.mark.filterwarnings("ignore:.*skipped every row")


@scorer
def story(session):
    return " | ".join(turn.answer for turn in session)


def turns(**sessions):
    return [{"inputs": {"question": text}, "session_id": name} for name, texts in sessions.items() for text in texts]


def values(result, name):
    """For each row, the scorer's value or the reason for its skip."""
    grades = ([grade for grade in row.grades if grade.scorer == name] for row in result.rows())
    return [(found[0].skip or found[0].scores[0].value) if found else None for found in grades]


def test_rows_fall_into_the_same_sessions_with_and_without_a_predict_fn():
    asked = [{"inputs": {"question": text, "session_id": text[0]}} for text in ("a1", "b1", "a2")]
    predicted = evaluate(asked, [story], lambda question, session_id: question)
    answered = evaluate([row | {"outputs": row["inputs"]["question"]} for row in asked], [story])
    assert values(predicted, "story") == values(answered, "story") == [None, "b1", "a1 | a2"]


def with_history(question, history):
    return "+".join([*(message["content"] for message in history if message["role"] == "user"), question])


def with_memory():
    memory = defaultdict(list)

    def chat(question, session_id):
        memory[session_id].append(question)
        return "+".join(memory[session_id])

    return chat


@pytest.mark.parametrize("make_app", [lambda: with_history, with_memory], ids=["history", "session_id"])
def test_each_turn_follows_the_one_before(make_app):
    data = turns(s="abc", t="xy")
    data = [data[0], data[3], data[1], {"inputs": {"question": "alone"}}, data[4], data[2]]
    result = evaluate(data, [given, story], predict_fn=make_app(), quiet=True)
    assert values(result, "given") == ["a", "x", "a+b", "alone", "x+y", "a+b+c"]
    assert values(result, "story") == [None, None, None, None, "x | x+y", "a | a+b | a+b+c"]
    assert [trace.session_id for _, trace in load_run(result.run_id).traces()] == ["s", "t", "s", None, "t", "s"]


def test_history_has_this_runs_answers_and_cannot_be_changed_by_the_application():
    seen = []

    async def chat(question, history=None):
        seen.append(history and list(history))
        (history or [{}])[0]["content"] = "changed"
        return {"role": "assistant", "content": f"<think>hm</think>{question.upper()}"}

    evaluate([*turns(s="abc"), *sheet(None)], [story], predict_fn=chat, quiet=True, concurrency=1)
    seen.remove(None)
    assert [message["content"] for message in seen[-1][1:]] == ["A", "b", "B"]


def test_long_sessions_run_side_by_side():
    all_three = threading.Barrier(3, timeout=60)

    def chat(question, session_id):
        all_three.wait()
        return question

    result = evaluate(turns(s="a" * 20, t="b" * 20, u="c" * 20), [given], predict_fn=chat, concurrency=3, quiet=True)
    assert values(result, "given") == list("a" * 20 + "b" * 20 + "c" * 20)


def test_the_turns_after_a_failure_are_skipped_and_other_sessions_go_on():
    def chat(question, history):
        return 1 / 0 if question == "b" else question

    result = evaluate(turns(s="abc", t="xy"), [given, story], predict_fn=chat, quiet=True)
    assert values(result, "given") == ["a", None, "an earlier turn of its session, row 2, has no answer", "x", "y"]
    assert values(result, "story")[2:] == ["a turn of the session was not run, or has no answer", None, "x | y"]


def test_files_hold_conversations(tmp_path):
    (tmp_path / "turns.csv").write_text("Session ID,Question\n7,a\n8,x\n7,b\n")
    for app in with_history, with_memory():
        result = evaluate(tmp_path / "turns.csv", [story], predict_fn=app, quiet=True)
        assert values(result, "story") == [None, "x", "a | a+b"]
    recorded = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "a1b2", strict=True)]
    (tmp_path / "recorded.jsonl").write_text(json.dumps({"turns": recorded}))
    result = evaluate(tmp_path / "recorded.jsonl", [story], predict_fn=with_history, quiet=True)
    assert values(result, "story") == [None, "a | a+b"]


def production(session, questions, *, examples=(), in_inputs=False, records_prompt=True):
    """The traces of one conversation, newest first as a search gives them."""
    traces, messages = [], [{"role": role, "content": text} for role, text in examples]
    for number, question in enumerate(questions, 1):
        inputs = {"question": question} | ({"earlier": list(questions[: number - 1])} if in_inputs else {})
        times = {"start_time_unix_nano": number * 10**9, "end_time_unix_nano": number * 10**9 + 1000}
        root = spans.span("chat", None, spans.typed("CHAIN", inputs, "ok") | {"session.id": session}, **times)
        messages.append({"role": "user", "content": question})
        call = spans.span("model", root, spans.typed("CHAT_MODEL", {"messages": messages}, "ok"), **times)
        messages.append({"role": "assistant", "content": "ok"})
        traces.append(trace_of([root, call] if records_prompt else [root]))
    return traces[::-1]


def replayed(traces, app):
    return values(evaluate(traces, [given], predict_fn=app, quiet=True), "given")


@pytest.mark.parametrize("records_prompt", [True, False])
def test_a_whole_production_session_is_replayed_in_the_order_of_its_times(records_prompt):
    traces = production("s", ["one", "two", "three"], records_prompt=records_prompt)
    assert replayed(traces, with_history) == replayed(traces, with_memory()) == ["one+two+three", "one+two", "one"]
    *later, first = replayed(traces, lambda question: question)
    assert first == "one" and all("would not get the earlier ones" in reason for reason in later)


def test_a_later_turn_alone_gets_its_recorded_history_or_is_skipped():
    third, _, first = production("s", ["one", "two", "three"])
    assert replayed([third], with_history) == ["one+two+three"]
    assert replayed([third, first], with_history) == ["one+two+three", "one"]
    assert "an earlier one is not in the data" in replayed([third, first], with_memory())[0]
    result = evaluate([third], [given], predict_fn=lambda question: pytest.fail("ran"), quiet=True)
    assert "could not score 1 of 1 rows (the trace is a later turn" in result.reason
    assert next(result.rows()).request_id == third.trace_id


def test_turns_that_carry_their_history_and_few_shot_examples_are_replayed():
    carried = production("s", ["one", "two"], in_inputs=True)
    assert replayed(carried[:1], lambda question, earlier: "+".join([*earlier, question])) == ["one+two"]
    examples = [("user", "2 and 2?"), ("assistant", "4")]
    firsts = [production(name, [name], examples=examples)[0] for name in ("first", "second")]
    assert replayed(firsts, lambda question: question) == ["first", "second"]


def test_assert_passed_shows_the_rows_that_made_the_run_fail():
    @scorer
    def grade(outputs):
        return Feedback(value=len(outputs), rationale=f"It is\n\x1b[31m{outputs}")

    @scorer
    def shouts(outputs):
        return outputs.isupper()

    data = sheet(*("x" * length for length in (9, 4, 1, 8, 3, 2, 4, 4)))
    evaluate(data, [grade, shouts], quality_criteria="grade >= 4 AND shouts >= 0", quiet=True).assert_passed()
    result = evaluate(data, [grade, shouts], quality_criteria="grade >= 5 AND shouts >= 0", quiet=True)
    with pytest.raises(AssertionError) as raised:
        result.assert_passed()
    lines = [line.strip() for line in str(raised.value).splitlines()]
    assert "grade >= 5 failed: the mean is 4.375" in lines and "The worst of 6 rows with faults:" in lines
    assert [line for line in lines if line.startswith("row")] == [f"row {n + 1}: q{n}" for n in (2, 5, 4, 1, 6)]
    assert r"grade: 1. It is \x1b[31mx" in lines and "shouts" not in str(raised.value)


def test_assert_passed_puts_a_crash_before_a_failed_check():
    result = evaluate(sheet(None, None), [given], predict_fn=lambda question: 1 / int(question != "q1") < 0, quiet=True)
    with pytest.raises(
        AssertionError, match=r"(?s)row 2: q1\s+the application failed: ZeroDiv.*row 1: q0.*given: False"
    ):
        result.assert_passed()
