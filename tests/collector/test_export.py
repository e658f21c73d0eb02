"""Backends that are down, slow, strict or picky."""

import ssl
import threading

import grpc
import pytest
import trustme
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from tests.collector.scorer_files import SHAPE
from tests.support.backend import Answer, Backend
from tests.support.servers import wait_until
from tests.support.spans import attributes, rag, request, span

both_protocols = pytest.mark.parametrize("backend", ["http", "grpc"], indirect=True)
LOGS = ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": [{"body": {"string_value": "hi"}}]}]}])
METRICS = ExportMetricsServiceRequest(
    resource_metrics=[{"scope_metrics": [{"metrics": [{"name": "up", "gauge": {"data_points": [{"as_int": 1}]}}]}]}]
)


def large(megabytes, name="large"):
    return span(name, None, {"blob": "x" * int(megabytes * 2**20)})


@both_protocols
@pytest.mark.parametrize("status", [401, 404, 500, 503])
def test_spans_wait_while_the_backend_refuses_us_and_the_log_names_the_cause(serve, backend, status):
    backend.answer = lambda attempt: Answer(status, f"not today, {attempt.headers['authorization']}")
    collector = serve(backend, environment={"OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20s3cr3t+k=y"})
    collector.send(trace := rag())
    wait_until(lambda: len(backend.attempts) >= 2)
    backend.answer = lambda attempt: None
    collector.wait_until_settled()
    assert backend.spans == trace and backend.attempts[0].headers["authorization"] == "Bearer s3cr3t+k=y"
    assert "not today" in collector.log and "s3cr3t" not in collector.log
    assert collector.metric("parked_total") == 0


@both_protocols
def test_the_backend_says_how_long_to_wait(serve, backend):
    backend.answer = lambda attempt: Answer(429, retry_after=1) if len(backend.attempts) == 1 else None
    serve(backend).send(trace := rag())
    backend.wait_for_all(trace)
    assert backend.attempts[1].at - backend.attempts[0].at >= 0.99


def test_with_the_backend_down_memory_stays_flat_and_the_cap_pushes_senders_back(serve, backend):
    collector = serve(backend, journal_mb=250)
    backend.stop()
    before, accepted = collector.memory(), []
    for _ in range(300):
        reply = collector.post(request([one := large(1)]))
        if reply.status != 200:
            break
        accepted.append(one.span_id)
    assert (reply.status, reply.headers["Retry-After"], len(accepted)) == (503, "1", 249)
    assert b"TRACEGRADE_JOURNAL_MB" in reply.body and collector.memory() - before < 120 * 2**20
    with pytest.raises(grpc.RpcError) as refused:
        collector.export(request([large(1)]))
    assert refused.value.code() == grpc.StatusCode.UNAVAILABLE
    assert (collector.call("GET", "/readyz").status, collector.call("GET", "/healthz").status) == (503, 200)

    backend.start()
    collector.wait_until_settled()
    assert sorted(got.span_id for got in backend.spans) == sorted(accepted)
    assert collector.call("GET", "/readyz").status == 200


def test_a_backlog_is_scored_once_the_backend_is_back(serve, backend):
    collector = serve(backend, code=SHAPE, settle_seconds=0.1, hold_seconds=3)
    backend.stop()
    traces = [rag(padding=400_000) for _ in range(150)]
    for root, *children in traces:
        collector.send(children)
        collector.send([root])
    wait_until(lambda: collector.metric("journal_lag_seconds") > 3)
    backend.start()
    collector.wait_until_settled()
    results = [[attributes(got).get("eval.shape") for got in backend.trace(trace[0].trace_id)] for trace in traces]
    assert all([shape[:9] for shape in found if shape] == ["answer:3:"] for found in results)
    assert backend.repeats() == 0


@both_protocols
def test_a_backend_that_never_answers_does_not_hold_up_senders(serve, backend):
    released = threading.Event()
    backend.answer = lambda attempt: None if released.is_set() else released.wait(60) and Answer(503)
    collector = serve(backend, environment={"OTEL_EXPORTER_OTLP_TIMEOUT": "500"})
    spans = [span("small") for _ in range(20)]
    for one in spans:
        collector.send([one])
    collector.wait_for_log("Cannot export")
    released.set()
    backend.wait_for_all(spans)


@both_protocols
def test_a_span_refused_for_good_is_parked_alone_and_resend_delivers_it(serve, backend):
    backend.answer = lambda attempt: (
        Answer(400, "bad name") if any(one.name == "bad" for one in attempt.spans) else None
    )
    collector = serve(backend)
    good, bad = [span("good") for _ in range(20)], span("bad")
    collector.send([*good[:7], bad, *good[7:]])
    collector.wait_until_settled()
    assert backend.spans == good and collector.metric("parked_total") == 1 and "bad name" in collector.log

    again = collector.run("resend")
    assert again.returncode == 2 and "still parked 1" in again.stdout and "bad name" in again.stderr
    backend.answer = lambda attempt: None
    assert "Sent 1, still parked 0" in collector.run("resend").stdout
    assert backend.spans == [*good, bad]
    assert "Nothing is parked" in collector.run("resend").stdout


def test_at_the_parking_cap_senders_are_pushed_back_until_it_is_emptied(serve, backend):
    backend.answer = lambda attempt: Answer(413)
    collector = serve(backend, parked_mb=1)
    collector.send([large(1)])
    collector.wait_until_settled()
    reply = collector.post(request([span("next")]))
    assert reply.status == 503 and b"tracegrade resend" in reply.body
    assert "deleted 1" in collector.run("resend", "--discard").stdout
    wait_until(lambda: collector.call("GET", "/readyz").status == 200)


@both_protocols
def test_batches_stay_under_4_mib_and_a_larger_span_travels_alone(serve, backend):
    collector = serve(backend)
    spans = [*(large(0.9) for _ in range(6)), large(6, "huge"), *(large(0.9) for _ in range(6))]
    collector.export(request(spans))
    backend.wait_for_all(spans)
    over = [attempt.spans for attempt in backend.attempts if attempt.request.ByteSize() > 4 * 2**20]
    assert [[one.name for one in batch] for batch in over] == [["huge"]]
    opening, *rest = [len(attempt.spans) for attempt in backend.attempts]
    assert opening == 1 and len(rest) <= 5  # the first request measures the backend


@both_protocols
def test_a_partial_success_is_counted_and_not_repeated(serve, backend):
    backend.answer = lambda attempt: Answer(message="too old", rejected=2)
    collector = serve(backend)
    collector.send(rag())
    collector.wait_until_settled()
    assert (len(backend.attempts), collector.metric("discarded_total", reason="rejected_by_backend")) == (1, 2)
    assert "too old" in collector.log


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf", "http/json"])
def test_every_signal_is_forwarded_as_it_came(serve, protocol):
    backend = Backend(protocol.partition("/")[0])
    environment = {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"}
    collector = serve(backend, environment=environment)
    sent = {"traces": request(rag()), "logs": LOGS, "metrics": METRICS}
    for signal, message in sent.items():
        assert collector.post(message, f"/v1/{signal}").status == 200
    collector.wait_until_settled()
    backend.stop()
    assert {attempt.signal: attempt.request for attempt in backend.attempts} == sent
    assert all("tracegrade" in attempt.headers["user-agent"] for attempt in backend.attempts)


@both_protocols
def test_logs_that_the_backend_does_not_take_are_counted_logged_once_and_let_go(serve, backend):
    backend.answer = lambda attempt: None if attempt.signal == "traces" else Answer(404)
    collector = serve(backend)
    for _ in range(3):
        collector.post(LOGS, "/v1/logs")
        collector.wait_until_settled()
    assert collector.metric("discarded_total", signal="logs") == 3
    assert collector.log.count("does not take logs") == 1


def test_a_log_backend_that_is_down_does_not_hold_up_spans(serve, backend):
    for_logs = Backend()
    for_logs.stop()
    collector = serve(
        backend, journal_mb=100, environment={"OTEL_EXPORTER_OTLP_LOGS_ENDPOINT": f"{for_logs.url}/in/logs"}
    )
    record = {"body": {"string_value": "x" * 10**6}}
    logs = ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": [record]}]}])
    statuses = [collector.post(logs, "/v1/logs").status for _ in range(30)]
    assert statuses == [200] * 26 + [503] * 4
    collector.send(trace := rag())
    backend.wait_for_all(trace)

    for_logs.start()
    collector.wait_until_settled()
    for_logs.stop()
    assert [len(got.body.string_value) for got in for_logs.logs] == [10**6] * 26
    assert {attempt.path for attempt in for_logs.attempts} == {"/in/logs"}


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_export_over_mutual_tls(serve, tmp_path, protocol):
    authority = trustme.CA()
    server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("collector.test")
    if protocol == "grpc":
        pair = server.private_key_pem.bytes(), server.cert_chain_pems[0].bytes()
        tls = grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True)
    else:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.verify_mode = ssl.CERT_REQUIRED
        server.configure_cert(tls)
        authority.configure_trust(tls)
    files = {
        "CERTIFICATE": authority.cert_pem,
        "CLIENT_CERTIFICATE": client.cert_chain_pems[0],
        "CLIENT_KEY": client.private_key_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
    backend = Backend(protocol, tls)
    serve(backend, environment={f"OTEL_EXPORTER_OTLP_{name}": str(tmp_path / name) for name in files}).send(
        trace := rag()
    )
    backend.wait_for_all(trace)
    backend.stop()


def test_refused_metrics_are_let_go_and_never_block_spans(serve, backend):
    backend.answer = lambda attempt: Answer(400, "metrics are off") if attempt.signal == "metrics" else None
    collector = serve(backend, parked_mb=0.00001)
    collector.post(METRICS, "/v1/metrics")
    collector.wait_until_settled()
    collector.send(trace := rag())
    backend.wait_for_all(trace)
    assert collector.metric("discarded_total", reason="refused") == 1 and "metrics are off" in collector.log
