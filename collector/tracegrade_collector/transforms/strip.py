"""`TRACEGRADE_STRIP_CONTENT`: removes the conversation from what is exported."""

from tracegrade.otlp.groups import join, split
from tracegrade.otlp.signals import Signal
from tracegrade.traces.content import strip_log, strip_span


def strip_content(signal: Signal, payload: bytes) -> bytes:
    if signal is Signal.METRICS:
        return payload
    strip = strip_span if signal is Signal.TRACES else strip_log
    return join((origin, [strip(item) for item in items]) for origin, items in split(payload))
