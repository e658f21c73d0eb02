"""The structs that both stores keep. They are arrays on disk, so only append fields, each with a default.

The values of the enums are stored too. tests/formats/ holds what each release wrote.
"""

from enum import StrEnum
from hashlib import blake2s
from typing import NamedTuple

import msgspec

from tracegrade.annotation import Result
from tracegrade.errors import Skip
from tracegrade.otlp.groups import Group, Origin, Packed
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade.text import encodable
from tracegrade.traces import Trace

# The largest trace or session that is kept whole.
MAX_SPANS = 20_000
MAX_BYTES = 64 * 2**20


class CloseReason(StrEnum):
    """Why a trace stopped waiting for more spans."""

    SETTLED = "settled"  # quiet after its root
    ENTRY_SPAN = "entry_span"  # quiet under a span whose remote parent may never come
    ROOT_NEVER_ARRIVED = "root_never_arrived"
    LATE = "late"  # spans of a trace that had closed
    TOO_LARGE = "too_large"
    TOO_OLD = "too_old"
    OVERLOADED = "overloaded"


class ClosedRow(msgspec.Struct, array_like=True, gc=False):
    """A trace that has left, or late spans of it: enough to know a repeat, and to treat a late span like the rest."""

    trace_id: bytes
    span_ids: bytes
    reason: CloseReason
    keep: bool | None
    genai: bool
    root_id: bytes
    copy: int  # from `Store.keep_copy`, or 0
    digests: bytes = b""  # of its spans' content


class SavedResult(msgspec.Struct, array_like=True):
    """A result that was paid for, or results that have left, of a trace or session that is not finished."""

    key: bytes  # starts with the trace's id or the session's key
    result: Result | None = None
    delivered: list[tuple[str, bytes]] = []  # the scorer and the target span of each


class Loss(StrEnum):
    """Why a session lacks a turn."""

    EVICTED = "evicted"
    TOO_LARGE = "too_large"
    TOO_OLD = "too_old"
    OVERLOADED = "overloaded"
    INCOMPLETE = "incomplete"
    UNREADABLE = "unreadable"
    DAMAGED = "damaged"
    NOT_STORED = "not_stored"
    DELETED = "deleted"

    @property
    def skip(self) -> Skip:
        if self is Loss.TOO_LARGE:
            limits = f"over {MAX_BYTES >> 20} MiB, or has a turn of over {MAX_SPANS:,} spans"
            return Skip(f"too large: the session is {limits}", "too_large")
        return Skip(f"missing turn: {_LOSS_CAUSES[self]}", "missing_turn")


_LOSS_CAUSES = {
    Loss.EVICTED: "the session's earlier turns were evicted, because TRACEGRADE_SESSIONS_MB was full",
    Loss.TOO_OLD: "a turn of the session was too old, still growing after TRACEGRADE_MAX_TRACE_AGE_SECONDS",
    Loss.OVERLOADED: "a turn of the session was shed, because the collector was overloaded",
    Loss.INCOMPLETE: "a turn of the session was incomplete",
    Loss.UNREADABLE: "a turn of the session could not be read",
    Loss.DAMAGED: "a turn of the session was damaged on disk",
    Loss.NOT_STORED: "a turn of the session came while sessions could not be stored",
    Loss.DELETED: "the session may be older than the retention of the Kafka topic of turns",
}


class Gap(StrEnum):
    """Why a trace lacks a part."""

    DAMAGED = "damaged"
    TOO_LARGE = "too_large"
    UNKEYED = "unkeyed"
    NOT_RELAYED = "not_relayed"
    REPARTITIONED = "repartitioned"
    UNSEEN = "unseen"
    EVICTED = "evicted"

    @property
    def skip(self) -> Skip:
        if self is Gap.DAMAGED:
            return Skip("damaged: a part of the trace was in a damaged record of the journal", "damaged")
        return Skip(f"incomplete trace: {_GAP_CAUSES[self]}", "incomplete")

    @property
    def loss(self) -> Loss:
        return Loss.DAMAGED if self is Gap.DAMAGED else Loss.INCOMPLETE


_GAP_CAUSES = {
    Gap.TOO_LARGE: "a span or log record of it was larger than the Kafka topic's max.message.bytes",
    Gap.UNKEYED: "a part of it reached Kafka without its trace id as the key, or on the wrong partition",
    Gap.NOT_RELAYED: "it was written to the wrong Kafka partition, and the replica that passes it on lags or has died",
    Gap.REPARTITIONED: "partitions were added to the Kafka topic while it was open",
    Gap.UNSEEN: "it began before the oldest Kafka record that this replica has seen",
    Gap.EVICTED: "its first steps had left, and their copy was lost or evicted for want of TRACEGRADE_JOURNAL_MB",
}


class GapRow(NamedTuple):
    """A trace that lacks a part."""

    trace_id: bytes
    gap: Gap
    since: float  # on its partition's clock


class Turn(msgspec.Struct, array_like=True, omit_defaults=True):
    """One trace of a session."""

    service: str
    session_id: str
    trace_id: bytes
    start: int  # of its root, in nanoseconds
    kept: bool  # whether the backend has it
    trace: Packed
    loss: Loss | None = None  # if set, this only stands in for the turn, and has no content

    @property
    def session_key(self) -> bytes:
        return blake2s(msgspec.msgpack.encode((self.service, self.session_id)), digest_size=16).digest()

    def stand_in(self, loss: Loss) -> "Turn":
        root = Trace.from_groups(self.trace[0]).root
        spans = bare(root.origin, root.raw) if root else []
        return msgspec.structs.replace(self, trace=(spans, []), loss=loss)


def rootless_stand_in(trace_id: bytes, part: Trace, session_id: str, loss: Loss) -> Turn:
    """For a turn of which only this part is known."""
    return Turn(encodable(part.service or ""), encodable(session_id), trace_id, 0, False, ([], []), loss)


def bare(origin: Origin, root: bytes) -> list[Group]:
    """Only the ids and times of a root, which is enough to report a skip under it."""
    head = SpanHead.FromString(root)
    head.DiscardUnknownFields()
    return [(origin, [head.SerializeToString()])]


DECODER = msgspec.msgpack.Decoder(Turn)
# A record of the stream SCORED_SESSIONS: a session's key, its version, and the dropped turn that its score sent.
SCORED_DECODER = msgspec.msgpack.Decoder(tuple[bytes, int, bytes | None])
