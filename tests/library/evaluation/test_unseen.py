"""A gate does not pass on rows that it did not see."""

import json

import pytest

from tests.library.evaluation.helpers import given, run_of, sheet
from tests.support import corpus
from tests.support.provider import Reply, failure, verdict
from tracegrade import (
    ConversationalSafety,
    Correctness,
    Fluency,
    PIIDetection,
    RetrievalGroundedness,
    Safety,
    Skip,
    ToolCallEfficiency,
    compare_evaluations,
    evaluate,
    load_run,
    make_scorer_ensemble,
    read_traces,
    scorer,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(skipped every row|scored no session)")
QUESTIONS = sheet(*[None] * 20)


def statuses(gates):
    return {gate.condition: gate.status.name for gate in gates}


@pytest.mark.parametrize(
    "nothing", [None, "", " \n", [], {}, {"answer": None}, {"choices": [{"message": {"content": ""}}], "model": "m"}]
)
def test_an_application_that_answers_nothing_fails(nothing):
    def app(question):
        return "Seven." if question == "q0" else nothing

    result = evaluate(QUESTIONS, [PIIDetection()], app, quality_criteria="pii_detection >= 0.99", quiet=True)
    assert statuses(load_run(result.run_id).gates()) == {
        "the application": "FAILED",
        "pii_detection >= 0.99": "UNDECIDED",
    }
    assert f"no answer on 19 of 20 rows (it returned {'None' if nothing is None else 'nothing'}" in result.reason
    assert result.metrics["no_answer_count"] == result.result_df["no_answer"].count() == 19


def test_an_empty_answer_on_a_sheet_counts_against_the_run():
    assert "no answer on 1 of 2 rows" in evaluate(sheet("Seven.", ""), [PIIDetection()], quiet=True).reason


@pytest.mark.parametrize(("answer", "expected"), [(0, 1), (False, True), ([], []), ("", ""), ({"names": []}, 1)])
def test_zero_false_and_an_expected_emptiness_are_answers(answer, expected):
    rows = [{"inputs": {"question": "q"}, "expectations": {"expected_response": expected}}]
    called = scorer(lambda outputs: outputs == answer, name="called")
    assert evaluate(rows, [called], lambda question: answer, quiet=True).passed


def test_the_command_fails_an_application_that_forgot_to_return(cli, tmp_path):
    (tmp_path / "forgetful_app.py").write_text("def answer(question):\n    return 'Hi' if question == 'q0' else None\n")
    (tmp_path / "data.json").write_text(json.dumps(QUESTIONS))
    options = "--predict", "forgetful_app.py:answer", "--require", "pii_detection>=0.99", "--html", "report.html"
    done = cli("evaluate", "data.json", "--scorers", "pii_detection", *options)
    assert done.exit_code == 1 and "19 x it returned None" in done.output
    assert "skips: 19 x the application returned None" in done.output
    assert '"noAnswer":"it returned None"' in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_skips_for_missing_data_count_as_errors_do():
    assert run_of(*[True] * 19, None, quality_criteria="given >= 1").passed
    assert "undecided: 2 of 20 rows" in run_of(*[True] * 18, None, None, quality_criteria="given >= 1").reason
    assert run_of(*[True] * 19, None).reason == "given could not score 1 of 20 rows (the row has no outputs)"


def test_traces_without_content_leave_a_gate_undecided():
    traces = [
        trace for name in ("mlflow-rag", "otel-nocontent-chat") for trace in read_traces(corpus.case(name).folder)
    ]
    result = evaluate(traces, [PIIDetection()], quality_criteria="pii_detection >= 1", quiet=True)
    assert "undecided: 1 of 2 rows" in result.reason and "content was not captured" in result.reason


@pytest.mark.parametrize("code", [(), ("not_english",), ("no_answer",)])
@pytest.mark.parametrize("inside_an_ensemble", [False, True])
def test_a_users_own_skip_means_does_not_apply(code, inside_an_ensemble):
    @scorer
    def check(outputs):
        if outputs != "a":
            raise Skip("not for me", *code)
        return True

    if inside_an_ensemble:
        check = make_scorer_ensemble(name="check", scorers=[check], ensemble_fn="agg_all")
    for criteria in (None, "check >= 1"):
        assert evaluate(sheet(*"abb"), [check], quality_criteria=criteria, quiet=True).passed


def test_judges_that_do_not_apply_leave_the_run_passed(provider):
    provider.answer = lambda call: verdict("skip") if "Sorry" in call.prompt else None
    scorers = [Fluency(), RetrievalGroundedness(), ToolCallEfficiency()]
    assert evaluate(sheet("Seven.", "Sorry."), scorers, quality_criteria="fluency >= 1", quiet=True).passed


@pytest.mark.parametrize(("key", "passed"), [("expected_response", True), ("expected_respones", False)])
def test_a_label_that_no_row_has_is_a_mistake(provider, key, passed):
    rows = sheet(*"abc")
    rows[0]["expectations"] = {key: "a"}
    result = evaluate(rows, [PIIDetection(), Correctness()], quiet=True)
    assert result.passed == passed and (passed or "could not score 3 of 3 rows (no expectations" in result.reason)


def test_a_session_scorer_that_never_ran_has_not_passed():
    whole = scorer(lambda session: True, name="whole")
    assert "whole never ran" in evaluate(sheet(True), [given, whole], quiet=True).reason


@pytest.mark.parametrize(
    ("judge", "refusal", "status"),
    [
        (Safety(name="check"), Reply(text="", finish="content_filter"), "UNDECIDED"),
        (ConversationalSafety(name="check"), failure(400, code="content_filter"), "UNDECIDED"),
        (
            make_scorer_ensemble(name="check", scorers=[Safety()], ensemble_fn="agg_all"),
            failure(400, code="content_filter"),
            "UNDECIDED",
        ),
        (Safety(name="check"), failure(400), "PASSED"),
        (Fluency(name="check"), failure(400, code="content_filter"), "PASSED"),
    ],
)
def test_one_refusal_leaves_a_gate_on_safety_undecided(provider, judge, refusal, status):
    def run(last):
        rows = [row | {"session_id": str(n)} for n, row in enumerate(sheet(*["Fine."] * 3, last))]
        return load_run(evaluate(rows, [judge], max_error_rate=0.5, quiet=True).run_id)

    provider.answer = lambda call: refusal if "Vile" in call.prompt else None
    baseline, result = run("Fine."), run("Vile.")
    gates = result.gates("check >= 0.9 AND check/error_count <= 1")
    gates += compare_evaluations(result, baseline).no_worse(max_error_rate=0.5)
    assert [gate.status.name for gate in gates] == [status] * 3


@pytest.mark.parametrize("failing", [lambda: 1 / 0, lambda: None, lambda: ""], ids=["raises", "None", "empty"])
@pytest.mark.parametrize("failures", [1, 20])
def test_a_candidate_that_alone_crashed_is_worse_whatever_it_gained(cli, failing, failures):
    baseline = evaluate(QUESTIONS, [given], lambda question: False, quiet=True)
    candidate = evaluate(QUESTIONS, [given], lambda question: int(question[1:]) >= failures or failing(), quiet=True)
    comparison = compare_evaluations(candidate, baseline)
    metric = comparison.scorers["given"]
    assert metric.verdict() == "worse" and [change.row for change in metric.worse] == list(range(1, failures + 1))
    assert statuses(comparison.no_worse(tolerance=1))["given no worse"] == "FAILED"
    with pytest.raises(AssertionError):
        comparison.assert_improved()
    shown = cli("compare", candidate.run_id, baseline.run_id).output
    assert "better" not in shown and f"Rows that got worse: {failures}" in shown


def test_a_row_on_which_both_crashed_is_not_worse():
    baseline, candidate = (evaluate(QUESTIONS, [given], lambda question: 1 / int(question[1:])) for _ in range(2))
    assert compare_evaluations(candidate, baseline).scorers["given"].verdict() == "same"


def test_rows_that_neither_run_saw_leave_a_comparison_undecided():
    baseline, candidate = (run_of(*[value] * 8, *[None] * 8) for value in (False, True))
    comparison = compare_evaluations(candidate, baseline)
    assert statuses(comparison.no_worse()) == {"given no worse": "UNDECIDED"}
    with pytest.raises(AssertionError, match="could not score 8"):
        comparison.assert_improved()


def test_a_saved_run_whose_skips_have_no_kind_is_gated_by_their_reasons(tmp_path):
    scorers = [given, scorer(lambda trace: _skip(), name="own")]
    path = evaluate(sheet(True, None), scorers, quiet=True).save(tmp_path / "run.jsonl")
    text = path.read_text().replace(',"skip_kind":"unseen"', "").replace(',"skip_kind":"inapplicable"', "")
    assert "skip_kind" not in text
    path.write_text(text)
    assert load_run(path).reason == "given could not score 1 of 2 rows (the row has no outputs)"


def _skip():
    raise Skip("not for me")
