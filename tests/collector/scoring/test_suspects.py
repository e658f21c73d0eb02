"""`suspect_rate`: the learner on simulated streams, and then in a running collector."""

import math
import random
import sqlite3
import statistics
from contextlib import closing

import pytest

from tests.support.provider import MODEL
from tests.support.servers import wait_until
from tests.support.spans import assessments, request, span, typed
from tests.support.team import CHECKS, team
from tracegrade.annotation import Result
from tracegrade.otlp.groups import split
from tracegrade.scoring.sampling import sample_point
from tracegrade.traces import Trace
from tracegrade_collector.scoring.suspects.learners import Learner
from tracegrade_collector.scoring.suspects.quota import Quota
from tracegrade_collector.workers.features import add_results, features_of

VOCABULARY = [f"word{number}" for number in range(400)]
CAUSES = "words", "script without spaces", "length", "attribute", "tool error", "cheap scorer"


def turn(rng, cause=None, fails=False):
    """A trace with this cause of failure in it. The last digit of its id, which no learner reads, is its label."""
    text = lambda length: " ".join(rng.choices(VOCABULARY, k=length))  # noqa: E731
    answer = {
        "words": f"Sorry, I cannot {text(12)}",
        "script without spaces": "抱歉我无法回答" + "".join(chr(0x4E00 + rng.randrange(300)) for _ in range(70)),
        "length": text(2),
    }.get(cause) or text(rng.randrange(10, 20))
    labels = {"tier": "gold" if cause == "attribute" else rng.choice(["free", "pro"]), "zone": rng.choice("abcd")}
    trace_id = rng.randbytes(15) + (b"\x0f" if fails else b"\x00")
    root = span("answer", None, typed("CHAIN", {"question": text(6)}, answer) | labels, trace_id=trace_id)
    return [root, span("look_up", root, typed("TOOL", {}, "ok"), status={"code": 2 if cause == "tool error" else 1})]


def stream(rng, cause, count):
    """Three in five of the 6% that have the cause fail, and 1.5% of the others."""
    for _ in range(count):
        has_cause = rng.random() < 0.06
        fails = rng.random() < (0.6 if has_cause else 0.015)
        yield turn(rng, cause if has_cause else None, fails), has_cause, fails


def examples(cause):
    for spans, has_cause, fails in stream(random.Random(0), cause, 1000):
        features = features_of(Trace(split(request(spans).SerializeToString())))
        add_results(features, [Result("cheap", {}, not (has_cause and cause == "cheap scorer"))])
        yield features, fails


def lift(rows, seed):
    rng, learner, found = random.Random(seed), Learner("judge"), []
    for features, fails in rng.sample(rows, len(rows)):
        vector = learner.model.observe(features)
        learner.quota.earn(0.08)
        if rng.random() < 0.02 or learner.suspects(vector, rng.random()):
            learner.learn(vector, not fails)
            found.append(fails)
    assert 85 <= len(found) <= 115
    return statistics.mean(found) / statistics.mean(fails for _, fails in rows)


@pytest.mark.parametrize("cause", CAUSES)
def test_each_kind_of_cause_is_learned_within_a_thousand_traces(cause):
    rows = list(examples(cause))
    assert statistics.median(lift(rows, seed) for seed in range(3)) > 3


def test_on_noise_a_call_finds_what_a_random_one_would():
    features, rng = [each for each, _ in examples(None)], random.Random(0)
    lifts = [lift([(each, rng.random() < 0.2) for each in features], seed) for seed in range(8)]
    assert 0.8 < statistics.mean(lifts) < 1.2


@pytest.mark.parametrize("rate", [0.01, 0.08, 0.5])
@pytest.mark.parametrize("drift", [lambda n: n, lambda n: -n, lambda n: 0, lambda n: n // 700 % 2, math.sin])
def test_the_share_of_calls_holds_however_the_risks_drift(rate, drift):
    quota, rng, taken = Quota(), random.Random(0), 0
    for number in range(20_000 if rate < 0.05 else 4000):
        quota.earn(rate)
        taken += quota.takes(drift(number), rng.random())
    assert taken == pytest.approx(rate * (number + 1), rel=0.15)


JUDGED = """
import os

@scorer
def judge(trace):
    if os.path.exists("mute"):
        raise ValueError
    return trace.trace_id[-1] != "f"

@scorer
def long_enough(outputs: str):
    return len(outputs) > 30

long_enough.register().start(sampling_config=ScorerSamplingConfig(1))
config = ScorerSamplingConfig(0.1, also_when="feedback.long_enough = 'false'", suspect_rate=0.08)
judge.register().start(sampling_config=config)
"""


def send(collector, traces):
    for start in range(0, len(traces), 50):
        collector.send([each for trace in traces[start : start + 50] for each in trace])
    collector.wait_until_settled(120)


def suspected(backend, traces):
    events = [assessments(backend.wait_for(trace[0])).get("judge", {}) for trace in traces]
    return [event.get("tracegrade.selected_by") == "suspect" for event in events]


@pytest.mark.slow
def test_the_pass_rate_stays_true_and_the_learning_lasts_as_long_as_the_version(serve, backend, tmp_path):
    collector, rng = serve(backend, code=JUDGED), random.Random(1)
    traces = [spans for spans, _, _ in stream(rng, "words", 1320)] + [turn(rng, "length", True) for _ in range(60)]
    # So many that the sample is sure to show the cause. With fewer, finding it depends on the order of the verdicts.
    traces += [turn(rng, "words", True) for _ in range(120)]
    rng.shuffle(traces)
    for start in range(0, 1500, 250):
        send(collector, traces[start : start + 250])

    truth = statistics.mean(trace[0].trace_id[-1] == 0 for trace in traces)
    passed, sampled = (collector.metric("results_total", scorer="judge", **only) for only in ({"verdict": "pass"}, {}))
    assert abs(passed / sampled - truth) < 2 * math.sqrt(truth * (1 - truth) / sampled)
    assert collector.metric("score_count", name="judge") == sampled
    assert collector.metric("targeted_results_total", selected_by="suspect") == pytest.approx(120, rel=0.15)
    assert collector.metric("failures_per_call", scorer="judge", selected_by="rule") == 1
    assert collector.metric("failures_per_call", scorer="judge", selected_by="suspect") > 1.5 * (1 - truth)
    assert collector.stop() == 0
    with closing(sqlite3.connect(tmp_path / "data" / "journal.db")) as journal:
        [(state,)] = journal.execute("SELECT value FROM state WHERE key = 'suspects'")
    assert not any(text in state for text in (b"orry", b"word1", b"free"))

    # A scorer that cannot answer teaches nothing, so whatever is suspected now was learned before.
    (tmp_path / "mute").touch()
    probes = [turn(rng, "words" if number % 20 == 19 else None) for number in range(400)]
    collector.start()
    send(collector, probes)
    assert sum(suspected(backend, probes)[19::20]) >= 12
    assert collector.stop() == 0

    (tmp_path / "checks.py").write_text((tmp_path / "checks.py").read_text().replace("ValueError", "KeyError"))
    probes = [turn(rng, "words" if number % 20 == 19 else None) for number in range(400)]
    collector.start()
    send(collector, probes)
    assert sum(suspected(backend, probes)[19::20]) <= 7


def test_a_scorer_of_a_sub_agent_learns_from_what_that_agent_said(serve, backend):
    collector, rng = serve(backend, code=CHECKS, scorers="checks.py:billing_is_polite@0.05+0.1"), random.Random(4)
    for _ in range(4):
        openings = rng.choices(["Sorry for it", "Pay up, fool"], [9, 1], k=200)
        send(collector, [team(said=" ".join([opening, *rng.choices(VOCABULARY, k=5)])) for opening in openings])
    assert collector.metric("failures_per_call", selected_by="suspect") > 0.3


def test_a_short_budget_stops_the_suspects_and_leaves_the_sample_whole(serve, backend, provider):
    # The sample needs under a tenth of this budget, which a first burst may always have.
    settings = {"scorers": "safety@0.02+0.9", "budget": "150000 tokens/month", "judge_model": MODEL}
    collector, rng = serve(backend, environment=provider.env(), **settings), random.Random(2)
    traces = [turn(rng) for _ in range(400)]
    for start in range(0, 400, 100):
        send(collector, traces[start : start + 100])
    events = [assessments(backend.wait_for(trace[0])).get("safety") for trace in traces]
    sample = [event for event in events if event and event["tracegrade.selected_by"] == "sample"]
    assert len(sample) == sum(sample_point(trace[0].trace_id) < 0.02 for trace in traces) > 0
    assert {event["tracegrade.sample_rate"] for event in sample} == {0.02}
    assert 0 < collector.metric("targeted_results_total", selected_by="suspect") < 300
    assert collector.metric("scorer_suspect_rate", scorer="safety") < 0.9


STUCK = """
import asyncio, os

@scorer(timeout=300)
async def judge(outputs):
    while not os.path.exists("open"):
        await asyncio.sleep(0.05)
    return True

"""
CROWDED = STUCK + """judge.register().start(sampling_config=ScorerSamplingConfig(0.05, also_when="status = 'OK'"))"""


def test_a_line_with_no_room_loses_chosen_calls_and_none_of_the_sample(serve, backend, tmp_path):
    collector, rng = (
        serve(backend, code=CROWDED, scorer_concurrency=2, memory_mb=64, hold_seconds=600),
        random.Random(3),
    )
    traces = [turn(rng) for _ in range(200)]
    # A judge that is stuck for some seconds keeps only four calls of the sample waiting.
    sampled = [trace for trace in traces if sample_point(trace[0].trace_id) < 0.05]
    traces = [trace for trace in traces if trace not in sampled[4:]]
    for trace in traces:
        trace[1].attributes.add(key="padding", value={"string_value": "x" * 100_000})
        collector.send(trace)
    wait_until(lambda: collector.metric("targeted_results_total", verdict="skip") > 0, 60)
    (tmp_path / "open").touch()
    collector.wait_until_settled(120)
    assert len(sampled) >= 4
    for root, _ in sampled[:4]:
        assert assessments(*backend.trace(root.trace_id))["judge"]["tracegrade.sample_rate"] == 0.05


def test_traces_that_wait_for_a_young_learner_are_let_go_when_the_scorers_change(serve, backend, tmp_path):
    code = STUCK + "judge.register().start(sampling_config=ScorerSamplingConfig(0.01, suspect_rate=0.3))"
    collector, rng = serve(backend, code=code, hold_seconds=600), random.Random(5)
    traces = [turn(rng) for _ in range(100)]
    collector.send([each for trace in traces for each in trace])
    wait_until(lambda: collector.metric("scorer_suspect_rate"))
    (tmp_path / "checks.py").write_text("from tracegrade import *\nleaks = PIIDetection()")
    collector.wait_for_log("Scorers changed")
    (tmp_path / "open").touch()
    assert 20 <= sum(suspected(backend, traces)) <= 40
