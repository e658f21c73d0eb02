"""The example's plumbing. The scripted model says nothing of how good either version is."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import spans
from tests.support.provider import verdict
from tests.support.servers import wait_until
from tracegrade import compare_evaluations, search_traces

EXAMPLE = Path(__file__).parents[3] / "examples/email_agent"


def scripted(call):
    if call.schema:
        return verdict("no", "No name.") if "by name" in call.prompt and "Dear [Name]" in call.prompt else None
    name = call.prompt.partition("Contact: ")[2].partition(" ")[0]
    return f"Hi {name}, shall we talk on Monday?" if "placeholders" in call.prompt else "Dear [Name], buy now."


def run(script, folder, **options):
    done = subprocess.run([sys.executable, EXAMPLE / script], cwd=folder, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("model", ["openai:/scripted", "anthropic:/scripted"])
def test_both_versions_are_evaluated_and_compared(provider, monkeypatch, tmp_path, model):
    provider.use(monkeypatch, model).answer = scripted
    assert "names_contact: 12 of 12 values did not pass" in run("improve.py", tmp_path)
    assert len([call for call in provider.calls if "brief in the" in call.prompt]) == 24
    comparison = compare_evaluations("email-v2", "email-v1")
    assert [metric.status for metric in comparison.scorers.values()] == ["ok"] * 8
    comparison.assert_improved(["names_contact"])
    trace = search_traces(run_id="email-v2", return_type="list")[0]
    assert len(trace.documents) == 4 and trace.search_spans(span_type="GUARDRAIL")
    assert (tmp_path / "email-comparison.html").exists()


def test_the_same_scorers_monitor_it(provider, serve, backend, monkeypatch, tmp_path):
    provider.answer = scripted
    collector = serve(backend, start=False)  # a running one would be waited for after each scorer
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    provider.hold()  # unlike a real model, it would answer before the collector has loaded the scorers
    with subprocess.Popen([sys.executable, EXAMPLE / "monitor.py"], stdout=subprocess.DEVNULL) as traffic:
        try:
            wait_until(lambda: provider.calls)
            collector.start().wait_for_log("safety (100%)")
        finally:
            provider.release()
    assert traffic.returncode == 0
    wait_until(lambda: sum("eval.safety" in spans.attributes(span) for span in list(backend.spans)) == 12)
