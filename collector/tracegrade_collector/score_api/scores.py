"""Assessments as the journal has them, and as a product is given them."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from hashlib import blake2s

import msgspec

from tracegrade import keys
from tracegrade.assessments import Feedback, as_number
from tracegrade.otlp.groups import Origin
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade.text import as_text
from tracegrade.traces.content import strip_span
from tracegrade.traces.reading.recorded import EVENT_MARK, feedback_of
from tracegrade.traces.span import Span
from tracegrade.traces.values import resource_attributes
from tracegrade_collector.processors import Departure

_NO_ORIGIN = Origin(b"", b"")
_EPOCH = datetime.fromtimestamp(0, UTC)
_OWN_ENVIRONMENT = "langfuse.environment"
_ENVIRONMENTS = _OWN_ENVIRONMENT, "deployment.environment.name", "deployment.environment"
_PROVENANCE = keys.SOURCE, keys.SOURCE_ID, keys.SCORER, keys.SCORER_VERSION, keys.SAMPLE_RATE, keys.SELECTED_BY


class Note(msgspec.Struct, array_like=True, gc=False):
    """What one departure says about one span: a record of the journal. Add fields only at the end."""

    trace_id: bytes
    span_id: bytes  # empty if the trace is unknown
    is_root: bool
    addition: bytes  # the encoded events and attributes
    environment: str | None


@dataclass(frozen=True, slots=True)
class Score:
    """One assessment. `feedback` has a value or an error, and the ids of its trace and its span."""

    id: str
    feedback: Feedback
    is_root: bool  # it is about the whole trace
    time: str  # the same at every attempt, in RFC 3339
    metadata: dict[str, str]
    environment: str | None

    @property
    def number(self) -> float | None:
        return as_number(self.feedback.value)

    @property
    def label(self) -> str | None:
        """Of any value but a number."""
        value = self.feedback.value
        if isinstance(value, bool):
            return "true" if value else "false"
        return None if isinstance(value, int | float) else as_text(value)


def notes_of(departure: Departure) -> Iterator[Note]:
    on_spans = [(*departure.spans[position], addition) for position, addition in departure.notes.items()]
    feedback = [each for each in departure.feedback if each not in departure.late_notes]
    for origin, span, addition in *on_spans, *departure.late_notes, *feedback, *departure.logged_feedback:
        if EVENT_MARK in addition:
            head = SpanHead.FromString(span)
            is_root = head.span_id in (departure.root_id, b"")
            yield Note(head.trace_id, head.span_id, is_root, addition, _environment(origin, span))


def scores_in(note: Note, *, strip: bool) -> Iterator[Score]:
    raw = SpanHead(trace_id=note.trace_id, span_id=note.span_id).SerializeToString() + note.addition
    span = Span(strip_span(raw) if strip else raw, _NO_ORIGIN)
    seen: Counter[tuple[object, ...]] = Counter()  # a scorer may give one span several results of one name
    for event in span.events:
        fields, feedback = event.attributes, feedback_of(span, span.span_id or None, event)
        # A person's new value replaces their old one, and never a scorer's or another person's.
        author = [keys.SCORER] if keys.SELECTED_BY in fields else [keys.SOURCE, keys.SOURCE_ID]
        key = note.trace_id, b"" if note.is_root else note.span_id, feedback.name, *map(fields.get, author)
        seen[key] += 1
        value = feedback.value
        if feedback.error or (value is not None and (not isinstance(value, float) or math.isfinite(value))):
            digest = blake2s(ascii((key, seen[key])).encode(), digest_size=16).hexdigest()
            time = _EPOCH + timedelta(microseconds=(event.timestamp or 0) // 1000)
            metadata = (feedback.metadata or {}) | {name: fields[name] for name in _PROVENANCE if name in fields}
            texts = {name: str(item) for name, item in metadata.items()}
            yield Score(digest, feedback, note.is_root, f"{time:%Y-%m-%dT%H:%M:%S.%fZ}", texts, note.environment)


def _environment(origin: Origin, span: bytes) -> str | None:
    own = Span(span, origin).get(_OWN_ENVIRONMENT) if _OWN_ENVIRONMENT.encode() in span else None
    named = own, *map(resource_attributes(origin.resource).get, _ENVIRONMENTS)
    return next((name for name in named if name and isinstance(name, str)), None)
