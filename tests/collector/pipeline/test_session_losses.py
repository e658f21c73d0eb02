"""A session that lacks a turn is skipped with the reason, and costs no other."""

import os

import pytest

from tests.collector.scorer_files import STORY
from tests.support.damage import overwrite, replace_text, zero_root_page
from tests.support.servers import wait_until
from tests.support.spans import attributes, rag

NOT_YET = 600  # seconds of idleness, so that sessions are scored only after a restart


def outcome(backend, turn):
    """The story, or the reason for the skip."""
    found = attributes(wait_until(lambda: backend.evaluations(turn[0]))[-1])
    return found.get("eval.story") or found["tracegrade.skipped.story"]


def send_turns(collector, answer, sessions, **options):
    turns = {session: rag(answer, session=session, **options) for session in sessions}
    collector.send([each for turn in turns.values() for each in turn])
    collector.wait_until_settled()
    return turns


def test_a_giant_evicts_only_itself_and_the_cap_only_the_excess(serve, backend):
    collector = serve(backend, code=STORY, sessions_mb=1, session_idle_seconds=NOT_YET)
    users = [f"user-{number}" for number in range(50)]
    first = send_turns(collector, "one", users[:40], padding=20_000)
    collector.send([each for _ in range(30) for each in rag(session="default", padding=50_000)])
    collector.wait_until_settled()
    assert collector.metric("sessions_lost_total") == 1
    first |= send_turns(collector, "one", users[40:], padding=22_000)
    evicted = collector.metric("sessions_lost_total", reason="evicted") - 1
    assert 1 <= evicted <= 3
    collector.stop()

    collector.start(session_idle_seconds=0.2, sessions_mb=10)
    whole = [user for user in users if outcome(backend, first[user]) == "one"]
    assert len(whole) == 50 - evicted and set(users[40:]) <= set(whole)
    second = send_turns(collector, "two", [*users, "default"])
    for user, turn in second.items():
        assert outcome(backend, turn) == "one two" if user in whole else "evicted" in outcome(backend, turn)


def test_a_turn_that_cannot_be_scored_has_its_session_skipped_also_after_a_restart(serve, backend):
    collector = serve(backend, code=STORY, session_idle_seconds=NOT_YET, memory_mb=1, trace_timeout_seconds=0.5)
    root, *children = rag(session="shed", padding=700_000)
    collector.send(children)  # given up on before the root comes, which alone names the session
    wait_until(lambda: collector.metric("traces_closed_total", reason="overloaded"))
    collector.send([root])
    wait_until(lambda: not collector.metric("shedding"))
    orphans = rag()[1:]
    orphans[0].attributes.add(key="session.id", value={"string_value": "rootless"})
    collector.send(orphans)
    wait_until(lambda: collector.metric("sessions_lost_total") == 2)
    collector.stop()

    turns = send_turns(collector.start(session_idle_seconds=0.2), "two", ["shed", "rootless", "other"])
    assert outcome(backend, turns["shed"]).startswith("missing turn: a turn of the session was shed")
    assert "incomplete" in outcome(backend, turns["rootless"])
    assert outcome(backend, turns["other"]) == "two"


DAMAGE = {
    "text": (lambda path: replace_text(path, b'"ONE"', b'"TEN"'), "one two"),
    "page": (lambda path: zero_root_page(path, "turns"), None),
    "file": (lambda path: path.write_bytes(os.urandom(path.stat().st_size)), None),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_store_costs_the_sessions_that_it_held_and_heals(serve, backend, kind):
    collector = serve(backend, code=STORY, session_idle_seconds=NOT_YET)
    send_turns(collector, "ONE", ["hit"])
    send_turns(collector, "one", ["beside"])
    collector.stop()
    damage, beside = DAMAGE[kind]
    damage(collector.settings["data_dir"] / "sessions.db")

    turns = send_turns(collector.start(session_idle_seconds=0.5), "two", ["hit", "beside", "new"])
    assert "damaged" in outcome(backend, turns["hit"]) and outcome(backend, turns["new"]) == "two"
    assert (beside or "damaged") in outcome(backend, turns["beside"])
    assert collector.metric("damaged_total", store="sessions") >= 1


@pytest.mark.parametrize(
    "damage",
    [lambda path: overwrite(path, 0, bytes(4096)), lambda path: zero_root_page(path, "sessions")],
    ids=["schema", "root"],
)
def test_a_damaged_page_that_leads_to_all_sessions_costs_only_those_on_it(serve, backend, damage):
    collector = serve(backend, code=STORY, session_idle_seconds=NOT_YET)
    turns = send_turns(collector, "one", [f"chat {number}" for number in range(150)])
    collector.stop()
    damage(collector.settings["data_dir"] / "sessions.db")

    collector.start(session_idle_seconds=0.1)
    outcomes = [outcome(backend, turn) for turn in turns.values()]
    assert outcomes.count("one") >= 145 and all(each == "one" or "damaged" in each for each in outcomes)


def test_spans_flow_while_the_store_cannot_be_opened_and_its_turns_do_not_fill_the_journal(serve, backend, tmp_path):
    (obstacle := tmp_path / "data/sessions.db").mkdir(parents=True)
    collector = serve(backend, code=STORY, session_idle_seconds=0.2, journal_mb=10, settle_seconds=0.05)
    turns = [rag("one", session=f"user-{number}", padding=400_000) for number in range(30)]
    for start in range(0, 30, 5):
        collector.send(spans := [each for turn in turns[start : start + 5] for each in turn])
        backend.wait_for_all(spans)
        wait_until(lambda: collector.metric("journal_bytes") < 5 * 10**6)
    assert collector.call("GET", "/readyz").status == 200

    obstacle.rmdir()
    collector.wait_until_settled()
    assert outcome(backend, turns[0]) == "one"
    again = send_turns(collector, "two", ["user-0", "user-15"])
    assert outcome(backend, again["user-0"]) == "one two"
    assert "could not be stored" in outcome(backend, again["user-15"])
