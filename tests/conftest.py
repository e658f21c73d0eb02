import os

import pytest

from tests.support.servers import Jaeger

_OUTSIDE = ("TRACEGRADE_", "OTEL_", "OPENAI_", "ANTHROPIC_", "AZURE_OPENAI_")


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
