"""One piece of feedback as the journal gave it, and the spans on which it leaves."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2s

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tracegrade import keys
from tracegrade.assessments import Feedback
from tracegrade.errors import ConfigError
from tracegrade.feedback import MAX_NAME, MAX_VALUE, check_feedback, event_attributes
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade.otlp.wire import attribute, field, fixed64
from tracegrade.traces import Trace
from tracegrade_collector.logged_feedback import FROM_LOG
from tracegrade_collector.results import Root
from tracegrade_collector.table.trace import Item

_BYTES = 1500  # in memory, beyond its text


@dataclass(eq=False)
class Received:
    """Feedback that has yet to be settled in the journal."""

    item: Item  # the span that brought it
    trace_id: bytes
    partition: int
    target: bytes  # the id of the span that it is about; empty for the whole trace
    given: float  # by its sender's clock
    feedback: Feedback
    root: Root | None = None  # of its trace, once it has a place
    is_entered: bool = False  # in the ledger
    counts: bool = False  # it says something new, and has yet to be counted
    replaces: str | None = None  # the value that the same person gave before

    @classmethod
    def read(cls, item: Item, partition: int) -> "Received":
        """Raises ConfigError. What is too long is cut, since its sender has been told that it was taken."""
        found = Trace([(item.origin, [item.raw])]).info.assessments
        if len(found) != 1 or not isinstance(feedback := found[0], Feedback):
            raise ConfigError(f"it needs one `{keys.NAME}`.")
        feedback.name, feedback.source.source_id = feedback.name[:MAX_NAME], feedback.source.source_id[:MAX_NAME]
        if isinstance(value := feedback.value, str):  # the conventions' label is always text
            feedback.value = value == "true" if value in ("true", "false") else value[:MAX_VALUE]
        check_feedback(feedback)
        head = SpanHead.FromString(item.raw)
        target = b"" if item.is_root else item.parent_id
        return cls(item, head.trace_id, partition, target, head.start_time_unix_nano / 1e9, feedback)

    @property
    def is_human(self) -> bool:
        return self.feedback.source.source_type == "HUMAN"

    @property
    def is_logged(self) -> bool:
        """It came as a log record, which has been forwarded."""
        return FROM_LOG in self.item.raw

    @property
    def weight(self) -> int:
        return _BYTES + 2 * len(self.item.raw) + len(self.item.origin.resource)

    @property
    def who(self) -> bytes:
        """With the trace and the name, this tells a changed mind from another opinion."""
        return _digest(self.target, self.feedback.source.source_id)

    @cached_property
    def digest(self) -> bytes:
        """Of what it says. A log record's number is never an integer, so the event's form is used."""
        said = event_attributes(self.feedback)
        return _digest(said.get(keys.LABEL), said.get(keys.VALUE), said.get(keys.EXPLANATION))

    @property
    def identity(self) -> Sequence[str]:
        """Of its `evaluation` span: the same on a replay, and never that of a scorer's."""
        return [_digest(self.feedback.name, self.feedback.source, self.digest, self.given).hex()]

    def event(self, time_ns: int) -> bytes:
        pairs = [attribute(3, key, value) for key, value in event_attributes(self.feedback).items()]
        return field(11, b"".join([b"\x09", fixed64(time_ns), field(2, keys.EVENT.encode()), *pairs]))

    def note(self, time_ns: int) -> bytes:
        """All that it adds to an `evaluation` span."""
        return self.event(time_ns) + attribute(9, keys.EVAL_PREFIX + self.feedback.name, self.feedback.value)


def with_feedback(span: bytes, received: Sequence[Received]) -> bytes:
    """Of several values with one name, the attribute has the last. It is left out if the span has it already."""
    parsed = Span.FromString(span)
    taken = {pair.key for pair in parsed.attributes}
    in_order = sorted(received, key=lambda each: each.given)
    values = {keys.EVAL_PREFIX + each.feedback.name: each.feedback.value for each in in_order}
    events = [each.event(parsed.end_time_unix_nano) for each in in_order]
    return b"".join([span, *events, *(attribute(9, key, value) for key, value in values.items() if key not in taken)])


def stand_in(trace_id: bytes, span_id: bytes, start: int, end: int) -> bytes:
    """As much of a span that has left as an `evaluation` span needs of its parent. With no id, that gets no parent."""
    head = SpanHead(trace_id=trace_id, span_id=span_id, start_time_unix_nano=start, end_time_unix_nano=end)
    return head.SerializeToString()


def no_parent(trace_id: bytes, given: float) -> bytes:
    """A sender's clock may be far ahead, where no search would look."""
    end = max(int(min(given, time.time()) * 1e9), 1000)
    return stand_in(trace_id, b"", end - 1000, end)


def _digest(*parts: object) -> bytes:
    return blake2s(ascii(parts).encode(), digest_size=8).digest()
