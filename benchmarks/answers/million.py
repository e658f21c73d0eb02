"""The time and memory of `tracegrade report --html` on a full store.

    python -m benchmarks.answers.million [--traces 1000000] [--data-dir FOLDER]

A FOLDER that exists is used as it is, so that a second run need not fill it again.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from benchmarks.answers.traffic import shop_rows
from tracegrade_collector.results.access import write_results
from tracegrade_collector.settings import Settings


def fill(folder, traces):
    rows = shop_rows(traces)
    while some := list(islice(rows, 20_000)):
        write_results(Settings(data_dir=folder), rows=some)


def measure(folder):
    command = [sys.executable, "-m", "tracegrade_collector", "report", "--json", "--html", folder / "report.html"]
    started = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"TRACEGRADE_DATA_DIR": str(folder)})
    document = json.load(process.stdout)
    usage = os.wait4(process.pid, 0)[2]
    print(
        f"{document['traces']:,} traces: {time.monotonic() - started:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s "
        f"of CPU, {usage.ru_maxrss / 1024:.0f} MB at the peak"
    )
    for name, scorer in document["scorers"].items():
        print(name, [each["where"] for each in scorer["slices"]], [each["count"] for each in scorer["causes"]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--traces", type=int, default=1_000_000)
    parser.add_argument("--data-dir", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.data_dir or Path(scratch) / "data"
        if not folder.exists():
            # Apart, since a child's peak memory starts at its parent's.
            filler = multiprocessing.Process(target=fill, args=(folder, arguments.traces))
            filler.start()
            filler.join()
        measure(folder)
