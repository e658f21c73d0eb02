"""`TRACEGRADE_STRIP_CONTENT`: removes the conversation from what is exported."""

from collections.abc import Mapping
from typing import Any

from tracegrade.otlp.groups import join, split
from tracegrade.otlp.signals import Signal
from tracegrade.traces.content import strip_log, strip_span
from tracegrade.traces.dialects import Dialect, register_dialect, registered

registered()  # loads them now: stripping can be interrupted, and an import must not be
_learned: list[Mapping[str, Any]] = []


def strip_content(signal: Signal, payload: bytes, dialects: Mapping[str, Mapping[str, Any]] | None = None) -> bytes:
    """`dialects` has the keys of those that only scorer files register, whose code never runs in this process."""
    for fields in dialects.values() if dialects else ():
        if fields not in _learned:
            _learn(fields)
    if signal is Signal.METRICS:
        return payload
    if signal is Signal.LOGS:
        return join((origin, [strip_log(item) for item in items]) for origin, items in split(payload))
    return join((origin, [strip_span(item, origin) for item in items]) for origin, items in split(payload))


def _learn(fields: Mapping[str, Any]) -> None:
    """Without its `matches` method, the copy claims every span that has a marker, which can only strip more."""
    keys = {name: value if isinstance(value, str) else tuple(value) for name, value in fields.items()}
    if keys["markers"] or keys["scopes"]:
        register_dialect(type("Copy", (Dialect,), keys | {"name": f"{keys['name']} of a scorer file"}))
    _learned.append(fields)
