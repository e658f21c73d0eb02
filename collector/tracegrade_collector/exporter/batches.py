"""Cuts requests down to size."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

from tracegrade.otlp.groups import Origin, join, regroup, split
from tracegrade.otlp.views_pb2 import FlatRequest

Item = tuple[Origin, bytes]
# Receivers take 4 MiB by default. This leaves room for framing.
MAX_BATCH = 4 * 2**20 - 4096


def count_items(payload: bytes) -> int:
    return len(FlatRequest.FromString(payload).resources.scopes.items)


def pack(items: Iterable[Item]) -> bytes:
    """A request that holds these items in this order, so that a position in it names the same item."""
    groups = [(origin, [item for _, item in alike]) for origin, alike in groupby(items, itemgetter(0))]
    return b"".join(join(scopes) for _, scopes in groupby(groups, lambda group: group[0].resource))


def fitted(payload: bytes, limit: int = MAX_BATCH) -> list[bytes]:
    """Requests of at most `limit` bytes. An item that is larger than that travels alone."""
    if len(payload) <= limit:
        return [payload]
    batches, size = [], 0
    items: list[Item] = []
    for origin, group in split(payload):
        envelope = len(origin.resource) + len(origin.scope) + 12
        size += envelope
        for item in group:
            if items and size + len(item) + 6 > limit:
                batches.append(join(regroup(items)))
                items, size = [], envelope
            items.append((origin, item))
            size += len(item) + 6
    return [*batches, join(regroup(items))]
