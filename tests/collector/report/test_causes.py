import random
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.answers.causes import SETTINGS, WORDINGS, is_recovered, rationales
from tracegrade_collector.report.causes import group_rationales

LANGUAGES = tomllib.loads(WORDINGS.read_text(encoding="utf-8"))


@pytest.mark.parametrize("language", ["english", "close", "german", "chinese", "code"])
@pytest.mark.parametrize("setting", ["plain", "varied boilerplate"])
def test_three_causes_are_the_three_largest_groups(language, setting):
    runs = [
        is_recovered(rationales(random.Random(seed), LANGUAGES[language], **SETTINGS[setting])) for seed in range(5)
    ]
    assert sum(runs) >= 4


def test_rationales_beyond_those_studied_join_their_groups():
    assert is_recovered(rationales(random.Random(0), LANGUAGES["german"], **SETTINGS["thousands"]))


def test_a_summary_is_the_sentence_that_gives_the_cause():
    causes = ["The refund window is invented."] * 6 + ["The tone is rude."] * 4
    groups = group_rationales([f"I have read the whole conversation with great care. {each}" for each in causes])
    assert [(each.summary, len(each.members)) for each in groups] == [(causes[0], 6), (causes[-1], 4)]
    assert groups[1].keywords == ["tone", "rude"]


def test_a_cause_that_all_rationales_give_is_not_taken_for_a_stock_phrase():
    [group] = group_rationales([f"The refund window is invented. See order {n}." for n in range(30)])
    assert group.summary.startswith("The refund window is invented.")


def test_repeats_are_grouped_even_with_no_telling_word():
    groups = group_rationales(["Wrong answer.", "41 > 40", "wrong answer.", "57 > 40", "Wrong answer.", "Zebras"])
    assert [sorted(each.members) for each in groups] == [[0, 2, 4], [1, 3], [5]]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text() | st.text("ab .。退款", max_size=12), max_size=12))
def test_each_of_a_few_rationales_is_in_one_group(texts):
    assert sorted(member for each in group_rationales(texts) for member in each.members) == list(range(len(texts)))
