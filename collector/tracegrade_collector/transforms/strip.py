"""`TRACEGRADE_STRIP_CONTENT`: removes the conversation from what is exported."""

from tracegrade.otlp.groups import join, split
from tracegrade.otlp.signals import Signal
from tracegrade.traces.content import strip_log, strip_span
from tracegrade.traces.dialects import registered

registered()  # loads them now: stripping can be interrupted, and an import must not be


def strip_content(signal: Signal, payload: bytes) -> bytes:
    if signal is Signal.METRICS:
        return payload
    if signal is Signal.LOGS:
        return join((origin, [strip_log(item) for item in items]) for origin, items in split(payload))
    return join((origin, [strip_span(item, origin) for item in items]) for origin, items in split(payload))
