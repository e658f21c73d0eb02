"""The journal: what was acknowledged and is not yet settled.

The receiver appends, and the pipeline reads at its own pace, so a backlog costs disk and not memory. The
pipeline reports progress item by item, and the journal forgets a record once all of it is settled.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

# The two things that must happen to an item (a span or a log record), in either order.
SENT = 1  # exported, parked or deliberately discarded
SCORED = 2  # no score is owed on it
SETTLED = SENT | SCORED

# The fourth stream, beside the three signals: the turns of sessions, keyed by session.
TURNS = "turns"


class Unavailable(Exception):
    """The journal cannot take this now. Senders get the message, with a retryable status."""


@dataclass(slots=True, eq=False)
class Record:
    """One valid export request."""

    id: int
    stream: str  # a `Signal`, or TURNS
    partition: int
    arrival: float  # on the journal's clock
    payload: bytes  # emptied once the pipeline has taken it apart
    size: int
    trace_ids: Sequence[bytes] | None = None  # of each span, where the receiver has read them already
    marks: bytearray | None = None  # SENT and SCORED for each item; None until it is taken apart

    @property
    def settled(self) -> bool:
        return self.marks is not None and self.marks.count(SETTLED) == len(self.marks)


class Journal(Protocol):
    # Set by the pipeline. The journal awaits it before these partitions of traces go to another replica.
    on_revoke: Callable[[Collection[int]], Awaitable[None]] | None

    async def append(
        self, stream: str, payload: bytes, *, trace_ids: Sequence[bytes] | None = None, key: bytes | None = None
    ) -> None:
        """Return once the payload is durable, or raise `Unavailable`. `key` routes a turn."""

    async def read(self, timeout: float) -> list[Record]:
        """The next records in arrival order, unsettled ones of an earlier run first. Empty after `timeout`."""

    def clock(self, partition: int) -> float:
        """The arrival time up to which everything has been read. Downtime and lag do not move it."""

    def update(self, records: Iterable[Record]) -> None:
        """Store these records' marks soon, all or none, and forget those that are settled."""

    async def reload(self, record: Record) -> bytes:
        """The payload of an unsettled record."""

    @property
    def lag(self) -> float:
        """Seconds that the oldest unread record has waited; 0 when there is none."""

    @property
    def fullness(self) -> float:
        """How near senders are to being refused, from 0 to 1."""

    @property
    def share(self) -> float:
        """This replica's part of the traffic, and so of a budget or a rate limit."""

    async def close(self) -> None:
        """Store all progress, and say in the log what is left."""
