"""Sums up a run's rows. Only scored results count in a metric; skips and errors are counted beside it."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median, pvariance, quantiles
from typing import Any

from tracegrade.assessments import OTHER, as_category, as_number
from tracegrade.evaluation.analysis import stats
from tracegrade.evaluation.runs.records import Grade, Row, SpanCall
from tracegrade.judges.failures import REFUSED
from tracegrade.scoring.base import Aggregation

AGGREGATE: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": fmean,
    "median": median,
    "variance": pvariance,
    "p90": lambda values: quantiles(values, n=10, method="inclusive")[-1] if len(values) > 1 else values[0],
}
MAX_CATEGORIES = 100  # of one name
_EXAMPLES = 3
_LEFT_OUT = "its trace has more matching spans than are scored. Raise TRACEGRADE_MAX_SCORED_SPANS"


@dataclass
class Series:
    """Every value of one Feedback name."""

    scorer: str
    numbers: list[float] = field(default_factory=list)
    row_sums: list[float] = field(default_factory=list)
    row_counts: list[int] = field(default_factory=list)
    categories: Counter[str] = field(default_factory=Counter)
    verdicts: Counter[bool | None] = field(default_factory=Counter)
    not_passed: list[tuple[int, Any, str | None]] = field(default_factory=list)  # the first few: row, value, rationale
    last_row: int = -1

    @property
    def is_share(self) -> bool:
        return set(self.numbers) <= {0.0, 1.0}

    def category_counts(self) -> list[tuple[str, int]]:
        """The commonest first. Those over the limit are counted as "other"."""
        kept = Counter(dict(self.categories.most_common(MAX_CATEGORIES)))
        return (kept + Counter({OTHER: self.categories.total() - kept.total()})).most_common()

    def aggregate(self, how: Aggregation) -> float | None:
        """None where there is no finite result. A user's own function may raise anything."""
        try:
            function = AGGREGATE[how] if isinstance(how, str) else how
            value = float(function(list(self.numbers))) if self.numbers else math.nan
        except OverflowError:
            return None
        return value if math.isfinite(value) else None

    def interval(self, level: float = 0.95) -> tuple[float, float] | None:
        if (mean := self.aggregate("mean")) is None:
            return None
        if self.is_share:
            return stats.share_interval(mean, len(self.row_sums), level)
        return stats.mean_interval(self.row_sums, self.row_counts, level)


@dataclass
class Calls:
    """How the calls of one scorer ended."""

    made: int = 0
    scored: int = 0
    skips: Counter[str] = field(default_factory=Counter)  # by reason
    errors: Counter[str] = field(default_factory=Counter)  # by message
    refused: int = 0  # the errors for which a provider would not look at the content
    blind_skips: Counter[str] = field(default_factory=Counter)  # the skips of rows that it could not see
    unlabelled: Counter[str] = field(default_factory=Counter)  # the skips of rows without its label
    filtered: Counter[str] = field(default_factory=Counter)  # the rows with no span for its `on_spans`
    spans: int = 0  # that `on_spans` matched. Each counts as a call

    def add(self, call: Grade | SpanCall) -> None:
        if call.skip is not None:
            kind = call.why_skipped
            (self.filtered if kind == "filtered" else self.skips)[call.skip] += 1
            if kind in ("unseen", "unlabelled"):
                (self.blind_skips if kind == "unseen" else self.unlabelled)[call.skip] += 1
        elif error := call.error:
            self.errors[error.error_message or error.error_code] += 1
            self.refused += error.error_code == REFUSED
        elif call.has_scores:
            self.scored += 1

    def among(self, rows: int) -> str:
        """What its counts are out of."""
        return f"{self.spans} spans" if self.spans else f"{rows} rows"

    @property
    def unseen_skips(self) -> Counter[str]:
        """The skips that do not mean "does not apply". A label that no row has is a mistake, such as a misspelt key."""
        if self.filtered.total() == self.made:  # so is a span that no row has
            return self.filtered
        return self.blind_skips if self.scored or self.errors else self.blind_skips + self.unlabelled

    @property
    def unseen(self) -> Counter[str]:
        """Why it has no verdict on rows that it applies to."""
        return self.errors + self.unseen_skips


class Tally:
    """The counts and values of a whole run, from one pass over its rows."""

    def __init__(self, scorers: Iterable[str], rows: Iterable[Row]) -> None:
        self.rows = 0
        self.calls = {scorer: Calls() for scorer in scorers}
        self.series: dict[str, Series] = {}
        self.predict_errors: Counter[str] = Counter()
        self.no_answers: Counter[str] = Counter()
        self.model_calls = self.input_tokens = self.output_tokens = 0
        for row in rows:
            self.rows += 1
            if row.predict_error is not None:
                self.predict_errors[row.predict_error] += 1
            elif row.no_answer is not None:
                self.no_answers[row.no_answer] += 1
            for grade in row.grades:
                self._add(grade, row.position)

    def _add(self, grade: Grade, position: int) -> None:
        calls = self.calls[grade.scorer]
        calls.made += 1
        calls.spans += len(grade.parts) + grade.left_out
        for call in grade.each_call:
            calls.add(call)
        if grade.left_out:
            calls.skips[_LEFT_OUT] += grade.left_out
            calls.blind_skips[_LEFT_OUT] += grade.left_out
        if grade.tokens:
            self.model_calls += grade.tokens[0]
            self.input_tokens += grade.tokens[1]
            self.output_tokens += grade.tokens[2]
        for score in grade.scores:
            if score.value is None:
                continue
            series = self.series.get(score.name) or self.series.setdefault(score.name, Series(grade.scorer))
            series.verdicts[score.passed] += 1
            if not score.passed and len(series.not_passed) < _EXAMPLES:
                series.not_passed.append((position + 1, score.value, score.rationale))
            if (number := as_number(score.value)) is not None:
                series.numbers.append(number)
                if series.last_row == position:
                    series.row_sums[-1] += number
                    series.row_counts[-1] += 1
                else:
                    series.last_row = position
                    series.row_sums.append(number)
                    series.row_counts.append(1)
            elif category := as_category(score.value):
                series.categories[category] += 1

    def names_of(self, scorer: str) -> list[str]:
        return [name for name, series in self.series.items() if series.scorer == scorer]

    def metrics(self, aggregations: Mapping[str, Sequence[Aggregation]]) -> dict[str, Any]:
        """`aggregations` is by scorer; one that is not listed gets the mean."""
        metrics: dict[str, Any] = {}
        for scorer, calls in self.calls.items():
            for name in self.names_of(scorer):
                for how in aggregations.get(scorer, ("mean",)):
                    key = f"{name}/{how if isinstance(how, str) else getattr(how, '__name__', type(how).__name__)}"
                    try:
                        if (value := self.series[name].aggregate(how)) is not None:
                            metrics[key] = value
                    except Exception as error:
                        warnings.warn(f"{key} is left out, because its aggregation raised {error!r}.", stacklevel=2)
                metrics |= {f"{name}/count/{value}": count for value, count in self.series[name].category_counts()}
            metrics |= _if_any({f"{scorer}/error_count": calls.errors, f"{scorer}/skip_count": calls.skips})
        return metrics | _if_any({"predict_error_count": self.predict_errors, "no_answer_count": self.no_answers})


def _if_any(causes: dict[str, Counter[str]]) -> dict[str, int]:
    return {key: counted.total() for key, counted in causes.items() if counted}
