"""Whether a planted slice is named first, and whether none is named where there is none.

    python -m benchmarks.answers.slices [--runs 200] [--seed 0]

Each run has 5,000 verdicts that fail 3% of the time, and 20 irrelevant attributes. The planted slice has 5% of them,
and fails 40% of the time.
"""

import argparse
import random
from itertools import accumulate

from tracegrade_collector.report.bits import rows_with
from tracegrade_collector.report.rates import Sample
from tracegrade_collector.report.slices import Index, find_slices

SETTINGS = {
    "one key": {"shares": (0.05,)},
    "two keys": {},
    "three keys": {"shares": (0.5, 0.4, 0.25)},
    "a key that 80% have": {"shares": (0.8, 0.0625)},
    "2 values each": {"sizes": (2,)},
    "up to 500 values": {"sizes": (2, 5, 30, 200, 500)},
    "skewed, often absent": {"sizes": (3, 10, 50), "skew": 1.5, "absent": 0.3},
    "keys that copy the slice's": {"copying": 0.8},
    "rates from 2% to 100%": {"rates": (1, 0.3, 0.02)},
    "all at once": {"shares": (0.5, 0.4, 0.25), "sizes": (2, 7, 90), "skew": 1, "copying": 0.7, "rates": (1, 0.05)},
    "1% of traces, three keys": {"shares": (0.25, 0.2, 0.2)},
    "failures rise to 12% only": {"inside": 0.12},
}


def simulated(rng, shares=(0.25, 0.2), sizes=(2, 3, 4, 6, 10), skew=0, absent=0, copying=0, rates=(1,), inside=0.4):
    """The index and the sample. The planted slice is where each `real` key has the value "0"."""
    rows, columns = 5000, {}
    for place, share in enumerate(shares):
        others = rng.randint(1, 4)
        codes = rng.choices(range(1, others + 2), [share, *[(1 - share) / others] * others], k=rows)
        columns[f"real{place}"] = codes
    is_inside = [set(codes) == {1} for codes in zip(*columns.values(), strict=True)]
    for place in range(20):
        size = rng.choice(sizes)
        chances = [1 / value**skew for value in range(1, size + 1)]
        codes = rng.choices(range(size + 1), cum_weights=list(accumulate([absent * sum(chances), *chances])), k=rows)
        if copying and place % 2:
            model = rng.choice(list(columns.values()))
            codes = [theirs if rng.random() < copying else own for theirs, own in zip(model, codes, strict=True)]
        columns[f"other{place}"] = codes
    verdicts = bytes(rng.random() < (inside if each else 0.03) for each in is_inside)
    weights = [1 / rates[row * len(rates) // rows] for row in range(rows)]
    index = Index({key: ([str(n) for n in range(max(codes))], codes) for key, codes in columns.items()})
    return index, Sample(rows_with(verdicts, {0}), rows_with(verdicts, {1}), weights)


def outcome(seed, setting):
    """Whether the planted slice is first, whether it is alone, and whether the same traffic without it names none."""
    index, sample = simulated(random.Random(seed), **setting)
    found = [each.where for each in find_slices(index, sample)]
    planted = {key: "0" for key in index.columns if key.startswith("real")}
    healthy = simulated(random.Random(-seed - 1), **setting | {"inside": 0.03})
    return found[:1] == [planted], found == [planted], not find_slices(*healthy)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(f"{'':28}{'first':>8}{'alone':>8}{'none':>8}")
    for place, (name, setting) in enumerate(SETTINGS.items()):
        first = arguments.seed + place * arguments.runs
        runs = [outcome(seed, setting) for seed in range(first, first + arguments.runs)]
        print(f"{name:28}", *(f"{sum(each) / len(runs):7.1%}" for each in zip(*runs, strict=True)), flush=True)
