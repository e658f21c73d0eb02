"""Backends that are down, slow, strict or picky."""

import ssl
import threading
from contextlib import closing

import grpc
import pytest
import trustme
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from tests.collector.scorer_files import SHAPE
from tests.support.backend import Answer, Backend, Link
from tests.support.servers import wait_until
from tests.support.spans import attributes, rag, request, span
from tracegrade.errors import TracegradeError
from tracegrade.otlp.signals import Signal
from tracegrade_collector.exporter.destination import destination_of
from tracegrade_collector.exporter.once import export_once
from tracegrade_collector.exporter.replies import fit_for_log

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


@both_protocols
def test_requests_that_failed_once_do_not_stay_in_memory(serve, backend):
    backend.answer = lambda attempt: Answer(503) if len(backend.attempts) % 2 else None
    collector, memory = serve(backend), []
    for _ in range(40):
        collector.send([one := large(3.5)])
        backend.wait_for(one)
        memory.append(collector.memory())
    assert max(memory) - memory[4] < 60 * 2**20  # of the 120 MiB since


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
    for _ in range(3):  # batches start small, and grow as replies show what the backend takes
        before = len(backend.attempts)
        spans = [*(large(0.9) for _ in range(6)), large(6, "huge"), *(large(0.9) for _ in range(6))]
        collector.export(request(spans))
        backend.wait_for_all(spans)
        attempts = backend.attempts[before:]
        over = [attempt.spans for attempt in attempts if attempt.request.ByteSize() > 4 * 2**20]
        assert [[one.name for one in batch] for batch in over] == [["huge"]]
    assert len(backend.attempts[0].spans) == 1 and len(attempts) <= 5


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


def use(monkeypatch, backend, **options):
    """Point this process at the backend. Keywords follow OTEL_EXPORTER_OTLP_."""
    for name, value in (backend.environment | {f"OTEL_EXPORTER_OTLP_{k}": v for k, v in options.items()}).items():
        monkeypatch.setenv(name, value)


def named(name, attempt):
    return any(one.name == name for one in attempt.spans)


def test_spans_that_get_a_500_or_a_reset_are_parked_alone_and_resend_goes_past_them(serve, backend):
    def answer(attempt):
        if named("resets", attempt):
            raise ConnectionResetError
        return Answer(500, "invalid byte sequence") if named("crashes", attempt) else None

    backend.answer = answer
    collector = serve(backend)
    good = [span("good") for _ in range(20)]
    collector.send([*good[:7], span("crashes"), *good[7:15], span("resets"), *good[15:]])
    collector.wait_until_settled()
    backend.wait_for_all(good)
    assert (len(backend.spans), collector.metric("parked_total")) == (20, 2)
    assert "HTTP 500: invalid byte sequence" in collector.log

    backend.answer = lambda attempt: Answer(500) if named("crashes", attempt) else None
    assert "Sent 1, still parked 1" in collector.run("resend").stdout

    backend.answer = lambda attempt: Answer(502)  # another status may be an outage, so nothing is deleted
    assert "Cannot export" in collector.run("resend", "--discard").stderr
    backend.answer = lambda attempt: None
    assert "Sent 1, still parked 0" in collector.run("resend").stdout


def test_a_restart_repeats_no_neighbour_of_a_span_that_is_stuck(serve, backend):
    backend.answer = lambda attempt: Answer(500) if named("crashes", attempt) else None
    collector = serve(backend, scorers="pii_detection")
    traces = [rag() for _ in range(12)]
    good = [each for trace in traces for each in trace]
    collector.send([*good, span("crashes", parent=traces[5][0])])
    backend.wait_for_all(good)
    wait_until(lambda: collector.metric("exported_total") == len(good))
    collector.send([later := span("later")])  # its commit also holds the progress of the others
    collector.kill()
    backend.answer = lambda attempt: None
    collector.start().wait_until_settled()
    assert {ids for ids, copies in backend.copies().items() if copies > 1} <= {(later.trace_id, later.span_id)}
    assert not any(backend.evaluations(trace[0]) for trace in traces)


def test_a_rate_limit_with_no_hint_is_waited_out_and_one_on_size_is_not(monkeypatch):
    def answer(attempt):
        if len(backend.attempts) <= 3:
            return Answer(429, "RATE_LIMITED: ingestion rate limit (15000000 bytes) exceeded while adding 900 bytes")
        return Answer(413, "grpc: received message larger than max") if named("huge", attempt) else None

    with closing(Backend("grpc")) as backend:
        use(monkeypatch, backend)
        backend.answer = answer
        spans = [span("small") for _ in range(100)]
        assert export_once([request(spans).SerializeToString()]) == 100
        assert len(backend.attempts) == 4
        with pytest.raises(TracegradeError, match=r"took 1 spans and refused 1: .* larger than max"):
            export_once([request([span("huge"), span("small")]).SerializeToString()])


@both_protocols
def test_a_connection_that_has_gone_silent_is_replaced(monkeypatch, backend):
    with closing(Link(backend.port)) as link:
        use(monkeypatch, backend, ENDPOINT=f"http://127.0.0.1:{link.port}", TIMEOUT="700")
        backend.answer = lambda attempt: link.silence() if len(backend.attempts) == 1 else None
        assert export_once([request([span("one")]).SerializeToString()]) == 1
        assert link.connections > 1


def test_logs_are_let_go_for_a_401_only_once_the_key_is_known_to_work_for_spans(serve, backend):
    backend.answer = lambda attempt: Answer(401)
    collector = serve(backend)
    collector.send(rag())
    collector.post(LOGS, "/v1/logs")
    wait_until(lambda: collector.metric("export_failures_total", signal="logs") >= 2)
    assert collector.metric("discarded_total") == 0
    backend.answer = lambda attempt: None if attempt.signal == "traces" else Answer(401)
    collector.wait_until_settled()
    assert collector.metric("discarded_total", signal="logs") == 1 and "does not take logs" in collector.log


@both_protocols
@pytest.mark.parametrize("answer", [Answer(400), Answer(rejected=1)])
def test_content_that_a_backend_quotes_stays_out_of_the_log_and_of_errors(monkeypatch, caplog, backend, answer):
    use(monkeypatch, backend)
    answer.message = "cannot store attribute: I have ZEBRAPLANT"
    backend.answer = lambda attempt: answer
    with pytest.raises(TracegradeError) as error:
        export_once([request([span("one", None, {"input.value": "I have ZEBRAPLANT"})]).SerializeToString()])
    said = f"{caplog.text} {error.value}"
    assert "cannot store attribute" in said and "ZEBRAPLANT" not in said


@pytest.mark.parametrize(
    ("reply", "logged"),
    [
        ("cannot store input.value='it\\'s my private key' in column", "cannot store input.value=… in column"),
        ('invalid value "the account is', "invalid value …"),
        ("bad row: account is blocked", "bad row: …"),
        ("bad row (4111111111111111, ann@example.com, 診断, \\u8a3a, WkVCUkE=)", "bad row …"),
        ('{"error": {"message": "quota exceeded for Zebraplant"}}', "quota exceeded for …"),
        ("invalid byte sequence for encoding UTF8: 0x00", "invalid byte sequence for encoding UTF8: 0x00"),
        ("wrong key: open", "wrong key: …"),
    ],
)
def test_of_a_backends_words_only_the_cause_is_logged(monkeypatch, reply, logged):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "key=open")
    assert fit_for_log(reply, destination_of(Signal.TRACES), b"my account is blocked").rstrip("=)") == logged


def test_the_terminal_view_survives_an_encoding_that_lacks_the_text(serve):
    collector = serve(code=SHAPE, environment={"PYTHONIOENCODING": "ascii"})
    collector.send(rag(), service="läden")
    collector.send(
        [span("café", None, {"openinference.span.kind": "CHAIN", "input.value": "診断", "output.value": "…"})]
    )
    collector.wait_until_settled()
    assert "caf\\xe9" in collector.log and collector.metric("parked_total") == 0
