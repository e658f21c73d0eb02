"""What an earlier release stored opens, whole."""

import sqlite3
from contextlib import closing

import pytest

import tracegrade
from tests.collector.scorer_files import judge_calls
from tests.formats.samples import each_release, restore
from tests.formats.write import CODE, FINISHED, PARKED, UNSENT
from tests.support.provider import Provider
from tests.support.servers import wait_until
from tests.support.spans import assessments, attributes, rag

pytestmark = each_release


@pytest.fixture
def stored(release, tmp_path):
    restore(release, tmp_path / "data")


def test_the_journal_its_verdicts_its_sessions_and_what_is_parked(stored, serve, backend, tmp_path):
    collector = serve(backend, code=CODE, session_idle_seconds=2)
    collector.send(rag(trace_id=FINISHED, span_id=FINISHED[:8])[:1])
    wait_until(lambda: len(backend.trace(UNSENT)) == 4)
    assert assessments(*backend.trace(UNSENT)).keys() == {"quick", "judge", "story"}
    assert attributes(backend.trace(UNSENT)[-1])["eval.story"] == "one two"
    assert not judge_calls(tmp_path) and not backend.trace(FINISHED)
    assert collector.run("resend").returncode == 0 and len(backend.trace(PARKED)) == 1


def test_the_registry_and_the_runs(stored):
    length = tracegrade.get_scorer(name="response_length")
    assert (length.max_length, length.sample_rate, length.filter_string) == (5, 0.5, "name = 'other'")
    [run] = tracegrade.list_runs()
    assert tracegrade.load_run(run.run_id).metrics == {"response_length/mean": 0.5}
    traces = tracegrade.search_traces(run_id=run.run_id, return_type="list")
    assert {trace.answer: trace.info.assessments[0].value for trace in traces} == {"Hi.": "yes", "Hello.": "no"}


def test_a_saved_run(release, tmp_path):
    run = tracegrade.load_run(release / "run.jsonl")
    assert run.metrics.items() >= {"response_length/mean": 0.5, "words/mean": 2.5}.items()
    sheet, traced = tracegrade.search_traces(run_id=release / "run.jsonl", return_type="list")
    assert (sheet.answer, len(traced.data.spans), traced.trace_id) == ("Hi.", 3, FINISHED.hex())
    results = {each.name: each for each in traced.info.assessments}
    assert (results["words"].value, results["words"].rationale) == (4, "Counted.")
    assert (results["fussy"].error.error_code, results["helpful"].source.source_type) == ("BROKEN", "HUMAN")
    assert {each.name: each.value for each in sheet.info.assessments}["expected_response"] == "Hello."
    assert tracegrade.load_run(run.save(tmp_path / "again.jsonl")).metrics == run.metrics


def test_the_judge_cache(release, tmp_path, monkeypatch):
    restore(release / "judges", tmp_path / "data")
    monkeypatch.setenv("TRACEGRADE_JUDGE_CACHE_DAYS", "36500")
    with Provider() as provider:
        provider.use(monkeypatch)
        tracegrade.Fluency()(outputs="Thirty days.")
        # A key covers the provider's address, so the old verdict is given the key of that call.
        with closing(sqlite3.connect(tmp_path / "data" / "judge-cache.db")) as db, db:
            db.execute(
                "UPDATE OR REPLACE verdicts SET key = (SELECT key FROM verdicts WHERE rowid = 2) WHERE rowid = 1"
            )
        feedback = tracegrade.Fluency()(outputs="Thirty days.")
    assert (feedback.value, feedback.rationale, len(provider.calls)) == ("no", "Stored by an earlier release.", 1)
