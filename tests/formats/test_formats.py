"""What an earlier release stored opens, whole."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import tracegrade
from tests.collector.scorer_files import judge_calls
from tests.formats.write import CODE, FINISHED, PARKED, UNSENT
from tests.support.servers import wait_until
from tests.support.spans import assessments, attributes, rag


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda folder: folder.name)
def stored(request, tmp_path):
    (tmp_path / "data").mkdir()
    for dump in request.param.glob("*.sql"):
        with closing(sqlite3.connect(tmp_path / "data" / f"{dump.stem}.db")) as db:
            db.executescript(f"PRAGMA journal_mode = WAL; {dump.read_text()}")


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
