"""What is written to Kafka, and what becomes of records that others wrote."""

import json
import os

import grpc
import pytest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from tests.collector.store.kafka.support import CHECKS, PARTITIONS, flat, record, scores, trace_on
from tests.support.backend import Answer, Backend
from tests.support.feedback import log_record, results_on
from tests.support.kafka import otelcol
from tests.support.logs import ANSWER, chat_with_its_answer_in_a_log, logs
from tests.support.servers import wait_until
from tests.support.spans import attributes, rag, request, span
from tracegrade.otlp import json_codec
from tracegrade.otlp.signals import Signal

pytestmark = pytest.mark.slow


def export(address, spans):
    with grpc.insecure_channel(address) as channel:
        channel.unary_unary(f"/{Signal.TRACES.grpc_service}/Export")(request(spans).SerializeToString(), 30)


def test_records_are_the_go_collectors_and_its_traces_are_scored(replicas, backend, tmp_path):
    [replica] = replicas.start(1, backend, settle_seconds=1)
    same, theirs, mixed = ([rag() for _ in range(40)] for _ in range(3))
    with otelcol(replicas.broker, replicas.topic, tmp_path) as address:
        export(address, flat(same))
        replica.send(flat(same))
        written = wait_until(lambda: len(found := replicas.broker.read(replicas.topic)) == 80 and found)

        def described(ours):
            return {
                (each.partition(), each.key(), Signal.TRACES.request.FromString(each.value()).SerializeToString())
                for each in written
                if bool(each.headers()) == ours
            }

        # The Go Collector writes an empty status where a span has none.
        def without_status(entry):
            message = Signal.TRACES.request.FromString(entry[2])
            for each in message.resource_spans[0].scope_spans[0].spans:
                each.ClearField("status")
            return *entry[:2], message.SerializeToString()

        assert len(described(True)) == 40
        assert described(True) == set(map(without_status, described(False)))

        export(address, flat(theirs) + [each for trace in mixed for each in trace[1:]])
        wait_until(lambda: len(replicas.broker.read(replicas.topic)) == 160)
        replica.send([trace[0] for trace in mixed])
        replicas.wait_until_settled()
    assert [scores(backend, trace) for trace in same + theirs + mixed] == [[3]] * 120
    assert "partition" not in replica.log.replace("Kafka partitions", "")

    unkeyed = [rag() for _ in range(10)]
    with otelcol(replicas.broker, replicas.topic, tmp_path, "exporters.kafka.partition_traces_by_id=false") as address:
        export(address, [trace[0] for trace in unkeyed])
        export(address, unkeyed[0][1:])
        export(address, [each for trace in unkeyed[1:] for each in trace[1:]])
        backend.wait_for_all(flat(unkeyed))
    replicas.wait_until_settled()
    assert scores(backend, *unkeyed) == []
    assert "partition_traces_by_id: true" in replica.log
    assert replica.metric("kafka_unkeyed_spans_total") == 30


def test_records_of_others_are_checked_redacted_and_put_with_their_trace(replicas, backend):
    [receiver] = replicas.start(1, role="receive", code=None)
    [replica] = replicas.start(1, backend, settle_seconds=1, redact="email")
    private, unmasked = (rag("Write to jo@example.com.") for _ in range(2))
    astray, as_json, with_bad_span, first, second = trace_on(0), rag(), rag(), rag(), rag()
    document = json.dumps(json_codec.to_document(request(as_json)))
    records = [
        *({"value": b"\x0a\xff not protobuf", "partition": number} for number in range(PARTITIONS)),
        {"value": None, "key": "a tombstone"},
        record(private),
        record(astray[:1]),
        record(astray[1:], partition=1),
        record(as_json, value=document),
        record([*with_bad_span, span("bad", with_bad_span[0], span_id=b"short")]),
        record(first + second[:1]),
    ]
    replicas.broker.write(replicas.topic, records)
    receiver.send(unmasked)
    replicas.wait_until_settled()

    whole = [private, unmasked, astray, as_json, with_bad_span]
    backend.wait_for_all(flat(whole) + first + second[:1])
    assert [scores(backend, trace) for trace in whole] == [[3]] * 5
    assert scores(backend, first, second) == []
    assert len(backend.spans) == 19
    assert not any(b"jo@example.com" in each.SerializeToString() for each in backend.spans)
    assert replica.metric("discarded_total", reason="undecodable_record") == PARTITIONS
    assert replica.metric("rejected_total") == 1
    assert "Skipped offset 0" in replica.log and "record_partitioner" in replica.log


def test_genai_logs_follow_their_trace_and_a_stuck_signal_holds_up_no_span(replicas, backend):
    [receiver] = replicas.start(1, role="receive", code=None)
    replicas.start(2, backend, code=ANSWER, settle_seconds=1)
    backend.answer = lambda attempt: Answer(503) if attempt.signal is Signal.METRICS else None
    metrics = Signal.METRICS.request()
    metrics.resource_metrics.add().scope_metrics.add().metrics.add(name="requests")
    assert receiver.post(metrics, "/v1/metrics").status == 200

    chats, details = zip(*(chat_with_its_answer_in_a_log() for _ in range(24)), strict=True)
    plain = LogRecord(body={"string_value": "started"})
    assert receiver.post(logs(plain, *details[:12]), "/v1/logs").status == 200
    replicas.broker.write(f"{replicas.topic}.logs", [{"value": logs(*details[12:]).SerializeToString()}])
    wait_until(lambda: len(replicas.broker.read(replicas.topic)) == 24)  # the copies are beside their traces
    receiver.send(chats)
    assert [attributes(backend.wait_for(chat)).get("eval.answer_length") for chat in chats] == [11] * 24
    replicas.wait_until_settled()
    assert sorted(map(str, backend.logs)) == sorted(map(str, [plain, *details]))

    backend.answer = lambda attempt: None
    wait_until(lambda: [each.request for each in backend.accepted if each.signal is Signal.METRICS] == [metrics])


@pytest.mark.slow
def test_feedback_that_another_writer_puts_in_the_topic_of_logs_reaches_its_trace(replicas, backend):
    [replica] = replicas.start(1, backend)
    replica.send(trace := rag())
    backend.wait_for_all(trace)
    replicas.broker.write(f"{replicas.topic}.logs", [{"value": log_record(trace[0]).SerializeToString()}])
    wait_until(lambda: results_on(backend.spans) and backend.logs)
    replicas.wait_until_settled()
    [(holder, event)] = results_on(backend.spans)
    assert (holder.parent_span_id, event["gen_ai.evaluation.name"]) == (trace[0].span_id, "thumbs")
    assert len(backend.logs) == 1


def test_a_fragment_over_the_message_limit_is_split_and_a_span_over_it_rejected(replicas, backend):
    replicas.broker.create(replicas.topic, PARTITIONS, {"max.message.bytes": "100000"})
    [replica] = replicas.start(1, backend, code=CHECKS)
    trace = rag()
    trace += [span("step", trace[0], {"text": os.urandom(15_000).hex()}) for _ in range(60)]
    reply = replica.post(request([span("huge", None, {"text": "x" * 200_000}), *trace]))
    refused = Signal.TRACES.response.FromString(reply.body).partial_success
    assert (reply.status, refused.rejected_spans) == (200, 1)
    assert "max.message.bytes" in refused.error_message
    replicas.wait_until_settled()
    assert (scores(backend, trace), len(backend.spans)) == ([63], 63)
    assert {each.key() for each in replicas.broker.read(replicas.topic)} == {trace[0].trace_id.hex().encode()}


@pytest.fixture
def picky():
    server = Backend()
    server.answer = lambda attempt: Answer(400, "no") if any(each.name == "odd" for each in attempt.spans) else None
    yield server
    server.stop()


def test_parked_spans_outlive_the_replica_and_push_back_on_every_other(replicas, picky):
    [receiver] = replicas.start(1, role="receive", code=None, parked_mb=0.1)
    [replica] = replicas.start(1, picky)
    odd, fine = span("odd", None, {"text": "x" * 200_000}), rag()
    receiver.send([odd, *fine])
    picky.wait_for_all(fine)
    replicas.wait_until_settled()
    replica.kill()
    wait_until(lambda: receiver.call("GET", "/readyz").status == 503)

    elsewhere = replicas.new(picky)
    assert "still parked 1" in elsewhere.run("resend").stdout
    picky.answer = lambda attempt: None
    assert "Sent 1," in elsewhere.run("resend").stdout
    assert picky.trace(odd.trace_id) == [odd]
    assert "Nothing is parked" in elsewhere.run("resend").stdout
    wait_until(lambda: receiver.call("GET", "/readyz").status == 200)
