"""What it costs to keep results: in scored throughput, on disk, and to read them back.

python -m benchmarks.keeping [--rounds 5] [--size 1] [--rows 1000000]

The traffic is that of the cell `scored`, with ten attributes on each root, three scorers, and 5% of traces failing.
The exit status is 1 if keeping costs 10% of the spans that a CPU-second scores, or 400 bytes a trace.
"""

import argparse
import asyncio
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import uvloop

from benchmarks.cells import Cell
from benchmarks.measure import measure
from benchmarks.shapes import SHAPES, Shape
from benchmarks.subjects import Tracegrade
from benchmarks.traffic import Traffic
from tracegrade_collector.results import SERVICE, Row, Score, Verdict
from tracegrade_collector.results.access import read_results, write_results
from tracegrade_collector.settings import Settings

MOST_COST, MOST_BYTES = 0.10, 400
_READ = """
from tracegrade_collector.results.access import read_results
from tracegrade_collector.settings import Settings
print(len(read_results(Settings())))
"""


def _attributes(rng: random.Random) -> dict[str, str]:
    return {f"app.facet_{number}": f"value-{rng.randrange(2 + 2 * number)}" for number in range(10)}


def _sliced(rng: random.Random) -> Shape:
    (name, attributes), *children = SHAPES["rag"](rng)
    return [(name, attributes | _attributes(rng)), *children]


async def run(days: int, size: float) -> tuple[float, float]:
    """Spans a CPU-second, and bytes a trace."""
    SHAPES["sliced"] = _sliced
    with tempfile.TemporaryDirectory() as folder:
        settings = {"settle_seconds": 0.5, "results_days": days, "data_dir": folder}
        subject = Tracegrade(scorers="failing_scorers.py", results=3, **settings)
        figures = await measure(Cell("keeping", Traffic("sliced"), 80_000, (subject,), seconds=60), subject, size, [])
        stored = sum(path.stat().st_size for path in Path(folder).glob("results*"))
        return figures["spans_per_cpu_second"], stored / (len(read_results(Settings(data_dir=folder))) or 1)


def read_back(count: int) -> None:
    rng, now = random.Random(0), time.time()
    with tempfile.TemporaryDirectory() as folder:
        for start in range(0, count, 10_000):
            rows = []
            for _ in range(min(10_000, count - start)):
                verdict = Verdict.FAILED if rng.random() < 0.05 else Verdict.PASSED
                scores = [
                    Score("concise", Verdict.PASSED, number=1),
                    Score("on_topic", Verdict.NEUTRAL, number=rng.random()),
                    Score("grounded", verdict, number=verdict is Verdict.PASSED, rationale=rng.randbytes(100).hex()),
                ]
                rows.append(Row(rng.randbytes(16), now, _attributes(rng) | {SERVICE: "shop"}, scores))
            write_results(Settings(data_dir=folder), rows=rows)
        reader = subprocess.Popen(
            [sys.executable, "-c", _READ], env=os.environ | {"TRACEGRADE_DATA_DIR": folder}, stdout=subprocess.PIPE
        )
        found = int(reader.stdout.read())
        usage: resource.struct_rusage = os.wait4(reader.pid, 0)[2]
    seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(f"Reading {found:,} rows in a new process: {seconds:.1f} CPU-seconds, {megabytes:.0f} MB at its peak")


async def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.keeping", None, __doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--size", type=float, default=1, help="a factor on the traffic of each run")
    parser.add_argument("--rows", type=int, default=1_000_000, help="to read back")
    options = parser.parse_args()
    if options.rows:
        await asyncio.to_thread(read_back, options.rows)
    if not options.rounds:
        return 0
    runs: dict[int, list[tuple[float, float]]] = {0: [], 30: []}
    for turn in range(options.rounds):
        for days in sorted(runs, reverse=turn % 2 == 1):
            runs[days].append(await run(days, options.size))
            print(f"RESULTS_DAYS={days}: {runs[days][-1][0]:,.0f} spans a CPU-second", file=sys.stderr)
    without, kept = (statistics.median(speed for speed, _ in each) for each in runs.values())
    # Round by round, since a machine's speed drifts.
    costs = sorted(1 - on[0] / off[0] for off, on in zip(*runs.values(), strict=True))
    cost = statistics.median(costs)
    # The median's rank varies by half the root of the count. From six rounds on, twice that covers 95% or more.
    outside = max(int(len(costs) / 2 - len(costs) ** 0.5) - 1, 0)
    size = statistics.median(size for _, size in runs[30])
    print(f"Spans scored a CPU-second: {without:,.0f} with no results kept, {kept:,.0f} with them")
    print(f"The median round lost {cost:.1%} (95% interval {costs[outside]:.1%} to {costs[-1 - outside]:.1%})")
    print(f"On disk, with the index of roots: {size:.0f} bytes a trace")
    return int(cost >= MOST_COST or size >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))
