"""Quality gates. One that lacks the evidence to decide is undecided, which is never a pass."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from enum import IntEnum
from typing import NamedTuple

from tracegrade.assessments import as_category
from tracegrade.errors import ConfigError
from tracegrade.evaluation.analysis.metrics import AGGREGATE, Tally
from tracegrade.evaluation.runs.records import Run

_CONDITION = re.compile(
    r"""\s*(?:`([^`]+)`|"([^"]+)"|([^\s<>=!`"]+))\s*(>=|<=)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)"""
    r"(?:\s+AND\s+(?=\S)|\s*\Z)",
    re.IGNORECASE,
)
_COUNTS = ("error_count", "skip_count")


class GateStatus(IntEnum):
    """Each is also the exit status of the commands. 2 is for mistakes in the set-up."""

    PASSED = 0
    FAILED = 1
    UNDECIDED = 3


class Gate(NamedTuple):
    """A condition on a run, and how it came out."""

    condition: str
    status: GateStatus
    detail: str

    def __str__(self) -> str:
        return f"{self.condition} {self.status.name.lower()}: {self.detail}"


def overall(gates: Iterable[Gate]) -> GateStatus:
    """A known failure outranks a gate that could not be decided."""
    return min((gate.status for gate in gates if gate.status), default=GateStatus.PASSED)


class Criterion(NamedTuple):
    """One condition of `quality_criteria`, such as `latency/p90 <= 2`."""

    text: str
    scorer: str
    name: str
    aggregation: str
    at_least: bool
    threshold: float
    category: str | None = None  # what the aggregation "count" counts

    @property
    def is_on_values(self) -> bool:
        return self.aggregation not in _COUNTS

    def feedback_name(self, tally: Tally) -> str:
        """`checks/tone` names the Feedback `tone` of the scorer `checks`."""
        own = self.name.removeprefix(f"{self.scorer}/")
        return own if self.name not in tally.series and own in tally.names_of(self.scorer) else self.name

    def check(self, run: Run, tally: Tally, max_error_rate: float) -> Gate:
        if run.status != "finished":
            return Gate(self.text, GateStatus.UNDECIDED, f"the run stopped after {tally.rows} of {run.size} rows")
        calls, refusal = tally.calls[self.scorer], safety_refusal(self.scorer, run, tally)
        if self.is_on_values:
            unseen = calls.unseen.total()
            if refusal:
                return Gate(self.text, GateStatus.UNDECIDED, refusal)
            if unseen > max_error_rate * (rows := unseen + calls.scored):
                share = too_many(unseen, rows, max_error_rate, "spans" if calls.spans else "rows")
                return Gate(self.text, GateStatus.UNDECIDED, f"{share} ({_commonest(calls.unseen)})")
        if (value := self._value(tally)) is None:
            return Gate(self.text, GateStatus.UNDECIDED, self._why_no_value(tally))
        close = math.isclose(value, self.threshold, rel_tol=1e-12)  # a mean of 0.7s may come out as 0.69999…
        holds = close or (value > self.threshold) == self.at_least
        if holds and (doubt := refusal or self._doubt(tally, max_error_rate)):
            return Gate(self.text, GateStatus.UNDECIDED, doubt)
        shown = f"{value:.4g}" if close or float(f"{value:.4g}") != self.threshold else repr(value)
        return Gate(self.text, GateStatus.PASSED if holds else GateStatus.FAILED, f"the {self.aggregation} is {shown}")

    def _value(self, tally: Tally) -> float | None:
        if not self.is_on_values:
            calls = tally.calls[self.scorer]
            return (calls.errors if self.aggregation == "error_count" else calls.skips).total()
        if (series := tally.series.get(self.feedback_name(tally))) is None:
            return None
        if self.category is None:
            return series.aggregate(self.aggregation)
        return series.categories[self.category] if series.categories else None

    def _doubt(self, tally: Tally, max_error_rate: float) -> str | None:
        """Why it is no good news that the condition holds."""
        if not tally.calls[self.scorer].scored:
            return f"{self.scorer} scored nothing"
        if tally.no_answers.total() > max_error_rate * tally.rows:  # an empty answer passes most checks
            return f"{tally.no_answers.total()} of {tally.rows} rows have no answer"
        return None

    def _why_no_value(self, tally: Tally) -> str:
        names, skips = tally.names_of(self.scorer), tally.calls[self.scorer].skips
        if self.feedback_name(tally) in names:
            if self.category is not None:
                return "its values are not categories"
            return f"its values are not numbers, booleans or yes/no. Count a category as `{self.name}/count/<value>`"
        if names:
            return f"{self.scorer} gave only {', '.join(names)}. Name one as `{self.scorer}/{names[0]}`"
        return f"{self.scorer} scored nothing" + (f" ({_commonest(skips)})" if skips else "")


def too_many(unscored: int, rows: int, max_error_rate: float, unit: str = "rows") -> str:
    return f"{unscored} of {rows} {unit} could not be scored, which is over the limit of {max_error_rate * 100:g}%"


def safety_refusal(scorer: str, run: Run, tally: Tally) -> str | None:
    """The rows that a content filter refuses are the likeliest to be unsafe, so no share of them is allowed."""
    if scorer in run.safety_scorers and (refused := tally.calls[scorer].refused):
        among = tally.calls[scorer].among(tally.rows)
        return f"the provider's content filter refused {refused} of {among}, which may be the unsafe ones"
    return None


def _commonest(causes: Counter[str]) -> str:
    return causes.most_common(1)[0][0]


def parse_criteria(text: str | None, scorers: Collection[str]) -> list[Criterion]:
    if text is None:
        return []
    if not isinstance(text, str):
        raise ConfigError(f"Quality criteria are text, such as 'safety >= 0.9', not a {type(text).__name__}.")
    criteria: dict[tuple[str, str, str | None], Criterion] = {}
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
        name, aggregation, category = _parts(metric, scorers)
        owners = [scorer for scorer in scorers if f"{name}/".startswith(f"{scorer}/")]
        if not owners:
            raise ConfigError(
                f"The condition on {metric!r} names no scorer of this run. Use one of {', '.join(scorers)}; for a "
                "Feedback with a name of its own, write <scorer>/<name>."
            )
        if (name, aggregation, category) in criteria:
            raise ConfigError(f"There are two conditions on {metric}. Keep one.")
        shown = f"{metric} {found[4]} {found[5]}"
        criteria[name, aggregation, category] = Criterion(
            shown, max(owners, key=len), name, aggregation, found[4] == ">=", float(found[5]), category
        )
    return list(criteria.values())


def _parts(metric: str, scorers: Collection[str]) -> tuple[str, str, str | None]:
    """The name, the aggregation and the category, if it counts one."""
    if metric in scorers:
        return metric, "mean", None
    name, _, category = metric.partition("/count/")
    if category and category not in (*AGGREGATE, *_COUNTS):
        if as_category(category) is None:
            raise ConfigError(f"{category!r} is a verdict, not a category. Gate its share, such as: {name} >= 0.9")
        return name, "count", category
    name, _, aggregation = metric.rpartition("/")
    return (name, aggregation, None) if name and aggregation in (*AGGREGATE, *_COUNTS) else (metric, "mean", None)


def run_gates(run: Run, tally: Tally) -> list[Gate]:
    """What every gate takes for granted: all rows ran, and the application answered them."""
    gates = []
    if run.status != "finished":
        gates.append(Gate("the run", GateStatus.UNDECIDED, f"it stopped after {tally.rows} of {run.size} rows"))
    if failed := tally.predict_errors.total():
        cause = _commonest(tally.predict_errors)
        gates.append(Gate("predict_fn", GateStatus.FAILED, f"it raised on {failed} of {tally.rows} rows ({cause})"))
    if silent := tally.no_answers.total():
        detail = f"it gave no answer on {silent} of {tally.rows} rows ({_commonest(tally.no_answers)})"
        gates.append(Gate("the application", GateStatus.FAILED, detail))
    return gates


def row_failures(tally: Tally, criteria: Collection[Criterion]) -> list[str]:
    """Why the values that no criterion covers do not all pass."""
    decided = {each.feedback_name(tally) for each in criteria if each.is_on_values}
    errors_decided = {each.scorer for each in criteria if each.aggregation != "skip_count"}
    skips_decided = {each.scorer for each in criteria if each.aggregation != "error_count"}
    failures = [] if tally.series else ["no scorer gave a value"]
    for scorer, calls in tally.calls.items():
        if tally.series and not calls.made:  # a session scorer, on rows without a session
            failures.append(f"{scorer} never ran. Give each row a `session_id`")
        if calls.errors and scorer not in errors_decided:
            cause = _commonest(calls.errors)
            failures.append(
                f"{scorer} raised an error on {calls.errors.total()} of {calls.among(tally.rows)} ({cause})"
            )
        if (skips := calls.unseen_skips) and scorer not in skips_decided:
            failures.append(
                f"{scorer} could not score {skips.total()} of {calls.among(tally.rows)} ({_commonest(skips)})"
            )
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
