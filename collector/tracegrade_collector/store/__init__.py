"""What must outlive the process. This module has the values that go in and out of a `base.Store`.

The journal is what was acknowledged and is not yet settled. The receiver appends, and the pipeline reads at its own
pace, so a backlog costs disk and not memory. The pipeline commits its progress item by item, and the journal forgets
what is settled. Records are read in lanes, each in arrival order, so that one that is stuck holds up no other.
"""

import asyncio
import sqlite3
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from tracegrade.otlp.signals import Signal
from tracegrade_collector.store.formats import ClosedRow, SavedResult

T = TypeVar("T")

# The two things that must happen to an item (a span or a log record), in either order.
SENT = 1  # exported, parked or deliberately discarded
SCORED = 2  # no score is owed on it
SETTLED = SENT | SCORED

# The fourth stream, beside the three signals: the turns of sessions, keyed by session.
TURNS = "turns"
# Among the turns of a shared journal: which version of a session has been scored.
SCORED_SESSIONS = "scored"
# A copy of log records, in the lane of spans so that they join their traces in time. It is never forwarded.
TRACE_LOGS = "trace_logs"
# Assessments that have yet to be written through a backend's API for scores, keyed by trace.
SCORES = "scores"
LANES = (Signal.LOGS, Signal.METRICS, TURNS, SCORES, Signal.TRACES)
_LANE_OF: dict[str, str] = {TRACE_LOGS: Signal.TRACES, SCORED_SESSIONS: TURNS}


def lane_of(stream: str) -> str:
    return _LANE_OF.get(stream, stream)


class Unavailable(Exception):
    """The journal cannot take this now. Senders get the message, with a retryable status."""


class TooLarge(Exception):
    """Some items of a request are too large to store. The others are stored."""

    def __init__(self, cause: str, rejected: int, accepted: int) -> None:
        super().__init__(cause)
        self.rejected, self.accepted = rejected, accepted


class Integrity(Enum):
    """What a record's checksum says about it."""

    SOUND = auto()
    UNCHECKED = auto()  # it was stored without a checksum
    DAMAGED = auto()


@dataclass(slots=True, eq=False)
class Record:
    """One export request, which was valid when it was journaled, one turn, or the scores of one span."""

    id: int
    stream: str  # a `Signal`, or one of the streams above
    partition: int
    arrival: float  # on the journal's clock
    payload: bytes  # emptied once the pipeline has taken it apart
    size: int  # as it is stored
    trace_ids: Sequence[bytes] | None = None  # of each span, where the receiver has read them already
    marks: bytearray | None = None  # SENT and SCORED for each item; None until it is taken apart
    integrity: Integrity = Integrity.SOUND
    owners: bytes = b""  # the ids of its traces, or the key of its session, if they are stored apart from the payload

    @property
    def owner_ids(self) -> list[bytes]:
        return [self.owners[at : at + 16] for at in range(0, len(self.owners), 16)]

    @property
    def settled(self) -> bool:
        return self.marks is not None and self.marks.count(SETTLED) == len(self.marks)


@dataclass(slots=True)
class Checkpoint:
    """Progress that is stored all together or not at all, so that a restart neither loses nor repeats a span."""

    records: set[Record] = field(default_factory=set)  # whose marks have changed
    closed: dict[int, list[ClosedRow]] = field(default_factory=lambda: defaultdict(list))  # by partition
    saved: list[SavedResult] = field(default_factory=list)
    finished: list[bytes] = field(default_factory=list)  # keys whose saved results are no longer needed


class Assigned(NamedTuple):
    """A partition is ours. This is read before any of its records."""

    partition: int
    closed: list[ClosedRow]  # oldest first. Several rows of one trace add up
    ordinary: Sequence[tuple[int, bytes]] = ()  # the number and the trace ids of each `Store.keep_ordinary`


class Revoked(NamedTuple):
    """These partitions go to another replica, once the reader has finished with them and called `Store.release`."""

    partitions: frozenset[int]
    lost: bool  # they may have their next owner already


Read = Record | Assigned | Revoked


async def until_taken(work: Callable[[], Awaitable[T]]) -> T:
    """Try until the disk or the brokers take it. A fault of the work itself is raised."""
    while True:
        try:
            return await work()
        except (sqlite3.DatabaseError, Unavailable):  # which is logged already
            await asyncio.sleep(1)
