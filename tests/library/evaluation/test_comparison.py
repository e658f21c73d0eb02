import math
import random

import pytest
from hypothesis import given as for_all
from hypothesis import settings
from hypothesis import strategies as st

from tests.library.evaluation.helpers import given, run_of, sheet
from tracegrade import ConfigError, compare_evaluations, evaluate, scorer
from tracegrade.evaluation.analysis import stats

CHANGES = [0.5, -0.2, 1.3, 0.9, 0.0, 2.4, -0.1, 0.7, 0.3, 1.1]


def test_a_change_comes_with_its_interval_significance_and_rows():
    baseline, candidate = run_of(*[False] * 9, True, True, True), run_of(*[True] * 9, False, True, True)
    comparison = compare_evaluations(candidate.run_id, baseline.run_id)
    metric = comparison.scorers["given"]
    assert (metric.status, metric.method, metric.n_paired, metric.ties) == ("ok", "mcnemar_exact", 12, 2)
    assert (metric.baseline_mean, metric.diff, metric.p_value) == pytest.approx((0.25, 8 / 12, 22 / 1024))
    assert 0 < metric.ci_low < metric.diff < metric.ci_high <= 1
    assert [(row.row, row.baseline, row.candidate) for row in metric.worse] == [(10, True, False)]
    assert list(comparison.summary()["scorer"]) == ["given"]
    comparison.assert_improved()
    with pytest.raises(AssertionError, match="given did not improve"):
        comparison.assert_improved(alpha=0.01)
    with pytest.raises(AssertionError, match="given did not improve"):
        compare_evaluations(candidate, baseline, greater_is_better={"given": False}).assert_improved()
    with pytest.raises(ConfigError, match="gven"):
        compare_evaluations(candidate, baseline, greater_is_better={"gven": False})


def test_rows_pair_by_request_id_and_then_by_inputs_in_any_order():
    old = [
        {"inputs": {"q": "first wording"}, "outputs": 1, "request_id": "x"},
        {"inputs": {"a": 1, "b": 2}, "outputs": 2},
        {"inputs": {"q": "twice"}, "outputs": 3},
        {"inputs": {"q": "twice"}, "outputs": 4},
        {"inputs": {"q": "dropped"}, "outputs": 5},
    ]
    new = [old[2], {"inputs": {"b": 2, "a": 1}, "outputs": 2}, old[3], old[0] | {"inputs": {"q": "reworded"}}]
    comparison = compare_evaluations(evaluate(new, [given]), evaluate(old, [given]))
    assert comparison.pairs == [(2, 0), (1, 1), (3, 2), (0, 3)] and len(comparison.unpaired_baseline_trace_ids) == 1
    assert (comparison.scorers["given"].status, comparison.scorers["given"].diff) == ("insufficient_pairs", None)


@pytest.mark.parametrize("errors", [1, 10])
def test_scorer_errors_are_never_an_improvement(errors):
    comparison = compare_evaluations(run_of(*["raise"] * errors, *[True] * (10 - errors)), run_of(*[False] * 10))
    assert (comparison.scorers["given"].status, comparison.scorers["given"].n_paired) == ("scorer_errors", 10 - errors)
    with pytest.raises(AssertionError, match="scorer_errors"):
        comparison.assert_improved()
    with pytest.raises(AssertionError, match="undecided"):
        comparison.assert_no_worse()


@pytest.mark.parametrize(
    ("rule", "good", "bad"), [(lambda seconds: seconds < 2, 1.5, 3), (lambda mood: mood != "angry", "calm", "angry")]
)
def test_pass_if_tells_which_way_is_worse(rule, good, bad):
    check = scorer(lambda outputs: outputs, name="check", pass_if=rule)
    comparison = compare_evaluations(evaluate(sheet(*[bad] * 7), [check]), evaluate(sheet(*[good] * 7), [check]))
    assert comparison.scorers["check"].verdict() == "worse" and len(comparison.scorers["check"].worse) == 7


@pytest.mark.parametrize(
    ("name", "rule", "rise", "fall"),
    [
        ("wait", lambda seconds: seconds < 9, "failed", "passed"),  # every row passes
        ("wait", lambda seconds: seconds < 1, "failed", "passed"),  # none does
        ("cost_savings", lambda share: share >= 1, "passed", "failed"),
        ("latency_ms", None, "undecided", "undecided"),
        ("Toxicity", None, "undecided", "undecided"),
        ("similarity", None, "passed", "failed"),
    ],
)
def test_gate_does_not_take_a_rising_cost_for_a_gain(name, rule, rise, fall):
    check = scorer(lambda outputs: outputs, name=name, pass_if=rule)
    low, high = (evaluate(sheet(*[number] * 7), [check], quiet=True).run_id for number in (2, 3))
    gates = [compare_evaluations(*runs).no_worse()[0] for runs in ((high, low), (low, high), (low, low))]
    assert [gate.status.name.lower() for gate in gates] == [rise, fall, "passed"]
    assert ("better" in gates[0].detail) == (rule is None)
    if rise != "passed":
        with pytest.raises(AssertionError):
            compare_evaluations(high, low).assert_improved()


def test_statistics_agree_with_scipy():
    """The expected values are SciPy's."""
    many = [(number * 37 % 23 - 9) / 4 for number in range(80)]
    assert stats.wilcoxon(CHANGES) == ("wilcoxon_exact", pytest.approx(0.01953125))
    assert stats.wilcoxon(many) == ("wilcoxon_asymptotic", pytest.approx(0.026888354))
    assert stats.mcnemar([1] * 22 + [-1] * 9) == ("mcnemar_chi2", pytest.approx(0.031141211))
    assert stats.share_interval(0.9, 20, 0.95) == pytest.approx((0.69896635, 0.97213352))
    assert stats.mean_interval(CHANGES, [1] * 10, 0.95) == pytest.approx((0.12627334, 1.2537267), abs=1e-4)


@pytest.mark.parametrize("rows", [6, 10, 20])
@pytest.mark.parametrize(("up", "down"), [(0.05, 0.0), (0.1, 0.1), (0.2, 0.05), (0.4, 0.1), (0.3, 0.3), (0.8, 0.0)])
def test_the_interval_of_a_change_in_passes_has_its_coverage_on_few_rows(rows, up, down):
    draw = random.Random(rows).choices
    samples = [draw([1, -1, 0], [up, down, 1 - up - down], k=rows) for _ in range(1000)]
    assert coverage([stats.share_change_interval(changes, 0.95) for changes in samples], up - down) >= 0.93


@pytest.mark.parametrize("rows", [6, 10, 20])
@pytest.mark.parametrize(
    ("change", "mean", "scale", "most"),
    [
        (lambda draw: draw.gauss(0.1, 1), 0.1, 4, 0.985),
        (lambda draw: draw.random() - draw.random(), 0, 1, 0.985),
        (lambda draw: draw.lognormvariate(0, 1) - draw.lognormvariate(0.3, 1), math.exp(0.5) - math.exp(0.8), 9, 0.99),
        (lambda draw: draw.choices([-1, 0, 1, 2], [5, 70, 20, 5])[0], 0.25, 4, 1),
        (lambda draw: draw.random() * (draw.random() < 0.15), 0.075, 1, 1),
    ],
    ids=["normal", "similarity", "latency", "rating", "mostly unchanged"],
)
def test_the_interval_of_a_change_in_numbers_has_its_coverage_on_few_rows(rows, change, mean, scale, most):
    draw = random.Random(rows)
    samples = [[change(draw) for _ in range(rows)] for _ in range(1000)]
    assert 0.93 <= coverage([stats.mean_change_interval(changes, scale, 0.95) for changes in samples], mean) <= most


def coverage(intervals, truth):
    return sum(low <= truth <= high for low, high in intervals) / len(intervals)


@pytest.mark.parametrize("values", [[True] * 6, [1, 2, 3, 4, 5, 5]])
def test_a_few_unchanged_rows_do_not_prove_that_nothing_changed(values):
    metric = compare_evaluations(run_of(*values), run_of(*values)).scorers["given"]
    assert metric.ci_low < -0.2 and metric.ci_high > 0.2


@settings(derandomize=True, max_examples=60, deadline=None)
@for_all(st.lists(st.integers(-5, 5).map(lambda number: number / 3), min_size=1, max_size=70))
def test_swapping_the_runs_leaves_the_p_value(changes):
    for test in (stats.wilcoxon, stats.mcnemar):
        assert 0 <= test(changes)[1] == test([-change for change in changes])[1] <= 1
