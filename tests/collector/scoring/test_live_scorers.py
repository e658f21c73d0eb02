"""Scorers change while a real collector runs."""

import math
import subprocess
import sys
import textwrap
import threading

import pytest

from tests.support import spans as build
from tests.support.servers import wait_until
from tracegrade import PIIDetection, ScorerSamplingConfig

CONSTANT = "from tracegrade import scorer\n@scorer\ndef constant(): return {}\n"


def run_script(collector, code):
    """From another process, in a folder other than the collector's. Gives what it says on stderr."""
    folder = collector.folder / "elsewhere"
    folder.mkdir(exist_ok=True)
    (folder / "script.py").write_text("from tracegrade import *\n" + textwrap.dedent(code))
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, cwd=folder, env=collector.variables(), capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stderr


def scored(collector, backend, spans=None, **resource):
    """The assessments that a trace gets now."""
    spans = spans or build.rag()
    collector.send(spans, **resource)
    return build.assessments(backend.wait_for(spans[0]))


def value_now(collector, backend):
    return scored(collector, backend)["constant"]["gen_ai.evaluation.score.value"]


def test_a_scorer_is_started_changed_and_stopped_while_traffic_flows_into_jaeger(serve, jaeger):
    collector = serve(environment={"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.http_url})
    steady, done = [], threading.Event()

    def keep_sending():
        while not done.wait(0.05) and len(steady) < 2000:
            steady.append(build.rag())
            collector.send(steady[-1], "steady")

    def share_scored(service, count=400):
        traces = [build.rag() for _ in range(count)]
        collector.send([span for trace in traces for span in trace], service)
        wait_until(lambda: len(jaeger.find(service, {})) == count, 60, "the traces reach Jaeger")
        assert all(len(jaeger.spans(trace[0].trace_id.hex())) == 3 for trace in traces[::10])
        return len(jaeger.find(service, {"eval.short": "true"})) / count

    sender = threading.Thread(target=keep_sending)
    sender.start()
    try:
        assert share_scored("before", 20) == 0
        start = """
            @scorer
            def short(outputs): return len(outputs) < 100
            short.register().start(sampling_config=ScorerSamplingConfig(sample_rate=0.7))
        """
        assert run_script(collector, start) == ""
        collector.wait_for_log("short (70%)")
        assert share_scored("started") == pytest.approx(0.7, abs=4.5 * math.sqrt(0.7 * 0.3 / 400))
        run_script(collector, "get_scorer(name='short').update(sampling_config=ScorerSamplingConfig(0.2))")
        collector.wait_for_log("short (20%)")
        assert share_scored("changed") == pytest.approx(0.2, abs=4.5 * math.sqrt(0.2 * 0.8 / 400))
        assert collector.run("scorers", "stop", "short").returncode == 0
        collector.wait_for_log("Scorers changed: none")
        assert share_scored("stopped", 50) == 0
    finally:
        done.set()
        sender.join()
    assert collector.stop() == 0
    wait_until(lambda: len(jaeger.find("steady", {})) == len(steady), what="the steady traffic reaches Jaeger")
    for trace in steady:
        stored = sorted(span["spanId"] for span in jaeger.spans(trace[0].trace_id.hex()))
        assert stored == sorted(span.span_id.hex() for span in trace)


def test_judges_subclasses_and_new_versions_run_live(serve, backend, provider):
    collector = serve(backend, environment=provider.env(), session_idle_seconds=0.3)
    code = """
        class Constant(Scorer):
            value: int
            def __call__(self): return self.value

        everything = [Safety(), make_judge("polite", "Is {{{{ outputs }}}} polite?"), ConversationalSafety()]
        for one in [*everything, Constant(name="constant", value={})]:
            one.register().start(sampling_config=ScorerSamplingConfig(sample_rate=1))
    """
    run_script(collector, code.format(10))
    wait_until(lambda: len(scored(collector, backend)) == 3, what="the trace scorers run")
    turn = build.rag(session="s1")
    collector.send(turn)
    wait_until(lambda: "conversational_safety" in build.assessments(*backend.trace(turn[0].trace_id)))
    run_script(collector, code.format(20))
    wait_until(lambda: value_now(collector, backend) == 20, what="the new version runs")
    assert scored(collector, backend)["constant"]["tracegrade.scorer_version"] == "2"


def test_filters_choose_the_traces_that_are_scored(serve, backend):
    for name, text in {
        "failed": "status = 'ERROR'",
        "new": "resource.version = '2'",
        "probes": "name = 'GET /'",
    }.items():
        PIIDetection().register(name=name).start(sampling_config=ScorerSamplingConfig(1, text))
    PIIDetection().register(name="bank", experiment_id="bank").start(sampling_config=ScorerSamplingConfig(1))
    collector = serve(backend)
    assert scored(collector, backend).keys() == set()
    assert scored(collector, backend, build.rag(status={"code": 2}), version="2").keys() == {"failed", "new"}
    assert scored(collector, backend, service="bank").keys() == {"bank"}
    plain, probe = build.span("SELECT", status={"code": 2}), build.span("GET /")
    collector.send([plain, probe], "bank", version="2")
    assert backend.wait_for(plain) == plain
    assert build.attributes(backend.wait_for(probe)).keys() == {"tracegrade.skipped.probes"}


def test_a_file_reloads_and_a_broken_edit_keeps_the_last_good_version(serve, backend, tmp_path):
    file = tmp_path / "checks.py"
    file.write_text(CONSTANT.format(1))
    collector = serve(backend, scorers="checks.py")
    first = scored(collector, backend)["constant"]["tracegrade.scorer_version"]
    file.write_text(CONSTANT.format(2))
    wait_until(lambda: value_now(collector, backend) == 2)
    assert scored(collector, backend)["constant"]["tracegrade.scorer_version"] != first

    file.write_text(CONSTANT.format("("))
    collector.wait_for_log("checks.py: line 3: SyntaxError")
    assert "The last good version keeps running" in collector.log
    assert value_now(collector, backend) == 2
    file.unlink()
    collector.wait_for_log("does not exist")
    assert value_now(collector, backend) == 2
    file.write_text(CONSTANT.format(3))
    wait_until(lambda: value_now(collector, backend) == 3)

    (tmp_path / "limits.py").write_text("MOST = 4")
    file.write_text("import limits\n" + CONSTANT.format("limits.MOST"))
    wait_until(lambda: value_now(collector, backend) == 4)
    (tmp_path / "limits.py").write_text("MOST = 50")
    wait_until(lambda: value_now(collector, backend) == 50)


def test_a_config_map_is_followed_through_its_links(serve, backend, tmp_path):
    mount = tmp_path / "mount"

    def publish(value):
        """As the kubelet does: a new folder, and one rename of the link to it."""
        (mount / f"..{value}").mkdir(parents=True)
        (mount / f"..{value}" / "checks.py").write_text(CONSTANT.format(value))
        (mount / "..data_tmp").symlink_to(f"..{value}")
        (mount / "..data_tmp").replace(mount / "..data")

    publish(1)
    (mount / "checks.py").symlink_to("..data/checks.py")
    collector = serve(backend, scorers=mount / "checks.py")
    assert value_now(collector, backend) == 1
    publish(2)
    wait_until(lambda: value_now(collector, backend) == 2)
