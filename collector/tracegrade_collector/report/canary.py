"""Decides from unpaired traffic whether one value of a key, the candidate, is worse than another."""

import math
from typing import NamedTuple

from tracegrade.text import did_you_mean
from tracegrade_collector.report.bits import rows_with
from tracegrade_collector.report.rates import Json, Rate, Sample
from tracegrade_collector.report.slices import Index
from tracegrade_collector.results import Verdict
from tracegrade_collector.results.table import Scores

WORSE, UNDECIDED, NOT_WORSE = "worse", "undecided", "not worse"
_FALSE_WORSE = 0.025  # the chance that an equal candidate is called worse, on any of the scorers
_FALSE_PASS = 0.05  # the chance that one passes that is worse by the whole margin
_VALUES_SHOWN = 10


class Canary(NamedTuple):
    """What to compare. `margin` is the drop in a pass rate that the traffic must be enough to rule out."""

    key: str
    candidate: str
    baseline: str
    margin: float = 0.05


def compare(canary: Canary, index: Index, everything: int, scorers: dict[str, tuple[Scores, Sample]]) -> Json:
    new, old = (index.having({canary.key: value}, everything) for value in (canary.candidate, canary.baseline))
    judged = {name: pair for name, pair in scorers.items() if (pair[1].rows | _errors(pair[0])) & (new | old)}
    compared = {
        name: _compare(scores, sample, new, old, canary.margin, _FALSE_WORSE / len(judged))
        for name, (scores, sample) in judged.items()
    }
    verdicts = {each["verdict"] for each in compared.values()}
    note = None
    if canary.key not in index.columns:
        note = f"No trace has {canary.key}.{did_you_mean(canary.key, index.columns, show=str)}"
    elif not (new and old):
        seen = ", ".join(index.columns[canary.key][0][-_VALUES_SHOWN:])
        note = f"No trace has {canary.key}={canary.baseline if new else canary.candidate}. Its values include {seen}."
    elif not compared:
        note = "No scorer passed or failed a trace of either in its random sample."
    verdict = WORSE if WORSE in verdicts else NOT_WORSE if verdicts == {NOT_WORSE} else UNDECIDED
    return canary._asdict() | {"verdict": verdict, "note": note, "scorers": compared}


def _compare(scores: Scores, sample: Sample, new: int, old: int, margin: float, false_worse: float) -> Json:
    shared = _same_versions(scores, sample.rows & new, sample.rows & old)
    candidate, baseline = sample.within(new & shared).rate(), sample.within(old & shared).rate()
    figures: Json = {"candidate": candidate.figures(), "baseline": baseline.figures(), "change": None, "interval": None}
    if not (candidate.count and baseline.count):
        on_both = sample.rows & new and sample.rows & old
        note = "different versions of the scorer judged the two" if on_both else "one of the two has no verdict"
        return figures | {"verdict": UNDECIDED, "note": note}
    low, high = _change(candidate, baseline, false_worse)
    figures |= {"change": candidate.pass_rate - baseline.pass_rate, "interval": (low, high)}
    if high < 0:
        return figures | {"verdict": WORSE, "note": None}
    if low < -margin:
        return figures | {
            "verdict": UNDECIDED,
            "note": f"too few verdicts to rule out a drop of {margin * 100:g} points",
        }
    # A candidate that gives no answer is skipped, and must not pass on the answers that it did give.
    unseen = rows_with(scores.verdicts, {Verdict.SKIPPED, Verdict.ERROR}) & rows_with(scores.sampled, {1})
    seen = Sample(sample.rows, unseen, sample.weights)
    if _change(seen.within(new).rate(), seen.within(old).rate(), false_worse)[1] < -margin:
        return figures | {"verdict": UNDECIDED, "note": "the scorer skipped or broke on more of the candidate's traces"}
    return figures | {"verdict": NOT_WORSE, "note": None}


def _errors(scores: Scores) -> int:
    """The sample's errors, if the scorer gave nothing else: it may be one that passes and fails."""
    is_neutral = Verdict.NEUTRAL in scores.verdicts
    return 0 if is_neutral else rows_with(scores.verdicts, {Verdict.ERROR}) & rows_with(scores.sampled, {1})


def _same_versions(scores: Scores, new: int, old: int) -> int:
    """The rows judged by a version of the scorer that judged both sides. A stricter judge is not a worse release."""
    if not (new and old) or len(scores.versions.values) < 2:
        return new | old
    index = Index({"version": scores.versions})
    versions = (index.select([("version", code)], new | old) for code in range(len(scores.versions.values) + 1))
    return sum(rows for rows in versions if rows & new and rows & old)


def _change(candidate: Rate, baseline: Rate, false_worse: float) -> tuple[float, float]:
    """Newcombe's interval for the difference of two rates. Each end has the chance of the mistake that it can cause."""

    def reach(rising: Rate, falling: Rate, tail: float) -> float:
        level = 1 - 2 * tail
        return math.hypot(rising.interval(level)[1] - rising.pass_rate, falling.pass_rate - falling.interval(level)[0])

    change = candidate.pass_rate - baseline.pass_rate
    return change - reach(baseline, candidate, _FALSE_PASS), change + reach(candidate, baseline, false_worse)
