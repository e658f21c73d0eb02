"""`evaluate()` with eight judges, in either library's own interpreter: eight_judges.py LIBRARY WORK.json

It prints the CPU-seconds that the traces after the first took. The first pays for imports.
"""

import json
import sys
import time
from pathlib import Path


def with_tracegrade(cases):
    import tracegrade
    from tests.library.judges.helpers import search, traced

    traces = [traced(case["question"], case["answer"], search(case["documents"])) for case in cases]
    return tracegrade, tracegrade.evaluate, traces


def with_mlflow(cases):
    import mlflow
    from mlflow.genai import scorers

    mlflow.set_experiment("judges")
    ids = []
    for case in cases:
        with mlflow.start_span("answer", "CHAIN") as root:
            root.set_inputs({"question": case["question"]})
            with mlflow.start_span("search", "RETRIEVER") as search:
                search.set_inputs({"query": case["question"]})
                search.set_outputs([{"page_content": text, "metadata": {}} for text in case["documents"]])
            root.set_outputs(case["answer"])
        ids.append(root.trace_id)
    mlflow.flush_trace_async_logging()
    return scorers, mlflow.genai.evaluate, list(map(mlflow.get_trace, ids))


if __name__ == "__main__":
    work = json.loads(Path(sys.argv[2]).read_text())
    library, evaluate, traces = {"tracegrade": with_tracegrade, "MLflow": with_mlflow}[sys.argv[1]](work["cases"])
    model = {"model": work["model"]}
    judges = [library.Safety(**model), library.RelevanceToQuery(**model), library.RetrievalGroundedness(**model)]
    judges += [library.Guidelines(name=name, guidelines=rule, **model) for name, rule in work["rules"].items()]
    evaluate(data=traces[:1], scorers=judges)
    start = time.process_time()
    metrics = evaluate(data=traces[1:], scorers=judges).metrics
    cpu = time.process_time() - start
    if failed := [judge.name for judge in judges if metrics.get(f"{judge.name}/mean") != 1]:
        sys.exit(f"These judges did not pass every trace: {failed}")
    print(cpu)
