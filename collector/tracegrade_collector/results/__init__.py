"""Results over time. This module has the values that go in; `table.Results` is what comes out.

    rows, roots, labels ─▶ keeper ─▶ batches ─▶ feed ─▶ file ─▶ `access.read_results`
                                                  └───▶ alerts

The feed brings every replica's batches to each of them, in one order. So each file holds the results of the group.
"""

from collections.abc import Sequence
from enum import IntEnum

import msgspec

from tracegrade.otlp.groups import Origin
from tracegrade.otlp.views_pb2 import SpanHead

SERVICE = "service.name"
_PRIME = 0xC96C_5795_D787_0F75  # of 64 bits, with no pattern that ids could share


class Verdict(IntEnum):
    """What a scorer made of a trace. The numbers are stored."""

    NONE = 0  # it did not run
    PASSED = 1
    FAILED = 2
    NEUTRAL = 3  # a number or a category that neither passes nor fails
    SKIPPED = 4
    ERROR = 5


class Score(msgspec.Struct, gc=False):
    """One scorer's result on a trace, or an assessment of it that has a name of its own."""

    name: str
    verdict: Verdict
    sampled: bool = True  # chosen at random, and not by a rule or as a suspect
    rate: float = 1.0  # of that sample
    version: str | None = None
    number: float | None = None
    category: str | None = None
    rationale: str | None = None


class Row(msgspec.Struct, gc=False):
    """A scored trace. Rows with the same ids are one: a replay, a late judge, or the session that the trace ends."""

    trace_id: bytes
    time: float
    attributes: dict[str, str]
    scores: Sequence[Score]
    root_id: bytes = b""

    @property
    def key(self) -> int:
        return int.from_bytes(self.trace_id + self.root_id) % _PRIME


class Root(msgspec.Struct, array_like=True, gc=False):
    """Enough of a trace's root to put a span under it."""

    trace_id: bytes
    span_id: bytes
    start: int  # in nanoseconds
    end: int
    resource: bytes  # an `Origin.resource`
    is_entry: bool = False  # it has a remote parent, so a true root wins over it

    @classmethod
    def of(cls, origin: Origin, span: bytes) -> "Root":
        head, resource = SpanHead.FromString(span), origin.resource
        return cls(head.trace_id, head.span_id, head.start_time_unix_nano, head.end_time_unix_nano, resource)


class Label(msgspec.Struct, array_like=True, gc=False):
    """What a person said of a trace. Of those with one trace, name and `who`, the latest counts."""

    trace_id: bytes
    name: str
    value: bool | int | float | str
    who: bytes  # a digest of the person and the span
    digest: bytes  # of all that they said, to know a repeat
    time: float


class Draw(msgspec.Struct, array_like=True):
    """Verdicts that were drawn at random, within pass and within fail, for a person to label."""

    id: str
    time: float
    service: str
    scorer: str
    passed: list[bytes]  # trace ids
    failed: list[bytes]
    version: str | None = None
    missing: int = 0  # drawn too, but their traces were gone, so others took their place
