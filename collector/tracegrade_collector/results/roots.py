"""The index of roots. Every GenAI trace is noted in it and few are ever looked up, so it is made for writing.

Entries are appended in runs, which a lookup searches as bytes. Now and then the runs are dealt into shards by trace
id, so that a lookup reads only a small part. An index of SQLite's own would rewrite a page for every trace.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from hashlib import blake2s

import msgspec
from google.protobuf.message import DecodeError
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans

from tracegrade.traces.values import decode
from tracegrade_collector.results import SERVICE, Root
from tracegrade_collector.results.vocabulary import is_personal
from tracegrade_collector.workers.traits import names_a_person

SHARDS = 64
_ENTRY = struct.Struct("<16s8sQQ?8s")  # a `Root`, with its resource's digest last
_MAX_RESOURCE = 16 * 1024


class PackedRoots(msgspec.Struct, array_like=True):
    """A run of entries, and their resources by digest."""

    entries: bytes
    resources: dict[bytes, bytes]

    def __len__(self) -> int:
        return len(self.entries) // _ENTRY.size

    def find(self, trace_id: bytes) -> Iterator[Root]:
        start = -1
        while (start := self.entries.find(trace_id, start + 1)) >= 0:
            if start % _ENTRY.size == 0:
                _, span_id, began, ended, is_entry, digest = _ENTRY.unpack_from(self.entries, start)
                yield Root(trace_id, span_id, began, ended, self.resources[digest], is_entry)


def pack_roots(roots: Sequence[Root]) -> PackedRoots:
    kept = {resource: _kept_of(resource) for resource in {root.resource for root in roots}}
    pack = _ENTRY.pack
    entries = [pack(r.trace_id, r.span_id, r.start, r.end, r.is_entry, kept[r.resource][0]) for r in roots]
    return PackedRoots(b"".join(entries), dict(kept.values()))


def shard_of(trace_id: bytes) -> int:
    return trace_id[15] % SHARDS


def in_shards(runs: Iterable[PackedRoots]) -> dict[int, PackedRoots]:
    resources: dict[bytes, bytes] = {}
    shards: list[list[bytes]] = [[] for _ in range(SHARDS)]
    for run in runs:
        resources |= run.resources
        for (entry,) in struct.iter_unpack(f"{_ENTRY.size}s", run.entries):
            shards[entry[15] % SHARDS].append(entry)
    return {
        shard: PackedRoots(b"".join(entries), {digest: resources[digest] for digest in {e[-8:] for e in entries}})
        for shard, entries in enumerate(shards)
        if entries
    }


@lru_cache(maxsize=256)
def _kept_of(resource: bytes) -> tuple[bytes, bytes]:
    """A digest, and the resource without what names a person, as that of a browser or a desktop app may."""
    try:
        message = ResourceSpans.FromString(resource)
    except DecodeError:
        message = ResourceSpans()
    pairs = message.resource.attributes
    is_huge = len(resource) > _MAX_RESOURCE
    for index in reversed(range(len(pairs))):
        key, value = pairs[index].key, str(decode(pairs[index].value.SerializeToString()))
        if key != SERVICE and (is_huge or names_a_person(key) or is_personal(key, value)):
            del pairs[index]
    kept = message.SerializeToString()
    return blake2s(kept, digest_size=8).digest(), kept
