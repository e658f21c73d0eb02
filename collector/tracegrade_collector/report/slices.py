"""Finds the slices, of one to three keys, in which failures gather.

A beam search proposes slices from a bounded draw of the rows, and each proposal is then counted on all of them. It is
named only if Fisher's exact test holds after a Bonferroni correction for every slice that the keys could form, looked
at or not, so how the search went cannot make a false discovery likelier. The best slice is searched for a worse part
and then set aside, so that one which only overlaps it has nothing left to show.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import or_
from typing import NamedTuple

from tracegrade.evaluation.analysis.stats import log_fisher
from tracegrade_collector.report.bits import Planes, drawn, rows_with
from tracegrade_collector.report.rates import Rate, Sample

MOST_KEYS = 3
MOST_SLICES = 8
FALSE_DISCOVERY = 0.01  # the most chance of naming a slice where failures depend on no key
_LEAST_FAILURES = 3
_LEAST_ODDS_RATIO = 1.3  # in a million rows, differences that nobody would act on are significant
_KEY_PENALTY = 3.0  # what one more key must add to the log-likelihood, beyond its share of the correction
_SAME_ROWS = 0.8  # the overlap from which another key is shown as a second name for a slice
_SEEN = 25_000  # the search sees this many failures at most, and as many passes
_MOST_TERMS = 2_000
_TRIES = 8_000  # slices tried of each length
_FINALISTS = 8  # of each length, and the narrowest beam

Term = tuple[str, int]  # a key, and the code of its value
Terms = frozenset[Term]
Coded = tuple[Sequence[str], Sequence[int]]  # values, and for each row 0 or its value's place among them, from 1


class Index:
    """The columns that one can slice by."""

    def __init__(self, columns: Mapping[str, Coded]) -> None:
        self.columns = columns
        self._planes: dict[str, Planes] = {}

    def select(self, terms: Iterable[Term], rows: int) -> int:
        """Those of the rows that meet all terms."""
        for key, code in terms:
            if key not in self._planes:
                values, codes = self.columns[key]
                self._planes[key] = Planes(codes, len(values))
            rows = self._planes[key].select(code, rows)
        return rows

    def having(self, where: Mapping[str, str], rows: int) -> int:
        """`select`, by the values' text."""
        if any(key not in self.columns or value not in self.columns[key][0] for key, value in where.items()):
            return 0
        return self.select([(key, self.columns[key][0].index(value) + 1) for key, value in where.items()], rows)

    def named(self, terms: Iterable[Term]) -> dict[str, str]:
        return {key: self.columns[key][0][code - 1] for key, code in sorted(terms)}


@dataclass(frozen=True)
class Slice:
    """Traces that fail more than those in no slice, which are the `rest`."""

    where: dict[str, str]
    verdicts: Rate
    rest: Rate
    excess: float  # failures that it accounts for, scaled up to all traces
    also: list[tuple[str, str]]  # keys and values that could replace one of its own

    @property
    def passed(self) -> int:
        return self.verdicts.passed

    @property
    def failed(self) -> int:
        return self.verdicts.failed

    @property
    def rate(self) -> float:
        """Of failures."""
        return 1 - self.verdicts.pass_rate

    @property
    def rest_rate(self) -> float:
        return 1 - self.rest.pass_rate

    def __str__(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.where.items())


def slices_of(rows: Iterable[tuple[Mapping[str, str], bool]]) -> list[Slice]:
    """`find_slices` for verdicts of equal weight, each given as its attributes and whether it failed."""
    given = list(rows)
    columns: dict[str, Coded] = {}
    for key in sorted({key for attributes, _ in given for key in attributes}):
        codes: dict[str | None, int] = {None: 0}
        column = [codes.setdefault(attributes.get(key), len(codes)) for attributes, _ in given]
        columns[key] = [value for value in codes if value is not None], column
    verdicts = bytes(failed for _, failed in given)
    return find_slices(Index(columns), Sample(rows_with(verdicts, {0}), rows_with(verdicts, {1}), [1] * len(given)))


def find_slices(index: Index, sample: Sample, without: Iterable[str] = ()) -> list[Slice]:
    """The slices that account for the most failures come first. Keys in `without` are not used."""
    if sample.failed.bit_count() < _LEAST_FAILURES or not sample.passed:
        return []
    search = _Search(index, sample, sorted(index.columns.keys() - set(without)))
    found = {terms: index.select(terms, sample.rows) for terms in islice(search.explain(), 2 * MOST_SLICES)}
    for terms in list(found):
        if any(wider < terms and not search.stands_out(terms - wider, found[wider]) for wider in found):
            del found[terms]
    rest = sample.within(~reduce(or_, found.values(), 0)).rate()
    rates = {terms: sample.within(rows).rate() for terms, rows in found.items()}
    # A row counts for the worst slice that it is in, and a part of a slice for what it adds to the whole.
    own: dict[Terms, float] = {}
    taken = 0
    for terms in sorted(found, key=lambda terms: rates[terms].pass_rate):
        own[terms] = (rates[terms] - sample.within(found[terms] & taken).rate()).pass_rate
        taken |= found[terms]
    slices = []
    for terms, rate in rates.items():
        usual = min([rest.pass_rate, *(own[wider] for wider in found if wider < terms)])
        if own[terms] < usual:  # the tests do not weigh verdicts, and with weights a slice may be no worse
            excess = rate.weight * (usual - own[terms])
            slices.append(Slice(index.named(terms), rate, rest, excess, search.other_names(terms)))
    return sorted(slices, key=lambda each: -each.excess)[:MOST_SLICES]


class _Seen(NamedTuple):
    """Some of the failures and passes that the search sees."""

    failed: int
    passed: int

    def __and__(self, other: "_Seen") -> "_Seen":
        return _Seen(self.failed & other.failed, self.passed & other.passed)

    def __invert__(self) -> "_Seen":
        return _Seen(~self.failed, ~self.passed)

    def size(self) -> int:
        return self.failed.bit_count() + self.passed.bit_count()


class _Search:
    """The search for one scorer's slices."""

    def __init__(self, index: Index, sample: Sample, keys: Sequence[str]) -> None:
        self._index, self._sample = index, sample
        failures, passes = drawn(sample.failed, _SEEN), drawn(sample.passed, _SEEN)
        self._all = _Seen((1 << len(failures)) - 1, (1 << len(passes)) - 1)
        counts: Counter[Term] = Counter()
        planes = {}
        for key in keys:
            values, codes = index.columns[key]
            sides = [[codes[row] for row in rows] for rows in (failures, passes)]
            if len({*sides[0], *sides[1]}) > 1:
                planes[key] = [Planes(side, len(values)) for side in sides]
                counts.update({(key, code): n for code, n in Counter(sides[0]).items() if code})
        self._keys = len(planes)
        self._terms = {
            (key, code): _Seen(*(side.select(code, rows) for side, rows in zip(planes[key], self._all, strict=True)))
            for (key, code), n in counts.most_common(_MOST_TERMS)
            if n >= _LEAST_FAILURES
        }

    def explain(self) -> Iterator[Terms]:
        return self._explain(frozenset(), self._sample.rows, self._all)

    def _explain(self, fixed: Terms, rows: int, seen: _Seen) -> Iterator[Terms]:
        """The slices among rows that all meet the `fixed` terms."""
        while best := self._best(MOST_KEYS - len(fixed), rows, seen):
            inside, seen_inside = self._index.select(best, rows), self._select(best, seen)
            others = rows
            for part in self._explain(fixed | best, inside, seen_inside):
                others &= ~self._index.select(part, inside)
                yield part
            if self.stands_out(best, others):  # or else its parts were the whole story
                yield fixed | best
            rows, seen = rows & ~inside, seen & ~seen_inside

    def _best(self, most_keys: int, rows: int, seen: _Seen) -> Terms | None:
        def merit(terms: Terms) -> tuple[float, bool]:
            """Of keys that pick the very same rows, a release is the likeliest to be the cause."""
            cost = self._correction(terms) + _KEY_PENALTY * len(terms)
            return _evidence(*self._table(terms, rows)) - cost, "service.version" in dict(terms)

        finalists = sorted(self._proposals(most_keys, seen), key=merit, reverse=True)
        return next((terms for terms in finalists if self.stands_out(terms, rows)), None)

    def _proposals(self, most_keys: int, seen: _Seen) -> Iterator[Terms]:
        failures, passes = seen.failed.bit_count(), seen.passed.bit_count()
        useful = [
            (term, *rows, math.log(len(self._index.columns[term[0]][0])))
            for term, rows in self._terms.items()
            if (rows.failed & seen.failed).bit_count() >= _LEAST_FAILURES and rows & seen != seen
        ]
        beam: list[tuple[Terms, float]] = [(frozenset(), 0.0)]
        for _ in range(most_keys):
            tried: dict[Terms, tuple[float, float]] = {}
            for terms, cost in beam:
                failed, passed = self._select(terms, seen)
                whole = failed.bit_count(), passed.bit_count()
                for term, term_failed, term_passed, term_cost in useful:
                    if (bad := (failed & term_failed).bit_count()) >= _LEAST_FAILURES:
                        good = (passed & term_passed).bit_count()
                        if (bad, good) != whole and (evidence := _evidence(bad, good, failures - bad, passes - good)):
                            tried[terms | {term}] = evidence - cost - term_cost, cost + term_cost
            width = max(_FINALISTS, _TRIES // (len(useful) + 1))
            beam = [(terms, tried[terms][1]) for terms in heapq.nlargest(width, tried, key=tried.__getitem__)]
            yield from (terms for terms, _ in beam[:_FINALISTS])

    def stands_out(self, terms: Terms, rows: int) -> bool:
        """Whether, of these rows, those that meet the terms fail more than the others."""
        failed, passed, other_failed, other_passed = table = self._table(terms, rows)
        if failed * other_passed <= _LEAST_ODDS_RATIO * passed * other_failed:
            return False
        return log_fisher(*table) + self._correction(terms) < math.log(FALSE_DISCOVERY)

    def other_names(self, terms: Terms) -> list[tuple[str, str]]:
        rows = self._select(terms, self._all)
        names: dict[str, str] = {}
        for replaced in terms:
            wider = self._select(terms - {replaced}, self._all)
            if rows.size() >= _SAME_ROWS * wider.size():  # any common value would do
                continue
            for term, term_rows in self._terms.items():
                other = wider & term_rows
                shared = (rows & other).size()
                if term not in terms and shared >= _SAME_ROWS * (rows.size() + other.size() - shared):
                    names |= self._index.named([term])
        return sorted(names.items())

    def _correction(self, terms: Terms) -> float:
        """The log of Bonferroni's factor. Each length gets an equal share, then each choice of keys, then of values."""
        values = math.prod(len(self._index.columns[key][0]) for key, _ in terms)
        return math.log(MOST_KEYS * math.comb(self._keys, len(terms)) * values)

    def _table(self, terms: Terms, rows: int) -> tuple[int, int, int, int]:
        """Failures and passes that meet the terms, and then those that do not."""
        inside = self._index.select(terms, rows)
        outside = rows ^ inside
        failed, other_failed = (inside & self._sample.failed).bit_count(), (outside & self._sample.failed).bit_count()
        return failed, inside.bit_count() - failed, other_failed, outside.bit_count() - other_failed

    def _select(self, terms: Terms, seen: _Seen) -> _Seen:
        return reduce(_Seen.__and__, map(self._terms.__getitem__, terms), seen)


def _evidence(failed: int, passed: int, other_failed: int, other_passed: int) -> float:
    """The log of the likelihood ratio for two failure rates against one, or 0 unless the first is the higher."""
    if failed * other_passed <= passed * other_failed:
        return 0.0
    together = _fit(failed + other_failed, passed + other_passed)
    return _fit(failed, passed) + _fit(other_failed, other_passed) - together


def _fit(failed: int, passed: int) -> float:
    total = failed + passed
    return failed * math.log(failed / total) + passed * math.log(passed / total) if failed and passed else 0.0
