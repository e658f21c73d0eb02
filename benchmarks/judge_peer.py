"""Eight judges on each trace in `evaluate()`, ours and MLflow's, against a scripted provider on loopback."""

import json
import random
import tempfile
from pathlib import Path

from benchmarks.footprint import PACKAGES, output_of
from benchmarks.judge_cost import RULES, uncached_characters
from benchmarks.load import Failed
from benchmarks.shapes import prose
from benchmarks.subjects import CONFIGS
from tests.support.provider import Provider

_MODEL, _JUDGES = "openai:/gpt-4.1-mini", 3 + len(RULES)


def judge_cost(name: str, size: float) -> dict[str, float]:
    """For each trace, which has about 4,500 characters of content.

    A prefix that any earlier prompt had counts as cached, that of another trace too, however short it is.
    """
    rng, traces = random.Random(0), max(round(20 * size), 1)
    cases = [
        {"question": prose(rng, 200), "answer": prose(rng, 1100), "documents": [prose(rng, 750) for _ in range(4)]}
        for _ in range(traces + 1)
    ]
    with Provider() as provider, tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        work = Path(folder, "work.json")
        work.write_text(json.dumps({"cases": cases, "rules": RULES, "model": _MODEL}))
        variables = provider.env(_MODEL) | {
            "OPENAI_API_BASE": provider.url,
            "PYTHONPATH": str(CONFIGS.parents[1]),
            "TRACEGRADE_DATA_DIR": folder,
            "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db",
            "MLFLOW_GENAI_EVAL_MAX_WORKERS": "4",  # with its default it stalls on SQLite
        }
        printed = output_of(PACKAGES[name][0], CONFIGS / "eight_judges.py", name, work, cwd=folder, **variables)
        prompts = [json.dumps(call.schema) + call.system + call.prompt for call in provider.calls]
    if len(prompts) != _JUDGES * len(cases):
        raise Failed(f"{len(prompts)} calls were made, not {_JUDGES * len(cases)}")
    return {
        "cpu_ms": 1000 * float(printed.split()[-1]) / traces,
        "characters": sum(map(len, prompts[_JUDGES:])) / traces,
        "uncached_characters": (uncached_characters(prompts) - uncached_characters(prompts[:_JUDGES])) / traces,
    }
