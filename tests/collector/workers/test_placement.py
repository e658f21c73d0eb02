"""Where a scorer runs follows from how its calls behave."""

import pytest

from tracegrade_collector.workers.placement import Placement
from tracegrade_collector.workers.protocol import Habit

QUICK, WAITS, COMPUTES, BLOCKS = Habit


def after(start, calls):
    placement = Placement(start)
    for habit in calls:
        placement.observe(habit)
    return placement.habit


@pytest.mark.parametrize("odd", [WAITS, COMPUTES, BLOCKS])
def test_a_quick_scorer_is_moved_by_frequent_slow_calls_and_not_by_rare_ones(odd):
    assert after(QUICK, ([odd] + [QUICK] * 20) * 50) is QUICK
    assert after(QUICK, [odd, QUICK] * 3) is odd


def test_a_scorer_that_waits_keeps_its_concurrency_although_some_calls_compute():
    assert after(WAITS, [COMPUTES, COMPUTES, WAITS] * 50) is WAITS
    assert after(WAITS, [COMPUTES] * 3) is COMPUTES


def test_a_scorer_that_hangs_in_each_new_worker_returns_ever_more_rarely():
    placement, returns = Placement(WAITS), []
    for call in range(1, 100_001):
        placement.observe(QUICK)
        if placement.habit is QUICK:
            returns.append(call)
            placement.move(WAITS)
    assert returns == [200, 1000, 4200, 17_000, 68_200]
