"""The distributions of a scorer's categories and numbers, weighted as its rates are."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, compress
from operator import eq, mul

from tracegrade_collector.report.bits import drawn, flags, rows_with
from tracegrade_collector.report.rates import Json, K, Sample, grouped
from tracegrade_collector.results import Verdict
from tracegrade_collector.results.table import Scores

_BINS = 20
_MOST_GRADES = 12  # up to so many different numbers get a bar each
_MOST_SORTED = 50_000


class Values:
    """What a scorer gave on its random sample, beyond pass and fail."""

    def __init__(self, scores: Scores, sample: Sample) -> None:
        self._scores, self._sample = scores, sample
        self._scored = sample.rows | (rows_with(scores.verdicts, {Verdict.NEUTRAL}) & rows_with(scores.sampled, {1}))
        self._numbered = self._scored & rows_with(bytes(map(eq, scores.numbers, scores.numbers)), {1})  # not NaN
        if self._scored == sample.rows and all(map({0, 1}.__contains__, self._numbers())):
            self._numbered = 0  # they only repeat the verdicts

    def categories(self) -> list[Json]:
        names, codes = self._scores.categories
        bars = self._bars(codes, self._scored) if names else {}
        return sorted(({"value": names[code - 1]} | bars[code] for code in bars if code), key=lambda bar: -bar["share"])

    def numbers(self) -> Json | None:
        if not self._numbered:
            return None
        numbers, weights = self._scores.numbers, self._sample.weights
        ordered = sorted(drawn(self._numbered, _MOST_SORTED), key=numbers.__getitem__)
        below = list(accumulate(weights[row] for row in ordered))
        p1, p5, median, p95, p99 = (
            numbers[ordered[bisect_left(below, share * below[-1])]] for share in (0.01, 0.05, 0.5, 0.95, 0.99)
        )
        lowest, highest = min(self._numbers()), max(self._numbers())
        if len({numbers[row] for row in ordered}) <= _MOST_GRADES and len(set(self._numbers())) <= _MOST_GRADES:
            bars = [{"low": n, "high": n} | bar for n, bar in sorted(self._bars(numbers, self._numbered).items())]
        else:
            # The outer bins take the tails, so that one outlier does not squeeze all the rest into a single bar.
            low, high = (p1, p99) if p1 < p99 else (lowest, highest)
            inner = [low + (high / _BINS - low / _BINS) * step for step in range(1, _BINS)]
            found = self._bars(bytes(bisect_left(inner, number) for number in numbers), self._numbered)
            edges, empty = [lowest, *inner, highest], {"count": 0, "failed": 0, "share": 0.0}
            bars = [{"low": edges[at], "high": edges[at + 1]} | found.get(at, empty) for at in range(_BINS)]
        mean = _mean(self._numbers(), list(compress(weights, flags(self._numbered))))
        return {"count": self._numbered.bit_count(), "mean": mean, "p5": p5, "median": median, "p95": p95, "bars": bars}

    def means_by(self, groups: Sequence[K]) -> dict[K, float]:
        weights = grouped(groups, self._sample.weights, self._numbered)
        numbers = grouped(groups, self._scores.numbers, self._numbered)
        return {group: _mean(numbers[group], weights[group]) for group in weights}

    def _numbers(self) -> Iterator[float]:
        return compress(self._scores.numbers, flags(self._numbered))

    def _bars(self, groups: Sequence[K], rows: int) -> dict[K, Json]:
        weights, failed = (grouped(groups, self._sample.weights, each) for each in (rows, rows & self._sample.failed))
        total = math.fsum(map(sum, weights.values()))
        return {
            group: {"count": len(own), "failed": len(failed[group]), "share": sum(own) / total}
            for group, own in weights.items()
        }


def _mean(numbers: Iterable[float], weights: Sequence[float]) -> float:
    total = sum(weights)
    scale = 2.0 ** -math.frexp(total)[1]  # so that huge numbers cannot overflow. A power of two rounds nothing
    return sum(map(mul, numbers, map(scale.__mul__, weights))) / (total * scale)
