import json
import random

import pytest

from benchmarks.answers.intervals import corrected
from tests.collector.report.rows import NOW, judged, labelled
from tests.support.results import results_of
from tracegrade_collector.report.document import Report
from tracegrade_collector.results import Draw


def review(passed, failed, wrong_passes=0, wrong_failures=0, *, hours_ago=0, version=None):
    ids = [[each.trace_id for each in rows] for rows in (passed, failed)]
    answers = {each: place >= wrong_passes for place, each in enumerate(ids[0])}
    answers |= {each: place < wrong_failures for place, each in enumerate(ids[1])}
    return Draw("id", NOW - 3600 * hours_ago, "shop", "good", *ids, version), answers


def figures(rows, *reviews, labels=()):
    results = results_of(rows)
    results.labels += labels
    return Report(results, reviews=reviews).document()["scorers"]["good"]


def test_high_agreement_does_not_hide_the_failures_that_a_judge_missed(report):
    rows = judged(300, 21)
    down, up = rows[:53] + rows[-11:], rows[53:-11]
    labels = labelled(up, "thumbs", False, NOW - 9) + labelled(up, "thumbs", True) + labelled(down, "thumbs", "no")
    labels += labelled(rows[:9], "stars", 1) + labelled(rows[9:20], "stars", 4)
    scorer = json.loads(report("--json", rows=rows, labels=labels).stdout)["scorers"]["good"]
    [found] = scorer["agreement"]
    assert found["matrix"] == {"both_passed": 247, "both_failed": 11, "only_people_failed": 53, "only_judge_failed": 10}
    assert (found["agreed"], found["caught"], found["kappa"]) == pytest.approx((0.8037, 0.1719, 0.1778), abs=1e-4)
    assert scorer["corrected"] is None
    assert "It caught 11 of their 64 failures (17%). Kappa 0.18" in report().stdout


@pytest.mark.parametrize(
    ("passes", "fails", "label"),
    [
        ({"number": 0}, {"number": 1}, "yes"),
        ({"number": 4}, {"number": 2}, 1),
        ({"category": "a"}, {"category": "b"}, "b"),
    ],
)
def test_a_label_with_the_scorers_name_is_read_in_its_terms(passes, fails, label):
    rows = judged(9, 0, **passes) + judged(0, 6, **fails)
    [found] = figures(rows, labels=labelled(rows[-7:], "good", label))["agreement"]
    assert (found["matrix"]["both_failed"], found["matrix"]["only_people_failed"]) == (6, 1)


def test_a_review_is_scaled_to_the_traffic_and_other_labels_correct_nothing():
    rows = judged(900, 100)
    found = figures(rows, review(rows[:20], rows[-20:], 2, 5), labels=labelled(rows[:200], "good", False))
    assert found["corrected"]["pass_rate"] == pytest.approx(0.9 * 0.9 + 0.1 * 0.25)
    reviewed, others = found["agreement"]
    assert reviewed["caught"] == pytest.approx(0.075 / (0.075 + 0.09))
    assert (reviewed["count"], others["count"]) == (40, 180)


def test_a_review_speaks_only_for_the_period_and_the_judge_that_it_drew_from():
    drawn = judged(90, 10, hours_ago=5, version="1")
    rows = drawn + judged(10, 90, hours_ago=1, version="1") + judged(0, 50, hours_ago=5, version="2")
    found = figures(rows, review(drawn[:5], drawn[-5:], hours_ago=4, version="1"))["corrected"]
    assert (found["pass_rate"], found["verdicts"]) == (pytest.approx(0.9), 100)


def test_reviews_of_two_periods_count_by_their_traffic():
    quiet, busy = judged(90, 10, hours_ago=5), judged(90, 10, hours_ago=1, rate=1 / 9)
    found = figures(quiet + busy, review(quiet[:40], quiet[-5:], 20, hours_ago=4), review(busy[:10], busy[-5:]))
    assert found["corrected"]["pass_rate"] == pytest.approx(0.1 * 0.45 + 0.9 * 0.9)


def test_labels_on_failures_alone_give_no_corrected_rate():
    rows = judged(90, 10)
    assert figures(rows, review([], rows[-5:]))["corrected"] is None


@pytest.mark.parametrize("judge", [(0.02, 0.6, 0.02), (0.3, 0.9, 0.1)])
def test_corrected_intervals_cover_the_truth(judge):
    rng = random.Random(0)
    ends = [corrected(rng, *judge) for _ in range(200)]
    assert sum(low <= 1 - judge[0] <= high for low, high in ends) >= 186
    assert sum(high - low for low, high in ends) / 200 < 0.25
