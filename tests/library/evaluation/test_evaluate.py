import asyncio
import datetime
import json
import os
import signal
import subprocess
import sys
import threading

import numpy
import pandas
import pytest

from tests.library.evaluation.helpers import given, python, run_of, sheet, trace_of
from tests.support import spans
from tests.support.provider import verdict
from tests.support.servers import wait_until
from tracegrade import (
    ConfigError,
    Feedback,
    Guidelines,
    RelevanceToQuery,
    RetrievalGroundedness,
    Safety,
    Trace,
    evaluate,
    list_runs,
    load_run,
    scorer,
    search_traces,
)
from tracegrade.scoring.threads import in_thread


def test_an_answer_sheet_gives_one_trace_a_row_with_every_assessment(provider, capsys):
    provider.answer = lambda call: verdict("no", "Off topic.") if "bananas" in call.prompt else None
    result = evaluate(data=sheet("Paris.", "bananas"), scorers=[Safety(), RelevanceToQuery()])
    found = [
        {each["assessment_name"]: each["feedback"]["value"] for each in row}
        for row in search_traces(run_id=result.run_id)["assessments"]
    ]
    assert found == [{"safety": "yes", "relevance_to_query": "yes"}, {"safety": "no", "relevance_to_query": "no"}]
    assert result.metrics == {"safety/mean": 0.5, "relevance_to_query/mean": 0.5}
    assert list(result.result_df["safety/rationale"]) == ["Scripted.", "Off topic."]
    shown = capsys.readouterr()
    assert "2/2" in shown.err and "relevance_to_query  0.500" in shown.out and "4 model calls" in shown.out


def test_without_pandas_tables_are_ours_and_are_valid_data():
    printed = python("""
        import sys
        sys.modules["pandas"] = sys.modules["numpy"] = None
        from tracegrade import *
        check = scorer(lambda outputs: outputs == "a", name="check")
        result = evaluate([{"inputs": {"q": text}, "outputs": text} for text in "ab"], [check], quiet=True)
        table = search_traces(run_id=result.run_id)
        assert [row[0]["feedback"]["value"] for row in table["assessments"]] == [True, False]
        assert result.result_df["check/value"] == [True, False] and len(table) == 2 and "trace" in table.columns
        again = evaluate(table, [check], quiet=True)
        assert again.metrics == {"check/mean": 0.5}
        assert compare_evaluations(again, result).summary().to_dict("records")[0]["n_paired"] == 2
        print(result.result_df)
        try:
            table.iloc
        except AttributeError as error:
            print(error)
    """)
    assert "check/value" in printed and "tracegrade[pandas]" in printed


def test_errors_and_skips_are_counted_and_stay_out_of_the_mean():
    result = run_of(True, "raise", None, "no", float("nan"), "fine")
    assert result.metrics == {"given/mean": 0.5, "given/count/fine": 1, "given/error_count": 2, "given/skip_count": 1}
    assert result.counts == {"given": {"scored": 3, "skipped": 1, "errors": 2}}
    assert result.result_df["given/error_message"][1] == "RuntimeError: scorer broke"
    assert result.result_df["given/skip_reason"][2] == "the row has no outputs"


def test_aggregations_cover_every_feedback_of_a_scorer():
    def spread(values):
        return max(values) - min(values)

    def broken(values):
        raise ZeroDivisionError

    @scorer(aggregations=["min", "max", "median", "variance", "p90", spread, broken])
    def sizes(outputs):
        return [Feedback("size", outputs)]

    with pytest.warns(UserWarning, match="size/broken"):
        result = evaluate(sheet(1, 2, 3, 10), [sizes, scorer(lambda: 1, name="none", aggregations=[])])
    assert result.metrics == pytest.approx(
        {"size/min": 1, "size/max": 10, "size/median": 2.5, "size/variance": 12.5, "size/p90": 7.9, "size/spread": 9}
    )
    assert load_run(result.run_id).metrics == result.metrics


def test_two_scorers_cannot_share_a_feedback_name():
    result = evaluate(sheet(1), [scorer(lambda: Feedback("given", 0), name="other"), given])
    assert result.metrics == {"given/mean": 1, "other/error_count": 1}


def test_a_scorer_that_skips_every_row_is_warned_of_before_any_model_call(provider):
    with pytest.warns(UserWarning, match="retrieval_groundedness.*skipped every row"):
        result = evaluate(sheet("a"), [RetrievalGroundedness()])
    assert not result.passed and not provider.calls


@pytest.mark.parametrize(
    ("data", "scorers", "message"),
    [
        ([], [given], "no rows"),
        ([{"outputs": "a"}], [given], "row 1.*neither `inputs` nor a `trace`"),
        ([*sheet("a"), {"inputs": {}, "expectations": "x"}], [given], "row 2.*`expectations` is a str"),
        ({"inputs": {}}, [given], "`data` is a dict"),
        (sheet("a"), None, "a list of scorers"),
        (sheet("a"), [Safety], r"Safety\(\)"),
        (sheet("a"), [len], "@scorer"),
        (sheet("a"), [given, given], "Two scorers"),
        (sheet("a"), [Safety()], "TRACEGRADE_JUDGE_MODEL"),
    ],
)
def test_mistakes_are_refused_before_a_run_starts(data, scorers, message):
    with pytest.raises(ConfigError, match=message):
        evaluate(data, scorers)
    assert not list_runs()


def test_a_dataframe_may_have_gaps():
    frame = pandas.DataFrame([{"inputs": {"q": 1}, "outputs": "x", "expectations": {"a": "x"}}, {"inputs": {"q": 2}}])
    result = evaluate(frame, [scorer(lambda outputs, expectations: outputs == expectations["a"], name="same")])
    assert result.metrics == {"same/mean": 1, "same/skip_count": 1}
    assert result.result_df["a/value"][0] == "x"


def test_values_that_are_not_json_are_scored_as_they_are_and_stored():
    odd = {"when": datetime.date(2024, 1, 2), "array": numpy.arange(2), (1, 2): object(), "half": "\ud83d"}
    data = [{"inputs": odd, "outputs": odd, "expectations": {"n": float("nan")}, "tags": {"n": 1}}]
    check = scorer(lambda outputs: Feedback(value=outputs is odd, rationale="\ud83d\0"), name="check")
    result = evaluate(data, [check])
    assert result.metrics == {"check/mean": 1}
    [row] = result.result_df.to_dict("records")
    assert row["response"]["array"] == [0, 1] and row["tags"]["n"] == "1"


def test_a_scorer_that_hangs_costs_only_its_own_result():
    never = threading.Event()

    @scorer(timeout=0.3)
    def hangs(outputs):
        return never.wait() if outputs == 150 else True

    result = evaluate(sheet(*range(300)), [hangs, given])
    never.set()
    assert result.metrics == {"hangs/mean": 1, "hangs/error_count": 1, "given/mean": 149.5}
    assert "timed out after 0.3 s" in result.result_df["hangs/error_message"][150]


def test_scorers_that_wait_run_side_by_side_and_once_a_row():
    together, seen = threading.Barrier(8, timeout=20), []

    @scorer
    def waits(outputs):
        seen.append(outputs)
        return together.wait() >= 0

    assert evaluate(sheet(*range(8)), [waits], concurrency=8).metrics == {"waits/mean": 1}
    assert sorted(seen) == list(range(8))


def test_concurrency_bounds_the_calls_to_the_provider(provider):
    provider.delay = 0.1
    evaluate(sheet(*"abcdefgh"), [Safety(), RelevanceToQuery()], concurrency=4)
    assert (provider.peak, len(provider.calls)) == (4, 16)


def test_rows_wait_for_the_rate_limit_beyond_their_time_limit(provider, monkeypatch):
    evaluate(sheet("first use"), [Safety()])
    monkeypatch.setenv("TRACEGRADE_JUDGE_RATE_LIMITS", "openai=300")
    result = evaluate(sheet(*"abcdefghijklmnopqrst"), [Safety(timeout=2)])
    assert result.counts == {"safety": {"scored": 20, "skipped": 0, "errors": 0}}


def test_a_judge_that_got_no_turn_at_all_is_asked_again(provider, monkeypatch):
    evaluate(sheet("first use"), [Safety()])
    monkeypatch.setenv("TRACEGRADE_JUDGE_RATE_LIMITS", "openai=30")
    assert evaluate(sheet("a", "b"), [Safety(timeout=1.4)]).counts["safety"]["scored"] == 2


def test_newest_first_holds_within_one_millisecond():
    found = search_traces(run_id=run_of(1, 2, 3).run_id, order_by=["timestamp_ms DESC"])
    assert list(found["response"]) == [3, 2, 1]


def test_one_trace_is_a_data_set():
    [trace] = search_traces(run_id=run_of(1).run_id, return_type="list")
    assert evaluate(trace, [given]).metrics == {"given/mean": 1}


def test_judges_that_share_a_long_prefix_keep_every_slot_busy(provider):
    provider.hold()
    judges = [Guidelines(name=name, guidelines=name) for name in ("one", "two", "three")]
    running = in_thread(lambda: evaluate(sheet(*(f"{n} word" * 2000 for n in range(6))), judges, concurrency=4))
    try:
        wait_until(lambda: provider.in_flight == 4, timeout=10)
    finally:
        provider.release()
    assert running.result().passed and provider.peak == 4


def test_it_works_inside_a_running_event_loop():
    @scorer
    async def later(outputs):
        await asyncio.sleep(0)
        return outputs

    async def notebook_cell():
        return evaluate(sheet(1, 0), [later])

    assert asyncio.run(notebook_cell()).metrics == {"later/mean": 0.5}


def test_ctrl_c_keeps_the_finished_rows():
    code = """
import threading
from tracegrade import *
@scorer
def stuck(outputs):
    if outputs >= 5:
        print("stuck", flush=True)
        threading.Event().wait()
    return True
result = evaluate([{"inputs": {}, "outputs": n} for n in range(6)], [stuck], quiet=True, quality_criteria="stuck>=0")
print(len(result.result_df), result.interrupted, result.passed)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "stuck\n"
        wait_until(lambda: list_runs()[0].tally.rows == 5)
        assert list_runs()[0].run.status == "unfinished"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[0] == "5 True False\n"
    assert list_runs()[0].metrics == {"stuck/mean": 1}


def test_a_keyboard_interrupt_in_a_scorer_stops_the_run():
    @scorer
    def stops(outputs):
        if outputs == 3:
            raise KeyboardInterrupt
        return True

    result = evaluate(sheet(*range(2000)), [stops])
    assert result.interrupted and list(result.result_df["response"][:3]) == [0, 1, 2]


def test_session_scorers_get_each_session_in_order_and_grade_its_last_turn():
    @scorer
    def story(session):
        return "".join(turn.answer for turn in session)

    sessions = ["a", "b", "a", None, "a"]
    data = [row | {"session_id": session} for row, session in zip(sheet(*"12345"), sessions, strict=True)]
    result = evaluate(data, [story])
    assert result.result_df["story/value"].fillna("").tolist() == ["", "2", "", "", "135"]
    traces = search_traces(run_id=result.run_id, return_type="list")
    assert traces[4].info.assessments[0].metadata == {"mlflow.trace.session": "a"}
    assert evaluate(traces[::-1], [story]).result_df["story/value"][0] == "135"


def test_given_traces_keep_their_ids_and_are_left_unchanged():
    trace = trace_of(spans.rag())
    documents = scorer(lambda trace, expectations: len(trace.documents) == expectations["n"], name="documents")
    result = evaluate([{"trace": trace, "expectations": {"n": 1}, "tags": {"set": "a"}}], [documents])
    [stored] = search_traces(run_id=result.run_id, return_type="list")
    assert (stored.trace_id, stored.info.tags["set"], result.passed) == (trace.trace_id, "a", True)
    assert not trace.info.assessments and "set" not in trace.info.tags
    again = evaluate(search_traces(run_id=result.run_id), [documents])
    assert [each["assessment_name"] for each in again.result_df["assessments"][0]] == ["n", "documents"]


def test_the_summary_prints_where_only_ascii_can():
    code = "from tracegrade import *; evaluate([{'inputs': {}}], [scorer(lambda: 1, name='gr\\xf6sse')])"
    assert r"gr\xf6sse" in python(code, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_terminal_output_shows_markup_and_escape_codes_as_text(capsys):
    def fails():
        raise ValueError("[bold]\x1b[2J[/nope]")

    evaluate(sheet(1), [scorer(fails, name="[red]x")])
    assert r"[red]x errors: 1 x ValueError: [bold]\x1b[2J[/nope]" in capsys.readouterr().out


TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Do you sell kettles?"},
    {"role": "assistant", "content": "Yes, we do."},
    {"role": "user", "content": "In red?"},
]


@pytest.mark.parametrize(
    "inputs",
    [
        TURNS,
        json.dumps(TURNS),
        {"messages": TURNS},
        {"messages": TURNS, "model": "small"},
        {"messages": [*TURNS, {"role": "assistant", "content": "Yes, in red."}]},
        {"request": {"messages": TURNS}},
        {"input": TURNS, "temperature": 0},
        {"chat": TURNS},
        {"question": "In red?", "messages": TURNS[:-1]},
        {"question": "In red?", "chat_history": TURNS[:-1]},
        {"ask": "In red?", "history": TURNS[:-1]},
    ],
)
def test_the_question_of_a_conversation_is_its_last_user_turn(inputs):
    @scorer
    def reads(inputs: str, trace):
        return Feedback(value=[inputs, *(message.content for message in trace.history)])

    expected = ["In red?", "Be brief.", "Do you sell kettles?", "Yes, we do."]
    result = evaluate([{"inputs": inputs, "outputs": "Yes."}], [reads], quiet=True)
    [(row, stored)] = result.traces()
    assert row.grades[0].scores[0].value == expected
    assert reads.run(trace=Trace.from_json(stored.to_json())).value == expected


def test_a_transcript_that_is_only_material_stays_in_the_question():
    inputs = {"task": "Sum this up", "transcript": TURNS}
    assert json.loads(Trace.from_values(inputs, "Kettles.").question) == inputs
