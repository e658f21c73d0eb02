import json

import pytest

from tests.library.evaluation.helpers import run_of
from tracegrade import ConfigError, load_run

TOPICS = "billing", "returns", "billing", "gift cards"


def test_each_category_is_counted(cli):
    result = run_of(*TOPICS)
    counts = {"given/count/billing": 2, "given/count/returns": 1, "given/count/gift cards": 1}
    assert result.metrics == load_run(result.run_id).metrics == counts
    assert json.loads(cli("runs", "show", "latest", "--json").stdout)["metrics"] == counts
    assert "given: billing 2, returns 1, gift cards 1" in cli("runs", "show", "latest").output


def test_free_text_gives_a_bounded_number_of_metrics():
    metrics = run_of(*[f"text {n}" for n in range(300)], "long " * 99, "two\nlines", *["billing"] * 3).metrics
    assert len(metrics) <= 101 and metrics["given/count/billing"] == 3 and sum(metrics.values()) == 305


def test_pass_and_fail_are_verdicts():
    assert run_of("pass", "PASS").passed
    result = run_of("pass", "Fail", "pass", "pass")
    assert result.metrics == {"given/mean": 0.75} and "1 of 4 values did not pass" in result.reason


@pytest.mark.parametrize(
    ("values", "condition", "status"),
    [
        (TOPICS, "given/count/billing >= 2 AND given/count/abuse <= 0", "PASSED"),
        (TOPICS, "`given/count/gift cards` <= 0", "FAILED"),
        ((1, 2), "given/count/abuse <= 0", "UNDECIDED"),
        (("billing", "raise"), "given/count/abuse <= 0", "UNDECIDED"),
    ],
)
def test_a_count_can_be_gated(values, condition, status):
    assert {gate.status.name for gate in run_of(*values, quality_criteria=condition).gates()} == {status}


def test_a_verdict_is_not_gated_as_a_category():
    with pytest.raises(ConfigError, match="is a verdict"):
        run_of("fail", quality_criteria="given/count/fail <= 0")
