"""A scorer's line and the pacing of a backlog, in simulated time."""

import random
from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracegrade_collector.pipeline.catch_up import Backlog, CatchUp
from tracegrade_collector.workers.line import SHORTEST, Call, Line

STEP = 0.25


def simulate(arrivals, *, at_once, latency, seed=1):
    """Each of `arrivals` is a time. Gives the calls that were served, with their waits, and those given up."""
    line, draws = Line(at_once, timeout=120, patience=60), random.Random(seed)
    coming, running, served, lost, now = deque(enumerate(arrivals)), deque(), [], [], 0.0
    while coming or line.calls or running:
        while coming and coming[0][1] <= now:
            line.calls.append(Call(coming.popleft()[0], "judge", draws.random(), now))
        while running and running[0] <= now:
            running.popleft()
            line.finished(latency, 0)
        while line.is_ready(now):
            served.append((call := line.take(), now - call.since))
            running.append(now + latency)
        line.adjust(len(running), 0)
        lost += line.overflow(now, excused=False)
        now += STEP
    return served, lost


@pytest.mark.parametrize("load", [3, 10])
def test_lasting_overload_uses_all_capacity_with_short_waits_and_true_rates(load):
    arrivals = [number / (10 * load) for number in range(3000 * load)]
    served, lost = simulate(arrivals, at_once=10, latency=1)
    assert len(served) + len(lost) == len(arrivals) and len(served) > 3000
    assert max(wait for call, wait in served) < 60 and max(wait for call, wait in served if call.since > 60) < 12
    assert sum(1 / call.share for call, _ in served) == pytest.approx(len(arrivals), rel=0.05)


def test_the_start_and_the_end_of_a_burst_are_weighed_alike():
    quarters = Counter()
    for seed in range(10):
        for call, _ in simulate([0] * 2000, at_once=10, latency=1, seed=seed)[0]:
            quarters[call.task // 500] += 1 / call.share
    assert list(quarters.values()) == pytest.approx([5000] * 4, rel=0.1)


@pytest.mark.parametrize(("calls", "latency"), [(250, 1), (5000, 0.25), (500, 20)])
def test_a_burst_that_can_be_served_in_time_loses_nothing(calls, latency):
    served, lost = simulate([0] * calls, at_once=10 if latency == 1 else 256, latency=latency)
    assert not lost and {call.share for call, _ in served} == {1}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.floats(0, 1, exclude_max=True), min_size=SHORTEST + 2, max_size=60, unique=True))
def test_a_call_stays_with_any_draw_below_its_share_and_none_above(draws):
    def shares(draws):
        line = Line(1, None, 60)
        line.calls += [Call(number, "judge", draw, 0) for number, draw in enumerate(draws)]
        line.shorten()
        line.shorten()
        return {call.task: call.share for call in line.calls}

    for number, share in shares(draws).items():
        assert shares([*draws[:number], share * 0.999, *draws[number + 1 :]])[number] == share
        assert number not in shares([*draws[:number], (share + 1) / 2 + 1e-9, *draws[number + 1 :]])


@pytest.mark.parametrize("calls_a_read", [1, 200])
@pytest.mark.parametrize(("arriving", "is_waited_for"), [(0, True), (0.7, True), (1.3, False), (10, False)])
def test_a_backlog_waits_for_a_judge_only_while_it_shrinks(arriving, is_waited_for, calls_a_read):
    """The judge takes one call a second, and each call came in 1,000 bytes."""
    catch_up, unread, queued, admitted = CatchUp(60, 6, inherited=True), 1000.0, 0, 0
    for second in range(100):
        if queued < 17:
            unread, queued, admitted = unread - calls_a_read, queued + calls_a_read, admitted + calls_a_read
        counts = {"judge": admitted}, {"judge": queued}
        backlog = Backlog(second + 2, (unread + calls_a_read * (not second)) * 1000, 0, *counts, behind={"judge"})
        catch_up.update(second, backlog, outage=False, backend_behind=False)
        unread, queued = unread + arriving, queued - 1
    assert catch_up.is_on and ("judge" not in catch_up.too_slow) == is_waited_for


def test_lag_that_no_outage_left_is_not_paced():
    catch_up = CatchUp(60, 6, inherited=False)
    for second in range(30):
        catch_up.update(second, Backlog(second * 0.9, 1e6, 0, {}, {}, ()), outage=False, backend_behind=False)
    assert not catch_up.is_on
    catch_up.update(30, Backlog(27, 1e6, 0, {}, {}, ()), outage=True, backend_behind=True)
    assert catch_up.is_on


def test_a_backend_that_fails_now_and_then_gives_a_hung_judge_no_new_trial():
    catch_up = CatchUp(60, 6, inherited=True)
    for second in range(40):
        backlog = Backlog(second + 2, 1e6 + second * 1000, 0, {"judge": 100}, {"judge": 50}, {"judge"})
        catch_up.update(second, backlog, outage=second % 5 == 4, backend_behind=second % 5 == 4)
        assert second < 22 or catch_up.too_slow == {"judge"}


def test_a_call_that_never_gets_room_is_given_up():
    line = Line(8, timeout=120, patience=60)
    line.calls.append(Call(0, "judge", 0.5, since=0))
    stays = []
    for now in 10, 70, 80:
        line.overflow(now, excused=False)
        stays.append(line.had_no_room(line.take(), now))
    assert stays == [True, True, False] and not line.calls and not line.in_flight
