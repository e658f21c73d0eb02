"""Encodes traces as requests once, then stamps fresh ids on them for each send."""

import itertools
import json
import os
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from isal import igzip
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.shapes import MARK, SHAPES, Shape
from tracegrade.otlp import json_codec
from tracegrade.otlp.wire import attribute, field, fixed64

_TEMPLATE_BYTES, _TEMPLATES = 6 * 2**20, 200
_RESOURCE = {"service.name": "shop", "service.version": "1.4.2", "telemetry.sdk.language": "python"}
_serials = itertools.count(int.from_bytes(os.urandom(5)))


class Request(NamedTuple):
    stamp: bytes  # how each of its ids starts
    body: bytes
    spans: int


@dataclass(frozen=True)
class Traffic:
    shape: str = "rag"
    batch: int = 512  # the most spans in a request; agent traces travel one to a request
    protocol: str = "grpc"  # or "http" (protobuf), or "json"
    gzip: bool = False

    def __str__(self) -> str:
        return f"{self.shape}-{self.batch}-{self.protocol}{'-gzip' if self.gzip else ''}"

    def requests(self, spans: int) -> Iterator[Request]:
        """At least this many spans, in whole traces."""
        templates = _templates(self.shape, self.batch, self.protocol == "json")
        stamped = self._stamped(itertools.cycle(templates), spans)
        if self.gzip and self.protocol != "grpc":  # ahead of the run; gRPC compresses for itself
            return iter([request._replace(body=igzip.compress(request.body)) for request in stamped])
        return stamped

    def _stamped(self, templates: Iterator[list[Request]], spans: int) -> Iterator[Request]:
        while spans > 0:
            stamp = next(_serials).to_bytes(len(MARK))
            for _, body, count in next(templates):
                if self.protocol != "json":
                    body = body.replace(MARK, stamp)
                if self.protocol == "json" or self.shape == "turn":
                    body = body.replace(MARK.hex().encode(), stamp.hex().encode())
                spans -= count
                yield Request(stamp, body, count)


@cache
def _templates(shape: str, batch: int, as_json: bool) -> list[list[Request]]:
    """Each is the requests that share a stamp. No two spans of one have the same id."""
    rng, templates, size = random.Random(shape), [], 0
    while size < _TEMPLATE_BYTES and len(templates) < _TEMPLATES:
        spans = _encoded(SHAPES[shape](rng), 0, rng)
        while shape != "agent" and len(spans) < batch:
            trace = _encoded(SHAPES[shape](rng), len(spans), rng)
            if len(spans) + len(trace) > batch:
                break
            spans += trace
        size += sum(map(len, spans))
        parts = [spans[start : start + batch] for start in range(0, len(spans), batch)]
        templates.append([Request(MARK, _request(part, as_json), len(part)) for part in parts])
    return templates


def _encoded(shape: Shape, first: int, rng: random.Random) -> list[bytes]:
    trace_id, start, spans = MARK + rng.randbytes(10), time.time_ns(), []
    for number, (name, attributes) in enumerate(shape):
        parent = field(4, MARK + first.to_bytes(2)) if number else b""
        ids = field(1, trace_id) + field(2, MARK + (first + number).to_bytes(2)) + parent
        times = b"\x39" + fixed64(start + number * 10**6) + b"\x41" + fixed64(start + 10**9 - number * 10**6)
        pairs = b"".join(attribute(9, key, value) for key, value in attributes.items())
        spans.append(ids + field(5, name.encode()) + b"\x30\x01" + times + pairs + field(15, b"\x18\x01"))
    return [*spans[1:], spans[0]]  # a root ends last


def _request(spans: list[bytes], as_json: bool) -> bytes:
    resource = field(1, b"".join(attribute(1, key, value) for key, value in _RESOURCE.items()))
    scope = field(1, field(1, b"benchmark")) + b"".join(field(2, span) for span in spans)
    body = field(1, resource + field(2, scope))
    if not as_json:
        return body
    document = json_codec.to_document(ExportTraceServiceRequest.FromString(body))
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()
