"""Quality gates. One that lacks the evidence to decide is undecided, which is never a pass."""

import math
import re
from collections.abc import Collection, Iterable
from enum import IntEnum
from typing import NamedTuple

from tracegrade.errors import ConfigError
from tracegrade.evaluation.metrics import AGGREGATE, Tally
from tracegrade.evaluation.records import Run

_CONDITION = re.compile(
    r"""\s*(?:`([^`]+)`|"([^"]+)"|([^\s<>=!`"]+))\s*(>=|<=)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"""
    r"(?:\s+AND\s+(?=\S)|\s*\Z)",
    re.IGNORECASE,
)
_COUNTS = ("error_count", "skip_count")


class Status(IntEnum):
    """Each is also the exit status of the commands. 2 is for mistakes in the set-up."""

    PASSED = 0
    FAILED = 1
    UNDECIDED = 3


class Gate(NamedTuple):
    condition: str
    status: Status
    detail: str

    def __str__(self) -> str:
        return f"{self.condition} {self.status.name.lower()}: {self.detail}"


def overall(gates: Iterable[Gate]) -> Status:
    """A known failure outranks a gate that could not be decided."""
    return min((gate.status for gate in gates if gate.status), default=Status.PASSED)


class Criterion(NamedTuple):
    text: str
    scorer: str
    name: str
    aggregation: str
    at_least: bool
    threshold: float

    def feedback_name(self, tally: Tally) -> str:
        """`checks/tone` names the Feedback `tone` of the scorer `checks`."""
        own = self.name.removeprefix(f"{self.scorer}/")
        return own if self.name not in tally.series and own in tally.names_of(self.scorer) else self.name

    def check(self, run: Run, tally: Tally, max_error_rate: float) -> Gate:
        calls = tally.calls[self.scorer]
        errors, skips = calls.errors.total(), calls.skips.total()
        value: float | None
        if run.status != "finished":
            return Gate(self.text, Status.UNDECIDED, f"the run stopped after {tally.rows} of {run.size} rows")
        if self.aggregation in _COUNTS:
            value = errors if self.aggregation == "error_count" else skips
        else:
            if errors > max_error_rate * (errors + calls.scored):
                return Gate(self.text, Status.UNDECIDED, too_many(errors, errors + calls.scored, max_error_rate))
            series = tally.series.get(self.feedback_name(tally))
            if (value := series.aggregate(self.aggregation) if series else None) is None:
                return Gate(self.text, Status.UNDECIDED, self._why_no_value(tally))
        close = math.isclose(value, self.threshold, rel_tol=1e-12)  # a mean of 0.7s may come out as 0.69999…
        holds = close or (value > self.threshold) == self.at_least
        if holds and self.aggregation in _COUNTS and not calls.scored:  # a low count is then no good news
            return Gate(self.text, Status.UNDECIDED, f"{self.scorer} scored nothing")
        shown = f"{value:.4g}" if close or float(f"{value:.4g}") != self.threshold else repr(value)
        return Gate(self.text, Status.PASSED if holds else Status.FAILED, f"the {self.aggregation} is {shown}")

    def _why_no_value(self, tally: Tally) -> str:
        names, skips = tally.names_of(self.scorer), tally.calls[self.scorer].skips
        if self.feedback_name(tally) in names:
            return "its values are not numbers, booleans or yes/no"
        if names:
            return f"{self.scorer} gave only {', '.join(names)}. Name one as `{self.scorer}/{names[0]}`"
        return f"{self.scorer} scored nothing" + (f" ({skips.most_common(1)[0][0]})" if skips else "")


def too_many(unscored: int, rows: int, max_error_rate: float) -> str:
    return f"{unscored} of {rows} rows could not be scored, which is over the limit of {max_error_rate * 100:g}%"


def parse_criteria(text: str | None, scorers: Collection[str]) -> list[Criterion]:
    if text is None:
        return []
    if not isinstance(text, str):
        raise ConfigError(f"Quality criteria are text, such as 'safety >= 0.9', not a {type(text).__name__}.")
    criteria: dict[tuple[str, str], Criterion] = {}
    position = 0
    while position < len(text) or not criteria:
        found = _CONDITION.match(text, position)
        if found is None or not math.isfinite(float(found[5])):
            raise ConfigError(
                f"Cannot read the condition {text[position:]!r}. Write conditions with >= or <=, joined by AND, "
                "such as: safety >= 0.9 AND `latency/p90` <= 2"
            )
        position = found.end()
        metric = found[1] or found[2] or found[3]
        name, _, aggregation = metric.rpartition("/")
        if metric in scorers or not name or aggregation not in (*AGGREGATE, *_COUNTS):
            name, aggregation = metric, "mean"
        owners = [scorer for scorer in scorers if f"{name}/".startswith(f"{scorer}/")]
        if not owners:
            raise ConfigError(
                f"The condition on {metric!r} names no scorer of this run. Use one of {', '.join(scorers)}; for a "
                "Feedback with a name of its own, write <scorer>/<name>."
            )
        if (name, aggregation) in criteria:
            raise ConfigError(f"There are two conditions on {name}/{aggregation}. Keep one.")
        shown = f"{metric} {found[4]} {found[5]}"
        criteria[name, aggregation] = Criterion(
            shown, max(owners, key=len), name, aggregation, found[4] == ">=", float(found[5])
        )
    return list(criteria.values())


def run_gates(run: Run, tally: Tally) -> list[Gate]:
    """What every gate takes for granted: all rows ran, and the application answered them."""
    gates = []
    if run.status != "finished":
        gates.append(Gate("the run", Status.UNDECIDED, f"it stopped after {tally.rows} of {run.size} rows"))
    if failed := tally.predict_errors.total():
        cause = tally.predict_errors.most_common(1)[0][0]
        gates.append(Gate("predict_fn", Status.FAILED, f"it raised on {failed} of {tally.rows} rows ({cause})"))
    return gates


def row_failures(tally: Tally, criteria: Collection[Criterion]) -> list[str]:
    """Why the values that no criterion covers do not all pass."""
    decided = {each.feedback_name(tally) for each in criteria if each.aggregation not in _COUNTS}
    errors_decided = {each.scorer for each in criteria if each.aggregation != "skip_count"}
    failures = [] if tally.series else ["no scorer gave a value"]
    for scorer, calls in tally.calls.items():
        if calls.errors and scorer not in errors_decided:
            cause = calls.errors.most_common(1)[0][0]
            failures.append(f"{scorer} raised an error on {calls.errors.total()} of {tally.rows} rows ({cause})")
    for name, series in tally.series.items():
        if name in decided or name == f"{series.scorer}/precision" or not series.not_passed:
            continue
        total = series.verdicts.total()
        shown = "; ".join(
            f"row {row}: {value!r}" + (f", {rationale}" if rationale else "")
            for row, value, rationale in series.not_passed
        )
        hint = ". Give the scorer a `pass_if`, or the run a criterion for it" if series.verdicts[None] else ""
        failures.append(f"{name}: {total - series.verdicts[True]} of {total} values did not pass ({shown}){hint}")
    return failures
