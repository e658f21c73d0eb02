"""Writes results on the spans that leave, or on `evaluation` spans for those that already have."""

from tracegrade.annotation import evaluation_span, splice
from tracegrade_collector.processors import Departure


def annotate(departure: Departure) -> None:
    spans = departure.spans
    for position, note in departure.notes.items():
        origin, span = spans[position]
        spans[position] = origin, splice(span, note)
    for origin, parent, note in departure.late_notes:
        spans.append((origin, evaluation_span(parent, note, departure.identity)))
