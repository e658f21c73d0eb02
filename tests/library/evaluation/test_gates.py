import json
import os

import pytest

from tests.library.evaluation.helpers import given, python, run_of, sheet
from tracegrade import ConfigError, Feedback, evaluate, list_runs, scorer

CHECKS = "from tests.library.evaluation.helpers import given\n"


@pytest.fixture
def run(cli, tmp_path):
    (tmp_path / "checks.py").write_text(CHECKS)

    def evaluate_file(outputs, *options):
        (tmp_path / "data.json").write_text(json.dumps(sheet(*outputs)))
        return cli("evaluate", "data.json", "--scorers", "checks.py", *options)

    return evaluate_file


@pytest.mark.parametrize(
    ("outputs", "criteria", "reason"),
    [
        ([True, "Yes"], None, ""),
        ([True, "no"], None, "given: 1 of 2 values did not pass (row 2: 'no', it was no)"),
        ([True, "raise"], None, "given raised an error on 1 of 2 rows"),
        ([1], None, "pass_if"),
        ([True] * 9 + [False], "given >= 0.9", ""),
        ([0.7] * 10, "given>=.7 and given/max <= 7e-1", ""),
        ([1, 2, 10], "given >= 1 AND `given/p90` <= 2", "given/p90 <= 2 failed: the p90 is 8.4"),
        ([True] * 30 + ["raise"], "given >= 1", ""),
        ([True] * 30 + ["raise"], "given >= 1 AND given/error_count <= 0", "the error_count is 1"),
        ([True, "raise"], "given >= 1", "undecided: 1 of 2 rows could not be scored"),
        (["good"], "given >= 0", "undecided: its values are not numbers"),
    ],
)
def test_passed_and_its_reason(outputs, criteria, reason):
    result = run_of(*outputs, quality_criteria=criteria)
    assert result.passed == (not reason) and reason in result.reason


def test_a_feedback_with_its_own_name_is_gated_under_its_scorer():
    checks = scorer(lambda outputs: [Feedback("tone", outputs)], name="checks")
    assert evaluate(sheet(True, False), [checks], quality_criteria="checks/tone >= 0.5").passed
    assert "`checks/tone`" in evaluate(sheet(True), [checks], quality_criteria="checks >= 0.5").reason


@pytest.mark.parametrize(
    "criteria", ["", "given > 1", "given >= 1 OR given <= 0", "given >= 1 AND", "gven >= 1", "given>=0 AND given<=1"]
)
def test_bad_criteria_are_refused_before_the_run(criteria):
    with pytest.raises(ConfigError):
        evaluate(sheet(1), [given], quality_criteria=criteria)
    assert not list_runs()


@pytest.mark.filterwarnings("ignore:.*skipped every row")
@pytest.mark.parametrize(
    ("outputs", "options", "status"),
    [
        ([True, False], [], 0),
        ([True, True], ["--require", "given>=0.99"], 0),
        ([True, False], ["--require", "given>=0.99"], 1),
        ([True, False], ["--require", "typo>=0.99"], 2),
        ([True, "raise"], ["--require", "given>=0.99"], 3),
        ([True, "raise"], ["--require", "given>=0.99", "--max-error-rate", "0.5"], 0),
        ([None, None], ["--require", "given>=0"], 3),
        (["raise"], [], 3),
        ([True], ["--no-worse"], 2),
    ],
)
def test_exit_status_of_a_gate(run, outputs, options, status):
    assert run(outputs, *options).exit_code == status


@pytest.mark.parametrize(
    ("outputs", "options", "status"),
    [
        ([True] * 9 + [False], [], 0),
        ([True] * 8 + [False] * 2, [], 1),
        ([True] * 8 + [False] * 2, ["--tolerance", "0.1"], 0),
        ([True] * 8 + [False] * 2, ["--significant"], 0),
        ([False] * 10, ["--significant"], 1),
        ([False] * 10, ["--lower-is-better", "given"], 0),
        ([True] * 5 + ["raise"] * 5, [], 3),
        ([True] * 5 + [None] * 5, [], 3),
        ([True] * 5, [], 3),
    ],
)
def test_no_worse_than_a_baseline_file(run, cli, monkeypatch, tmp_path, outputs, options, status):
    run([True] * 9 + [False], "--save", "baseline.jsonl")
    monkeypatch.setenv("TRACEGRADE_DATA_DIR", str(tmp_path / "another machine"))
    assert run(outputs, "--baseline", "baseline.jsonl", "--no-worse", *options).exit_code == status
    assert cli("compare", "latest", "baseline.jsonl", "--no-worse", *options).exit_code == status


def test_option_settles_which_way_a_cost_improves(cli):
    cost = scorer(lambda outputs: outputs, name="cost")
    runs = [evaluate(sheet(number), [cost]).run_id for number in (3, 2)]
    lower, higher = ["--lower-is-better", "cost"], ["--higher-is-better", "cost"]
    statuses = [cli("compare", *runs, "--no-worse", *way).exit_code for way in ([], lower, higher, lower + higher)]
    assert statuses == [3, 1, 0, 2]


def test_compare_lists_the_rows_that_got_worse(run, cli):
    run([True] * 6, "--name", "old")
    run([True] * 5 + [False], "--name", "new")
    assert "row 6, q5: given True -> False" in cli("compare", "new", "old").output
    document = json.loads(cli("compare", "new", "old", "--json").stdout)
    assert [row["row"] for row in document["comparison"]["given"]["worse"]] == [6]


def test_an_application_that_raises_fails_a_gate(run, tmp_path):
    (tmp_path / "gated_app.py").write_text(
        "def answer(question):\n    print('noise')\n    return 1 / int(question[1])\n"
    )
    done = run([None, None], "--predict", "gated_app.py:answer", "--require", "given>=1", "--json")
    assert done.exit_code == 1 and json.loads(done.stdout)["metrics"] == {"given/mean": 1, "predict_error_count": 1}


@pytest.mark.filterwarnings("ignore:.*skipped every row")
@pytest.mark.parametrize(
    ("outputs", "condition", "status"),
    [
        ((None, None), "given/error_count <= 0", "UNDECIDED"),
        (("raise", "raise"), "given/skip_count <= 0", "UNDECIDED"),
        (("raise", "raise"), "given/error_count <= 0", "FAILED"),
        ((None, True), "given/error_count <= 0", "PASSED"),
    ],
)
def test_a_gate_on_a_count_never_passes_if_nothing_was_scored(outputs, condition, status):
    assert [gate.status.name for gate in run_of(*outputs).gates(condition)] == [status]


def test_export_needs_no_module_that_windows_lacks(backend, tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(sheet("a")))
    program = """
        import sys
        sys.modules.update(dict.fromkeys(["resource", "fcntl", "uvloop"]))
        from tracegrade_collector.cli import main
        sys.stderr = sys.stdout
        main(["evaluate", "data.json", "--scorers", "pii_detection", "--export"])
    """
    assert "Exported 1 spans" in python(program, cwd=tmp_path, env=os.environ | backend.environment)
