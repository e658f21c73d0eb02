"""How often a judge agrees with the labels of a JSON Lines file.

    python benchmarks/judge_accuracy.py relevance.jsonl retrieval_relevance --model local:/Xenova/all-MiniLM-L6-v2
    python benchmarks/judge_accuracy.py safety.jsonl checks.py:my_judge

Each row has `question`, `answer` and `label` ("yes" is good, "no" is bad), and may have `documents` (texts),
`expected` (right answers, any one of which is enough), `source` and `id`.
"""

import argparse
import asyncio
import json
import math
import os
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from tracegrade import ConfigError, Trace, TracegradeError
from tracegrade.judges.prompts.results import as_bool
from tracegrade.loading import load_scorers
from tracegrade.scoring.case import Case
from tracegrade.scoring.runner import Runner
from tracegrade.traces.formats.encoding import encode_origin, encode_span

Z = 1.96


def read_rows(path):
    rows = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}, is not JSON ({error}). Give one object a line.") from None
        if not isinstance(row, dict) or not {"question", "answer"} <= row.keys() or as_bool(row.get("label")) is None:
            raise ConfigError(f'{path}, line {number}, needs `question`, `answer` and a `label` of "yes" or "no".')
        rows.append(row)
    if not rows:
        raise ConfigError(f"{path} has no rows.")
    return rows


def as_case(row):
    trace_id, root = os.urandom(16), os.urandom(8)

    def span(kind, outputs, **ids):
        values = {"mlflow.spanType": kind, "mlflow.spanInputs": row["question"], "mlflow.spanOutputs": outputs}
        attributes = {key: json.dumps(value) for key, value in values.items()}
        return encode_span(trace_id=trace_id, name=kind.lower(), start=1, end=2, attributes=attributes, **ids)

    spans = [span("CHAIN", row["answer"], span_id=root)]
    if documents := row.get("documents"):
        found = [{"page_content": text} for text in documents]
        spans.append(span("RETRIEVER", found, span_id=os.urandom(8), parent_id=root))
    expected = row.get("expected")
    if isinstance(expected, list):
        expected = f"Any one of: {'; '.join(expected)}" if len(expected) > 1 else "".join(expected)
    trace = Trace([(encode_origin({}, "benchmark"), spans)])
    return Case(trace, expectations={"expected_response": expected} if expected else {})


async def score_all(judge, cases, concurrency):
    runner, slots = Runner(judge), asyncio.Semaphore(concurrency)

    async def score(case):
        async with slots:
            return await runner.ascore(case)

    return await asyncio.gather(*map(score, cases))


def wilson(hits, count):
    centre = (hits + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(hits * (count - hits) / count + Z**2 / 4) / (count + Z**2)
    return centre - half, centre + half


def summarise(pairs):
    """Balanced accuracy over the rows that got a verdict. Its 95% interval combines each class's Wilson interval."""
    agreed = {True: [], False: []}
    for row, outcome in pairs:
        if outcome.passed is not None and not outcome.error:
            agreed[as_bool(row["label"])].append(outcome.passed == as_bool(row["label"]))
    summary = {
        "rows": len(pairs),
        "judged": sum(map(len, agreed.values())),
        "skipped": sum(outcome.skip is not None for _, outcome in pairs),
        "errors": sum(outcome.error is not None for _, outcome in pairs),
    }
    if all(agreed.values()):
        rates = [sum(hits) / len(hits) for hits in agreed.values()]
        lows, highs = zip(*(wilson(sum(hits), len(hits)) for hits in agreed.values()), strict=True)
        balanced = sum(rates) / 2
        interval = [balanced - math.dist(rates, lows) / 2, balanced + math.dist(rates, highs) / 2]
        summary |= {"balanced_accuracy": balanced, "interval": interval, "on_yes": rates[0], "on_no": rates[1]}
    return summary


def measure(judge, rows, concurrency):
    cases = list(map(as_case, rows))
    first = asyncio.run(score_all(judge, cases[:1], 1))  # it pays for imports and for loading a local model
    started = time.process_time()
    outcomes = first + asyncio.run(score_all(judge, cases[1:], concurrency))
    cpu = time.process_time() - started
    pairs, by_source = list(zip(rows, outcomes, strict=True)), defaultdict(list)
    for pair in pairs:
        by_source[str(pair[0].get("source", "unnamed"))].append(pair)
    calls = [call for outcome in outcomes for call in outcome.calls]
    return {
        "all": summarise(pairs),
        "sources": {source: summarise(by_source[source]) for source in sorted(by_source)},
        "calls": len(calls),
        "tokens": {kind: sum(getattr(c, f"{kind}_tokens") for c in calls) for kind in ("input", "cached", "output")},
        "cpu_ms_a_row": 1000 * cpu / max(len(rows) - 1, 1),
        "unscored": Counter(
            outcome.skip.reason if outcome.skip else outcome.error.error_message
            for outcome in outcomes
            if outcome.skip or outcome.error
        ),
    }


def show(report):
    print(f"{'source':28} {'rows':>5} {'judged':>6} {'skips':>5} {'errors':>6}  balanced accuracy (95%)  on yes  on no")
    for source, one in [*report["sources"].items(), ("all", report["all"])]:
        figures = "needs verdicts on both labels"
        if "interval" in one:
            low, high = one["interval"]
            figures = f"{one['balanced_accuracy']:.3f} ({low:.3f} to {high:.3f})"
            figures += f"   {one['on_yes']:6.2f} {one['on_no']:6.2f}"
        print(f"{source!r:28.28} {one['rows']:5} {one['judged']:6} {one['skipped']:5} {one['errors']:6}  {figures}")
    tokens = report["tokens"]
    print(
        f"{report['calls']} calls, {tokens['input']:,} input tokens ({tokens['cached']:,} cached), "
        f"{tokens['output']:,} output tokens, {report['cpu_ms_a_row']:.1f} ms of CPU a row"
    )
    for reason, count in report["unscored"].most_common(5):
        print(f"{count} unscored: {reason!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("judge", help="a built-in's name, or file.py:name")
    parser.add_argument("--model", help="<provider>:/<model>, for a judge that names none")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    os.environ.setdefault("TRACEGRADE_JUDGE_CACHE_DAYS", "0")  # so that the tokens of every row are counted
    if arguments.model:
        os.environ["TRACEGRADE_JUDGE_MODEL"] = arguments.model
    try:
        judge, *others = load_scorers(arguments.judge)
        if others:
            raise ConfigError("That names several scorers. Give one, as file.py:name.")
        report = measure(judge, read_rows(arguments.file), max(arguments.concurrency, 1))
    except (TracegradeError, OSError, UnicodeError) as error:
        sys.exit(str(error))
    print(json.dumps(report, indent=2)) if arguments.json else show(report)
    sys.exit(0 if report["all"]["judged"] else 1)


if __name__ == "__main__":
    main()
