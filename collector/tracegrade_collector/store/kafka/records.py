"""What is in a Kafka record.

Spans are written as the OpenTelemetry Collector's Kafka exporter writes them with `partition_traces_by_id`: an
export request for each trace, keyed by its id in hex. Ours also have one header, which spares the reader from
validating and redacting them again.
"""

import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from tracegrade.otlp.groups import Origin, join, regroup, split
from tracegrade.otlp.views_pb2 import LogHead
from tracegrade.traces import is_genai_log
from tracegrade.traces.logs import may_hold_genai_log
from tracegrade_collector.settings import Settings

HEADER = "tracegrade"
Headers = list[tuple[str, str | bytes | None]]
_ABANDONED_SECONDS = 600
# In place of a stream: spans that a replica found on the wrong partition, and wrote again.
RELAYED = "relayed"
# In place of a stream, and followed by a `Gap`: an empty record, which says that the trace in its key lacks a part.
GAP = "gap:"


class Label(NamedTuple):
    """What our header says about a record."""

    stream: str
    items: int
    redaction: str  # which one the record has been through


@lru_cache(maxsize=1024)
def headers_of(stream: str, items: int, redaction: str) -> Headers:
    return [(HEADER, f"{stream} {items} {redaction}".encode())]


@lru_cache(maxsize=1024)
def label_of(header: bytes | None) -> Label | None:
    try:
        stream, items, redaction = (header or b"").decode().split()
        return Label(stream, int(items), redaction)
    except ValueError:
        return None


def redaction_of(settings: Settings) -> str:
    rules = [*sorted(settings.redact), *settings.redact_patterns]
    return f"{zlib.crc32(repr(rules).encode()):08x}" if rules else "-"


def key_of(trace_id: bytes) -> bytes:
    return trace_id.hex().encode()


def trace_id_in(key: bytes | None) -> bytes | None:
    """Undoes `key_of`. None for any other key."""
    try:
        trace_id = bytes.fromhex((key or b"").decode())
    except ValueError:
        return None
    return trace_id if len(trace_id) == 16 else None


def partition_of(key: bytes, count: int) -> int:
    """The Collector's default partitioner, and librdkafka's `fnv1a`: FNV-1a as a signed number, without the sign."""
    digest = 0x811C9DC5
    for byte in key:
        digest = (digest ^ byte) * 0x01000193 & 0xFFFFFFFF
    return min(digest, 2**32 - digest) % count


def spans_by_trace(payload: bytes, trace_ids: Sequence[bytes]) -> Iterator[tuple[bytes, bytes, int]]:
    """The key, the export request and the number of spans of each trace."""
    traces: dict[bytes, list[tuple[Origin, list[bytes]]]] = {}
    ids = iter(trace_ids)
    for origin, spans in split(payload):
        here: dict[bytes, list[bytes]] = {}
        for span, trace_id in zip(spans, ids, strict=False):
            if trace_id in here:
                here[trace_id].append(span)
            else:
                here[trace_id] = group = [span]
                traces.setdefault(trace_id, []).append((origin, group))
    for trace_id, groups in traces.items():
        yield key_of(trace_id), join(groups), sum([len(spans) for _, spans in groups])


def genai_logs_by_trace(payload: bytes) -> Iterator[tuple[bytes, bytes, int]]:
    """The same for the log records that scorers read."""
    traces: dict[bytes, list[tuple[Origin, bytes]]] = {}
    for origin, group in split(payload) if may_hold_genai_log(payload) else ():
        for raw in filter(is_genai_log, group):
            if len(trace_id := LogHead.FromString(raw).trace_id) == 16 and any(trace_id):
                traces.setdefault(trace_id, []).append((origin, raw))
    for trace_id, items in traces.items():
        yield key_of(trace_id), join(regroup(items)), len(items)


def cut(value: bytes, limit: int) -> list[tuple[bytes, bytes]]:
    """A value of our own format and of any size, as keys and pieces for one partition."""
    name, starts = os.urandom(12).hex(), range(0, len(value), limit)
    return [(f"{name} {n} {len(starts)}".encode(), value[at : at + limit]) for n, at in enumerate(starts)]


@dataclass(slots=True)
class Whole:
    """The pieces of one value."""

    offset: int  # of its first piece
    stamp: float
    pieces: dict[bytes, bytes] = field(default_factory=dict)

    @property
    def value(self) -> bytes:
        return b"".join(self.pieces.values())


class Joiner:
    """Undoes `cut`. The pieces of one value are in order, with those of other writers between them."""

    def __init__(self) -> None:
        self._begun: dict[bytes, Whole] = {}

    @property
    def offsets(self) -> Iterable[int]:
        return (whole.offset for whole in self._begun.values())

    def add(self, key: bytes | None, piece: bytes | None, offset: int, stamp: float) -> Whole | None:
        if not key or not piece or len(parts := key.split()) != 3:
            return None
        if self._begun:  # a writer may have died half way
            self._begun = {name: each for name, each in self._begun.items() if each.stamp > stamp - _ABANDONED_SECONDS}
        whole = self._begun.setdefault(parts[0], Whole(offset, stamp))
        whole.pieces[key] = piece
        return self._begun.pop(parts[0]) if b"%d" % len(whole.pieces) == parts[2] else None
