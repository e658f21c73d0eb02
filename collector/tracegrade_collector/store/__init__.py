"""The journal: what was acknowledged and is not yet settled.

The receiver appends, and the pipeline reads at its own pace, so a backlog costs disk and not memory. The
pipeline reports progress item by item, and the journal forgets a record once all of it is settled.

Records are read in lanes, each in arrival order and at its own pace, so that one that is stuck holds up no other.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from tracegrade.otlp.signals import Signal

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
LANES = (Signal.LOGS, Signal.METRICS, TURNS, Signal.TRACES)
_LANE_OF: dict[str, str] = {TRACE_LOGS: Signal.TRACES, SCORED_SESSIONS: TURNS}


def lane_of(stream: str) -> str:
    return _LANE_OF.get(stream, stream)


class Unavailable(Exception):
    """The journal cannot take this now. Senders get the message, with a retryable status."""


class TooLarge(Exception):
    """The request is journaled, but for items that can never be."""

    def __init__(self, cause: str, rejected: int, accepted: int) -> None:
        super().__init__(cause)
        self.rejected, self.accepted = rejected, accepted


class Integrity(Enum):
    SOUND = auto()
    UNCHECKED = auto()  # it was stored without a checksum
    DAMAGED = auto()


@dataclass(slots=True, eq=False)
class Record:
    """One export request, which was valid when it was journaled, or one turn."""

    id: int
    stream: str  # a `Signal`, or one of the streams above
    partition: int
    arrival: float  # on the journal's clock
    payload: bytes  # emptied once the pipeline has taken it apart
    size: int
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


class Journal(Protocol):
    # Set by the pipeline. The journal awaits it before these partitions go to another replica.
    on_revoke: Callable[[Collection[int]], Awaitable[None]] | None

    async def append(
        self, stream: str, payload: bytes, *, trace_ids: Sequence[bytes] | None = None, key: bytes | None = None
    ) -> None:
        """Return once the payload is durable, or raise `Unavailable`. `key` routes a turn."""

    async def read(self, timeout: float, lanes: Collection[str]) -> list[Record]:
        """The next records of these lanes, unsettled ones of an earlier run first. Empty after `timeout`."""

    def clock(self, partition: int) -> float:
        """The arrival time up to which the lane of spans has been read. Downtime and lag do not move it."""

    def update(self, records: Iterable[Record]) -> None:
        """Store these records' marks soon, all or none, and forget those that are settled."""

    @property
    def lag(self) -> float:
        """Seconds that the oldest unread record in the lane of spans has waited; 0 when there is none."""

    def lag_of(self, lane: str) -> float:
        """The same for any lane."""

    @property
    def unread_bytes(self) -> int:
        """The size of what waits to be read in the lane of spans. A shared journal estimates it."""

    @property
    def fullness(self) -> float:
        """How near senders are to being refused, from 0 to 1."""

    @property
    def crowded_by_turns(self) -> bool:
        """Whether unread turns take room that spans may need."""

    @property
    def trouble(self) -> str | None:
        """Why nothing can be written just now."""

    @property
    def share(self) -> float:
        """This replica's part of the traffic, and so of a budget or a rate limit."""

    async def close(self) -> None:
        """Store all progress, and say in the log what is left."""


class TurnsRead(NamedTuple):
    """How far one partition of turns has been read."""

    partition: int
    clock: float
    horizon: float  # the wall time up to which every replica's traces have become turns, and those are settled
    settled: int  # every record with a lower id is


class SharedJournal(Journal, Protocol):
    """A journal whose partitions move between replicas. It keeps turns until told, since a disk stays behind."""

    lost: bool  # the partitions being revoked may have their next owner already
    assembly_rate: Callable[[], float]  # set by the pipeline: the share of traces that it assembles

    async def leave(self) -> None:
        """Hand every partition over."""

    def note_turns(self, awaited: Mapping[int, float]) -> None:
        """Every trace that was due has closed. `awaited` is the earliest arrival, by partition, of those that have
        yet to become turns.
        """

    def turns_read(self) -> list[TurnsRead]:
        """Of this replica's partitions."""

    def keep_turns(self, partition: int, first: int) -> None:
        """The next owner must read the turns from this id on."""

    def stamp(self, record: Record) -> float:
        """When it arrived, on the wall clock."""


async def until_taken(write: Callable[[], Awaitable[object]]) -> None:
    while True:
        try:
            await write()
            return
        except Unavailable:  # a full disk or no broker, which is logged already
            await asyncio.sleep(1)
