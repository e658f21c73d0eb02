"""Runs programs in the environments that have the real libraries, on this checkout's code."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.servers import installed

ROOT = Path(__file__).parents[3]
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(str(ROOT / folder) for folder in ("scorers", "collector")),
    "PYTHONDONTWRITEBYTECODE": "1",
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "RAGAS_DO_NOT_TRACK": "true",
    "DEEPEVAL_TELEMETRY_OPT_OUT": "YES",
    "DEEPEVAL_DISABLE_DOTENV": "1",
    "DEEPEVAL_UPDATE_WARNING_OPT_IN": "0",
    "LANGSMITH_TRACING": "false",
}


def python_of(environment):
    return installed(environment) / "bin/python"


def findings(environment, program, folder, provider):
    """What a program in `programs/` writes to findings.json."""
    variables = os.environ | ENVIRONMENT | provider.env() | {"TRACEGRADE_DATA_DIR": str(folder / "data")}
    command = [python_of(environment), Path(__file__).with_name("programs") / program]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "findings.json").read_text())
