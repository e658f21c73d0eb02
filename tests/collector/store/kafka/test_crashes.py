"""Replicas that are killed, and a broker that restarts."""

import http.client
import itertools
import random
import threading
import time
from collections import Counter

import pytest

from tests.collector.store.kafka.support import PARTITIONS, SESSION_CHECKS, flat, scores, trace_on
from tests.support.servers import wait_until
from tests.support.spans import rag, request, span

pytestmark = pytest.mark.slow


def jaeger_scores(spans):
    values = [pair["value"] for each in spans for pair in each["attributes"] if pair["key"] == "eval.span_count"]
    return [int(value["intValue"]) for value in values]


class Traffic(threading.Thread):
    """Sends each span of each trace to another replica, and tries again as an SDK would."""

    def __init__(self, replicas):
        super().__init__(daemon=True)
        self.replicas, self.traces, self.retried, self.stopping = replicas, [], 0, threading.Event()
        self.start()

    def run(self):
        turn = itertools.count()
        while not self.stopping.wait(0.1):
            traces = [rag() for _ in range(3)]
            for spans in zip(*traces, strict=True):  # the roots first: the worst order
                while not self._accepted(self.replicas.scoring, next(turn), spans):
                    self.retried += len(spans)
                    time.sleep(0.05)
            self.traces += traces

    def _accepted(self, targets, number, spans):
        try:
            return targets[number % len(targets)].post(request(spans)).status == 200
        except (OSError, http.client.HTTPException):
            return False

    def flow(self, count=15):
        goal = len(self.traces) + count
        wait_until(lambda: len(self.traces) >= goal, 60)

    def finish(self):
        self.stopping.set()
        self.join(60)
        return self.traces


def test_sprayed_traces_are_scored_once_and_survive_every_fault(replicas, jaeger, record_property):
    options = {"settle_seconds": 3, "environment": {"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.http_url}}
    first, second, third = replicas.start(3, **options)
    calm = [rag() for _ in range(120)]
    for spans in zip(*calm, strict=True):
        spans = random.sample(spans, len(spans))
        for number, replica in enumerate((first, second, third)):
            replica.send(spans[number::3])
    replicas.wait_until_settled()
    for root, *_ in calm:
        stored = jaeger.spans(root.trace_id.hex())
        assert (len(stored), jaeger_scores(stored)) == (3, [3])
    assert all(each.metric("traces_closed_total") for each in (first, second, third))

    traffic = Traffic(replicas)
    traffic.flow(100)
    first.kill()
    killed = time.monotonic()
    replicas.wait_for_balance(20)
    resumed = time.monotonic() - killed
    replicas.start(1, **options)
    traffic.flow()
    assert second.stop() == 0
    traffic.flow()
    replicas.broker.stop()
    wait_until(lambda: third.call("GET", "/readyz").status == 503)
    replicas.broker.start()
    traffic.flow()
    traces = traffic.finish()
    replicas.wait_until_settled()

    repeats = 0
    for trace in traces:
        stored = jaeger.spans(trace[0].trace_id.hex())
        assert {each["spanId"] for each in stored} == {each.span_id.hex() for each in trace}
        assert set(jaeger_scores(stored)) == {3}
        repeats += len(stored) - 3
    report = f"{len(traces) * 3} spans, {repeats} repeats; the killed replica's partitions resumed in {resumed:.1f} s"
    record_property("faults", report)
    print(report)
    assert repeats < len(traces) * 3 / 10


def test_a_session_is_scored_once_and_whole_across_a_crash(replicas, backend):
    options = {"code": SESSION_CHECKS, "session_idle_seconds": 2}
    survivor, victim = replicas.start(2, backend, **options)

    def turns(session, **more):
        return [trace_on(partition, session=session, **more) for partition in range(PARTITIONS)]

    def counts(traces):
        return scores(backend, *traces, name="turn_count")

    early = [turns(f"early-{n}") for n in range(8)]
    survivor.send(flat(flat(early)))
    wait_until(lambda: all(map(counts, early)), what=replicas.logs)
    replicas.wait_until_settled()
    wait_until(lambda: len(replicas.broker.read(f"{replicas.topic}.tracegrade.turns")) == 8 * PARTITIONS + 8)

    # Half of these turns wait for a dead replica, for far longer than a session may be idle.
    victim.kill()
    stalled = [turns(f"stalled-{n}") for n in range(8)]
    # Its turn is larger than a Kafka record.
    large = rag(session="stalled-0", padding=700_000)
    stalled[0].append([*large, span("more", large[0], {"text": "x" * 700_000})])
    survivor.send(flat(flat(stalled)))
    wait_until(lambda: all(map(counts, stalled)), 60, replicas.logs)
    assert [counts(session) for session in early + stalled] == [[6]] * 8 + [[7]] + [[6]] * 7

    # The turns of a session that resumes were on the disk that is gone.
    resumed = [rag(session=f"early-{n}") for n in range(8)]
    survivor.send(flat(resumed))
    wait_until(lambda: len(counts(resumed)) == 8, what=replicas.logs)
    assert Counter(counts(flat(early) + resumed)) == {6: 8, 7: 8}
