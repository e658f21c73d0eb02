import os

import pytest

from tests.support.backend import Backend
from tests.support.collector import Collector
from tests.support.servers import Jaeger

_OUTSIDE = ("TRACEGRADE_", "OTEL_", "OPENAI_", "ANTHROPIC_", "AZURE_OPENAI_")

# Tests start hundreds of processes, and compiling their imports afresh would triple the time that each takes to start.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    """No test sees the developer's settings, keys or data."""
    for name in os.environ:
        if name.startswith(_OUTSIDE):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TRACEGRADE_DATA_DIR", str(tmp_path / "data"))


@pytest.fixture(scope="session")
def jaeger():
    server = Jaeger()
    yield server
    server.stop()


@pytest.fixture
def backend(request):
    """A recording OTLP backend. Parametrize it indirectly with "grpc" or "http"."""
    server = Backend(getattr(request, "param", "http"))
    yield server
    server.stop()


@pytest.fixture
def serve(tmp_path):
    """Starts collectors: `serve(backend, code=..., hold_seconds=1)`. See `Collector`."""
    started = []

    def start(backend=None, *, start=True, **options):
        started.append(Collector(tmp_path, backend, **options))
        return started[-1].start() if start else started[-1]

    yield start
    for collector in started:
        collector.kill()
    for collector in started:
        assert "Traceback" not in collector.log, collector.log
