"""Splits an export request into encoded items (spans, log records or metrics) and joins them again."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from tracegrade.otlp.views_pb2 import FlatRequest, Request
from tracegrade.otlp.wire import field, varint


class Origin(NamedTuple):
    """Who sent an item: an encoded `ResourceSpans` and `ScopeSpans` (or their twins), each without its list.

    They keep everything else, schema URLs and unknown fields included.
    """

    resource: bytes
    scope: bytes


Item = tuple[Origin, bytes]
Group = tuple[Origin, list[bytes]]
LazyGroup = tuple[Origin, Sequence[bytes]]
Packed = tuple[list[Group], list[Group]]  # the spans and the log records of one trace


def split(payload: bytes) -> list[Group]:
    """The items of a request by origin, in order. Raises `DecodeError` if the envelope is broken."""
    return [(origin, list(items[:])) for origin, items in split_lazily(payload)]


def split_lazily(payload: bytes) -> list[LazyGroup]:
    """For a reader of few items: each is copied out of the request whenever it is read. A slice is a list."""
    groups: list[LazyGroup] = []
    for resource in Request.FromString(payload).resources:
        scopes = []
        for scope in resource.scopes:
            items = scope.items
            scope.ClearField("items")  # which only detaches them
            scopes.append((scope.SerializeToString(), items))
        resource.ClearField("scopes")
        envelope = resource.SerializeToString()
        groups += [(Origin(envelope, scope), items) for scope, items in scopes if items]
    return groups


def items_of(groups: Iterable[LazyGroup]) -> list[Item]:
    return [(origin, item) for origin, items in groups for item in items[:]]


def with_ids(
    groups: Iterable[LazyGroup], ids: Sequence[bytes]
) -> Iterator[tuple[Origin, Sequence[bytes], Sequence[bytes]]]:
    """Each group, with its part of a list that has an id for each item of the request."""
    end = 0
    for origin, items in groups:
        start, end = end, end + len(items)
        yield origin, items, ids[start:end]


def join(groups: Iterable[Group]) -> bytes:
    """An export request that holds these items, with each resource written once."""
    resources: dict[bytes, list[bytes]] = {}
    for (resource, scope), items in groups:
        body = [scope] * (2 * len(items) + 1)
        body[1::2], body[2::2] = map(_item_head, map(len, items)), items
        resources.setdefault(resource, []).extend((_item_head(sum(map(len, body))), *body))
    parts = []
    for resource, scopes in resources.items():
        parts += [b"\x0a", varint(len(resource) + sum(map(len, scopes))), resource, *scopes]
    return b"".join(parts)


@lru_cache(maxsize=2**14)
def _item_head(size: int) -> bytes:
    """What goes before a scope in its resource, or an item in its scope: both are field 2."""
    return b"\x12" + varint(size)


def regroup(items: Iterable[Item]) -> list[Group]:
    """Gather single items by their origin."""
    groups: dict[Origin, list[bytes]] = {}
    for origin, item in items:
        groups.setdefault(origin, []).append(item)
    return list(groups.items())


def scope_named(name: str) -> bytes:
    """The `Origin.scope` of an instrumentation scope that has only a name."""
    return field(1, field(1, name.encode()))


def count_items(payload: bytes) -> int:
    return len(FlatRequest.FromString(payload).resources.scopes.items)


def pack(items: Iterable[Item]) -> bytes:
    """A request that holds these items in this order, so that a position in it names the same item."""
    groups = [(origin, [item for _, item in alike]) for origin, alike in groupby(items, itemgetter(0))]
    return b"".join(join(scopes) for _, scopes in groupby(groups, lambda group: group[0].resource))


def fitted(payload: bytes, limit: int) -> list[bytes]:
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
