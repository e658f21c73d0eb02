import gc
import os
import shutil

import pytest

from tests.support.backend import Backend
from tests.support.collector import Collector
from tests.support.servers import Jaeger, missing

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


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """A full collection of all that earlier tests have imported would outlast a scorer's short timeout."""
    gc.collect()
    gc.freeze()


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


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing("Chromium", "install the chromium package")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def open_page(browser):
    """Opens an HTML file, which must raise no error and load nothing else."""
    problems, opened = [], set()
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url in opened or problems.append(request.url))

        def open_file(path):
            opened.add(path.as_uri())
            page.goto(path.as_uri())
            return page

        yield open_file
    assert not problems
