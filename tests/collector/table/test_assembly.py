"""Traces that arrive in pieces, twice, late, or without their root."""

import os
import time

import pytest

from tests.collector.scorer_files import GATED, SHAPE, judge_calls
from tests.support.servers import wait_until
from tests.support.spans import ENTRY, assessments, attributes, rag, request, span, typed

ANSWER = "Returns take 30 days."


def shape_of(got):
    return attributes(got).get("eval.shape")


def test_early_spans_leave_at_the_hold_time_and_the_root_still_carries_the_results(serve, backend):
    collector = serve(backend, code=SHAPE, hold_seconds=2)
    root, retriever, llm = rag()
    collector.send([retriever])
    assert backend.wait_for(retriever) == retriever
    collector.export(request([llm], "other-service"))
    collector.send([root])
    assert shape_of(backend.wait_for(root)) == f"answer:3:{ANSWER}"
    collector.wait_until_settled()
    assert len(backend.spans) == 3


@pytest.mark.parametrize("restart", [False, True])
def test_repeats_count_once_and_a_late_child_is_forwarded_unscored(serve, backend, tmp_path, restart):
    (tmp_path / "go").touch()
    collector = serve(backend, code=GATED, settle_seconds=1, trace_timeout_seconds=30)
    root, retriever, llm = rag()
    collector.send([root, retriever, root])
    collector.send([root, retriever])
    collector.wait_until_settled()
    if restart:
        collector.stop()
        collector.start()
    collector.send([root, retriever, llm])
    collector.send([llm])
    collector.wait_until_settled(timeout=20)
    assert backend.wait_for(llm) == llm
    assert (len(backend.spans), len(judge_calls(tmp_path))) == (3, 1)


@pytest.mark.parametrize("order", [1, -1])
def test_of_an_unfinished_and_a_complete_span_the_complete_one_is_scored(serve, backend, order):
    collector = serve(backend, code=SHAPE, settle_seconds=1)
    root = rag()[0]
    unfinished = span(
        "answer", None, typed("CHAIN", "Hi"), trace_id=root.trace_id, span_id=root.span_id, end_time_unix_nano=0
    )
    for version in [unfinished, root][::order]:
        collector.send([version])
    collector.wait_until_settled()
    assert [shape_of(got) for got in backend.spans] == [f"answer:1:{ANSWER}"]


@pytest.mark.parametrize("entry", [{"flags": ENTRY}, {"kind": "SPAN_KIND_SERVER"}])
def test_behind_a_load_balancer_the_entry_span_serves_as_root(serve, backend, entry):
    collector = serve(backend, code=SHAPE)
    collector.send(trace := rag(parent_span_id=os.urandom(8), **entry))
    assert shape_of(backend.wait_for(trace[0])) == f"answer:3:{ANSWER}"


@pytest.mark.parametrize("restart", [False, True])
def test_a_root_that_comes_after_its_entry_span_was_scored_is_scored_too(serve, backend, restart):
    collector = serve(backend, code=SHAPE)
    gateway = span("gateway", kind="SPAN_KIND_SERVER")
    entry, retriever, llm = rag(trace_id=gateway.trace_id, parent_span_id=gateway.span_id, flags=ENTRY)
    collector.send([entry, retriever])
    collector.wait_until_settled()
    collector.send([llm])
    collector.wait_until_settled()
    if restart:
        collector.stop()
        collector.start()
    collector.send([gateway], "gateway")
    collector.wait_until_settled()
    assert [shape_of(got) for got in backend.spans] == [f"answer:2:{ANSWER}", None, None, f"gateway:4:{ANSWER}"]


def test_one_topmost_span_is_scored_at_the_trace_timeout(serve, backend):
    collector = serve(backend, code=SHAPE, hold_seconds=0.5, trace_timeout_seconds=2)
    collector.send(trace := rag(parent_span_id=os.urandom(8)))
    assert backend.wait_for(trace[0]) == trace[0]
    [late] = wait_until(lambda: backend.evaluations(trace[0]))
    assert shape_of(late) == f"answer:3:{ANSWER}"


def test_several_topmost_spans_are_skipped_as_incomplete(serve, backend):
    collector = serve(backend, code=SHAPE, trace_timeout_seconds=1)
    collector.send(rag()[1:])
    collector.wait_until_settled()
    [reason] = [found for got in backend.spans if (found := attributes(got).get("tracegrade.skipped.shape"))]
    assert "incomplete" in reason and not assessments(*backend.spans) and len(backend.spans) == 2


def test_spans_that_are_each_others_parents_are_forwarded(serve, backend):
    collector = serve(backend, code=SHAPE, trace_timeout_seconds=1)
    root, retriever, llm = trace = rag()
    root.parent_span_id, retriever.parent_span_id = retriever.span_id, root.span_id
    own_parent = rag()[0]
    own_parent.parent_span_id = own_parent.span_id
    collector.send([*trace, own_parent])
    collector.wait_until_settled()
    assert (len(backend.spans), backend.wait_for(llm).name) == (4, "generate")


def test_a_trace_over_the_span_limit_is_forwarded_with_a_skip_on_its_late_root(serve, backend):
    collector = serve(backend, code=SHAPE)
    root = rag()[0]
    steps = [span("step", root, typed("TOOL")) for _ in range(20_001)]
    collector.send(steps)
    backend.wait_for_all(steps, timeout=30)
    collector.send([root])
    assert "too large" in attributes(backend.wait_for(root))["tracegrade.skipped.shape"]
    assert backend.repeats() == 0


def test_a_trace_that_never_stops_growing_is_given_up(serve, backend):
    collector = serve(backend, code=SHAPE, settle_seconds=60, max_trace_age_seconds=0.3)
    root = rag()[0]
    collector.send([root])
    wait_until(lambda: collector.send([span("step", root)]) or backend.spans)
    assert "too old" in attributes(backend.wait_for(root))["tracegrade.skipped.shape"]


def test_more_open_traces_than_memory_holds_are_released_unscored_and_counted(serve, backend):
    collector = serve(backend, code=SHAPE, settle_seconds=600, memory_mb=4)
    traces = [rag(padding=50_000) for _ in range(200)]
    for trace in traces:
        collector.send(trace)
    wait_until(lambda: collector.metric("open_traces") <= 45)
    assert collector.stop() == 0
    roots = [attributes(backend.wait_for(trace[0])) for trace in traces]
    shed = [root for root in roots if "overloaded" in root.get("tracegrade.skipped.shape", "")]
    scored = [root for root in roots if root.get("eval.shape") == f"answer:3:{ANSWER}"]
    assert len(shed) >= 155 and scored and len(shed) + len(scored) == 200
    assert len(backend.spans) == 600


def test_a_trace_that_was_given_up_is_remembered_while_it_grows(serve, backend):
    collector = serve(backend, code=SHAPE, trace_timeout_seconds=1, max_trace_age_seconds=0.5)
    root, start = rag()[0], time.monotonic()
    wait_until(lambda: collector.send([span("step", root, typed("TOOL"))]) or time.monotonic() - start > 5)
    collector.send([root])
    got = attributes(backend.wait_for(root))
    assert "too old" in got["tracegrade.skipped.shape"] and "eval.shape" not in got


def test_a_second_entry_span_is_told_why_it_has_no_score(serve, backend):
    collector = serve(backend, code=SHAPE, trace_timeout_seconds=3)
    browser = span("browser")
    first, second = (span(name, browser, typed("CHAIN", "Hi", name), flags=ENTRY) for name in ("first", "second"))
    collector.send([first])
    assert shape_of(backend.wait_for(first)) == "first:1:first"
    collector.send([second])
    assert "incomplete" in attributes(backend.wait_for(second))["tracegrade.skipped.shape"]


def test_a_span_that_came_during_scoring_is_remembered_across_a_restart(serve, backend, tmp_path):
    collector = serve(backend, code=GATED)
    root, retriever, llm = rag()
    collector.send([root, retriever])
    wait_until(lambda: judge_calls(tmp_path))
    collector.send([llm])
    wait_until(lambda: collector.metric("exported_total"))
    (tmp_path / "go").touch()
    collector.stop()
    collector.start().send([llm])
    collector.wait_until_settled()
    assert (len(backend.spans), backend.repeats()) == (3, 0)


def test_different_spans_with_one_id_are_all_forwarded_and_the_log_says_so(serve, backend):
    collector = serve(backend, code=SHAPE)
    versions = [rag(f"Answer {number}.", trace_id=b"seeded".zfill(16), span_id=b"seeded42")[0] for number in range(4)]
    for sent in versions[:2] * 2, versions[:3], versions:
        collector.send(sent)
        collector.wait_until_settled()
    assert sorted(attributes(got)["mlflow.spanOutputs"] for got in backend.spans) == [
        f'"Answer {n}."' for n in range(4)
    ]
    assert [shape_of(got) for got in backend.spans if shape_of(got)] == ["answer:1:Answer 1."]
    assert "Span ids repeat" in collector.log


def test_a_finished_root_that_follows_an_unfinished_one_is_scored_too(serve, backend):
    collector = serve(backend, code=SHAPE)
    root, retriever, llm = rag()
    times = dict.fromkeys(["start_time_unix_nano", "end_time_unix_nano"], root.start_time_unix_nano)
    for sent in [span("answer", trace_id=root.trace_id, span_id=root.span_id, **times), retriever], [llm, root]:
        collector.send(sent)
        collector.wait_until_settled()
    assert [shape_of(got) for got in backend.spans if got.end_time_unix_nano == root.end_time_unix_nano] == [
        f"answer:3:{ANSWER}"
    ]
    assert len(backend.spans) == 4 and "Span ids repeat" not in collector.log
