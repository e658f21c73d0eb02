"""SIGTERM and kill -9."""

import sqlite3
import threading
import time

import pytest

from tests.collector.scorer_files import GATED, SHAPE, judge_calls
from tests.support.backend import Answer
from tests.support.servers import wait_until
from tests.support.spans import assessments, attributes, rag, span


def stored(collector, query):
    """What a restart would find."""
    with sqlite3.connect(collector.settings["data_dir"] / "journal.db") as db:
        return db.execute(query).fetchone()[0]


def test_sigterm_forwards_everything_and_rootless_traces_stay_open_across_the_restart(serve, backend):
    collector = serve(backend, code=SHAPE, settle_seconds=600, trace_timeout_seconds=600)
    whole, rootless = ([rag() for _ in range(50)] for _ in range(2))
    collector.send([each for trace in whole for each in trace] + [each for trace in rootless for each in trace[1:]])
    assert collector.stop() == 0
    assert len(backend.spans) == 250
    assert all(attributes(backend.wait_for(trace[0]))["eval.shape"].startswith("answer:3:") for trace in whole)

    collector.start(settle_seconds=0.2)
    collector.send([trace[0] for trace in rootless])
    collector.wait_until_settled()
    assert all(attributes(backend.wait_for(trace[0]))["eval.shape"].startswith("answer:3:") for trace in rootless)
    assert (len(backend.spans), backend.repeats()) == (300, 0)


@pytest.mark.slow
def test_sigterm_does_not_wait_out_a_judge_and_its_result_follows_after_the_restart(serve, backend, tmp_path):
    collector = serve(backend, code=GATED)
    collector.send(trace := rag())
    wait_until(lambda: judge_calls(tmp_path))
    assert collector.stop() == 0
    root = backend.wait_for(trace[0])
    assert (assessments(root).keys(), attributes(root)["tracegrade.verdict"]) == ({"quick"}, "pending")

    (tmp_path / "go").touch()
    collector.start().wait_until_settled()
    assert assessments(*backend.evaluations(root)).keys() == {"judge"}
    assert (len(backend.spans), backend.repeats()) == (4, 0)


@pytest.mark.slow
def test_shutdown_with_the_backend_down_ends_in_time_and_says_what_is_left(serve, backend):
    collector = serve(backend)
    backend.stop()
    collector.send(trace := rag())
    start = time.monotonic()
    assert collector.stop() == 0
    assert time.monotonic() - start < 25 and "stay in the journal" in collector.log
    backend.start()
    collector.start()
    backend.wait_for_all(trace)


def test_after_kill_9_every_acknowledged_span_is_delivered_and_scored(serve, backend):
    collector = serve(backend, code=SHAPE, scorers="checks.py@0.5", settle_seconds=600)
    traces = [rag() for _ in range(100)]
    collector.send([each for trace in traces for each in trace])
    passed = wait_until(lambda: len(backend.spans)) // 3
    wait_until(lambda: stored(collector, "SELECT count(*) FROM marks"))
    collector.kill()

    collector.start(settle_seconds=0.2).wait_until_settled()
    assert (len(backend.spans), backend.repeats()) == (300, 0)
    assert sum("shape" in assessments(got) for got in backend.spans) == 100 - passed > 20


def test_a_verdict_that_was_paid_for_is_not_bought_again(serve, backend, tmp_path):
    (tmp_path / "go").touch()
    collector = serve(backend, code=GATED)
    backend.answer = lambda attempt: Answer(503)
    traces = [rag() for _ in range(10)]
    collector.send([each for trace in traces for each in trace])
    wait_until(lambda: len(judge_calls(tmp_path)) == 10 and stored(collector, "SELECT count(*) FROM receipts") >= 10)
    wait_until(lambda: collector.metric("results_total", scorer="judge") == 10)
    collector.send(rag()[1:])  # its acknowledgement means that everything before it is on disk
    collector.kill()

    backend.answer = lambda attempt: None
    collector.start()
    assert all(assessments(backend.wait_for(trace[0])).keys() == {"quick", "judge"} for trace in traces)
    assert len(judge_calls(tmp_path)) == 10


def test_an_export_in_flight_at_a_crash_repeats_with_the_same_ids(serve, backend):
    collector = serve(backend, code=SHAPE, forward="scores")
    killed = threading.Event()
    backend.answer = lambda attempt: killed.wait(30) and None
    collector.send(rag())
    wait_until(lambda: backend.attempts)
    collector.kill()
    killed.set()
    collector.start().wait_until_settled()
    first, second = backend.spans
    assert (first.name, first.span_id, first.events) == ("evaluation", second.span_id, second.events)


def test_downtime_does_not_count_as_quiet(serve, backend):
    collector = serve(backend, code=SHAPE, trace_timeout_seconds=2.5)
    root, *children = rag()
    collector.send(children)
    collector.kill()
    down_since = time.monotonic()
    wait_until(lambda: time.monotonic() - down_since > 2.5)
    collector.start().send([root])
    assert attributes(backend.wait_for(root))["eval.shape"].startswith("answer:3:")


def test_spans_journaled_for_a_backend_wait_until_one_is_set(serve, backend):
    backend.stop()
    first = serve(backend)
    first.send(trace := rag())
    first.kill()

    printing = serve()
    printing.send(rag())
    printing.wait_until_settled()
    assert printing.stop() == 0 and "wait in the journal" in printing.log

    backend.start()
    first.start().wait_until_settled()
    assert backend.spans == trace


@pytest.mark.slow
def test_sigterm_with_a_slow_backend_cuts_no_export_off(serve, backend):
    fast = threading.Event()
    backend.answer = lambda attempt: fast.wait(5) and None
    collector = serve(backend)
    spans = [span("large", None, {"blob": "x" * 2**21}) for _ in range(24)]
    for one in spans:
        collector.send([one])
    assert collector.stop() == 0 and "stay in the journal" in collector.log
    fast.set()
    collector.start().wait_until_settled()
    assert (len(backend.spans), backend.repeats()) == (24, 0)
