"""CPU time to read traces: `python -m benchmarks.reading`, from the repository's root.

Every reading starts from encoded spans, so nothing is cached between repeats.
"""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

from tests.support.corpus import cases
from tracegrade.otlp.groups import Group
from tracegrade.traces import Trace, read_traces
from tracegrade.traces.formats.encoding import encode_origin, encode_span

QUESTION = "How long may I keep a book from the harbour library?"
ANSWER = "Loans last three weeks, and you can renew each one once. " * 5
TEXTS = [f"Notice {number}. " + "Loans at the harbour library last three weeks. " * 21 for number in range(4)]
PROMPT = [{"role": "system", "content": "\n".join(TEXTS)}, {"role": "user", "content": QUESTION}]
REPLY = {"choices": [{"index": 0, "message": {"role": "assistant", "content": ANSWER}}]}


def mlflow(kind: str, inputs: Any, outputs: Any) -> dict[str, Any]:
    values = {"traceRequestId": "tr-" + "1" * 32, "spanType": kind, "spanInputs": inputs, "spanOutputs": outputs}
    return {f"mlflow.{key}": json.dumps(value) for key, value in values.items()}


def openinference(kind: str, inputs: Any, outputs: Any) -> dict[str, Any]:
    attributes = {"openinference.span.kind": kind}
    if kind == "RETRIEVER":
        attributes |= {f"retrieval.documents.{n}.document.content": text for n, text in enumerate(TEXTS)}
        outputs = "4 documents"
    for side, value in (("input", inputs), ("output", outputs)):
        is_text = isinstance(value, str)
        attributes[f"{side}.value"] = value if is_text else json.dumps(value)
        attributes[f"{side}.mime_type"] = "text/plain" if is_text else "application/json"
    return attributes


def groups(spans: list[tuple[int, dict[str, Any]]]) -> list[Group]:
    """Spans from the number of each one's parent, counted from 1, and its attributes."""
    encoded = [
        encode_span(
            trace_id=b"\1" * 16,
            span_id=number.to_bytes(8),
            parent_id=parent.to_bytes(8) if parent else b"",
            name=f"step {number}",
            start=number * 10,
            end=number * 10 + 5,
            attributes=attributes,
        )
        for number, (parent, attributes) in enumerate(spans, 1)
    ]
    return [(encode_origin({"service.name": "library"}, "benchmark"), encoded[::-1])]


def rag(dialect: Callable[..., dict[str, Any]], under_http: bool = False) -> list[Group]:
    http = {"http.request.method": "POST", "url.path": "/ask", "http.response.status_code": 200}
    chain = dialect("CHAIN", {"question": QUESTION}, ANSWER)
    return groups(
        [
            *([(0, http), (1, chain)] if under_http else [(0, chain), (1, http)]),
            (1 + under_http, dialect("RETRIEVER", {"query": QUESTION}, [{"page_content": text} for text in TEXTS])),
            (3, dialect("EMBEDDING", {"input": QUESTION}, [0.25] * 16)),
            (1 + under_http, dialect("LLM", {"model": "small", "messages": PROMPT}, REPLY)),
            (5, http),
        ]
    )


def agent(size: int, deep: bool) -> list[Group]:
    """Model calls and tools in turn below a root without content, side by side or each within the last."""
    steps = [mlflow("LLM", {"messages": PROMPT[1:]}, REPLY), mlflow("TOOL", {"shelf": 4}, "found")]
    if deep:
        return groups([(number, {}) for number in range(size - 1)] + [(size - 1, steps[0])])
    return groups([(0, {})] + [(1, steps[number % 2]) for number in range(size - 1)])


def collector_path(spans: list[Group], logs: list[Group]) -> object:
    trace = Trace.from_groups(spans, logs)
    return trace.is_genai, trace.inputs, trace.outputs, trace.answer


def judge_path(spans: list[Group], logs: list[Group]) -> object:
    trace = Trace.from_groups(spans, logs)
    return trace.question, trace.answer, trace.documents


def everything(spans: list[Group], logs: list[Group]) -> object:
    trace = Trace.from_groups(spans, logs)
    return trace.question, trace.answer, trace.documents, trace.tool_calls, trace.session_id, trace.info.token_usage


def microseconds(work: Callable[..., object], *arguments: object, repeats: int = 300) -> float:
    """The best of three rounds."""
    rounds = []
    for _ in range(3):
        began = time.process_time()
        for _ in range(repeats):
            work(*arguments)
        rounds.append(time.process_time() - began)
    return min(rounds) / repeats * 1e6


def main() -> None:
    print("6-span RAG trace: is_genai + inputs + outputs + answer | question + answer + documents")
    for dialect in (mlflow, openinference):
        for under_http in (False, True):
            spans = rag(dialect, under_http)
            label = f"{dialect.__name__}{', HTTP root' * under_http}, {sum(map(len, spans[0][1])) / 1000:.1f} KB"
            times = (microseconds(work, spans, [], repeats=1000) for work in (collector_path, judge_path))
            print(f"  {label:36}", " | ".join(f"{spent:6.1f} µs" for spent in times))
    print(f"Trace.from_values: {microseconds(Trace.from_values, {'q': QUESTION}, ANSWER, repeats=5000):.1f} µs")

    by_dialect: dict[str, list[float]] = {}
    for case in cases():
        for trace in read_traces(case.folder):
            if trace.is_genai:
                spent = microseconds(judge_path, trace.groups(), trace.log_groups(), repeats=20)
                by_dialect.setdefault(case.name.split("-")[0], []).append(spent)
    medians = {name: statistics.median(times) for name, times in by_dialect.items()}
    print(f"Corpus, question + answer + documents: {statistics.median(medians.values()):.0f} µs, median over libraries")
    for name, spent in medians.items():
        print(f"  {name:16} {spent:6.0f} µs  (slowest of {len(by_dialect[name])}: {max(by_dialect[name]):.0f})")

    print("Large traces, everything read")
    for deep, sizes in ((False, (2000, 20_000)), (True, (500, 5000))):
        for size in sizes:
            spent = microseconds(everything, agent(size, deep), [], repeats=1)
            print(
                f"  {size:6,} spans {'deep' if deep else 'wide'}: {spent / 1000:6.1f} ms, {spent / size:.1f} µs a span"
            )


if __name__ == "__main__":
    main()
