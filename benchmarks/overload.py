"""Verdicts under more traffic than a judge's provider can take, and the memory of many async scorers.

python -m benchmarks.overload [--seconds 90]

The collector has its default settings, and the provider is scripted: it shows plumbing, not a model. The exit status is
1 if verdicts come at under 80% of the capacity in any third of the load, if under 95% of the calls that the provider
ran gave one, or if twenty async scorers take 250 MB.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support.backend import Backend
from tests.support.collector import Collector
from tests.support.provider import Call, Provider, Reply, failure
from tests.support.servers import wait_until
from tests.support.spans import assessments, rag

CAPACITY, LATENCY = 4, 1.0  # calls a second, and seconds a call
LEAST_USED, LEAST_USEFUL, MOST_MB = 0.8, 0.95, 250
KINDS = (
    "4 at once, 429",
    "4 at once, 429 with Retry-After",
    "4 a second, 429 with Retry-After",
    "4 in any second, 429 with Retry-After",
    "queues",
    "our limit",
)


class Cell(NamedTuple):
    kind: str
    load: int  # times the capacity


class Limited:
    """Scripts a provider of one kind, and notes when each call that it runs is finished."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.finishes: list[float] = []
        self._tokens, self._filled_at = float(CAPACITY), time.monotonic()

    def __call__(self, call: Call) -> Reply:
        now, at_once = time.monotonic(), round(CAPACITY * LATENCY)
        slot_free_at = self.finishes[-at_once] if len(self.finishes) >= at_once else now
        self._tokens, self._filled_at = min(self._tokens + (now - self._filled_at) * CAPACITY, CAPACITY), now
        has_no_room = {
            "at once": slot_free_at > now,
            "a second": self._tokens < 1,
            "in any second": len(self.finishes) >= CAPACITY and self.finishes[-CAPACITY] - LATENCY > now - 1,
        }
        if any(is_full and limit in self._kind for limit, is_full in has_no_room.items()):
            return failure(429, retry_after=1 if "Retry-After" in self._kind else None)
        self._tokens -= 1
        # A server that queues runs a call even if its sender has left.
        self.finishes.append((max(slot_free_at, now) if self._kind == "queues" else now) + LATENCY)
        return Reply(delay=self.finishes[-1] - now)


@contextmanager
def serving(**options: object) -> Iterator[tuple[Collector, Backend]]:
    backend = Backend()
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        collector = Collector(Path(folder), backend, settle_seconds=None, **options)
        try:
            yield collector.start(), backend
        finally:
            collector.kill()
            backend.stop()


def overload(cell: Cell, seconds: int) -> tuple[str, bool]:
    limits = f"openai={CAPACITY * 60}" if cell.kind == "our limit" else None
    with (
        Provider(answer=(script := Limited(cell.kind))) as provider,
        serving(scorers="safety", judge_rate_limits=limits, environment=provider.env()) as (collector, backend),
    ):
        start, roots, counts = time.monotonic(), [], []
        for second in range(seconds + 1):
            time.sleep(max(start + second - time.monotonic(), 0))
            counts.append(collector.metric("results_total", verdict="pass"))
            roots += (batch := [rag(os.urandom(8).hex())[0] for _ in range(CAPACITY * cell.load)])
            collector.send(batch)
        collector.wait_until_settled(300)
        events = [event for root in roots for event in assessments(*backend.trace(root.trace_id)).values()]
    rates = [event["tracegrade.sample_rate"] for event in events if "error.type" not in event]
    counts = counts[9:]  # from when the first traces have settled and been answered
    third = (len(counts) - 1) // 3
    used = [(counts[(part + 1) * third] - counts[part * third]) / third / CAPACITY for part in range(3)]
    useful, estimate = len(rates) / len(script.finishes), sum(1 / rate for rate in rates) / len(roots)
    row = f"| {cell.kind} | {cell.load}x | {sum(used) / 3:.0%} | {min(used):.0%} | {useful:.0%} | {estimate:.2f} |"
    return row, min(used) >= LEAST_USED and useful >= LEAST_USEFUL


def async_scorers_mb(count: int = 20) -> float:
    scorer = "@scorer\nasync def check_{}(outputs):\n    await asyncio.sleep(0.05)\n    return True\n"
    with serving(code="import asyncio\n" + "".join(map(scorer.format, range(count)))) as (collector, _):
        collector.send([span for _ in range(200) for span in rag(padding=8000)])
        wait_until(lambda: collector.metric("results_total", verdict="pass") == 200 * count, 120)
        return (collector.memory() + sum(each.memory_info().rss for each in collector.workers())) / 1e6


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.overload", description=__doc__)
    parser.add_argument("--seconds", type=int, default=90)
    seconds = parser.parse_args().seconds
    megabytes = async_scorers_mb()
    cells = [Cell(kind, load) for kind in KINDS for load in (3, 10)]
    with ThreadPoolExecutor(len(cells)) as pool:  # they mostly sleep
        running = []
        for cell in cells:
            running.append(pool.submit(overload, cell, seconds))
            time.sleep(4)  # starting does need the CPU
        rows = [each.result() for each in running]
    print("| Provider | Load | Capacity used | In the worst third | Calls that gave a verdict | Weighted count |")
    print("|---|---|---|---|---|---|", *(row for row, _ in rows), sep="\n")
    print(f"\nTwenty async scorers: {megabytes:.0f} MB resident, in all processes.")
    return int(megabytes >= MOST_MB or not all(holds for _, holds in rows))


if __name__ == "__main__":
    sys.exit(main())
