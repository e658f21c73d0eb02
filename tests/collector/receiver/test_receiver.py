"""The OTLP statuses, encodings and limits, and who may send."""

import gzip
import json
import socket
import ssl

import grpc
import pytest
import trustme
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tests.support.backend import Backend
from tests.support.collector import PROTOBUF, Collector
from tests.support.servers import listening
from tests.support.spans import attributes, rag, request, span
from tracegrade.otlp.groups import join, split
from tracegrade.otlp.json_codec import to_document

JSON = "application/json"


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    """One collector for the tests that need no settings of their own."""
    backend = Backend()
    collector = Collector(tmp_path_factory.mktemp("relay"), backend, max_request_mb=2).start()
    yield collector, backend
    collector.kill()
    backend.stop()
    assert "Traceback" not in collector.log


def as_json(*spans):
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode()


def json_span(**fields):
    made = span("json")
    return made, {"traceId": made.trace_id.hex().upper(), "spanId": made.span_id.hex(), "name": "json"} | fields


@pytest.mark.parametrize("content_type", [PROTOBUF, JSON, "Application/JSON; charset=utf-8"])
@pytest.mark.parametrize("compressed", [False, True])
def test_each_encoding_is_accepted_and_answered_in_kind(relay, content_type, compressed):
    collector, backend = relay
    message, is_json = request(trace := rag("Grüße 東京")), content_type != PROTOBUF
    body = json.dumps(to_document(message)).encode() if is_json else message.SerializeToString()
    # In two gzip members, as a streaming sender may write it.
    encoding = {"Content_Encoding": "gzip"} if compressed else {}
    body = gzip.compress(body[:100]) + gzip.compress(body[100:]) if compressed else body
    reply = collector.post(body, content_type=content_type, **encoding)
    assert (reply.status, reply.headers["Content-Type"], reply.body) == (
        200,
        *((JSON, b"{}") if is_json else (PROTOBUF, b"")),
    )
    assert [backend.wait_for(each) for each in trace] == trace


def test_grpc_takes_gzip(relay):
    collector, backend = relay
    reply = collector.export(request(trace := rag()), compression=grpc.Compression.Gzip)
    assert not reply.HasField("partial_success")
    backend.wait_for_all(trace)


def test_json_has_hex_ids_exact_integers_and_unknown_fields(relay):
    collector, backend = relay
    values = {
        "text": {"intValue": "41"},
        "number": {"intValue": 41},
        "big": {"intValue": 2**63 - 1},
        "negative": {"intValue": "-5"},
        "cut": {"stringValue": "smile \ud83d"},
        "whole": {"stringValue": "\\ud83d 😀"},
        "list": {"arrayValue": {"values": [{"doubleValue": 1}, {"boolValue": False}, {"bytesValue": "AQI="}]}},
    }
    link = span("linked")
    made, fields = json_span(
        kind=2,
        startTimeUnixNano=1_700_000_000_123_456_789,
        endTimeUnixNano="1700000000123456999",
        parentSpanId="",
        status=None,
        futureField={"x": 1},
        links=[{"traceId": link.trace_id.hex(), "spanId": link.span_id.hex()}],
        attributes=[{"key": key, "value": value} for key, value in values.items()],
    )
    assert collector.post(as_json(fields), "/api/public/otel/v1/traces", JSON).body == b"{}"
    got = backend.wait_for(made)
    assert (got.kind, got.start_time_unix_nano, got.end_time_unix_nano) == (2, 1700000000123456789, 1700000000123456999)
    assert (got.links[0].trace_id, got.links[0].span_id) == (link.trace_id, link.span_id)
    assert list(attributes(got).values()) == [
        41,
        41,
        2**63 - 1,
        -5,
        "smile \ufffd",
        "\\ud83d 😀",
        [1.0, False, b"\1\2"],
    ]


def test_one_bad_span_does_not_cost_its_neighbours(relay):
    collector, backend = relay
    bad = [
        span("a", trace_id=bytes(16)),
        span("b", trace_id=b"short"),
        span("c", span_id=b""),
        span("d", parent_span_id=b"x"),
    ]
    good = [span("first"), span("last")]
    [(origin, spans)] = split(request([good[0], *bad, good[1]]).SerializeToString())
    not_utf8 = span("é").SerializeToString().replace("é".encode(), b"\xff\xfe")
    body = join([(origin, [*spans, b"\xff\xff\xff", not_utf8])])
    for reply in ExportTraceServiceResponse.FromString(collector.post(body).body), collector.export(body):
        assert reply.partial_success.rejected_spans == 6 and "16 bytes" in reply.partial_success.error_message
    assert [backend.wait_for(each) for each in good] == good

    made, fields = json_span()
    reply = collector.post(
        as_json(json_span(traceId="not hex")[1], fields, json_span(kind=[])[1], 7), content_type=JSON
    )
    partly = json.loads(reply.body)["partialSuccess"]
    assert (reply.status, partly["rejectedSpans"]) == (200, "3") and "traceId" in partly["errorMessage"]
    backend.wait_for(made)


@pytest.mark.parametrize(
    ("body", "content_type", "headers", "status", "cause"),
    [
        (b"\xff\xff", PROTOBUF, {}, 400, "not an OTLP protobuf"),
        (b"{", JSON, {}, 400, "not OTLP/JSON"),
        (b"[]", JSON, {}, 400, "expected an object"),
        (b'{"resourceSpans": 3}', JSON, {}, 400, "resourceSpans"),
        (b"[" * 100_000, JSON, {}, 400, "not OTLP/JSON"),
        (b"plain", PROTOBUF, {"Content_Encoding": "gzip"}, 400, "encoding"),
        (gzip.compress(b"{}" * 999)[:-9], JSON, {"Content_Encoding": "gzip"}, 400, "encoding"),
        (b"{}", JSON, {"Content_Encoding": "br"}, 415, "gzip"),
        (b"{}", "text/plain", {}, 415, "Content-Type"),
        (bytes(3 * 2**20), PROTOBUF, {}, 413, "TRACEGRADE_MAX_REQUEST_MB"),
        (gzip.compress(b" " * 2**25), JSON, {"Content_Encoding": "gzip"}, 413, "TRACEGRADE_MAX_REQUEST_MB"),
        (b"{}", JSON, {"Origin": "https://page.example"}, 403, "TRACEGRADE_ALLOWED_ORIGINS"),
    ],
    ids=lambda value: value if isinstance(value, str | int) else "",
)
def test_a_bad_request_gets_its_status_and_its_cause_in_its_own_encoding(
    relay, body, content_type, headers, status, cause
):
    reply = relay[0].post(body, content_type=content_type, **headers)
    message = Status.FromString(reply.body).message if content_type == PROTOBUF else json.loads(reply.body)["message"]
    assert reply.status == status and cause in message


def test_wrong_methods_and_paths_and_empty_requests(relay):
    collector, _ = relay
    assert collector.call("GET", "/v1/traces").status == 405
    assert collector.post(b"", "/v2/traces").status == 404
    assert collector.post(b"").status == collector.post(b"{}", "/v1/logs", JSON).status == 200
    assert not collector.export(b"").HasField("partial_success")


@pytest.mark.parametrize(
    ("body", "options", "code"),
    [
        (b"\xff\xff", {}, grpc.StatusCode.INVALID_ARGUMENT),
        (bytes(3 * 2**20), {}, grpc.StatusCode.RESOURCE_EXHAUSTED),
        (bytes(3 * 2**20), {"compression": grpc.Compression.Gzip}, grpc.StatusCode.RESOURCE_EXHAUSTED),
    ],
    ids=["malformed", "too large", "inflates"],
)
def test_grpc_statuses(relay, body, options, code):
    with pytest.raises(grpc.RpcError) as refused:
        relay[0].export(body, **options)
    assert refused.value.code() == code


def test_localhost_means_both_loopbacks(serve):
    collector = serve(start=False)
    collector.start(grpc_address=f"localhost:{collector.grpc_port}", http_address=f"localhost:{collector.http_port}")
    assert listening(collector.grpc_port) and listening(collector.http_port)
    if has_ipv6():
        for port in collector.grpc_port, collector.http_port:
            socket.create_connection(("::1", port)).close()


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def test_a_token_guards_everything_but_the_probes(serve, backend):
    collector = serve(backend, auth_token="t0ken-value", log_format="json")
    for headers in {}, {"Authorization": "Bearer wrong"}, {"Authorization": "t0ken-value"}:
        assert (
            collector.post(request(rag()), **headers).status
            == collector.call("GET", "/metrics", None, headers).status
            == 401
        )
        with pytest.raises(grpc.RpcError) as refused:
            collector.export(request(rag()), metadata=[(key.lower(), value) for key, value in headers.items()])
        assert refused.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert collector.call("GET", "/healthz").status == collector.call("GET", "/readyz").status == 200

    assert collector.post(request(rag()), Authorization="Bearer t0ken-value").status == 200
    collector.export(request(rag()), metadata=[("authorization", "bearer t0ken-value")])
    collector.wait_until_settled()
    assert len(backend.spans) == 6 and "t0ken-value" not in collector.log
    assert {json.loads(line)["level"] for line in collector.log.splitlines()} == {"info", "warning"}


def test_an_allowed_origin_can_post_from_a_browser(serve, backend):
    collector = serve(backend, allowed_origins="https://app.example/, https://other.example")
    asked = {"Origin": "https://app.example", "Access-Control-Request-Headers": "content-type"}
    preflight = collector.call("OPTIONS", "/v1/traces", headers=asked)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "content-type")
    reply = collector.post(request(rag()), Origin="https://app.example")
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, "https://app.example")
    refused = collector.call("OPTIONS", "/v1/traces", headers={"Origin": "https://app.example.evil.test"})
    assert refused.status == 403 and "Access-Control-Allow-Origin" not in refused.headers


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_on_both_listeners(serve, backend, tmp_path, mutual):
    authority = trustme.CA()
    server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("app.test")
    files = {"tls_certificate": server.cert_chain_pems[0], "tls_key": server.private_key_pem}
    files |= {"tls_client_ca": authority.cert_pem} if mutual else {}
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
    collector = serve(backend, **{name: tmp_path / name for name in files})
    collector.tls = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    with pytest.raises(grpc.RpcError):
        collector.export(request(rag()))
    if mutual:
        assert (collector.post(request(rag())).status, collector.call("GET", "/readyz").status) == (401, 200)
        with pytest.raises(grpc.RpcError):
            collector.export(request(rag()), credentials=credentials)
        client.configure_cert(collector.tls)
        pems = authority.cert_pem, client.private_key_pem, client.cert_chain_pems[0]
        credentials = grpc.ssl_channel_credentials(*(pem.bytes() for pem in pems))
    collector.send(rag())
    collector.export(request(rag()), credentials=credentials)
    collector.wait_until_settled()
    assert len(backend.spans) == 6


def test_a_sender_that_asks_before_it_uploads_is_told_to_go_on(relay):
    with socket.create_connection(("127.0.0.1", relay[0].http_port), 10) as connection:
        headers = f"Host: x\r\nContent-Type: {JSON}\r\nContent-Length: 2\r\nExpect: 100-continue"
        connection.sendall(f"POST /v1/traces HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"{}")
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
