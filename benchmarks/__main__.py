"""Runs tracegrade and its peers in turn on the same traffic. `benchmarks/install` fetches the peers.

    python -m benchmarks --json results.json                   # the usual cells, three rounds
    python -m benchmarks --only scored --subject tracegrade --rounds 1
    python -m benchmarks --only scored --wrap 'py-spy record --subprocesses -o profile.svg --'
    python -m benchmarks --json results.json --report --svg docs/benchmarks.svg

Data goes under TMPDIR, which must be on a real disk for the durable queues to pay for their fsync.
"""

import argparse
import asyncio
import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import uvloop

from benchmarks import chart, footprint, judge_peer, report
from benchmarks.cells import CELLS, LATENCY, SCORED, Cell
from benchmarks.load import Failed
from benchmarks.measure import measure
from benchmarks.results import Results
from benchmarks.subjects import US, Subject, Tracegrade, clean_environment
from tracegrade_collector.system.tuning import tune_allocator

# Benchmarks with a report of their own, and the arguments that keep them short.
_SCRIPTS = {
    "offline": ["--rounds", "1"],
    "judge_cost": ["--calls", "1024", "--delay", "1"],
    "drain": [],
    "overload": [],
    "keeping": [],
    "alerts": ["--runs", "500", "--millions", "20"],
}
_NAMES = [*(cell.name for cell in CELLS), "judges", "import", "size", *_SCRIPTS]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", None, __doc__, None, [], argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--only", action="append", metavar="PATTERN", help="cells by name or glob, such as 'relay/*json*'; repeatable")
    add("--subject", action="append", metavar="PATTERN", help="subjects whose name starts so; repeatable")
    add("--all", action="store_true", help="the whole grid of relay cells, not only the usual ones")
    add("--list", action="store_true", help="name the cells")
    add("--baseline", metavar="PYTHON", help="also measure the tracegrade that this interpreter has, in the same run")
    add("--rounds", type=int, default=3)
    add("--size", type=float, default=1, help="a factor on the traffic of each run")
    add("--json", type=Path, metavar="FILE", help="keeps the results; what is measured again replaces its old runs")
    add("--report", action="store_true", help="measure nothing, and print the tables of --json")
    add("--svg", type=Path, metavar="FILE", help="also write the chart")
    add("--wrap", type=shlex.split, default=[], metavar="COMMAND", help="run only tracegrade, under this profiler")
    options = parser.parse_args()
    for pattern in options.only or ():
        if not any(fnmatch(name, pattern) for name in _NAMES):
            parser.error(f"no cell matches {pattern!r}. --list names them.")
    if options.report and not (options.json and options.json.exists()):
        parser.error("--report needs the --json file of an earlier run.")
    if options.wrap:  # a profiled run is slower, so it is not kept
        options.subject, options.rounds, options.json = options.subject or [US], 1, None
    return options


class Benchmark:
    def __init__(self, options: argparse.Namespace, results: Results, runner: Callable) -> None:
        self._options, self._results, self._run = options, results, runner
        self.failed = False

    def _chosen(self, name: str, usual: bool = True) -> bool:
        only = self._options.only
        return any(fnmatch(name, pattern) for pattern in only) if only else usual or self._options.all

    def _takes_part(self, subject: str) -> bool:
        return any(fnmatch(subject.lower(), f"{pattern.lower()}*") for pattern in self._options.subject or [""])

    def _runs(self, turn: int) -> Iterator[tuple[str, str, Callable[[], dict]]]:
        for cell in CELLS:
            if self._chosen(cell.name, cell.usual) and not (cell.once and turn):
                subjects = [*cell.subjects, *self._baselines(cell)]
                first = turn % len(subjects)  # nobody always goes first
                for subject in subjects[first:] + subjects[:first]:
                    yield cell.name, subject.name, partial(self._measure, cell, subject)
        for name in footprint.PACKAGES:
            if self._chosen("judges"):
                yield "judges", name, partial(judge_peer.judge_cost, name, self._options.size)
            if self._chosen("import"):
                yield "import", name, partial(footprint.import_time, name)
            if self._chosen("size") and turn == 0:
                yield "size", name, partial(footprint.installed_size, name)

    def _baselines(self, cell: Cell) -> list[Subject]:
        python = self._options.baseline
        ours = [each for each in cell.subjects if isinstance(each, Tracegrade) and "results_days" not in each.settings]
        return [each.installed_in(python) for each in ours if python]

    def _measure(self, cell: Cell, subject: Subject) -> dict:
        rate = self._peak() / 2 if cell is LATENCY else math.inf
        wrap = self._options.wrap if subject.name.startswith(US) else []
        return self._run(measure(cell, subject, self._options.size, wrap, rate))

    def _peak(self) -> float:
        """Spans a second that are scored when senders go flat out."""
        known = self._results.median(SCORED.name, US, "spans_per_second")
        return known or self._measure(SCORED, SCORED.subjects[0])["spans_per_second"]

    def run(self) -> None:
        for turn in range(self._options.rounds):
            for cell, subject, run in self._runs(turn):
                if not self._takes_part(subject):
                    continue
                start = time.monotonic()
                try:
                    figures = run()
                    shown = " ".join(f"{name}={report.number(value)}" for name, value in figures.items())
                except Failed as failure:
                    figures, shown = {"failed": str(failure)}, f"FAILED: {failure}"
                    self.failed |= subject.startswith(US)
                self._results.add(cell, subject, figures)
                took = time.monotonic() - start
                print(f"[{turn + 1}, {took:.1f} s] {cell}, {subject}: {shown}", file=sys.stderr, flush=True)

    def run_scripts(self) -> None:
        for name, arguments in _SCRIPTS.items():
            if self._chosen(name, not self._options.subject) and Path(__file__).with_name(f"{name}.py").exists():
                print(f"\n### {name}\n", flush=True)
                command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
                self.failed |= subprocess.run(command, env=clean_environment()).returncode != 0


def main() -> int:
    options = _options()
    if options.list:
        print("\n".join(_NAMES))
        return 0
    results = Results(options.json)
    tune_allocator()  # of the load generator, whose large buffers would otherwise be mapped afresh each time
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        benchmark = Benchmark(options, results, runner.run)
        if not options.report:
            benchmark.run()
    print(report.markdown(results))
    if options.svg:
        options.svg.write_text(chart.svg(results))
    if not options.report:
        benchmark.run_scripts()
    return int(benchmark.failed)


if __name__ == "__main__":
    sys.exit(main())
