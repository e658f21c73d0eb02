"""The store of results, filled by a real collector and read from outside it."""

import sqlite3

import pytest

from tests.support.results import CHECKS, everything_stored, stored, turn, wait_for_rows
from tests.support.servers import wait_until
from tests.support.spans import assessments, pairs, span, typed
from tracegrade_collector.results import Verdict


def test_a_row_has_each_result_and_what_one_slices_by(serve, backend):
    code = (
        CHECKS
        + """
@scorer
def topic(outputs: str):
    return [Feedback(name="topic", value="billing"), Feedback(name="words", value=len(outputs.split()))]

@scorer
def fragile(outputs: str):
    raise Skip("not this one") if "bad" in outputs else ValueError()

@scorer
def whole_session(session):
    return len(session) > 1
"""
    )
    collector = serve(backend, code=code, session_idle_seconds=0.2)
    traces = []
    for number in range(8):
        attributes = {"customer.tier": "gold", "mlflow.traceTag.team": "search", "session.id": f"s{number}"}
        root, *children = turn("a bad answer" if number < 3 else "fine", attributes | {"odd.one": f"v{number}"})
        children[1].attributes.extend(pairs({"gen_ai.request.model": "small"}))
        traces.append([root, *children, span("refund", root, typed("TOOL", {"amount": 1}, "done"))])
        collector.send(traces[-1], **{"service.version": "2.0"})
        wait_for_rows(collector, number + 1)  # so that the first rows are written before their values are shared

    def all_sessions_scored():
        found = stored(collector)
        return "whole_session" in found.scorers and all(found.scorers["whole_session"].verdicts) and found

    results = wait_until(all_sessions_scored)
    assert [results.trace_id(row) for row in range(len(results))] == [trace[0].trace_id for trace in traces]
    shared = {"customer.tier": "gold", "tags.team": "search", "model": "small", "tool.refund": "true"}
    for row in range(8):
        assert results.attributes_of(row) == shared | {"service.name": "shop", "service.version": "2.0"}
    scorers = results.scorers
    assert list(scorers["helpful"].verdicts) == [Verdict.FAILED] * 3 + [Verdict.PASSED] * 5
    assert scorers["helpful"].rationales == dict.fromkeys(range(3), "It is bad.")
    assert list(scorers["fragile"].verdicts) == [Verdict.SKIPPED] * 3 + [Verdict.ERROR] * 5
    assert list(scorers["words"].numbers) == [3] * 3 + [1] * 5
    assert [scorers["topic"].categories.at(row) for row in range(8)] == ["billing"] * 8
    assert list(scorers["whole_session"].verdicts) == [Verdict.FAILED] * 8
    assert len(stored(collector, service="another")) == 0


def test_a_replay_after_a_crash_neither_loses_nor_doubles_a_row(serve, backend):
    collector = serve(backend, code=CHECKS)
    traces = [turn("bad" if number % 2 else "fine") for number in range(300)]
    backend.stop()
    collector.send([each for trace in traces[:100] for each in trace])
    wait_for_rows(collector, 100)  # and their spans have not left, so they are scored again
    collector.send([each for trace in traces[100:] for each in trace])
    collector.kill()
    backend.start()
    collector.start()
    collector.wait_until_settled()
    collector.kill()
    results = stored(collector)
    assert sorted(map(results.trace_id, range(len(results)))) == sorted(trace[0].trace_id for trace in traces)
    assert (
        results.scorers["helpful"].verdicts.count(Verdict.FAILED) == len(results.scorers["helpful"].rationales) == 150
    )


def test_a_broken_store_costs_only_results(serve, backend, tmp_path):
    def is_scored():
        collector.send(trace := turn())
        return "helpful" in assessments(backend.wait_for(trace[0]))

    path = tmp_path / "data/results.db"
    path.mkdir(parents=True)
    collector = serve(backend, code=CHECKS)
    assert is_scored()
    collector.wait_for_log("Results are not being kept")
    wait_until(lambda: collector.metric("results_lost_total") == 1)

    collector.stop()
    path.rmdir()
    path.write_bytes(b"not a database" * 1000)
    collector.start()
    wait_until(lambda: collector.metric("damaged_total", store="results") == 1)
    assert is_scored()
    wait_for_rows(collector, 1)

    holder = sqlite3.connect(path, isolation_level=None, timeout=30)
    holder.execute("BEGIN IMMEDIATE")
    assert is_scored()
    holder.close()
    assert collector.metric("internal_errors_total") == 0
    assert collector.stop() == 0


@pytest.mark.parametrize("setting", [{"strip_content": "true"}, {"judge_cache_days": 0}, {"results_days": 0}], ids=str)
def test_settings_that_keep_less_also_remove_what_was_kept(serve, backend, setting):
    collector = serve(backend, code=CHECKS)
    collector.send(turn("bad"))
    wait_for_rows(collector, 1)
    assert b"It is bad." in everything_stored(collector)
    collector.stop()
    collector.start(**setting)
    collector.send(turn("bad"))
    collector.wait_until_settled()
    wait_until(lambda: b"It is bad." not in everything_stored(collector))
    assert len(stored(collector)) == (0 if "results_days" in setting else 2)
