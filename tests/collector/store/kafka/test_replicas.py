"""Several replicas on one topic: whole traces across a hand-over or a backlog."""

import itertools
import os
import time

import pytest

from tests.collector.store.kafka.support import CHECKS, PARTITIONS, flat, record, scores, trace_on
from tests.support.backend import Answer
from tests.support.servers import wait_until
from tests.support.spans import attributes, rag, request, span
from tracegrade.otlp.signals import Signal
from tracegrade.scoring.sampling import sample_point

pytestmark = pytest.mark.slow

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


def test_metrics_do_not_close_the_traces_of_a_partition_that_lags(replicas, backend):
    backend.answer = lambda attempt: Answer(503) if attempt.signal is Signal.TRACES else None
    broker, topic, start = replicas.broker, replicas.topic, int(time.time() * 1000)
    for name in topic, f"{topic}.metrics":
        broker.create(name, 1)
    [trace] = sampled(1, True)
    # Unsampled spans fill the queue to the backend, so that reading stops between the root and the rest.
    spans = [trace[0], *flat(sampled(150, False, padding=800_000)), *trace[1:]]
    broker.write(topic, [record([each], timestamp=start) for each in spans])
    replica = replicas.new(backend, settle_seconds=1, scorers="checks.py:span_count@0.5").start()
    wait_until(lambda: replica.metric("export_failures_total") and replica.metric("kafka_lag_records"))
    lag = replica.metric("journal_lag_seconds")
    wait_until(lambda: replica.metric("journal_lag_seconds") > lag + 2)  # what was fetched ahead is let go
    assert replica.metric("open_traces") == 1 and replica.metric("kafka_lag_records")
    metrics = Signal.METRICS.request()
    metrics.resource_metrics.add().scope_metrics.add().metrics.add(name="requests")
    value = metrics.SerializeToString()
    broker.write(f"{topic}.metrics", [{"value": value, "timestamp": start - n * 1000} for n in range(20, 0, -1)])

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


def test_the_next_owner_knows_the_ordinary_spans_that_had_left_from_a_repeat_that_had_not(replicas, backend):
    [old] = replicas.start(1, backend)
    trace, (root, *children) = trace_on(0), trace_on(0)
    early, late = (span(name, trace[0]) for name in ("SELECT", "GET"))
    for spans in [early], children, [late], children:  # the offset stays at the rootless trace
        old.send(spans)
        wait_until(lambda: backend.spans)
    backend.wait_for(late)
    wait_until(lambda: old.metric("discarded_total", reason="repeat") == 2)
    assert old.stop() == 0
    [new] = replicas.start(1, backend)
    new.send([*trace, root])
    backend.wait_for_all([*trace, root, *children])
    assert (scores(backend, trace, [root]), backend.repeats()) == ([5, 3], 0)
