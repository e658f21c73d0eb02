"""Multi-turn scoring on live traffic."""

import sqlite3
from pathlib import Path

import pytest

from tests.chaos import run as chaos
from tests.collector.scorer_files import STORY
from tests.support.servers import wait_until
from tests.support.spans import assessments, attributes, rag


def story_on(backend, turn):
    [late] = wait_until(lambda: backend.evaluations(turn[0]))
    return attributes(late)["eval.story"]


def test_a_session_is_scored_on_its_last_turn_when_idle_and_again_when_it_resumes(serve, backend):
    collector = serve(backend, code=STORY, session_idle_seconds=1)
    one, two, three = (rag(answer, session="chat-1") for answer in ("one", "two", "three"))
    elsewhere, unnamed = rag("other", session="chat-1"), rag("alone")
    collector.send(two + one + unnamed)
    collector.send(elsewhere, "another-service")
    assert (story_on(backend, two), story_on(backend, elsewhere)) == ("one two", "other")
    assert assessments(*backend.evaluations(two[0]))["story"]["tracegrade.metadata.mlflow.trace.session"] == "chat-1"

    collector.send(three)
    assert story_on(backend, three) == "one two three"
    assert collector.stop() == 0
    assert (len(backend.spans), backend.repeats()) == (18, 0)


def test_turns_are_not_held(serve, backend):
    serve(backend, code=STORY, settle_seconds=600).send(turn := rag(session="chat-1"))
    assert [backend.wait_for(each) for each in turn] == turn


def test_sessions_are_sampled_whole(serve, backend):
    collector = serve(backend, code=STORY, scorers="checks.py@0.5", session_idle_seconds=1)
    collector.send([rag(answer, session=f"chat-{n}")[0] for n in range(200) for answer in "ab"])
    collector.wait_until_settled()
    with sqlite3.connect(collector.settings["data_dir"] / "sessions.db") as db:
        [(sampled,)] = db.execute("SELECT count(*) FROM sessions")
    wait_until(lambda: len(backend.spans) == 400 + sampled)
    assert 75 < sampled < 125
    assert {attributes(got)["eval.story"] for got in backend.spans if got.name == "evaluation"} == {"a b"}


def test_an_idle_session_expires(serve, backend):
    collector = serve(backend, code=STORY, session_idle_seconds=0.1, session_ttl_seconds=0.2)
    collector.send(first := rag("one", session="chat-1"))
    story_on(backend, first)
    with sqlite3.connect(collector.settings["data_dir"] / "sessions.db") as db:
        wait_until(lambda: db.execute("SELECT count(*) FROM turns").fetchall() == [(0,)])
    collector.send(second := rag("two", session="chat-1"))
    assert story_on(backend, second) == "two"


def test_a_turn_joins_its_session_without_waiting_for_its_judge(serve, backend):
    code = STORY + "import asyncio\n@scorer\nasync def judge(outputs): await asyncio.sleep(600 * (outputs == 'one'))"
    collector = serve(backend, code=code, session_idle_seconds=2)
    one, two = rag("one", session="chat-1"), rag("two", session="chat-1")
    collector.send(one + two)
    assert story_on(backend, two) == "one two"


def test_a_failing_session_brings_its_dropped_last_turn_back_once(serve, backend):
    collector = serve(backend, code="@scorer\ndef bad(session): return False", session_idle_seconds=0.3, keep_rate=0)
    one, two = rag("one", session="chat-1"), rag("two", session="chat-1")
    collector.send(two)
    assert attributes(backend.wait_for(two[0]))["tracegrade.verdict"] == "fail"
    collector.send(one)
    wait_until(lambda: backend.evaluations(two[0]) or backend.repeats())
    assert (len(backend.spans), backend.repeats()) == (4, 0)


def test_downtime_does_not_expire_the_session_of_a_turn_that_waits_in_the_journal(serve, backend):
    collector = serve(backend, code=STORY, session_idle_seconds=0.1, session_ttl_seconds=3600)
    collector.send(first := rag("one", session="chat-1"))
    story_on(backend, first)
    assert collector.stop() == 0
    collector.start(settle_seconds=600).send(second := rag("two", session="chat-1"))
    collector.kill()
    with sqlite3.connect(collector.settings["data_dir"] / "sessions.db") as db:
        db.execute("UPDATE sessions SET touched = touched - 86400")
    collector.start(settle_seconds=2)
    assert story_on(backend, second) == "one two"


@pytest.mark.parametrize("step", [-(10**8), 10**8])
def test_a_step_of_the_clock_changes_no_session_s_age(serve, backend, tmp_path, step):
    (clock := tmp_path / "clock").write_bytes(bytes(8))
    shim = {"PYTHONPATH": str(Path(chaos.__file__).with_name("shim")), "CHAOS_CLOCK_FILE": str(clock)}
    collector = serve(backend, code=STORY, environment=shim, session_idle_seconds=0.1, session_ttl_seconds=3600)
    first, *old = (rag(answer, session=f"chat-{answer}") for answer in ("one", "old-1", "old-2"))
    collector.send([*first, *old[0], *old[1]])
    assert [story_on(backend, turn) for turn in (first, *old)] == ["one", "old-1", "old-2"]
    with clock.open("r+b") as file:
        file.write(step.to_bytes(8, "little", signed=True))
    db = sqlite3.connect(collector.settings["data_dir"] / "sessions.db", isolation_level=None)
    holding = "SELECT session FROM turns WHERE instr(turn, ?)"
    for answer in b"old-1", b"old-2":  # the second expiry was asked for after the step
        db.execute(f"UPDATE sessions SET touched = touched - 86400 WHERE key IN ({holding})", [answer])
        wait_until(lambda answer=answer: not db.execute(holding, [answer]).fetchall())
    db.close()
    collector.send(second := rag("two", session="chat-one"))
    assert story_on(backend, second) == "one two"


def test_a_session_waits_for_a_turn_that_a_worker_has_yet_to_read(serve, backend):
    collector = serve(backend, code=STORY, session_idle_seconds=2, workers=1)
    one, two = rag("one", session="chat-1"), rag("two", session="chat-1")
    collector.send(one)
    collector.wait_until_settled()
    [worker] = collector.workers()
    worker.suspend()
    collector.send(two)
    wait_until(lambda: collector.metric("oldest_span_age_seconds") > 3)
    worker.resume()
    assert story_on(backend, two) == "one two"
    assert not backend.evaluations(one[0])
