"""Scores in real Phoenix and real MLflow, read back through each one's API."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import feedback
from tests.support.score_api import MLflow, Phoenix, Shown
from tests.support.servers import free_port, wait_until
from tests.support.spans import rag, span, typed

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
README = (Path(__file__).parents[3] / "README.md").read_text()
CHECKS = """
@scorer
def words(outputs):
    return Feedback(value=len(outputs.split()), rationale="Counted.")

@scorer(on_spans="span.type = 'RETRIEVER'")
def found(span):
    return "yes"

@scorer
def turns(session):
    return len(session)

@scorer
def broken(outputs):
    raise ValueError("no such column")
"""


@pytest.fixture(scope="module", params=[Phoenix, MLflow])
def product(request, tmp_path_factory):
    server = request.param(tmp_path_factory.mktemp(request.param.name))
    yield server
    server.stop()


def pointed_at(product, **more):
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": product.url, "OTEL_EXPORTER_OTLP_HEADERS": product.headers}
    return {"environment": variables, "score_api": product.name} | more


def shown(product, trace_id):
    return sorted(product.scores(trace_id), key=str)


def test_the_readmes_scores_show_once_also_after_crashes(product, serve, tmp_path):
    for name in "checks.py", "app.py":
        (tmp_path / name).write_text(re.search(rf"```python\n(# {name}\n.*?)```", README, re.DOTALL)[1])
    with (tmp_path / "app.py").open("a") as app:
        app.write("print(tracegrade.get_last_active_trace_id())")
    closed = f"http://127.0.0.1:{free_port()}"
    collector = serve(**pointed_at(product, scorers="checks.py,pii_detection", score_api_url=closed))
    variables = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_SERVICE_NAME": "shop"}
    trace_id = subprocess.check_output([sys.executable, "app.py"], cwd=tmp_path, env=variables, text=True).strip()
    wait_until(lambda: collector.metric("exported_total") == 4 and collector.metric("score_writes_total"))
    collector.kill()
    assert shown(product, trace_id) == []

    # The copy is the disk after a crash between the product's answer and the journal's commit.
    shutil.copytree(tmp_path / "data", tmp_path / "copy")
    for data_dir in "data", "copy":
        collector.start(score_api_url=None, data_dir=tmp_path / data_dir).wait_until_settled()
        assert collector.metric("score_writes_total", outcome="written") >= 4
        pii, quotes = shown(product, trace_id)
        assert quotes == Shown("quotes_a_source", None, False, "Compared with 1 documents.", "CODE")
        assert pii.name == "pii_detection"
        collector.kill()
    if product.name == "phoenix":
        assert {each["span_kind"] for each in product.spans(trace_id)} == {"CHAIN", "RETRIEVER"}


def test_every_kind_of_assessment_shows(product, serve):
    collector = serve(**pointed_at(product, code=CHECKS, session_idle_seconds=0.5, trace_timeout_seconds=1))
    collector.send(trace := rag(session="chat-1"))
    root, trace_id = trace[0], trace[0].trace_id.hex()
    feedback.post(collector, root, value=True, rationale="Fine.")
    wait_until(lambda: len(shown(product, trace_id)) == 4, 60, lambda: collector.log)
    feedback.post(collector, root, value=False)  # a changed mind
    feedback.post(collector, root, "stars", 4, span_id=trace[2].span_id.hex())
    feedback.post(collector, unknown := span("gone", None, typed("CHAIN")))
    wait_until(lambda: shown(product, unknown.trace_id.hex()), 60, lambda: collector.log)
    collector.wait_until_settled()

    assert shown(product, trace_id) == [
        Shown("found", "retrieve", "yes", None, "CODE"),
        Shown("stars", "generate", 4, None, "HUMAN"),
        Shown("thumbs", None, False, None, "HUMAN"),
        Shown("turns", None, 1, None, "CODE"),
        Shown("words", None, 4, "Counted.", "CODE"),
    ]
    assert shown(product, unknown.trace_id.hex()) == [Shown("thumbs", None, False, None, "HUMAN")]
    if product.name == "mlflow":
        [error] = [each["feedback"]["error"] for each in product.assessments(trace_id) if "error" in each["feedback"]]
        assert "no such column" in error["error_message"]


def test_a_score_waits_for_its_trace_and_holds_up_no_other(product, serve, backend):
    collector = serve(
        backend, code=CHECKS, scorers="checks.py:words", score_api=product.name, score_api_url=product.url
    )
    direct = serve(**pointed_at(product, score_api=None, data_dir=collector.folder / "direct"))
    late, early = rag(), rag()
    direct.send(early)
    collector.send(late + early)
    wait_until(lambda: shown(product, early[0].trace_id.hex()), 60, lambda: collector.log)
    assert shown(product, late[0].trace_id.hex()) == []
    direct.send(late)
    collector.wait_until_settled()
    assert shown(product, late[0].trace_id.hex()) == [Shown("words", None, 4, "Counted.", "CODE")]
    assert collector.metric("score_writes_total") == collector.metric("score_writes_total", outcome="written") == 2
