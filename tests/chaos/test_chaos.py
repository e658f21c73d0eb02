import random
import sqlite3

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.chaos import damage, stream
from tests.chaos.ledger import Ledger, sampled, true_verdict
from tests.chaos.run import run
from tests.support.spans import pairs


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_promises_hold_under_every_fault_at_once(tmp_path):
    report = run(tmp_path, seconds=50, seed=1, rate=1500)
    assert not report.problems, "\n".join([*report.problems, str(report.figures)])
    assert report.figures["kills"] >= 2
    assert report.figures["spans"] > 20_000
    assert report.figures["outcomes"].keys() >= {"safety score", "safety error"}


def graded(number, **labels):
    spans = [Span.FromString(stream.span(number, position)) for position in range(stream.SPANS)]
    right = {"whole": f"{stream.answer(number)}: 5 spans", "moody": "true", "safety": true_verdict(number)}
    for name, label in (right | labels).items():
        if label:
            values = {"gen_ai.evaluation.name": name, "gen_ai.evaluation.score.label": label}
            spans[0].events.add(attributes=pairs(values))
    return spans


JUDGED = next(number for number in range(1000) if sampled(number, "safety") and number % 10 != 7)


@pytest.mark.parametrize(
    ("exports", "verdicts", "problem"),
    [
        ([graded(JUDGED)[:-1]], 1, "an acknowledged span was lost"),
        ([graded(JUDGED), graded(JUDGED)[1:2]], 1, "a span was repeated though it was not in flight"),
        ([graded(JUDGED)], 2, "a paid verdict was repeated though it was not in flight"),
        ([graded(JUDGED)], 0, "safety has an outcome that it should not"),
        ([graded(JUDGED, whole="4 spans")], 1, "whole has an outcome that it should not"),
        ([graded(JUDGED, moody=None)], 1, "a sampled trace has no outcome from moody"),
    ],
)
def test_the_ledger_notices_a_broken_promise(exports, verdicts, problem):
    def problems_after(exports, verdicts):
        ledger = Ledger()
        ledger.new_traces(JUDGED + 1)
        for _ in range(verdicts):
            ledger.paid(JUDGED)
        for spans in exports:
            ledger.exported(spans)
        ledger.audit()
        return ledger.problems

    # The traces before it are missing in both.
    extra = problems_after(exports, verdicts) - problems_after([graded(JUDGED)], 1)
    assert list(extra) == [problem]


def test_a_judge_may_skip_only_what_came_while_its_provider_had_no_room():
    def tallied(*events):
        ledger, spans = Ledger(), graded(JUDGED, safety=None)
        spans[0].attributes.extend(pairs({"tracegrade.skipped.safety": "overloaded"}))
        for event in events:
            if event == "sent":
                ledger.new_traces(JUDGED + 1)
            for _ in range({"refused": 1, "answered": 30, "sent": 0}[event]):
                ledger.judge_asked(has_room=event == "answered")
        ledger.exported(spans)
        return [kind for scorer, kind in ledger.outcomes if scorer == "safety"]

    assert tallied("refused", "sent") == tallied("refused", "sent", "answered") == ["skip for want of capacity"]
    assert tallied("sent", "answered") == tallied("refused", "answered", "sent", "answered") == ["skip"]


def test_damage_excuses_only_the_requests_that_the_block_held():
    def lost(held):
        ledger = Ledger()
        requests = [[(number, place) for place in range(stream.SPANS)] for number in ledger.new_traces(3)]
        ledger.journal_damaged(damage.Damage(requests, requests[:held]))
        ledger.audit()
        return ledger.problems["an acknowledged span was lost"]

    assert [lost(held) for held in range(4)] == [3, 2, 1, 0]


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_block_is_known_by_the_requests_that_it_spoils(tmp_path, seed):
    (data := tmp_path / "data").mkdir()
    payloads = [b"".join(stream.span(number, 1) for number in range(first, first + 20)) for first in range(0, 400, 20)]
    db = sqlite3.connect(data / "journal.db", isolation_level=None)
    db.executescript("PRAGMA page_size = 65536; CREATE TABLE records (stream, payload)")
    db.executemany("INSERT INTO records VALUES ('traces', ?)", zip(payloads))
    db.close()
    requests, held, _ = damage.damage_journal(data, [(number, 1) for number in range(400)], random.Random(seed))
    left = (data / "journal.db").read_bytes()
    spoiled = [places for places, payload in zip(requests, payloads, strict=True) if payload not in left]
    assert all(places in held for places in spoiled)
    assert len(held) <= 2


@pytest.mark.parametrize(
    ("outcome", "is_damaged", "holds"),
    [
        (("score", stream.story(0)), False, True),
        (("score", stream.story(0).rpartition("+")[0]), True, False),
        (("skip", "missing turn: it was damaged"), False, False),
        (("skip", "missing turn: it was damaged"), True, True),
        (None, False, False),
        (None, True, True),
    ],
)
def test_the_ledger_notices_a_session_that_is_lost_or_scored_in_part(outcome, is_damaged, holds):
    ledger = Ledger()
    ledger.new_traces(40)
    if is_damaged:
        ledger.sessions_damaged()
    if outcome:
        ledger.sessions.note(0, *outcome)
    assert any("story" in problem for problem in ledger.audit()) != holds
