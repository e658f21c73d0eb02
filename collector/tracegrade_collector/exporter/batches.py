"""Cuts requests down to size."""

from tracegrade.otlp.groups import Origin, join, regroup, split
from tracegrade.otlp.views_pb2 import FlatRequest

# Receivers take 4 MiB by default. This leaves room for framing.
MAX_BATCH = 4 * 2**20 - 4096


def count_items(payload: bytes) -> int:
    return len(FlatRequest.FromString(payload).resources.scopes.items)


def halves(payload: bytes) -> list[bytes]:
    """Two requests with half of the items each, or none if there is only one item."""
    items = [(origin, item) for origin, group in split(payload) for item in group]
    middle = len(items) // 2
    return [join(regroup(items[:middle])), join(regroup(items[middle:]))] if middle else []


def fitted(payload: bytes, limit: int = MAX_BATCH) -> list[bytes]:
    """Requests of at most `limit` bytes. An item that is larger than that travels alone."""
    if len(payload) <= limit:
        return [payload]
    batches, size = [], 0
    items: list[tuple[Origin, bytes]] = []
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
