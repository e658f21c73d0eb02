"""One trace of a session, as the journal and the session store hold it."""

from enum import StrEnum
from hashlib import blake2s

import msgspec

from tracegrade.errors import Skip
from tracegrade.otlp.groups import Group, Origin
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade.traces import Trace
from tracegrade_collector.assembler.assembler import MAX_BYTES, MAX_SPANS


class Loss(StrEnum):
    """Why a session lacks a turn. The values are stored."""

    EVICTED = "evicted"
    TOO_LARGE = "too_large"
    TOO_OLD = "too_old"
    OVERLOADED = "overloaded"
    INCOMPLETE = "incomplete"
    UNREADABLE = "unreadable"
    DAMAGED = "damaged"
    NOT_STORED = "not_stored"

    @property
    def skip(self) -> Skip:
        if self is Loss.TOO_LARGE:
            limits = f"over {MAX_BYTES >> 20} MiB, or has a turn of over {MAX_SPANS:,} spans"
            return Skip(f"too large: the session is {limits}", "too_large")
        return Skip(f"missing turn: {_CAUSES[self]}", "missing_turn")


_CAUSES = {
    Loss.EVICTED: "the session's earlier turns were evicted, because TRACEGRADE_SESSIONS_MB was full",
    Loss.TOO_OLD: "a turn of the session was too old, still growing after TRACEGRADE_MAX_TRACE_AGE_SECONDS",
    Loss.OVERLOADED: "a turn of the session was shed, because the collector was overloaded",
    Loss.INCOMPLETE: "a turn of the session was incomplete, with no root",
    Loss.UNREADABLE: "a turn of the session could not be read",
    Loss.DAMAGED: "a turn of the session was damaged on disk",
    Loss.NOT_STORED: "a turn of the session came while sessions could not be stored",
}


class Turn(msgspec.Struct, array_like=True, omit_defaults=True):
    service: str
    session_id: str
    trace_id: bytes
    start: int  # of its root, in nanoseconds
    kept: bool  # whether the backend has it
    trace: tuple[list[Group], list[Group]]  # spans and log records
    loss: Loss | None = None  # if set, this only stands in for the turn, and has no content

    @property
    def session_key(self) -> bytes:
        return blake2s(msgspec.msgpack.encode((self.service, self.session_id)), digest_size=16).digest()

    def stand_in(self, loss: Loss) -> "Turn":
        root = Trace.from_groups(self.trace[0]).root
        spans = bare(root.origin, root.raw) if root else []
        return msgspec.structs.replace(self, trace=(spans, []), loss=loss)


def bare(origin: Origin, root: bytes) -> list[Group]:
    """Only the ids and times of a root, which is enough to report a skip under it."""
    head = SpanHead.FromString(root)
    head.DiscardUnknownFields()
    return [(origin, [head.SerializeToString()])]


DECODER = msgspec.msgpack.Decoder(Turn)
# A record of the stream SCORED_SESSIONS: a session's key, its version, and the dropped turn that its score sent.
SCORED_DECODER = msgspec.msgpack.Decoder(tuple[bytes, int, bytes | None])
