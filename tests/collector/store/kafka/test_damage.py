"""Records that cannot be decoded, and a backend that is down for one signal."""

from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from tests.collector.store.kafka.support import CHECKS, SESSION_CHECKS, flat, record, scores, trace_on
from tests.support.backend import Answer
from tests.support.logs import logs
from tests.support.servers import wait_until
from tests.support.spans import attributes, rag, request, span


def ours(stream, items=1):
    return [("tracegrade", f"{stream} {items} -".encode())]


def test_an_undecodable_record_in_any_topic_costs_only_itself(replicas, backend):
    options = {"code": CHECKS + SESSION_CHECKS, "settle_seconds": 1, "session_idle_seconds": 0.2}
    [first] = replicas.start(1, backend, **options)
    before, (root, retriever, llm), after = (trace_on(0) for _ in range(3))
    cut_short = request([retriever]).SerializeToString()[:-9]
    junk = record([retriever], value=cut_short, headers=ours("traces"))
    spans = [record(each, headers=ours("traces", len(each))) for each in (before, [root, llm], after)]
    replicas.broker.write(replicas.topic, [*spans[:2], junk, spans[2]])
    replicas.wait_until_settled()
    assert scores(backend, before, after) == [3, 3]
    assert attributes(backend.wait_for(root))["tracegrade.skipped.span_count"].startswith("damaged")
    assert first.metric("discarded_total", reason="undecodable_record") == 1
    assert first.stop() == 0

    for topic, headers in ("state", None), ("turns", ours("turns")):
        junk = {"key": b"name 0 1", "value": b"\xc1junk", "partition": 0, "headers": headers}
        replicas.broker.write(f"{replicas.topic}.tracegrade.{topic}", [junk])
    [second] = replicas.start(1, backend, **options)
    second.send(turn := trace_on(0, session="chat"))
    assert wait_until(lambda: scores(backend, turn, name="turn_count")) == [1]
    assert second.metric("damaged_total", store="kafka") >= 2 and backend.repeats() == 0


def test_logs_flow_while_spans_wait_for_their_backend(replicas, backend):
    backend.answer = lambda attempt: Answer(503) if attempt.signal == "traces" else None
    [replica] = replicas.start(1, backend, code=None)
    spans = [span("large", None, {"blob": "x" * 500_000}) for _ in range(80)]
    for start in range(0, 80, 10):
        replica.send(spans[start : start + 10])
    replica.send(small := flat(rag() for _ in range(3000)))  # more than a replica takes in ahead
    replica.post(logs(line := LogRecord(body={"string_value": "still here"})), "/v1/logs")
    wait_until(lambda: backend.logs == [line])
    assert replica.metric("kafka_lag_records") > 0

    backend.answer = lambda attempt: None
    backend.wait_for_all(spans + small)
