"""The sequential test and its incidents, on simulated verdicts."""

import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.alerts import WITHIN, delay, false_alarms
from tracegrade_collector.alerts import messages
from tracegrade_collector.alerts.sequential import FAIL, PASS, Count, RiseTest
from tracegrade_collector.alerts.watch import LASTING_SECONDS, WHOLE, Ending
from tracegrade_collector.alerts.watches import Watches
from tracegrade_collector.results import Row, Score, Verdict
from tracegrade_collector.results.batch import FORMAT, Batch, batches_of
from tracegrade_collector.results.vocabulary import Vocabulary


class Stream:
    """Verdicts of one scorer, and a webhook that takes every message."""

    def __init__(self, labels=()):
        self.watches, self.labels, self.rng, self.vocabulary = Watches(), labels, random.Random(1), Vocabulary()
        self.now, self.told = 0.0, []

    def send(self, count, rate, release=lambda: "1", service="shop", **score):
        """`rate` is that of failures, or has one for each release."""
        for _ in range(count // 20):
            rows = []
            for version in (release() for _ in range(20)):
                fails = self.rng.random() < (rate[version] if isinstance(rate, dict) else rate)
                scores = [Score("helpful", Verdict.FAILED if fails else Verdict.PASSED, **score)]
                rows.append(Row(self.rng.randbytes(16), 0, {"service.name": service, "release": version}, scores))
            for batch in batches_of(rows, self.vocabulary):
                batch.time = self.now = self.now + 1
                self.watches.take(batch, self.labels)
            self.tell()

    def tell(self):
        for notice, incident in list(self.watches.news(self.now)):
            self.told.append(incident.ending if notice.ended else incident.part)
            self.last = notice, incident
            self.watches.take(Batch(self.now, FORMAT, notices=[notice]), self.labels)
        self.watches = msgspec.msgpack.decode(msgspec.msgpack.encode(self.watches), type=Watches)  # a restart


def test_a_doubling_of_failures_alerts_soon():
    assert sum(delay(seed, 0.1, 0.2) <= WITHIN for seed in range(100)) >= 90


@pytest.mark.parametrize(("rate", "life"), [(0.1, 10**6), (0.02, 10**6), (0.1, 1000)])
def test_false_alarms_are_rare_also_while_the_baseline_is_small(rate, life):
    assert false_alarms(0, rate, 2 * 10**6, life) <= 2


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.randoms(use_true_random=True), st.lists(st.floats(0, 1), min_size=1, max_size=5))
def test_any_stream_leaves_a_test_with_sound_counts(rng, rates):
    test, baseline = RiseTest(), Count()
    for rate in rates:
        verdicts = bytes(rng.choices(FAIL + PASS, cum_weights=(rate, 1), k=400))
        while verdicts:
            verdicts = verdicts[test.add(verdicts, baseline, learns=True) :]
        assert all(0 <= count.failures <= count.verdicts for count in (baseline, test.window, test.calm))


def test_each_rise_and_each_recovery_is_told_once():
    stream = Stream(["release"])
    for count, rate in (1000, 0.05), (2000, 0.5), (600, 0.05), (300, 0.5):
        stream.send(count, rate)
    assert [each in (WHOLE, ("release", "1")) or each for each in stream.told] == [True, Ending.RECOVERED, True]


def test_a_bad_canary_alerts_by_its_label_until_it_is_rolled_back():
    stream = Stream(["release"])
    stream.send(2000, 0.1)
    stream.send(3000, {"1": 0.1, "2": 0.7}, lambda: "2" if stream.rng.random() < 0.03 else "1")
    assert stream.told == [("release", "2")]
    stream.send(2000, 0.1)
    assert stream.told == [("release", "2"), Ending.GONE]


def test_only_the_random_sample_of_the_same_service_counts():
    stream = Stream()
    stream.send(1000, 0.05)
    stream.send(500, 1, sampled=False)
    stream.send(1000, 0.6, service="always poor")
    assert stream.told == []


def test_a_new_version_of_the_scorer_learns_its_own_baseline():
    stream = Stream()
    stream.send(1000, 0.05, version="1")
    for _ in range(20):  # a rolling upgrade to a stricter one
        stream.send(20, 0.4, version="2")
        stream.send(20, 0.05, version="1")
    assert stream.told == []
    stream.send(200, 0.95, version="2")
    stream.send(1000, 0.05, version="1")  # and back
    stream.send(200, 0.5, version="1")
    assert stream.told == [WHOLE, Ending.NEW_VERSION, WHOLE]


def test_a_rise_that_lasts_becomes_the_baseline_and_hides_no_later_one():
    stream = Stream(["release"])
    stream.send(1000, 0.05)
    stream.send(500, 0.3)
    stream.now += LASTING_SECONDS
    stream.send(1000, 0.3)
    assert stream.told[1:] == [Ending.LASTED]
    stream.send(200, 0.9)
    assert len(stream.told) == 3


def test_users_text_stays_text_in_slack():
    stream, service = Stream(), "<!channel> <https://example.com|click> & @here\n\x1b[2J"
    stream.send(500, 0, service=service)
    stream.send(40, 1, service=service)
    message = messages.rise(*stream.last, [], 40)
    assert message["service"] == service and message["mrkdwn"] is False
    assert message["text"].startswith("&lt;!channel&gt; &lt;https://example.com|click&gt; &amp; @\u200bhere\\n\\x1b")
