import itertools
import random

import pytest

from benchmarks.answers.slices import SETTINGS, outcome, simulated
from tracegrade_collector.report import slices
from tracegrade_collector.report.slices import find_slices, slices_of


def traffic(chance, count=4000):
    rng = random.Random(1)
    rows = ({key: rng.choice("abcd") for key in ("tier", "topic", "region", "page")} for _ in range(count))
    return [(each, rng.random() < chance(each)) for each in rows]


def named(rows):
    return [str(each) for each in slices_of(rows)]


@pytest.mark.parametrize("setting", ["one key", "three keys", "up to 500 values", "all at once"])
def test_a_planted_slice_is_first_and_healthy_traffic_has_none(setting):
    first, _, none = zip(*(outcome(seed, SETTINGS[setting]) for seed in range(4)), strict=True)
    assert all(first) and all(none)


def test_a_search_of_part_of_the_rows_counts_all_of_them(monkeypatch):
    index, sample = simulated(random.Random(0))
    [whole] = find_slices(index, sample)
    monkeypatch.setattr(slices, "_SEEN", 150)
    assert [(each.where, each.verdicts) for each in find_slices(index, sample)] == [(whole.where, whole.verdicts)]


def test_a_key_that_picks_the_same_rows_is_folded_and_a_release_is_preferred():
    rows = traffic(lambda row: 0.4 if row["tier"] == "a" else 0.03)
    [found] = slices_of(({"service.version": row["tier"], "a": row["tier"], "b": "same"}, bad) for row, bad in rows)
    assert (found.where, found.also) == ({"service.version": "a"}, [("a", "a")])


def test_two_slices_that_share_a_key_are_named_and_that_key_is_not():
    rows = traffic(lambda row: {"aa": 0.7, "ab": 0.4}.get(row["tier"] + row["topic"], 0.03))
    assert named(rows) == ["tier=a, topic=a", "tier=a, topic=b"]


def test_a_worse_part_of_a_bad_slice_is_named_beside_it():
    rows = traffic(lambda row: 0.02 if row["tier"] != "a" else 0.9 if row["topic"] == "b" else 0.12)
    assert named(rows) == ["tier=a, topic=b", "tier=a"]


def test_the_overlap_of_two_slices_is_not_a_third():
    assert sorted(named(traffic(lambda row: 0.3 if "a" in (row["tier"], row["page"]) else 0.02))) == [
        "page=a",
        "tier=a",
    ]


def test_keys_that_matter_only_together_are_found():
    rows = traffic(lambda row: 0.4 if row["tier"] == row["topic"] else 0.03)
    assert sorted(named(rows)) == [f"tier={each}, topic={each}" for each in "abcd"]


@pytest.mark.parametrize(("passed", "failed"), list(itertools.product((0, 1, 50), repeat=2)))
def test_traffic_with_nothing_to_tell_apart_has_no_slice(passed, failed):
    assert named([({"tier": "a"}, False)] * passed + [({"tier": "a"}, True)] * failed) == []
