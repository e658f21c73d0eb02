"""Fuzzes one parser: uv run --with atheris python -m tests.fuzz TARGET [SECONDS]

It goes on after a fault, and keeps the shortest input for each in tests/fuzz/findings, where the tests replay it.
"""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tracegrade", "tracegrade_collector"]):
    from tests.fuzz.targets import SEEDS, TARGETS, WORDS

parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
parser.add_argument("target", choices=TARGETS)
parser.add_argument("seconds", type=int, nargs="?", default=40)
options = parser.parse_args()
target, findings = TARGETS[options.target], Path(__file__).with_name("findings") / options.target


def attempt(data):
    try:
        target(data)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = next(frame for frame in reversed(frames) if "tracegrade" in frame.filename or frame is frames[1])
        where = frames[-1] if isinstance(error, AssertionError) else where
        name = f"{Path(where.filename).stem}-{where.name.strip('_<>')}-{where.lineno}-{type(error).__name__}"
        file = findings / name
        if not file.exists():
            print(f"FOUND {file}: {error!r:.200}", file=sys.stderr)
        if not file.exists() or len(data) < file.stat().st_size:
            findings.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)


# libFuzzer ends the process itself, so this folder outlives it. It also takes any input that hangs.
work = Path(tempfile.mkdtemp(prefix="fuzz-"))
for number, seed in enumerate(SEEDS[target]):
    (work / f"seed-{number}").write_bytes(seed)
escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in WORDS)
(work / "words").write_text("".join(f'"{word}"\n' for word in escaped))
flags = [
    f"-dict={work}/words",
    "-len_control=0",
    f"-max_total_time={options.seconds}",
    "-timeout=10",
    "-max_len=4096",
    f"-artifact_prefix={work}/",
]
atheris.Setup([sys.argv[0], str(work), *flags], attempt)
atheris.Fuzz()
