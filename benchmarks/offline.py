"""What `evaluate()` costs, against MLflow 3.19.

    python benchmarks/offline.py [--mlflow PYTHON] [--rounds 3]

Each measurement is a process of its own, and the two products take turns. MLflow needs an environment of its own:

    uv venv ~/.cache/tracegrade/servers/mlflow && uv pip install -p ~/.cache/tracegrade/servers/mlflow mlflow==3.19.0

CPU time covers the call, storage included, after a small run that pays for imports and creates the store. Judges
call a scripted provider with a fixed latency, so their figure measures scheduling alone.
"""

import argparse
import json
import math
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = ["refund", "order", "please", "days", "shipping", "the", "your", "within", "account", "we", "will", "label"]
LATENCY, CONCURRENCY = 1.0, 32


def rows(count):
    draw = random.Random(count).choices
    return [
        {
            "inputs": {"question": f"{number}: {' '.join(draw(WORDS, k=12))}?"},
            "outputs": f"{number}: {' '.join(draw(WORDS, k=60))}.",
            "expectations": {"expected_response": " ".join(draw(WORDS, k=5))},
        }
        for number in range(count)
    ]


def measure(product, workload, count):
    if product == "mlflow":
        from mlflow import trace
        from mlflow.entities import Feedback
        from mlflow.genai import evaluate, scorer
    else:
        from tracegrade import Feedback, evaluate, scorer, trace

    @scorer
    def contains(outputs, expectations):
        return expectations["expected_response"] in outputs

    @scorer
    def words(outputs):
        return len(outputs.split())

    @scorer
    def polite(outputs):
        return Feedback(value="yes" if "please" in outputs else "no", rationale="Looked for the word please.")

    @trace(span_type="RETRIEVER")
    def retrieve(question):
        return [{"page_content": question * 5}]

    @trace
    def app(question):
        return retrieve(question)[0]["page_content"]

    options = {"scorers": [contains, words, polite]} | ({"predict_fn": app} if workload == "predict" else {})
    if workload == "judges":
        from tracegrade import Fluency, RelevanceToQuery, Safety

        options = {"scorers": [Safety(), RelevanceToQuery(), Fluency()], "concurrency": CONCURRENCY}
    evaluate(data=rows(2), **options)
    data = rows(count)
    cpu, wall = time.process_time(), time.perf_counter()
    result = evaluate(data=data, **options)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    scored = len(result.result_df) if product == "mlflow" else min(each["scored"] for each in result.counts.values())
    assert scored == count and len(result.metrics) == 3, (scored, result.metrics)
    print(json.dumps({"cpu": cpu, "wall": wall, "peak": peak}))


def in_a_process(python, product, workload, count, **variables):
    with tempfile.TemporaryDirectory() as folder:
        variables |= {
            "TRACEGRADE_DATA_DIR": folder,
            "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
            "MLFLOW_GENAI_EVAL_MAX_WORKERS": "4",  # with its default it stalls on SQLite and drops rows
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "OPENAI_"))}
        command = [python, Path(__file__).resolve(), "--measure", product, workload, str(count)]
        done = subprocess.run(command, env=inherited | variables, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mlflow", type=Path, default=Path.home() / ".cache/tracegrade/servers/mlflow/bin/python")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        product, workload, count = arguments.measure
        return measure(product, workload, int(count))

    pythons = {"tracegrade": sys.executable}
    if arguments.mlflow.exists():
        pythons["mlflow"] = arguments.mlflow
    else:
        print(f"No MLflow at {arguments.mlflow}, so only tracegrade is measured.")
    cases = [(product, workload, 100) for workload in ("sheet", "predict") for product in pythons]
    cases += [("tracegrade", "sheet", 10_000), ("tracegrade", "sheet", 100_000), ("tracegrade", "predict", 2_000)]
    samples = {case: [] for case in cases}
    for _ in range(arguments.rounds):
        for case in cases:
            samples[case].append(in_a_process(pythons[case[0]], *case))
    print("| Product | Workload | Rows | CPU ms a row, median | Peak MiB |\n|---|---|---|---|---|")
    for (product, workload, count), runs in samples.items():
        cpu, peak = (statistics.median(run[key] for run in runs) for key in ("cpu", "peak"))
        print(f"| {product} | {workload} | {count:,} | {cpu / count * 1000:.3f} | {peak:.0f} |")

    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.support.provider import Provider

    count = 96
    with Provider(delay=LATENCY) as provider:
        wall = in_a_process(sys.executable, "tracegrade", "judges", count, **provider.env())["wall"]
    ideal = math.ceil(3 * count / CONCURRENCY) * LATENCY
    print(
        f"\n{3 * count} judge calls of {LATENCY:g} s, {provider.peak} at once: {wall:.2f} s, {wall / ideal:.2f}x ideal"
    )
    return None


if __name__ == "__main__":
    main()
