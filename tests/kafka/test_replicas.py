"""Several replicas on one topic: whole traces, and what a rebalance or a fault costs."""

import http.client
import itertools
import os
import random
import threading
import time
from collections import Counter

import pytest

from tests.kafka.support import CHECKS, PARTITIONS, SESSION_CHECKS, flat, record, scores, trace_on
from tests.support.backend import Answer
from tests.support.servers import wait_until
from tests.support.spans import attributes, rag, request, span
from tracegrade.otlp.signals import Signal
from tracegrade.scoring.sampling import sample_point

pytestmark = pytest.mark.xdist_group("kafka")  # one broker for them all

SLOW_JUDGE = """
import asyncio, pathlib

@scorer
async def judged(trace, outputs: str):
    with open("../calls", "a") as calls:
        calls.write(".")
    while not pathlib.Path("..", outputs).exists():
        await asyncio.sleep(0.05)
    return len(trace.data.spans)
"""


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


def test_a_hand_over_repeats_nothing_and_scores_no_tail(replicas, backend):
    [old] = replicas.start(1, backend, hold_seconds=1)
    # Each offset stays at a rootless trace, and so before all of a finished one.
    unfinished = [trace_on(partition) for partition in range(PARTITIONS)]
    finished = [trace_on(partition) for partition in range(PARTITIONS)]
    old.send([trace[1] for trace in finished] + [trace[1] for trace in unfinished])
    old.send([each for trace in finished for each in trace[::2]])
    backend.wait_for_all(flat(finished) + [trace[1] for trace in unfinished])
    assert replicas.uncommitted() >= 2 * PARTITIONS

    [new] = replicas.start(1, backend)
    assert old.stop() == 0
    replicas.wait_for_balance()
    # A late span without a parent would make a whole trace, to a replica that knew nothing.
    late = [span("late", None, attributes(trace[0]), trace_id=trace[0].trace_id) for trace in finished]
    new.send(late + [trace[0] for trace in finished] + [each for trace in unfinished for each in trace[::2]])
    replicas.wait_until_settled()

    assert set(backend.copies()) == {(each.trace_id, each.span_id) for each in flat(finished + unfinished) + late}
    assert backend.repeats() == 0
    assert [scores(backend, trace) for trace in finished + unfinished] == [[3]] * 2 * PARTITIONS


def test_sigterm_leaves_a_trace_that_has_its_root_to_the_next_replica(replicas, backend):
    [receiver] = replicas.start(1, role="receive", code=None)
    [old] = replicas.start(1, backend, role="score", settle_seconds=3)
    assert old.post(request(rag())).status == 404
    assert [old.call("GET", path).status for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
    traces = [rag() for _ in range(12)]
    receiver.send([trace[0] for trace in traces])
    sent = time.monotonic()
    wait_until(lambda: old.metric("open_traces") == 12)
    assert old.stop() == 0

    # Their timestamps are further apart than the settle time, as after an outage.
    wait_until(lambda: time.monotonic() > sent + 3.5)
    receiver.send([each for trace in traces for each in trace[1:]])
    replicas.start(1, backend, role="score", settle_seconds=3)
    replicas.wait_until_settled()
    assert [scores(backend, trace) for trace in traces] == [[3]] * 12
    assert len(backend.spans) == 36
    assert receiver.stop() == 0


def test_a_new_scorer_is_not_given_the_rest_of_a_trace_that_went_on_unsampled(replicas, backend):
    [old] = replicas.start(1, backend, code=None)
    begun, fresh = ([rag() for _ in range(12)] for _ in range(2))
    old.send([trace[1] for trace in begun])
    replicas.wait_until_settled()
    assert old.stop() == 0
    [new] = replicas.start(1, backend)
    new.send([each for trace in begun for each in trace[::2]] + flat(fresh))
    replicas.wait_until_settled()
    assert (scores(backend, *begun), scores(backend, *fresh), len(backend.spans)) == ([], [3] * 12, 72)


def test_slow_verdicts_are_neither_lost_nor_bought_twice_at_sigterm(replicas, backend, tmp_path):
    [old] = replicas.start(1, backend, code=CHECKS + SLOW_JUDGE, hold_seconds=1)
    in_time, too_late = ([rag(answer) for _ in range(4)] for answer in ("in-time", "too-late"))
    old.send(flat(in_time + too_late))
    calls = tmp_path / "calls"
    wait_until(lambda: calls.exists() and len(calls.read_text()) == 8 == len(scores(backend, *in_time, *too_late)))
    old.process.terminate()
    old.wait_for_log("Shutting down")
    (tmp_path / "in-time").touch()
    assert old.process.wait(25) == 0
    assert scores(backend, *in_time, *too_late, name="judged") == [3] * 4

    (tmp_path / "too-late").touch()
    replicas.start(1, backend, code=CHECKS + SLOW_JUDGE)
    replicas.wait_until_settled()
    for name in "judged", "span_count":
        assert [scores(backend, trace, name=name) for trace in in_time + too_late] == [[3]] * 8
    assert (len(calls.read_text()), backend.repeats()) == (12, 0)


def test_an_old_backlog_is_held_and_scored_like_fresh_traffic(replicas, backend):
    replicas.broker.create(replicas.topic, PARTITIONS)  # which keeps the writer's timestamps
    traces, start = [rag() for _ in range(300)], int(time.time() - 3600) * 1000
    records = [record([each], timestamp=start + n * 100) for n, each in enumerate(flat(traces))]
    replicas.broker.write(replicas.topic, records)
    replicas.start(1, backend, settle_seconds=1)
    replicas.wait_until_settled()
    assert [attributes(backend.wait_for(trace[0])).get("eval.span_count") for trace in traces] == [3] * 300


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


def test_a_backlog_waits_in_kafka_while_the_backend_is_down(replicas, backend):
    backend.answer = lambda attempt: Answer(503)
    [replica] = replicas.start(1, backend, code=None)
    traces = [rag(padding=400_000) for _ in range(500)]
    memory = []
    for at in range(0, 500, 10):
        replica.send(flat(traces[at : at + 10]))
        memory.append(replica.memory())
    wait_until(lambda: replica.metric("kafka_lag_records") > 250 and replica.metric("journal_lag_seconds") > 2)
    assert replica.memory() - memory[24] < 50e6  # of the 100 MB since
    assert replicas.uncommitted() == 500
    assert replica.metric("oldest_span_age_seconds") >= replica.metric("journal_lag_seconds") - 1
    assert replica.metric("kafka_retention_seconds") == 7 * 86400

    backend.answer = lambda attempt: None
    replicas.wait_until_settled()
    assert (len(backend.copies()), backend.repeats()) == (1500, 0)


def test_a_metric_does_not_close_the_traces_of_a_partition_that_lags(replicas, backend):
    backend.answer = lambda attempt: Answer(503)
    replicas.broker.create(replicas.topic, 1)
    replica = replicas.new(backend, settle_seconds=2, scorers="checks.py:span_count@0.5").start()
    wait_until(lambda: replica.metric("kafka_partitions"))
    [trace] = sampled(1, True)
    # Unsampled spans fill the queue to the backend, so that reading stops between the root and the rest.
    spans = [trace[0], *flat(sampled(150, False, padding=800_000)), *trace[1:]]
    stamp = int(time.time() * 1000)
    replicas.broker.write(replicas.topic, [record([each], timestamp=stamp) for each in spans])
    wait_until(lambda: replica.metric("journal_lag_seconds") > 5)
    metrics = Signal.METRICS.request()
    metrics.resource_metrics.add().scope_metrics.add().metrics.add(name="requests")
    assert replica.post(metrics, "/v1/metrics").status == 200

    backend.answer = lambda attempt: None
    replicas.wait_until_settled()
    assert scores(backend, trace) == [3]


def sampled(count, wanted, **options):
    ids = (each for each in iter(lambda: os.urandom(16), None) if (sample_point(each) < 0.5) == wanted)
    return [rag(trace_id=each, **options) for each in itertools.islice(ids, count)]


def test_each_topic_has_a_group_of_its_own(replicas, backend):
    [other] = replicas.start(1, backend, kafka_topic=f"other-{replicas.topic}")
    other.kill()  # a group that it shared with the next would wait 10 s for it
    [replica] = replicas.start(1, backend)
    replica.send(trace := rag())
    replicas.wait_until_settled()  # in a group that is named after the topic
    assert scores(backend, trace) == [3]
