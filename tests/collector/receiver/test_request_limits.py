"""The limit on a request, 64 MiB after decompression, from both sides."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from isal import igzip

from tests.support import spans as build
from tests.support.servers import wait_until
from tracegrade.otlp import json_codec
from tracegrade.otlp.wire import field

pytestmark = pytest.mark.slow

MIB = 2**20
LIMIT = 64 * MIB
WAYS = ["http", "http gzip", "json", "json gzip", "grpc", "grpc gzip"]
_STATUSES = {"RESOURCE_EXHAUSTED": 413, "INVALID_ARGUMENT": 400, "UNAVAILABLE": 503}


def offer(collector, way, body):
    """The status, as HTTP has it."""
    if way.startswith("grpc"):
        try:
            collector.export(body, compression=grpc.Compression.Gzip if "gzip" in way else None)
        except grpc.RpcError as error:
            return _STATUSES.get(error.code().name, error.code())
        return 200
    options = {"content_type": "application/json"} if way.startswith("json") else {}
    if "gzip" in way:
        body, options = igzip.compress(body, 1), options | {"Content_Encoding": "gzip"}
    return collector.post(body, **options).status


def padded(way, size):
    """A span, and a request of exactly `size` bytes that holds it."""
    span, padding = build.span("large"), size - 1000

    def encoded(padding):
        del span.attributes[:]
        span.attributes.extend(build.pairs({"text": "x" * padding}))
        request = build.request([span])
        return json.dumps(json_codec.to_document(request)).encode() if "json" in way else request.SerializeToString()

    return span, encoded(padding + size - len(encoded(padding)))


def still_serves(collector, backend):
    collector.send([span := build.span("after")])
    return backend.wait_for(span)


@pytest.mark.parametrize("way", WAYS)
def test_a_request_at_the_limit_is_forwarded_and_one_byte_more_is_refused(capped, backend, way):
    limited = capped(backend)
    assert offer(limited.collector, way, padded(way, LIMIT + 1)[1]) == 413
    assert limited.peak_mib < 3 * 64
    span, body = padded(way, LIMIT)
    assert (len(body), offer(limited.collector, way, body)) == (LIMIT, 200)
    assert backend.wait_for(span) == span
    assert limited.peak_mib < 12 * 64


@pytest.mark.parametrize("way", ["http gzip", "json gzip", "grpc gzip"])
def test_a_small_body_that_inflates_far_past_the_limit_is_refused_at_the_limit(capped, backend, way):
    limited = capped(backend)
    assert offer(limited.collector, way, b" " * (8 * LIMIT)) == 413
    assert limited.peak_mib < 3 * 64
    assert limited.cpu_seconds < 2
    assert still_serves(limited.collector, backend)


@pytest.mark.parametrize("way", ["http gzip", "grpc"])
def test_many_large_requests_at_once_are_taken_or_pushed_back_within_the_memory_setting(capped, backend, way):
    backend.stop()
    limited, (_, body) = capped(backend), padded(way, 60 * MIB)
    with ThreadPoolExecutor(24) as senders:
        statuses = set(senders.map(lambda _: offer(limited.collector, way, body), range(24)))
    assert statuses <= {200, 503}
    assert limited.collector.call("GET", "/healthz").status == 200
    assert limited.peak_mib < 1024


def in_request(spans):
    return field(1, field(2, spans))


def in_json(spans):
    return b'{"resourceSpans":[{"scopeSpans":[{"spans":[%s]}]}]}' % spans


_IDS, _JSON_IDS = field(1, b"t" * 16) + field(2, b"s" * 8), b'"traceId":"%s","spanId":"%s"' % (b"a" * 32, b"b" * 16)
_DENSE = LIMIT - 1000
_HALF = _DENSE // 2
# Within the limit, with as many parts or levels as fit.
_CROWDED = {
    "empty spans": ("http gzip", lambda: in_request(field(2, b"") * _HALF)),
    "empty attributes": ("grpc gzip", lambda: in_request(field(2, _IDS + field(9, b"") * _HALF))),
    "empty JSON spans": ("json gzip", lambda: in_json(b"{}," * (_DENSE // 3) + b"{}")),
    "nested JSON": ("json gzip", lambda: in_json(b'{%s,"x":%s}' % (_JSON_IDS, b"[" * _HALF + b"]" * _HALF))),
    "a long JSON number": ("json gzip", lambda: in_json(b'{%s,"endTimeUnixNano":"%s"}' % (_JSON_IDS, b"9" * _DENSE))),
}


@pytest.mark.parametrize("name", _CROWDED)
def test_a_crowded_request_within_the_limit_gets_a_final_answer(capped, backend, name):
    backend.stop()
    limited, (way, body) = capped(backend), _CROWDED[name]
    assert offer(limited.collector, way, body()) in (200, 400, 413)
    assert limited.peak_mib < 1024
    assert limited.cpu_seconds < 10
    assert limited.collector.call("GET", "/healthz").status == 200


def test_a_request_full_of_ordinary_small_spans_is_forwarded(capped, backend):
    limited, template = capped(backend), build.span("GET /", None, {"url.path": "/" * 150}, trace_id=b"?" * 16)
    raw = field(2, template.SerializeToString())
    count = _DENSE // len(raw)
    body = in_request(b"".join(raw.replace(b"?" * 16, (number + 1).to_bytes(16)) for number in range(count)))
    assert offer(limited.collector, "grpc", body) == 200
    wait_until(lambda: len(backend.spans) == count, 60)
    assert limited.peak_mib < 1024
    assert max(attempt.request.ByteSize() for attempt in backend.accepted) <= 4 * MIB
