"""Pass rates of a random sample in which rows had unequal chances."""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import astuple, dataclass
from itertools import compress
from operator import add, mul, sub
from typing import Any, TypeVar

from tracegrade.evaluation.analysis.stats import share_interval
from tracegrade_collector.report.bits import flags, rows_with
from tracegrade_collector.results import Verdict
from tracegrade_collector.results.table import Scores

K = TypeVar("K", bound=Hashable)
Json = dict[str, Any]
LEVEL = 0.95


@dataclass(frozen=True)
class Rate:
    """Verdicts, each of which stands for as many traces as its weight."""

    passed: int = 0
    passed_weight: float = 0
    passed_squares: float = 0
    failed: int = 0
    failed_weight: float = 0
    failed_squares: float = 0

    @classmethod
    def of(cls, passed: Iterable[float], failed: Iterable[float]) -> "Rate":
        """From the weights of the verdicts."""
        return cls(*_sums(passed), *_sums(failed))

    def __add__(self, other: "Rate") -> "Rate":
        return Rate(*map(add, astuple(self), astuple(other)))

    def __sub__(self, part: "Rate") -> "Rate":
        return Rate(*map(sub, astuple(self), astuple(part)))

    @property
    def count(self) -> int:
        return self.passed + self.failed

    @property
    def weight(self) -> float:
        return self.passed_weight + self.failed_weight

    @property
    def pass_rate(self) -> float:
        return self.passed_weight / self.weight if self.passed and self.failed else float(not self.failed)

    @property
    def effective_count(self) -> float:
        """How many verdicts of equal weight would say as much.

        The first estimate (Kish's) is too high where failures weigh more than passes. The second, from the rate's own
        variance, is too high where the heavy verdicts happen to have no failure.
        """
        squares, rate = self.passed_squares + self.failed_squares, self.pass_rate
        if 0 < rate < 1:
            squares = max(squares, self.passed_squares * (1 - rate) / rate + self.failed_squares * rate / (1 - rate))
        return self.weight**2 / squares

    def interval(self, level: float = LEVEL) -> tuple[float, float]:
        return share_interval(self.pass_rate, self.effective_count, level) if self.count else (0.0, 1.0)

    def figures(self) -> Json:
        rate, interval = (self.pass_rate, self.interval()) if self.count else (None, None)
        return {"passed": self.passed, "failed": self.failed, "pass_rate": rate, "interval": interval}


@dataclass(frozen=True)
class Sample:
    """One scorer's verdicts on its random sample: two sets of rows, and a weight for every row."""

    passed: int
    failed: int
    weights: Sequence[float]

    @classmethod
    def of(cls, scores: Scores) -> "Sample":
        sampled = rows_with(scores.sampled, {1})
        passed, failed = (rows_with(scores.verdicts, {each}) & sampled for each in (Verdict.PASSED, Verdict.FAILED))
        return cls(passed, failed, array("f", (1 / (rate or 1) for rate in scores.rates)))

    @property
    def rows(self) -> int:
        return self.passed | self.failed

    def within(self, rows: int) -> "Sample":
        return Sample(self.passed & rows, self.failed & rows, self.weights)

    def rate(self) -> Rate:
        return Rate.of(compress(self.weights, flags(self.passed)), compress(self.weights, flags(self.failed)))

    def rates_by(self, groups: Sequence[K]) -> dict[K, Rate]:
        """`groups` names the group of every row."""
        passed, failed = (grouped(groups, self.weights, rows) for rows in (self.passed, self.failed))
        return {group: Rate.of(passed[group], failed[group]) for group in passed | failed}


def grouped(groups: Sequence[K], numbers: Sequence[float], rows: int) -> defaultdict[K, "array[float]"]:
    """The numbers of these rows, by group."""
    found: defaultdict[K, array[float]] = defaultdict(lambda: array("d"))
    chosen = flags(rows)
    for group, number in zip(compress(groups, chosen), compress(numbers, chosen), strict=True):
        found[group].append(number)
    return found


def _sums(weights: Iterable[float]) -> tuple[int, float, float]:
    listed = list(weights)
    return len(listed), sum(listed), sum(map(mul, listed, listed))
