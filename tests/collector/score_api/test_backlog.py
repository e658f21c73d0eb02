"""When scores are tried again and given up, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from tracegrade_collector.exporter.transport import Denied, Fault, Throttled
from tracegrade_collector.score_api.backlog import CROWDED_PATIENCE, PATIENCE, Backlog
from tracegrade_collector.score_api.product import Missing
from tracegrade_collector.store import SCORES, Record


def add(backlog, name, now=0.0, value=None, size=100, partition=0):
    record = Record(0, SCORES, partition, now, b"", size)
    backlog.add(record, [SimpleNamespace(id=name, value=value)], now)
    return record


def run(backlog, seconds, answer, each_second=lambda now: None):
    """Gives when each score was given up, and the number of requests."""
    given_up, requests = [], 0
    for now in range(seconds):
        each_second(now)
        for batch in list(backlog.due(now)):
            requests += 1
            if error := answer([score.id for _, score in batch]):
                given_up += [now] * backlog.failed(batch, error, now)
            else:
                backlog.written(batch, now)
    return given_up, requests


def test_an_outage_gives_up_nothing_and_is_probed_slowly():
    for error in Fault("HTTP 500"), Denied("HTTP 401"):
        add(backlog := Backlog(100), "a")
        given_up, requests = run(backlog, 3 * PATIENCE, lambda ids, error=error: error)
        assert given_up == [] and len(backlog) == 1 and requests < 3 * PATIENCE / 9


@pytest.mark.parametrize("error", [Fault("HTTP 500"), Denied("HTTP 403")])
def test_a_score_that_breaks_the_product_is_given_up_alone(error):
    add(backlog := Backlog(100), "bad")
    feed = lambda now: now < PATIENCE + 200 and add(backlog, now, now)  # noqa: E731
    given_up, _ = run(backlog, PATIENCE + 400, lambda ids: "bad" in ids and error, feed)
    assert len(given_up) == 1 and len(backlog) == 0


def test_a_missing_trace_is_waited_for_longer_while_spans_are_late():
    add(backlog := Backlog(100), "a")
    [when], _ = run(backlog, 3 * PATIENCE, Missing, lambda now: now < PATIENCE and backlog.spans_are_late(now))
    assert 2 * PATIENCE <= when < 2 * PATIENCE + 200


def test_missing_traces_make_room_for_others():
    add(backlog := Backlog(100), "huge", size=2**24)
    add(backlog, "fine")
    assert backlog.full
    [when], _ = run(backlog, PATIENCE, lambda ids: "huge" in ids and Missing(["huge"]))
    assert CROWDED_PATIENCE < when < 2 * CROWDED_PATIENCE and not backlog.full


def test_a_rate_limit_is_waited_out():
    add(backlog := Backlog(100), "a")
    backlog.failed(next(backlog.due(1)), Throttled("HTTP 429", 30), 1)
    add(backlog, "b", 2)
    assert list(backlog.due(30)) == [] and len(next(backlog.due(31))) == 2


def test_a_value_that_changes_during_its_write_is_written_again():
    old = add(backlog := Backlog(100), "a", value="old")
    in_flight = next(backlog.due(1))
    new = add(backlog, "a", 1, "new")
    backlog.written(in_flight, 2)
    assert backlog.settled == []
    [(_, score)] = again = next(backlog.due(2))
    backlog.written(again, 3)
    assert score.value == "new" and backlog.settled == [old, new]


def test_nothing_is_settled_for_a_partition_that_has_gone():
    add(backlog := Backlog(100), "a", partition=1)
    ours = add(backlog, "b")
    in_flight = next(backlog.due(1))
    backlog.forget({1})
    backlog.written(in_flight, 2)
    assert backlog.settled == [ours] and len(backlog) == 0
