"""How many more failures a call finds with suspects than at random, through a running collector.

    python -m benchmarks.suspects STREAM.jsonl[.gz] [--rates 0.02+0.08] [--shuffles 5] [--noise] [--cpu]

Each line of a stream has `question`, `answer`, `label` ("no" fails) and optionally `documents`, a list of texts, and
`attributes`. The label stands in for a judge, so this measures the choosing alone. Each shuffle gets a new collector,
and so includes the cold start. `--cpu` measures what choosing costs, in place of what it finds.
"""

import argparse
import gzip
import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from tests.support.backend import Backend
from tests.support.collector import Collector
from tests.support.spans import span, typed

# The label travels in the trace's id, which the learner does not read.
JUDGE = """
@scorer
def judge(trace):
    return trace.trace_id[-1] != "f"

@scorer
def answered(outputs):
    return bool(outputs)
"""
_TRACES_A_REQUEST = 10
Row = dict[str, Any]


def trace_of(row: Row, rng: random.Random) -> list[Any]:
    trace_id = rng.randbytes(15) + (b"\x0f" if row["label"] == "no" else b"\x00")
    question, answer = row["question"], row["answer"]
    attributes = typed("CHAIN", {"question": question}, answer) | row.get("attributes", {})
    spans = [span("answer", None, attributes, trace_id=trace_id)]
    if documents := [{"page_content": text} for text in row.get("documents", ())]:
        spans.append(span("retrieve", spans[0], typed("RETRIEVER", {"query": question}, documents)))
    prompt = {"messages": [{"role": "user", "content": question}]}
    reply = {"choices": [{"message": {"role": "assistant", "content": answer}}]}
    return [*spans, span("generate", spans[0], typed("CHAT_MODEL", prompt, reply))]


@contextmanager
def running(scorers: str) -> Iterator[Collector]:
    backend = Backend()
    with tempfile.TemporaryDirectory() as folder:
        collector = Collector(Path(folder), backend, code=JUDGE, scorers=scorers)
        try:
            yield collector.start()
        finally:
            collector.kill()
            backend.stop()


def send(collector: Collector, rows: list[Row], rng: random.Random, traces_a_second: float) -> None:
    for start in range(0, len(rows), _TRACES_A_REQUEST):
        collector.send([each for row in rows[start : start + _TRACES_A_REQUEST] for each in trace_of(row, rng)])
        time.sleep(_TRACES_A_REQUEST / traces_a_second)
    collector.wait_until_settled()


def lift(rows: list[Row], options: argparse.Namespace, seed: int) -> tuple[float, float]:
    """The failures that a call found, over those that a random one finds, and the share of traces that got a call."""
    rng = random.Random(seed)
    rows = rng.sample(rows, len(rows))
    if options.noise:
        labels = rng.sample([row["label"] for row in rows], len(rows))
        rows = [row | {"label": label} for row, label in zip(rows, labels, strict=True)]
    with running(f"checks.py:judge@{options.rates}") as collector:
        send(collector, rows, rng, options.traces_a_second)
        calls = collector.metric("results_total") + collector.metric("targeted_results_total")
        found = sum(collector.metric(name, verdict="fail") for name in ("results_total", "targeted_results_total"))
    return found / calls / statistics.mean(row["label"] == "no" for row in rows), calls / len(rows)


def cpu_seconds(rows: list[Row], scorers: str, traces_a_second: float) -> float:
    """For each trace, of the collector and its workers, once they have started."""
    with running(scorers) as collector:

        def used() -> float:
            return sum(
                sum(each.cpu_times()[:2]) for each in [psutil.Process(collector.process.pid), *collector.workers()]
            )

        rng = random.Random(0)
        send(collector, rows[:500], rng, traces_a_second)
        before = used()
        send(collector, rows * 2, rng, traces_a_second)
        return (used() - before) / (2 * len(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stream", type=Path)
    parser.add_argument("--rates", default="0.02+0.08")
    parser.add_argument("--shuffles", type=int, default=5)
    parser.add_argument("--traces-a-second", type=float, default=500)
    parser.add_argument("--noise", action="store_true", help="deal the labels out at random")
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    raw = options.stream.read_bytes()
    rows = [json.loads(line) for line in (gzip.decompress(raw) if options.stream.suffix == ".gz" else raw).splitlines()]

    if options.cpu:
        # Both read every trace and make as many calls, so that what differs is the choosing.
        all_random = sum(map(float, options.rates.split("+")))
        extra = []
        for _ in range(options.shuffles):
            off, on = (
                cpu_seconds(rows, f"checks.py:answered,checks.py:judge@{rates}", options.traces_a_second) * 1000
                for rates in (all_random, options.rates)
            )
            extra.append(on - off)
            print(f"CPU a trace: {off:.3f} ms without suspects, {on:.3f} ms with them", flush=True)
        print(f"median: choosing costs {statistics.median(extra):.3f} ms")
        return
    results = []
    for seed in range(options.shuffles):
        results.append(lift(rows, options, seed))
        print("{:.2f} times the failures, with calls on {:.1%} of the traces".format(*results[-1]), flush=True)
    print("median: {:.2f} times, {:.1%}".format(*map(statistics.median, zip(*results, strict=True))))


if __name__ == "__main__":
    main()
