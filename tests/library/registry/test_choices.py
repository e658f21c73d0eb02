"""The settings of rules and suspects, and what is said of each mistake."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracegrade import ConfigError, Feedback, ScorerSamplingConfig, get_scorer, scorer
from tracegrade.filters import compile_filter
from tracegrade.filters.rules import compile_rule, cycles_among
from tracegrade.loading import load
from tracegrade.paths import data_dir
from tracegrade.registry.spec import read_sources
from tracegrade.traces import Trace

RULE = "feedback.other = 'no'"


@scorer
def check(outputs):
    return True


@scorer
def whole_session(session):
    return True


def running():
    return [(live.rate, live.also_when, live.suspect_rate) for live in load(read_sources("", data_dir()))]


def test_each_setting_stays_until_it_is_changed_and_stopping_ends_them_all():
    started = check.register().start(sampling_config=ScorerSamplingConfig(0.02, also_when=RULE, suspect_rate=0.08))
    assert (started.also_when, get_scorer(name="check").suspect_rate) == (RULE, 0.08)
    assert started.update(sampling_config=ScorerSamplingConfig(0)).status == "STARTED"
    assert running() == [(0, RULE, 0.08)]
    started.update(sampling_config=ScorerSamplingConfig(0.1, also_when=""))
    assert running() == [(0.1, None, 0.08)]
    started.update(sampling_config=ScorerSamplingConfig(also_when=RULE))
    assert started.stop().status == "STOPPED"
    assert running() == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"also_when": "feedback.other = "}, "at position 17|at position 18"),
        ({"also_when": check}, "also_when is text"),
        ({"also_when": "feedback.check = 'no'"}, "'check' waits for 'check'"),
        ({"sample_rate": 0.1, "suspect_rate": 8}, "suspect rate must be a number from 0 to 1, not 8"),
        ({"sample_rate": 0.5, "suspect_rate": 0.6}, "add up to more than 1"),
        ({"suspect_rate": 0.1}, "sample rate above 0"),
        ({"sample_rate": 1, "filter_string": "human.thumbs = 'false'"}, "also_when"),
    ],
)
def test_a_mistake_is_refused_when_it_is_made(fields, message):
    with pytest.raises(ConfigError, match=message):
        check.register().start(sampling_config=ScorerSamplingConfig(**fields))
    assert running() == []


def test_a_session_scorer_takes_no_rule_and_the_rule_that_closes_a_cycle_is_refused():
    with pytest.raises(ConfigError, match="scores sessions"):
        whole_session.register().start(sampling_config=ScorerSamplingConfig(0.1, also_when=RULE))
    check.register().start(sampling_config=ScorerSamplingConfig(also_when=RULE))
    with pytest.raises(ConfigError, match="'other' waits for 'check', which waits for 'other'"):
        check.register("other").start(sampling_config=ScorerSamplingConfig(also_when="feedback.check = 'no'"))
    assert running() == [(0, RULE, 0)]


@pytest.mark.parametrize("rates", ["0.02+0.08", " 2% + 8%", "2e-2+0.008e+1"])
def test_the_list_of_scorers_takes_a_suspect_rate(rates):
    [source] = read_sources(f"safety@{rates}", None)
    assert (source.rate, source.suspect_rate) == (0.02, 0.08)


@pytest.mark.parametrize("rates", ["0.02+", "+0.08", "0+0.08", "1+0.1", "0.1+0.1+0.1", "0.1+8"])
def test_a_bad_pair_of_rates_names_its_entry(rates):
    with pytest.raises(ConfigError, match=re.escape(f"safety@{rates}")):
        read_sources(f"safety@{rates}", None)


def test_every_scorer_of_overlapping_cycles_is_found_and_none_that_only_follows_one():
    needs = {"a": "b", "b": "ac", "c": "b", "d": "a"}
    rules = {name: " OR ".join(f"feedback.{other} = 'no'" for other in others) for name, others in needs.items()}
    assert cycles_among(rules).keys() == {"a", "b", "c"}


CLAUSES = st.sampled_from(
    ["feedback.a = 'x'", "feedback.a IS NULL", "feedback.b != 'x'", "span.name = 'root_span'", "status = 'ERROR'"]
)
RULES = st.recursive(CLAUSES, lambda part: st.builds("({} {} {})".format, part, st.sampled_from(["AND", "OR"]), part))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(RULES, st.dictionaries(st.sampled_from("ab"), st.sampled_from("xy")), st.sets(st.sampled_from("ab")))
def test_a_rule_agrees_with_a_filter_that_has_the_results_and_never_decides_too_soon(text, values, pending):
    rule, trace = compile_rule(text), Trace.from_values("question", "answer")
    reading = rule.read(trace)
    trace.info.assessments += [Feedback(name, value) for name, value in values.items()]
    truth = compile_filter(text).matches(trace)
    assert rule.decide(reading, {name: [value] for name, value in values.items()}, {}) is truth
    so_far = {name: [value] for name, value in values.items() if name not in pending}
    assert rule.decide(reading, so_far, {}, pending) in (truth, None)
