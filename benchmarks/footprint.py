"""What it costs to have the package at all: its size with its dependencies, and the time to import it."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.load import Failed
from benchmarks.subjects import US, Mlflow, clean_environment
from tests.support.servers import INSTALLED

# The interpreter, the module and the requirement of each.
PACKAGES = {
    US: (Path(sys.executable), "tracegrade", str(Path(__file__).parents[1])),
    Mlflow.name: (INSTALLED / "mlflow/bin/python", "mlflow", "mlflow==3.19.*"),
}


def output_of(*command: object, cwd: str | None = None, **variables: str) -> str:
    environment = clean_environment() | variables
    try:
        done = subprocess.run(list(map(str, command)), env=environment, cwd=cwd, capture_output=True, text=True)
    except FileNotFoundError:
        raise Failed(f"{command[0]} is not installed") from None
    if done.returncode:
        raise Failed(done.stderr[-300:])
    return done.stdout


def import_time(name: str) -> dict[str, float]:
    python, module, _ = PACKAGES[name]
    code = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return {"import_seconds": float(output_of(python, "-c", code))}


def installed_size(name: str) -> dict[str, float]:
    """Of a fresh install with no extras and no bytecode."""
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        output_of("uv", "pip", "install", "--python", sys.executable, "--target", folder, PACKAGES[name][2])
        return {"installed_mb": sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file()) / 1e6}
