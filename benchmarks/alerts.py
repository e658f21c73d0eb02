"""How soon an alert comes, and how rarely a false one does, in seeded simulations.

python -m benchmarks.alerts [--runs 1000] [--millions 30]

The exit status is 1 unless, after 3,000 healthy verdicts, a rise from 10% to 20% alerts within 600 more in 90% of runs,
and no healthy stream has more than one false alarm in a million verdicts.
"""

import argparse
import random
import statistics
import sys

from tracegrade_collector.alerts.sequential import FAIL, PASS
from tracegrade_collector.alerts.watch import Watch

HEALTHY, WITHIN = 3000, 600
_RISES = (0.1, 0.2), (0.02, 0.04), (0.02, 0.1), (0.05, 0.5), (0.4, 0.6), (0.001, 0.02)
_STEP, _PATIENCE = 10, 20_000


def feed(watch: Watch, rng: random.Random, rate: float, count: int, values: int = 0) -> None:
    """With `values`, the verdicts are spread over so many values of one label."""
    verdicts = bytes(rng.choices(FAIL + PASS, cum_weights=(rate, 1), k=count))
    labels = {"label": rng.choices([str(value) for value in range(values)], k=count)} if values else {}
    watch.add(verdicts, [b""] * verdicts.count(FAIL), labels, None, now=watch.seen_at + 0.001)


def delay(seed: int, before: float, after: float) -> float:
    """Verdicts from the rise to the alert. A run that had a false alarm before the rise counts as never."""
    watch, rng = Watch(None), random.Random(seed)
    feed(watch, rng, before, HEALTHY)
    for count in range(_STEP, 0 if watch.incident else _PATIENCE, _STEP):
        feed(watch, rng, after, _STEP)
        if watch.incident:
            return count
    return float("inf")


def false_alarms(seed: int, rate: float, verdicts: int, life: int, values: int = 0) -> int:
    """The test starts again, with no baseline, after each `life` verdicts."""
    rng, alarms = random.Random(seed), set()
    for run in range(verdicts // life):
        watch = Watch(None)
        for _ in range(life // 200):
            feed(watch, rng, rate, 200, values)
            if watch.incident:
                alarms.add((run, watch.incident.rose_at))
    return len(alarms)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.alerts", None, __doc__)
    parser.add_argument("--runs", type=int, default=1000, help="of each rise")
    parser.add_argument("--millions", type=int, default=30, help="of verdicts in each healthy stream")
    options, met = parser.parse_args(), True
    print(
        f"| Failures rise | Median verdicts to the alert | 90% of runs within | Within {WITHIN} |\n" + "|---" * 4 + "|"
    )
    for before, after in _RISES:
        delays = sorted(delay(seed, before, after) for seed in range(options.runs))
        share = sum(each <= WITHIN for each in delays) / len(delays)
        median, most = statistics.median(delays), delays[int(0.9 * len(delays))]
        print(f"| {100 * before:g}% to {after:.0%} | {median:,.0f} | {most:,.0f} | {share:.1%} |", flush=True)
        met &= share >= 0.9 or (before, after) != _RISES[0]
    print("\n| Healthy stream | False alarms a million verdicts |\n|---|---|")
    streams = {f"{rate:.0%} fail": (rate, 10**6, 0) for rate in (0.02, 0.1, 0.4)} | {
        "10% fail, starting again every 4,000 verdicts": (0.1, 4000, 0),
        "10% fail, over 4 values of a label": (0.1, 10**6, 4),
    }
    for name, (rate, life, values) in streams.items():
        alarms = false_alarms(0, rate, options.millions * 10**6, life, values)
        print(f"| {name} | {alarms / options.millions:.2f} |", flush=True)
        met &= alarms <= options.millions
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
