"""The report as the JSON that `--json` prints. The terminal and the page show nothing else."""

import heapq
import math
import random
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import mul

from tracegrade.errors import ConfigError
from tracegrade.keys import EVAL_PREFIX
from tracegrade.text import did_you_mean
from tracegrade_collector.report.bits import listed, rows_with
from tracegrade_collector.report.canary import Canary, compare
from tracegrade_collector.report.causes import Group, group_rationales
from tracegrade_collector.report.people import People, Review, local_labels
from tracegrade_collector.report.rates import Json, K, Rate, Sample
from tracegrade_collector.report.reviews import answers
from tracegrade_collector.report.slices import Coded, Index, Slice, find_slices
from tracegrade_collector.report.values import Values
from tracegrade_collector.results import SERVICE, Verdict
from tracegrade_collector.results.access import read_results
from tracegrade_collector.results.table import Results
from tracegrade_collector.settings import Settings

EXAMPLES = 20
_EXAMPLE_LENGTH = 600
_MOST_GROUPED = 4000  # different rationales. Beyond that, the sizes of causes are estimated from as many failures
_MOST_PERIODS = 60
_LEAST_IN_A_PERIOD = 30  # traces, on average. With fewer, a chart shows only noise
_STEPS = (1, 10, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400, 7 * 86_400)


class Report:
    """Stored results, and what is found in them."""

    def __init__(self, results: Results, scorers: Sequence[str] = (), reviews: Sequence[Review] = ()) -> None:
        self.results, self._reviews = results, reviews
        self.index = Index(_columns(results))
        for name in scorers:
            _require(name, results.scorers, "scorer")
        self.scorers = {name: ScorerReport(self, name) for name in scorers or sorted(results.scorers)}
        self.first, self.last = min(results.times, default=0), max(results.times, default=0)
        periods = min(_MOST_PERIODS, max(4, len(results) // _LEAST_IN_A_PERIOD))
        self.step = next((step for step in _STEPS if self.last - self.first <= step * periods), _STEPS[-1])

    @classmethod
    def read(
        cls,
        settings: Settings,
        service: str | None = None,
        since: float = 0,
        until: float = math.inf,
        scorers: Sequence[str] = (),
    ) -> "Report":
        results = read_results(settings, service=service, since=since, until=until)
        results.labels += local_labels()
        return cls(results, scorers if results else (), [(draw, answers(draw)) for draw in results.draws])

    @cached_property
    def periods(self) -> Sequence[int]:
        """For each row, how many steps after the epoch its period starts."""
        step = self.step
        return array("q", [int(time // step) for time in self.results.times])

    def newest(self, rows: Iterable[int], most: int) -> list[int]:
        return heapq.nlargest(most, rows, key=self.results.times.__getitem__)

    def trace_ids(self, rows: Iterable[int]) -> list[str]:
        return [self.results.trace_id(row).hex() for row in rows]

    def document(self, by: Sequence[str] = (), canary: Canary | None = None) -> Json:
        for key in by if self.results else ():
            _require(key, self.index.columns, "key")
        people = People(self.results, self.index, self._reviews)
        names, codes = self.index.columns.get(SERVICE, ([], []))
        services = [names[code - 1] for code in set(codes) if code]
        order = sorted(self.scorers.items(), key=lambda item: item[1].rank())
        document = {
            "service": services[0] if len(services) == 1 else None,
            "traces": len(self.results),
            "first": self.first or None,
            "last": self.last or None,
            "period_seconds": self.step,
            "keys": sorted(self.index.columns),
            "scorers": {name: each.figures(by) | people.figures(name, each.sample) for name, each in order},
        }
        if canary:
            scorers = {name: (each.scores, each.sample) for name, each in self.scorers.items()}
            document["comparison"] = compare(canary, self.index, (1 << len(self.results)) - 1, scorers)
        return document


class ScorerReport:
    """One scorer's part. Its rates and slices come from the random sample, its causes and examples from any failure."""

    def __init__(self, report: Report, name: str) -> None:
        self._report, self._results, self._name = report, report.results, name
        self.scores = report.results.scorers[name]
        self.sample = Sample.of(self.scores)
        self._failures = rows_with(self.scores.verdicts, {Verdict.FAILED})

    @cached_property
    def slices(self) -> list[Slice]:
        return find_slices(self._report.index, self.sample, without=[EVAL_PREFIX + self._name])

    @cached_property
    def _explained(self) -> dict[int, str]:
        return {row: text for row, text in self.scores.rationales.items() if text.strip()}

    @cached_property
    def _left_out(self) -> set[int]:
        """Of the grouping, at random, so that its time has a limit."""
        rows = sorted(self._explained)
        if len(set(self._explained.values())) <= _MOST_GROUPED:
            return set()
        return set(random.Random(0).sample(rows, len(rows) - _MOST_GROUPED))

    @cached_property
    def causes(self) -> list[Group]:
        """Their members are rows."""
        rows = self._report.newest((row for row in self._explained if row not in self._left_out), len(self._explained))
        groups = group_rationales([self._explained[row] for row in rows])
        return [Group([rows[member] for member in each.members], each.summary, each.keywords) for each in groups]

    def rank(self) -> tuple[float, bool]:
        """Scorers with the heaviest slices come first, and those that neither pass nor fail last."""
        return -sum(each.excess for each in self.slices), not self.sample.rows

    def failures(self, where: dict[str, str]) -> Sequence[int]:
        return listed(self._report.index.having(where, self._failures))

    def figures(self, by: Sequence[str]) -> Json:
        verdicts, values, rate = self.scores.verdicts, Values(self.scores, self.sample), self.sample.rate()
        columns = self._report.index.columns
        causes = {row: number for number, cause in enumerate(self.causes, 1) for row in cause.members}
        return rate.figures() | {
            "skipped": verdicts.count(Verdict.SKIPPED),
            "errors": verdicts.count(Verdict.ERROR),
            "targeted": {
                "passed": verdicts.count(Verdict.PASSED) - rate.passed,
                "failed": verdicts.count(Verdict.FAILED) - rate.failed,
            },
            "versions": self._versions(),
            "over_time": self._over_time(self._by(self._report.periods, values)),
            "categories": values.categories(),
            "numbers": values.numbers(),
            "by": {key: self._by_value(columns[key], values) for key in by},
            "slices": [self._slice(each, rate, causes) for each in self.slices],
            "causes": [self._cause(each) for each in self.causes],
            "without_rationale": self._failures.bit_count() - len(self._explained),
            "trace_ids": self._report.trace_ids(self._report.newest(self.failures({}), EXAMPLES)),
        }

    def _by(self, groups: Sequence[K], values: Values) -> dict[K, Json]:
        rates, means = self.sample.rates_by(groups), values.means_by(groups)
        return {group: rates.get(group, Rate()).figures() | {"mean": means.get(group)} for group in {*rates, *means}}

    def _over_time(self, periods: dict[int, Json]) -> list[Json]:
        return [{"time": period * self._report.step} | periods[period] for period in sorted(periods)]

    def _by_value(self, column: Coded, values: Values) -> list[Json]:
        names, codes = column
        found = [{"value": names[code - 1] if code else None} | each for code, each in self._by(codes, values).items()]
        return sorted(found, key=lambda each: (each["pass_rate"] or 0, each["mean"] or 0))

    def _versions(self) -> list[Json]:
        """When each version of the scorer began, if it had several: a rate can move because the judge did."""
        names, codes = self.scores.versions
        if len(names) < 2:
            return []
        starts = [math.inf] * (len(names) + 1)
        for code, time in zip(codes, self._results.times, strict=True):
            if time < starts[code]:
                starts[code] = time
        used = sorted(pair for pair in zip(starts[1:], names, strict=True) if pair[0] < math.inf)
        return [{"version": name, "time": time} for time, name in used] if len(used) > 1 else []

    def _slice(self, found: Slice, whole: Rate, causes: dict[int, int]) -> Json:
        failures = self.failures(found.where)
        periods = self.sample.within(self._report.index.having(found.where, -1)).rates_by(self._report.periods)
        # A slice has fewer verdicts than the whole, so its periods are longer. The last takes what is left over.
        longer = math.ceil(_LEAST_IN_A_PERIOD * len(periods) / found.verdicts.count)
        longer, first = min(longer, max(1, len(periods) // 4)), min(periods)
        last = first + ((max(periods) - first + 1) // longer - 1) * longer
        pooled: dict[int, Rate] = defaultdict(Rate)
        for period, rate in periods.items():
            pooled[min(last, period - (period - first) % longer)] += rate
        return {
            "where": found.where,
            **found.verdicts.figures(),
            "rest_pass_rate": found.rest.pass_rate,
            "share_of_traces": found.verdicts.weight / whole.weight,
            "share_of_failures": found.verdicts.failed_weight / whole.failed_weight,
            "also": dict(found.also),
            "cause": self._commonest_cause(failures, causes),
            "period_seconds": longer * self._report.step,
            "over_time": self._over_time({period: rate.figures() for period, rate in pooled.items()}),
            "trace_ids": self._report.trace_ids(self._report.newest(failures, EXAMPLES)),
        }

    def _commonest_cause(self, failures: Sequence[int], causes: dict[int, int]) -> Json | None:
        explained = [row for row in failures if row in self._explained]
        grouped = [causes.get(row) for row in explained if row not in self._left_out]
        for number, count in Counter(filter(None, grouped)).most_common(1):
            return {"number": number, "share": count / len(grouped) * len(explained) / len(failures)}
        return None

    def _cause(self, cause: Group) -> Json:
        count = len(cause.members) * len(self._explained) // (len(self._explained) - len(self._left_out))
        # Spread from the most typical to the least, so that they show the group's wordings and its strays.
        size = min(EXAMPLES, len(cause.members))
        examples = [cause.members[place * len(cause.members) // size] for place in range(size)]
        return {
            "summary": cause.summary,
            "keywords": cause.keywords,
            "count": count,
            "share": count / self._failures.bit_count(),
            "trace_ids": self._report.trace_ids(examples),
            "rationales": [self.scores.rationales[row][:_EXAMPLE_LENGTH] for row in examples],
        }


def _columns(results: Results) -> dict[str, Coded]:
    """What one can slice by. A category that was given because a trace looked bad would only find itself."""
    columns: dict[str, Coded] = dict(results.attributes)
    for name, scores in results.scorers.items():
        names, codes = scores.categories
        if names:
            columns[EVAL_PREFIX + name] = names, array("H", map(mul, codes, scores.sampled))
    return columns


def _require(name: str, known: Iterable[str], kind: str) -> None:
    if name not in known:
        hint = did_you_mean(name, known) or f" They have: {', '.join(sorted(known)) or 'none'}."
        raise ConfigError(f"The results have no {kind} {name!r}.{hint}")
