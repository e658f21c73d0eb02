import pytest
from click.testing import CliRunner

from tests.support.provider import Provider
from tracegrade_collector.cli import main


@pytest.fixture
def provider(monkeypatch):
    with Provider() as server:
        yield server.use(monkeypatch)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs `tracegrade` in a folder of the test's own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")  # so that what a command sets is undone
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
