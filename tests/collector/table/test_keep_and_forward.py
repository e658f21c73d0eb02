"""Keep by score, scores only, log events and result metrics."""

import random

from tests.collector.scorer_files import GATED
from tests.support.servers import wait_until
from tests.support.spans import ENTRY, assessments, attributes, rag, span

CHECK = """
@scorer
def check(outputs: str):
    return {"good": True, "bad": False}[outputs]
"""


def test_failures_and_errors_are_kept_whole_with_a_share_of_the_rest(serve, backend):
    collector = serve(backend, code=CHECK, keep_rate=0.25, settle_seconds=2)
    passing = [rag("good", trace_id=random.Random(n).randbytes(16)) for n in range(400)]
    notable = [rag(answer) for answer in ("bad", "crashes", "good") for _ in range(10)]
    for trace in notable[20:]:
        trace[1].status.code = "STATUS_CODE_ERROR"
    collector.send([each for trace in passing + notable for each in trace[1:]])
    collector.send([trace[0] for trace in passing + notable])
    collector.wait_until_settled()
    collector.send([span("late", trace[0]) for trace in passing + notable])
    collector.wait_until_settled()

    assert [len(backend.trace(trace[0].trace_id)) for trace in notable] == [4] * 30
    sizes = [len(backend.trace(trace[0].trace_id)) for trace in passing]
    assert set(sizes) == {0, 4} and 70 < sizes.count(4) < 130
    assert collector.metric("discarded_total", reason="keep_rate") == 4 * sizes.count(0)
    assert collector.metric("results_total", verdict="pass") == 410


def test_a_trace_that_is_undecided_at_the_hold_time_is_kept(serve, backend, tmp_path):
    collector = serve(backend, code=GATED.replace('"no"', '"yes"'), keep_rate=0, hold_seconds=1)
    collector.send(trace := rag())
    backend.wait_for_all(trace)
    (tmp_path / "go").touch()
    [late] = wait_until(lambda: backend.evaluations(trace[0]))
    assert attributes(late)["tracegrade.verdict"] == "pass"


def test_a_span_that_comes_during_scoring_follows_the_decision(serve, backend, tmp_path):
    code = GATED.replace('return "no"', 'return trace.answer == "good"')
    collector = serve(backend, code=code, keep_rate=0)
    good, bad = rag("good"), rag("bad")
    collector.send(good + bad)
    wait_until(lambda: collector.metric("results_total", scorer="quick") == 2)
    collector.send([span("late", good[0]), span("late", bad[0])])
    (tmp_path / "go").touch()
    collector.wait_until_settled()
    assert [got.trace_id for got in backend.spans] == [bad[0].trace_id] * 4


def test_a_late_error_span_of_a_dropped_trace_is_kept(serve, backend):
    collector = serve(backend, code=CHECK, keep_rate=0)
    quiet, failing = rag("good"), rag("good")
    error = span("send mail", failing[0], status={"code": "STATUS_CODE_ERROR"})
    for sent in quiet + failing, [span("send mail", quiet[0]), error]:
        collector.send(sent)
        collector.wait_until_settled()
    assert backend.spans == [error]


def test_beside_the_path_only_evaluation_spans_are_exported(serve, backend):
    collector = serve(backend, code=CHECK, forward="scores")
    collector.send([*(trace := rag("bad")), span("GET /health")])
    collector.wait_until_settled()
    [only] = backend.spans
    assert backend.evaluations(trace[0]) == [only] and assessments(only).keys() == {"check"}
    assert (attributes(only)["eval.check"], attributes(only)["tracegrade.verdict"]) == (False, "fail")
    assert attributes(backend.accepted[0].request.resource_spans[0].resource) == {"service.name": "shop"}


def test_each_assessment_can_be_a_log_event_too(serve, backend):
    serve(backend, code=CHECK, export_log_events=True).send(trace := rag("bad"))
    [event] = wait_until(lambda: backend.logs)
    assert (event.event_name, event.trace_id, event.span_id) == (
        "gen_ai.evaluation.result",
        trace[0].trace_id,
        trace[0].span_id,
    )
    assert attributes(event) == assessments(backend.wait_for(trace[0]))["check"]


def test_result_metrics_have_bounded_labels_and_exemplars(serve, backend):
    collector = serve(backend, code=CHECK, metric_labels="service.version")
    collector.send(failing := rag("bad"), **{"service.version": 'v"2\n'})
    collector.wait_until_settled()
    for version in range(120):
        collector.send(rag("good"), **{"service.version": str(version)})
    collector.wait_until_settled()
    assert collector.metric("results_total", service="shop", verdict="fail", service_version='v"2\n') == 1
    assert collector.metric("results_total", service_version="other") == 21
    assert (collector.metric("score_sum", name="check"), collector.metric("score_count", name="check")) == (120, 121)
    page = collector.call("GET", "/metrics", headers={"Accept": "application/openmetrics-text; version=1.0.0"}).body
    assert f'# {{trace_id="{failing[0].trace_id.hex()}"}}'.encode() in page


def test_a_root_that_comes_while_its_entry_span_is_judged_keeps_the_trace_whole(serve, backend, tmp_path):
    collector = serve(backend, code=GATED.replace('"no"', 'trace.root.name == "answer"'), keep_rate=0)
    gateway = span("gateway")
    collector.send(rag(trace_id=gateway.trace_id, parent_span_id=gateway.span_id, flags=ENTRY))
    wait_until(lambda: collector.metric("results_total", scorer="quick"))
    collector.send([gateway])
    wait_until(lambda: collector.metric("results_total", scorer="quick") == 2)
    (tmp_path / "go").touch()
    collector.wait_until_settled()
    assert sorted(got.name for got in backend.spans) == ["answer", "gateway", "generate", "retrieve"]
