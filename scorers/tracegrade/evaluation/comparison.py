"""`compare_evaluations`: did a change help, row by row and beyond chance?"""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from tracegrade.errors import ConfigError
from tracegrade.evaluation.analysis import stats
from tracegrade.evaluation.analysis.gates import Gate, GateStatus, run_gates, safety_refusal, too_many
from tracegrade.evaluation.analysis.metrics import Tally
from tracegrade.evaluation.analysis.pairing import Cell, Side, pair
from tracegrade.evaluation.result import EvaluationResult, RunReference, load_run
from tracegrade.evaluation.runs.store import write_file
from tracegrade.evaluation.runs.table import make_table

MIN_PAIRS = 6  # with fewer, no result can be significant at 0.05
# A name cannot settle the direction, as `cost_savings` shows, but these words rule out assuming that more is better.
_OFTEN_BAD = re.compile(
    r"cost|price|spend|usd|dollar|latency|duration|delay|elapsed|ttft|token|toxic|harm|halluc|bias|error|fail|violation"
    r"|retries|distance|perplexity|(?<![a-z])(time|ms|secs?|seconds|steps|calls|loss|risk|leak(s|age)?)(?![a-z])",
    re.IGNORECASE,
)
_SAY_WHICH_WAY = (
    "nothing says which way is better. Give pass_if, greater_is_better, --lower-is-better or --higher-is-better"
)


class RowChange(NamedTuple):
    """A row whose value differs between the two runs."""

    row: int  # in the candidate's data, from 1
    trace_id: str
    baseline_trace_id: str
    baseline: Any
    candidate: Any  # None where it has no value, because the application failed


@dataclass
class ScorerComparison:
    """One metric over the rows that have a value in both runs. `diff` is the candidate's minus the baseline's."""

    scorer: str
    status: Literal["ok", "scorer_errors", "insufficient_pairs"]
    n_paired: int
    n_baseline_errors: int
    n_candidate_errors: int
    greater_is_better: bool
    baseline_mean: float | None = None
    candidate_mean: float | None = None
    diff: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None
    p_value: float | None = None
    method: str | None = None
    effect_size: float | None = None
    ties: int | None = None
    worse: list[RowChange] = field(default_factory=list, repr=False)
    better: list[RowChange] = field(default_factory=list, repr=False)
    # Known with any number of pairs, unlike the statistics: both means.
    means: tuple[float, float] | None = field(default=None, repr=False)
    # Pairs that only the baseline has a value for, or on which either run's scorer broke or could not see.
    unscored: int = field(default=0, repr=False)
    # Pairs that either run's scorer skipped because it could not see the row.
    unseen: int = field(default=0, repr=False)
    # Pairs on which only the candidate's application raised or gave no answer. They are among `worse`.
    crashed: int = field(default=0, repr=False)
    # Whether the caller, the scorer or its verdicts say which way is better. Otherwise `greater_is_better` is a guess.
    has_direction: bool = field(default=False, repr=False)

    @property
    def is_in_doubt(self) -> bool:
        """Whether only its name suggests that less is better, which is too little for a verdict."""
        return not (self.has_direction or self.greater_is_better)

    @property
    def gain(self) -> float:
        """The change of the mean, positive where it is for the better."""
        before, after = self.means or (0.0, 0.0)
        if math.isclose(before, after, rel_tol=1e-12):
            return 0.0
        return after - before if self.greater_is_better else before - after

    def verdict(self, alpha: float = 0.05) -> str:
        if self.crashed:  # the means leave those rows out, so a crash on the hard ones would look like a gain
            return "worse"
        if self.p_value is None:
            return "too few rows"
        if self.p_value < alpha and self.gain:
            if self.is_in_doubt:
                return "lower" if self.gain > 0 else "higher"
            return "better" if self.gain > 0 else "worse"
        return "not significant" if self.worse or self.better else "same"


class ComparisonResult:
    """What `compare_evaluations` gives: each metric's change, and the rows that paired up."""

    def __init__(
        self, candidate: EvaluationResult, baseline: EvaluationResult, directions: Mapping[str, bool], level: float
    ) -> None:
        before, after = _metric_owners(baseline, candidate), _metric_owners(candidate, baseline)
        if unknown := set(directions) - set(before) - set(after):
            raise ConfigError(f"Neither run has a metric {min(unknown)!r}. They have {', '.join(before | after)}.")
        pairs, left_before, left_after = pair(baseline.rows(), candidate.rows())
        self.candidate = candidate
        self.baseline = baseline
        self.candidate_run_id = candidate.run_id
        self.baseline_run_id = baseline.run_id
        self.confidence_level = level
        declared = baseline.run.greater_is_better | candidate.run.greater_is_better
        self.scorers = {
            name: _compare(name, pairs, before[name], scorer, directions.get(name), declared.get(scorer), level)
            for name, scorer in after.items()
            if name in before
        }
        self.pairs = [(old.position, new.position) for old, new in pairs]  # in the baseline and in the candidate
        self.unpaired_baseline_trace_ids = [side.trace_id for side in left_before]
        self.unpaired_candidate_trace_ids = [side.trace_id for side in left_after]
        self.only_in_baseline = [name for name in before if name not in after]  # metrics
        self.only_in_candidate = [name for name in after if name not in before]

    def summary(self) -> Any:
        """A table with one row for each metric."""
        columns = [each.name for each in fields(ScorerComparison) if each.repr]
        return make_table([vars(metric) for metric in self.scorers.values()], columns)

    def assert_improved(self, scorers: Sequence[str] | None = None, alpha: float = 0.05) -> None:
        """Raise `AssertionError` unless each metric is significantly better, with no scorer errors."""
        if not 0 < alpha < 1:
            raise ConfigError(f"alpha is {alpha}. Give a significance level between 0 and 1, such as 0.05.")
        names = self._chosen(scorers, list(self.scorers))
        failures = [] if names else ["the runs share no metric"]
        failures += [str(gate) for gate in run_gates(self.candidate.run, self.candidate.tally)]
        for name in names:
            metric = self.scorers.get(name)
            if metric is None:
                failures.append(f"{name} is not in both runs")
            elif metric.status != "ok":
                failures.append(f"{name} has the status {metric.status}, with {metric.n_paired} pairs")
            elif metric.crashed:
                failures.append(f"{name} did not improve: {_crashes(metric)}")
            elif metric.unseen:
                failures.append(f"{name} could not score {metric.unseen} of the paired rows")
            elif metric.is_in_doubt:
                failures.append(f"{name} changed by {metric.diff:+.3g}, and {_SAY_WHICH_WAY}")
            elif metric.verdict(alpha) != "better":
                failures.append(f"{name} did not improve: it changed by {metric.diff:+.3g} (p = {metric.p_value:.3g})")
        if failures:
            raise AssertionError("\n".join(failures))

    def no_worse(
        self,
        scorers: Sequence[str] | None = None,
        *,
        tolerance: float = 0.0,
        alpha: float | None = None,
        max_error_rate: float = 0.05,
    ) -> list[Gate]:
        """A gate for each metric of the baseline. It fails on a drop above `tolerance`, if significant at `alpha`."""
        names = self._chosen(scorers, [*self.scorers, *self.only_in_baseline])
        gates = run_gates(self.candidate.run, self.candidate.tally)
        lost, rows = len(self.unpaired_baseline_trace_ids), self.baseline.tally.rows
        if self.baseline.interrupted:
            detail = f"it stopped after {rows} of {self.baseline.run.size}"
            gates.append(Gate("the baseline", GateStatus.UNDECIDED, detail))
        if lost > max_error_rate * rows:
            detail = f"the candidate lacks {lost} of the baseline's {rows} rows"
            gates.append(Gate("pairing", GateStatus.UNDECIDED, detail))
        elif not names:
            gates.append(Gate("no worse", GateStatus.UNDECIDED, "the baseline has no metric"))
        for name in names:
            status, detail = _no_worse(self.scorers.get(name), tolerance, alpha, max_error_rate)
            if status != GateStatus.FAILED and (refusal := self._safety_refusal(name)):
                status, detail = GateStatus.UNDECIDED, refusal
            gates.append(Gate(f"{name} no worse", status, detail))
        return gates

    def _safety_refusal(self, name: str) -> str | None:
        for side, result in (("candidate", self.candidate), ("baseline", self.baseline)):
            series = result.tally.series.get(name)
            if series and (refusal := safety_refusal(series.scorer, result.run, result.tally)):
                return f"in the {side}, {refusal}"
        return None

    def assert_no_worse(self, scorers: Sequence[str] | None = None, **limits: Any) -> None:
        """Raise `AssertionError` unless every gate of `no_worse` passes."""
        if failures := [str(gate) for gate in self.no_worse(scorers, **limits) if gate.status]:
            raise AssertionError("\n".join(failures))

    def save_report(self, path: str | os.PathLike[str], *, checked: Sequence[Gate] = ()) -> Path:
        """Write the comparison as one HTML page that needs no network. `checked` are gates to show on it."""
        from tracegrade.evaluation.report.page import render

        return write_file(Path(path), [render(self.candidate, self, checked).encode()])

    @staticmethod
    def _chosen(scorers: Sequence[str] | None, default: list[str]) -> list[str]:
        if scorers is not None and not scorers:
            raise ConfigError("`scorers` is empty, so nothing would be checked. Leave it out to check every metric.")
        return default if scorers is None else [scorers] if isinstance(scorers, str) else list(scorers)

    def __repr__(self) -> str:
        lines = [
            f"\n  {name}: {metric.means[0]:.3g} -> {metric.means[1]:.3g}, {metric.verdict(1 - self.confidence_level)}"
            for name, metric in self.scorers.items()
            if metric.means
        ]
        return f"ComparisonResult({len(self.pairs)} paired rows{''.join(lines)}\n)"


def _no_worse(
    metric: ScorerComparison | None, tolerance: float, alpha: float | None, max_error_rate: float
) -> tuple[GateStatus, str]:
    if metric is not None and metric.crashed:
        return GateStatus.FAILED, _crashes(metric)
    if metric is None or metric.means is None:
        return GateStatus.UNDECIDED, "no row has a value for it in both runs"
    if metric.unscored > max_error_rate * (rows := metric.n_paired + metric.unscored):
        return GateStatus.UNDECIDED, too_many(metric.unscored, rows, max_error_rate)
    change = f"{metric.means[0]:.4g} to {metric.means[1]:.4g}"
    if metric.gain and not metric.has_direction and not metric.is_in_doubt:
        change += ", taking higher to be better"
    drop = abs(metric.gain) if metric.is_in_doubt else -metric.gain
    if drop <= tolerance * (1 + 1e-9):
        return GateStatus.PASSED, change
    if alpha is not None:
        if metric.p_value is None:
            return GateStatus.UNDECIDED, f"{change}, and {metric.n_paired} pairs are too few for a test"
        change += f", p = {metric.p_value:.3g}"
        if metric.p_value >= alpha:
            return GateStatus.PASSED, change
    return (
        (GateStatus.UNDECIDED, f"{change}, and {_SAY_WHICH_WAY}") if metric.is_in_doubt else (GateStatus.FAILED, change)
    )


def _crashes(metric: ScorerComparison) -> str:
    return f"only the candidate raised or gave no answer on {metric.crashed} of the paired rows"


def compare_evaluations(
    candidate_run_id: RunReference,
    baseline_run_id: RunReference,
    *,
    greater_is_better: Mapping[str, bool] | None = None,
    confidence_level: float = 0.95,
) -> ComparisonResult:
    """Compare two runs over the rows that they share. Each is a run id, a run's name, a saved file or a result."""
    if not 0 < confidence_level < 1:
        raise ConfigError(f"confidence_level is {confidence_level}. Give a share between 0 and 1, such as 0.95.")
    candidate, baseline = load_run(candidate_run_id), load_run(baseline_run_id)
    return ComparisonResult(candidate, baseline, greater_is_better or {}, confidence_level)


def _metric_owners(run: EvaluationResult, other: EvaluationResult) -> dict[str, str]:
    """The scorer of each name that can be compared. One that saw no row stands for its names in the other run."""
    owners: dict[str, str] = {}
    for scorer, calls in run.tally.calls.items():
        names = _comparable(run.tally, scorer)
        if not names and (calls.unseen or run.tally.predict_errors or run.tally.no_answers):
            names = _comparable(other.tally, scorer)
        if calls.unseen and not (run.tally.names_of(scorer) or other.tally.names_of(scorer)):
            names = [scorer]
        owners |= dict.fromkeys(names, scorer)
    return owners


def _comparable(tally: Tally, scorer: str) -> list[str]:
    series = {name: tally.series[name] for name in tally.names_of(scorer)}
    return [name for name, each in series.items() if each.numbers or set(each.verdicts) != {None}]


def _compare(
    name: str,
    pairs: list[tuple[Side, Side]],
    old_scorer: str,
    new_scorer: str,
    upward: bool | None,
    declared: bool | None,
    level: float,
) -> ScorerComparison:
    usable = []
    old_errors = new_errors = unscored = unseen = 0
    for old, new in pairs:
        old_broke, new_broke = old_scorer in old.errors, new_scorer in new.errors
        old_errors += old_broke
        new_errors += new_broke
        is_unseen = old_scorer in old.unseen or new_scorer in new.unseen
        unseen += is_unseen
        before, after = _number(old.cells.get(name)), _number(new.cells.get(name))
        if old_broke or new_broke or is_unseen or (before is not None and after is None):
            unscored += 1
        elif before is not None and after is not None:
            usable.append((old, new, before, after))
    if upward is None:
        upward = _passes_when_high([side.cells[name] for old, new, *_ in usable for side in (old, new)])
    if upward is None:
        upward = declared
    has_direction = upward is not None
    if upward is None:  # verdicts that pass or fail count as 1 and 0, whatever their name
        has_numbers = any(new.cells[name].passed is None for _, new, *_ in usable)
        upward = not (has_numbers and _OFTEN_BAD.search(name))
    metric = ScorerComparison(name, "ok", len(usable), old_errors, new_errors, upward, unscored=unscored, unseen=unseen)
    metric.has_direction = has_direction
    if old_errors or new_errors:
        metric.status = "scorer_errors"
    elif len(usable) < MIN_PAIRS:
        metric.status = "insufficient_pairs"
    failed = ((old, new) for old, new in pairs if new.failure is not None and old.failure is None)
    crashes = {new.position: _change(name, old, new) for old, new in failed}
    for old, new, before, after in usable:
        if before != after and new.position not in crashes:
            (metric.better if (after > before) == upward else metric.worse).append(_change(name, old, new))
    metric.crashed, metric.worse = len(crashes), sorted([*metric.worse, *crashes.values()])
    befores, afters = [each[2] for each in usable], [each[3] for each in usable]
    if usable:
        metric.means = fmean(befores), fmean(afters)
    if metric.means and len(usable) >= MIN_PAIRS:
        changes = [after - before for before, after in zip(befores, afters, strict=True)]
        metric.baseline_mean, metric.candidate_mean = metric.means
        metric.diff, metric.ties, metric.effect_size = fmean(changes), changes.count(0), stats.effect_size(changes)
        if {*befores, *afters} <= {0.0, 1.0}:
            metric.ci_low, metric.ci_high = stats.share_change_interval(changes, level)
            metric.method, metric.p_value = stats.mcnemar(changes)
        else:
            scale = max(*befores, *afters) - min(*befores, *afters)
            metric.ci_low, metric.ci_high = stats.mean_change_interval(changes, scale, level)
            metric.method, metric.p_value = stats.wilcoxon(changes)
    return metric


def _change(name: str, old: Side, new: Side) -> RowChange:
    before, after = (side.cells[name].value if name in side.cells else None for side in (old, new))
    return RowChange(new.position + 1, new.trace_id, old.trace_id, before, after)


def _number(cell: Cell | None) -> float | None:
    """A category counts as 1 if it passes and 0 if it fails."""
    if cell is None or cell.number is not None:
        return cell.number if cell else None
    return None if cell.passed is None else float(cell.passed)


def _passes_when_high(cells: list[Cell]) -> bool | None:
    """Whether the values that pass lie above those that fail, or below them. None if they do neither."""
    numbers = [(number, cell.passed) for cell in cells if (number := _number(cell)) is not None]
    passing, failing = ([number for number, passed in numbers if passed is side] for side in (True, False))
    if passing and failing and (max(passing) < min(failing) or max(failing) < min(passing)):
        return passing[0] > failing[0]
    return None
