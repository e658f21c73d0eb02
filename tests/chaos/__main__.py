"""A longer chaos run: python -m tests.chaos --minutes 30

The seed fixes each track's order of faults and their lengths, but not what the collector is doing when they come.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from tests.chaos.run import run

parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
parser.add_argument("--minutes", type=float, default=1)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument(
    "--rate", type=int, default=1000, help="spans a second. The faults leave a fraction of the capacity"
)
parser.add_argument("--backend", choices=["http", "grpc"], default="http")
options = parser.parse_args()

for name in [name for name in os.environ if name.startswith(("TRACEGRADE_", "OTEL_"))]:
    del os.environ[name]
folder = Path(tempfile.mkdtemp(prefix="chaos-"))
print(f"The collector's log and data are in {folder}, which is kept if a promise is broken.", flush=True)
report = run(
    folder,
    seconds=options.minutes * 60,
    seed=options.seed,
    rate=options.rate,
    protocol=options.backend,
    say=lambda text: print(text, file=sys.stderr, flush=True),
)
for name, value in report.figures.items():
    print(f"{name}: {value}")
print(*(f"BROKEN: {problem}" for problem in report.problems), sep="\n")
if report.problems:
    sys.exit(1)
print("Every promise held.")
shutil.rmtree(folder)
