"""How often the report's intervals cover the truth, and what `--compare` decides.

python -m benchmarks.answers.intervals [--runs 2000]
"""

import argparse
import random
from array import array
from collections import Counter
from statistics import fmean

from tracegrade_collector.report.canary import Canary, compare
from tracegrade_collector.report.people import corrected_rate
from tracegrade_collector.report.rates import Rate, Sample
from tracegrade_collector.report.slices import Index
from tracegrade_collector.results import Verdict
from tracegrade_collector.results.table import Column, Scores


def corrected(rng, failing, caught, false_alarms, labels=50, verdicts=2000):
    """The corrected interval, for a judge that catches that share of failures and fails that share of the rest."""
    chances = [
        failing * caught,
        failing * (1 - caught),
        (1 - failing) * false_alarms,
        (1 - failing) * (1 - false_alarms),
    ]
    kinds = Counter(rng.choices(range(4), chances, k=verdicts))
    strata = []
    for good, bad in ((kinds[3], kinds[1]), (kinds[2], kinds[0])):
        drawn = rng.sample([True, False], min(labels // 2, good + bad), counts=[good, bad]) if good + bad else []
        strata.append(Rate.of([1] * drawn.count(True), [1] * drawn.count(False)))
    judged = Rate.of([1] * (kinds[3] + kinds[1]), [1] * (kinds[2] + kinds[0]))
    return corrected_rate(judged, *strata)["interval"]


def weighted(rng, periods):
    """The interval and the true pass rate, for periods of (traces, sample rate, failure rate)."""
    verdicts = [
        (rng.random() < failing, 1 / rate) for traces, rate, failing in periods for _ in range(round(traces * rate))
    ]
    sides = ([weight for failed, weight in verdicts if failed is side] for side in (False, True))
    truth = 1 - sum(traces * failing for traces, _, failing in periods) / sum(traces for traces, _, _ in periods)
    return Rate.of(*sides).interval(), truth


def decision(rng, each, candidate, baseline):
    chances = [candidate] * each + [baseline] * each
    verdicts = bytes(Verdict.FAILED if rng.random() < chance else Verdict.PASSED for chance in chances)
    nothing = Column([], array("H"))
    scores = Scores(verdicts, b"\1" * len(verdicts), array("f", [1]) * len(verdicts), array("d"), nothing, nothing, {})
    index = Index({"version": (["new", "old"], [1] * each + [2] * each)})
    scorers = {"judge": (scores, Sample.of(scores))}
    return compare(Canary("version", "new", "old"), index, (1 << len(verdicts)) - 1, scorers)["verdict"]


def main(runs):
    rng = random.Random(0)
    print("Corrected: failures, caught, false alarms, labels: coverage, mean width")
    for failing in (0.02, 0.1, 0.3):
        for caught, false_alarms in ((0.9, 0.02), (0.6, 0.1), (0.2, 0.01)):
            for labels in (20, 50, 200):
                ends = [corrected(rng, failing, caught, false_alarms, labels) for _ in range(runs)]
                coverage, width = fmean(a <= 1 - failing <= b for a, b in ends), fmean(b - a for a, b in ends)
                print(f"  {failing:4.0%} {caught:4.0%} {false_alarms:4.0%} {labels:4}: {coverage:.1%}, {width:.3f}")
    print("Weighted: (traces, sample rate, failures) of each period: coverage")
    for periods in (
        [(1000, 1, 0.02)],
        [(1000, 1, 0.02), (5000, 0.02, 0.3)],
        [(1000, 1, 0.3), (5000, 0.02, 0.02)],
        [(500, 1, 0.02), (2000, 0.1, 0.02), (5000, 0.01, 0.02)],
    ):
        found = (weighted(rng, periods) for _ in range(runs))
        print(f"  {periods}: {fmean(low <= truth <= high for (low, high), truth in found):.1%}")
    print("Compare: verdicts of each side, the candidate's failures against 10%")
    for each in (50, 500, 2000):
        for candidate in (0.1, 0.15, 0.2):
            verdicts = Counter(decision(rng, each, candidate, 0.1) for _ in range(runs))
            print(f"  {each:5} {candidate:.0%}:", ", ".join(f"{name} {n / runs:.1%}" for name, n in verdicts.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=2000)
    main(parser.parse_args().runs)
