"""The resource and the scope that spans were sent under. Many spans share one, so each is decoded once."""

from functools import lru_cache
from typing import Any

from tracegrade.traces.values import decode_pairs, readable
from tracegrade.traces.views_pb2 import ResourceView, ScopeView


@lru_cache(maxsize=256)
def resource_attributes(envelope: bytes) -> dict[str, Any]:
    return next((decode_pairs(view.resource.attributes) for view in readable(ResourceView, [envelope])), {})


@lru_cache(maxsize=256)
def scope_name(envelope: bytes) -> str:
    return next((view.scope.name.decode(errors="replace") for view in readable(ScopeView, [envelope])), "")
