"""What is measured: tracegrade and its peers, each with its command and variables."""

import copy
import os
import shlex
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.traffic import Traffic
from tests.support.servers import INSTALLED, free_port, get, listening

CONFIGS = Path(__file__).parent / "configs"
US, BASELINE = "tracegrade", "baseline"
NO_CALLS_OUT = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_MODEL_CATALOG_URI": ""}


def clean_environment() -> dict[str, str]:
    inherited = ("TRACEGRADE_", "OTEL_", "MLFLOW_", "ROTEL_", "OPENAI_", "GOGC", "GOMEMLIMIT")
    return {name: value for name, value in os.environ.items() if not name.startswith(inherited)} | NO_CALLS_OUT


@dataclass
class Site:
    """Where one run takes place."""

    folder: Path
    traffic: Traffic
    backend_port: int
    grpc_port: int = field(default_factory=free_port)
    http_port: int = field(default_factory=free_port)

    def variables(self) -> dict[str, str]:
        ports = {"GRPC_PORT": self.grpc_port, "HTTP_PORT": self.http_port, "BACKEND_PORT": self.backend_port}
        # The most spans of this shape that stay under the 4 MiB that backends take.
        batch = 128 if self.traffic.shape == "agent" else 2048
        return {name: str(value) for name, value in (ports | {"BATCH": batch, "DATA_DIR": self.folder}).items()}


class Subject:
    name: str
    headers: dict[str, str] = {}
    quiet_seconds = 0.15
    forwards = True

    def command(self, site: Site) -> list[str]:
        raise NotImplementedError

    def variables(self, site: Site) -> dict[str, str]:
        return site.variables()

    def ready(self, site: Site) -> object:
        return listening(site.grpc_port) and listening(site.http_port)


class Tracegrade(Subject):
    """Default settings, but for these. `results` is how many each trace sampled at `rate` must carry."""

    def __init__(self, label: str = "", scorers: str = "", rate: float = 1, results: int = 0, **settings: object):
        self.name, self.rate, self.results = f"{US}, {label}" if label else US, rate, results
        self.python = sys.executable
        self.settings = settings | ({"scorers": f"{CONFIGS / scorers}@{rate}"} if scorers else {})

    def command(self, site: Site) -> list[str]:
        return [self.python, "-m", "tracegrade_collector", "serve"]

    def installed_in(self, python: str) -> "Tracegrade":
        """The same work for another version of tracegrade, as a peer."""
        other = copy.copy(self)
        other.name, other.python = self.name.replace(US, BASELINE), python
        return other

    def variables(self, site: Site) -> dict[str, str]:
        places = {"grpc_address": f"127.0.0.1:{site.grpc_port}", "http_address": f"127.0.0.1:{site.http_port}"}
        settings = places | {"data_dir": site.folder / "data"} | self.settings
        return {f"TRACEGRADE_{name.upper()}": str(value) for name, value in settings.items()} | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{site.backend_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
            "OTEL_EXPORTER_OTLP_COMPRESSION": "none",
        }

    def ready(self, site: Site) -> object:
        return get(f"http://127.0.0.1:{site.http_port}/readyz")


class GoCollector(Subject):
    def __init__(self, label: str, overlay: str = "", tuned: bool = False) -> None:
        self.name, self._overlay, self._tuned = f"Go Collector, {label}", overlay, tuned

    def command(self, site: Site) -> list[str]:
        # Full requests go on as they came, since batching them again would only cost it CPU.
        batched = site.traffic.batch == 1 and self._overlay != "otelcol-group.yaml"
        files = ["otelcol.yaml", self._overlay, "otelcol-batch.yaml" if batched else ""]
        gates = ["--feature-gates=pdata.useProtoPooling"] if self._tuned else []
        return [str(INSTALLED / "otelcol"), *(f"--config={CONFIGS / file}" for file in files if file), *gates]

    def variables(self, site: Site) -> dict[str, str]:
        return site.variables() | ({"GOGC": "off", "GOMEMLIMIT": "400MiB"} if self._tuned else {})


def _arguments(file: str, site: Site) -> list[str]:
    return [word.format(**site.variables()) for word in shlex.split((CONFIGS / file).read_text(), comments=True)]


class Rotel(Subject):
    name = "Rotel"

    def command(self, site: Site) -> list[str]:
        agents = (INSTALLED / "rotel").glob("lib/*/site-packages/rotel/rotel-agent")
        return [str(next(agents, INSTALLED / "rotel/rotel-agent")), *_arguments("rotel.args", site)]


class Mlflow(Subject):
    """It stores spans instead of forwarding them, and takes only protobuf over HTTP."""

    name = "MLflow"
    headers = {"x-mlflow-experiment-id": "0"}
    quiet_seconds = 1.5
    forwards = False

    def command(self, site: Site) -> list[str]:
        return [str(INSTALLED / "mlflow/bin/mlflow"), *_arguments("mlflow.args", site)]

    def variables(self, site: Site) -> dict[str, str]:
        return {"PATH": f"{INSTALLED / 'mlflow/bin'}{os.pathsep}{os.environ['PATH']}"}

    def ready(self, site: Site) -> object:
        return get(f"http://127.0.0.1:{site.http_port}/health")

    def stored(self, site: Site) -> int:
        with closing(sqlite3.connect(site.folder / "mlflow.db", timeout=30)) as database:
            return int(database.execute("SELECT count(*) FROM spans").fetchone()[0])
