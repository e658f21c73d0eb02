"""A judge against people: how well they agree, and the pass rate corrected for the judge's errors.

A review draws as many failures as passes, so its labels are weighted back to the traffic. Other labels come from
whoever chose to give one. They show agreement on those traces, and correct nothing.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, compress
from typing import Any

from tracegrade.assessments import Assessment, Feedback, as_category, as_number
from tracegrade.evaluation.analysis.stats import exact_share_interval
from tracegrade.evaluation.runs.store import RunStore
from tracegrade_collector.report.bits import flags, rows_with
from tracegrade_collector.report.rates import LEVEL, Json, Rate, Sample
from tracegrade_collector.report.slices import Index
from tracegrade_collector.results import SERVICE, Draw, Label, Verdict
from tracegrade_collector.results.table import Results, Scores

_MOST_NAMES = 5  # of labels, for each scorer
_VERDICTS = {Verdict.PASSED: True, Verdict.FAILED: False}
Matrix = Mapping[tuple[bool, bool], float]  # by whether the judge passed a trace, and whether the person did
Review = tuple[Draw, Mapping[bytes, bool]]  # with whether the person passed each trace that they answered


def local_labels() -> list[Label]:
    """Those that `load_labels` and `log_feedback` stored on this machine, which no collector may have seen."""
    labels = []
    for trace_id, stored in RunStore().labels().items():
        for each in map(Assessment.from_dict, stored):
            is_human = isinstance(each, Feedback) and each.source.source_type == "HUMAN"
            if is_human and each.valid and isinstance(each.value, int | float | str):
                labels.append(
                    Label(bytes.fromhex(trace_id), each.name, each.value, b"", b"", each.create_time_ms / 1e3)
                )
    return labels


class People:
    """The latest label of each name on each scored trace, and the reviews that asked for some of them."""

    def __init__(self, results: Results, index: Index, reviews: Sequence[Review]) -> None:
        self._results, self._index, self._reviews = results, index, reviews
        drawn = chain.from_iterable(draw.passed + draw.failed for draw, _ in reviews)
        self._rows = results.rows_of(chain((label.trace_id for label in results.labels), drawn))
        self._said: dict[str, dict[int, Any]] = defaultdict(dict)
        for label in sorted(results.labels, key=lambda label: label.time):
            if label.trace_id in self._rows:
                self._said[label.name][self._rows[label.trace_id]] = label.value

    def figures(self, name: str, sample: Sample) -> Json:
        scores = self._results.scorers[name]
        reviews = [
            (draw, {self._rows[each]: passed for each, passed in answers.items() if each in self._rows})
            for draw, answers in self._reviews
            if draw.scorer == name and any(map(self._rows.__contains__, draw.passed + draw.failed))
        ]
        drawn = {self._rows[each] for draw, _ in reviews for each in draw.passed + draw.failed if each in self._rows}
        agreements = sorted(self._agreements(name, drawn), key=lambda each: -each["count"])[:_MOST_NAMES]
        labelled = len({row for _, answers in reviews for row in answers})
        review = {"drawn": len(drawn), "labelled": labelled, "missing": sum(draw.missing for draw, _ in reviews)}
        estimate = self._estimate(scores, sample, reviews)
        if estimate:
            agreements.insert(0, {"label": name, "review": True, "targeted": 0} | _reviewed(*estimate))
        return {
            "agreement": agreements,
            "review": review if reviews else None,
            "corrected": corrected_rate(*estimate) if estimate else None,
        }

    def _agreements(self, name: str, drawn: set[int]) -> Iterator[Json]:
        scores = self._results.scorers[name]
        for label, said in self._said.items():
            if label == name:
                theirs = _own_verdicts(scores, {row: value for row, value in said.items() if row not in drawn})
            else:  # one with another scorer's name answers that scorer's question
                theirs = {} if label in self._results.scorers else _plain_verdicts(said)
            rows = [row for row in theirs if scores.verdicts[row] in (Verdict.PASSED, Verdict.FAILED)]
            if counts := Counter((scores.verdicts[row] == Verdict.PASSED, theirs[row]) for row in rows):
                targeted = sum(not scores.sampled[row] for row in rows)
                yield {"label": label, "review": False, "targeted": targeted} | _agreement(counts, counts)

    def _estimate(
        self, scores: Scores, sample: Sample, reviews: Sequence[tuple[Draw, dict[int, bool]]]
    ) -> tuple[Rate, Rate, Rate] | None:
        """The judge's rate where reviews drew from, and people's rate among its passes and among its failures.

        A review's chance of drawing a verdict is in proportion to the verdict's weight, so its answers weigh the same.
        But a period that two reviews drew from has more answers than its share, and those weigh less.
        """
        theirs = {row: passed for _, answers in reviews for row, passed in answers.items()}
        covered = 0
        densities: dict[int, float] = defaultdict(float)
        for draw, answers in reviews:
            pool = self._pool(scores, draw) if answers else 0
            covered |= pool
            rate = sample.within(pool).rate()
            for stratum, weight in ((sample.passed, rate.passed_weight), (sample.failed, rate.failed_weight)):
                members = flags(stratum & pool).ljust(len(self._results), b"\0")
                answered = sum(members[row] for row in answers)
                for row in filter(members.__getitem__, theirs if answered else ()):
                    densities[row] += answered / weight
        weights = defaultdict(list)
        for row, density in densities.items():
            weights[scores.verdicts[row] == Verdict.PASSED, theirs[row]].append(1 / density)
        judged = sample.within(covered).rate()
        if_passed, if_failed = (Rate.of(weights[judge, True], weights[judge, False]) for judge in (True, False))
        is_whole = bool(if_passed.count) == bool(judged.passed) and bool(if_failed.count) == bool(judged.failed)
        return (judged, if_passed, if_failed) if judged.count and is_whole else None

    def _pool(self, scores: Scores, draw: Draw) -> int:
        """The rows that a review drew from. How often a failure is true changes with the traffic and with the judge."""
        times = self._results.times
        drawn = [times[self._rows[each]] for each in draw.passed + draw.failed if each in self._rows]
        start, end = min(drawn), max(draw.time, *drawn)
        pool = self._index.having(
            {SERVICE: draw.service}, rows_with(bytes(start <= time <= end for time in times), {1})
        )
        return Index({"version": scores.versions}).having({"version": draw.version}, pool) if draw.version else pool


def corrected_rate(judged: Rate, if_passed: Rate, if_failed: Rate) -> Json:
    """The share that people would pass, from the shares that they pass of the judge's passes and of its failures.

    The interval combines those of the three rates, by Zou and Donner's method of recovering variances.
    """
    share = judged.pass_rate
    rate = share * if_passed.pass_rate + (1 - share) * if_failed.pass_rate
    slope = if_passed.pass_rate - if_failed.pass_rate
    moves = [sorted(slope * (end - share) for end in judged.interval())]
    for part, size in ((if_passed, share), (if_failed, 1 - share)):
        if part.count:
            ends = exact_share_interval(part.pass_rate, part.effective_count, LEVEL)
            moves.append([size * (end - part.pass_rate) for end in ends])
    down, up = (math.hypot(*side) for side in zip(*moves, strict=True))
    return {
        "pass_rate": rate,
        "interval": (max(0.0, rate - down), min(1.0, rate + up)),
        "labels": if_passed.count + if_failed.count,
        "verdicts": judged.count,
        "judge_pass_rate": share,
    }


def _reviewed(judged: Rate, if_passed: Rate, if_failed: Rate) -> Json:
    counts: dict[tuple[bool, bool], float] = {}
    shares: dict[tuple[bool, bool], float] = {}
    for judge, part, size in ((True, if_passed, judged.pass_rate), (False, if_failed, 1 - judged.pass_rate)):
        counts |= {(judge, True): part.passed, (judge, False): part.failed}
        shares |= {(judge, True): size * part.pass_rate, (judge, False): size * (1 - part.pass_rate)}
    return _agreement(counts, shares)


def _agreement(counts: Matrix, weights: Matrix) -> Json:
    cells = (True, True), (False, False), (True, False), (False, True)
    passed, caught, missed, false_alarm = (weights[cell] / sum(weights.values()) for cell in cells)
    by_chance = (passed + missed) * (passed + false_alarm) + (caught + false_alarm) * (caught + missed)
    # Where people gave only one answer, as when they only ever click thumbs-down, kappa is 0 for any judge.
    is_varied = caught + missed > 0 and passed + false_alarm > 0
    names = "both_passed", "both_failed", "only_people_failed", "only_judge_failed"
    return {
        "count": sum(counts.values()),
        "matrix": {name: counts[cell] for name, cell in zip(names, cells, strict=True)},
        "agreed": passed + caught,
        "caught": caught / (caught + missed) if caught + missed else None,
        "kappa": (passed + caught - by_chance) / (1 - by_chance) if is_varied else None,
    }


def _plain_verdicts(said: Mapping[int, Any]) -> dict[int, bool]:
    """Labels that are a yes or a no. A 1 is not, where others of its name are stars out of five."""
    numbers = {row: number for row, value in said.items() if (number := as_number(value)) is not None}
    return {row: bool(number) for row, number in numbers.items()} if set(numbers.values()) <= {0, 1} else {}


def _own_verdicts(scores: Scores, said: Mapping[int, Any]) -> dict[int, bool]:
    """Labels in the scorer's own terms. One passes if the scorer passes that value, so a "yes" to "toxic?" fails."""
    if not said:
        return {}
    names = [None, *scores.categories.values]
    known: dict[float | str | None, bool] = {}
    for verdict, passed in _VERDICTS.items():
        chosen = flags(rows_with(scores.verdicts, {verdict}))
        known |= {names[code]: passed for code in set(compress(scores.categories.codes, chosen)) if code}
        known |= {number: passed for number in compress(scores.numbers, chosen) if math.isfinite(number)}
    meanings = {value: _meaning(value, known) for value in set(said.values())}
    return {row: meaning for row, value in said.items() if (meaning := meanings[value]) is not None}


def _meaning(value: Any, known: Mapping[float | str | None, bool]) -> bool | None:
    if (number := as_number(value)) is None:
        return known.get(as_category(value))
    numbers = {each: passed for each, passed in known.items() if isinstance(each, float)}
    if numbers.keys() <= {0, 1} and number in (0, 1):
        return bool(number) != any(passed != bool(each) for each, passed in numbers.items())
    if isinstance(value, bool | str):  # a plain pass or fail for a scorer of grades
        return bool(number)
    return numbers[min(numbers, key=lambda each: abs(each - number))] if numbers else None
