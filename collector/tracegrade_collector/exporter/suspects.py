"""Payloads that have failed, and the evidence against them. No I/O.

A failure counts against a payload only if the backend took another since that payload last failed. So a backend that
fails everything gets nothing split and nothing parked.
"""

import heapq
import math
import random
from collections import deque
from dataclasses import dataclass, field

from tracegrade.otlp.groups import join, regroup
from tracegrade_collector.exporter.pending import Run, cut_after
from tracegrade_collector.exporter.transport import ExportError, TimedOut, Unavailable
from tracegrade_collector.exporter.window import Flight

_FIRST_WAIT, _LONGEST_WAIT = 0.1, 5.0
_FAILURES_ALONE = 6
_STRIKES_IF_UNAVAILABLE = 20
_FALSE_BLAME = 1e-6  # the chance that a backend which fails at random gets a good item parked


@dataclass(slots=True, eq=False)
class Piece:
    """What goes in one request."""

    runs: list[Run]
    is_suspect: bool = False
    failures: int = 0
    timeouts: int = 0
    strikes: int = 0  # failures that count, with those of the pieces that it was cut from
    failed_at: float = math.inf  # when it last failed, or else the piece that it was cut from
    due: float = 0.0
    then: "Piece | None" = None  # waits for this one, so that the parts of a refused request stay in order
    source: "Piece | None" = None  # of a probe: what its one item was taken from
    others: list[Run] = field(default_factory=list)  # of a probe: the other items of its source
    flight: Flight = field(init=False, repr=False)  # its latest attempt
    size: int = field(init=False)
    items: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = self.items = 0
        for _, start, stop, size in self.runs:
            self.size += size
            self.items += stop - start

    def payload(self) -> bytes:
        """Whole requests are joined as they are. Of other items, each resource is written once."""
        items = [item for export, start, stop, _ in self.runs for item in export.items[start:stop]]
        requests = [run.export.payload for run in self.runs if run.export.payload]
        return b"".join([join(regroup(items)), *requests] if items else requests)

    def part(self, runs: list[Run]) -> "Piece":
        return Piece(runs, is_suspect=True, strikes=self.strikes, failed_at=self.failed_at)

    def parts(self, ways: int) -> list["Piece"]:
        parts, rest, left = [], self.runs, self.items
        for still in range(min(ways, left), 0, -1):
            first, rest = cut_after(rest, left // still)
            parts.append(self.part(first))
            left -= left // still
        return parts

    def __lt__(self, other: "Piece") -> bool:
        return (self.due, self.runs[0].rank) < (other.due, other.runs[0].rank)


class Suspects:
    """The pieces that have failed. They wait apart from fresh items, so that they hold nothing up."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._worth_trying: list[Piece] = []  # a heap
        self.unproven: deque[Piece] = deque()  # another failure would tell nothing until something is accepted
        self._witnessed_at = -math.inf  # when the latest request that was accepted had left
        self._flakiness = 0.0  # the share of accepted payloads that had failed before
        self.misses = 0  # failures since something was accepted

    def __bool__(self) -> bool:
        return bool(self._worth_trying or self.unproven)

    @property
    def due(self) -> float:
        return self._worth_trying[0].due if self._worth_trying else math.inf

    @property
    def next_size(self) -> int:
        return self._worth_trying[0].size

    def add(self, piece: Piece) -> None:
        heapq.heappush(self._worth_trying, piece)

    def take_due(self) -> Piece:
        return heapq.heappop(self._worth_trying)

    def is_overtaken(self, piece: Piece) -> bool:
        """Whether a request that left no earlier than this piece has been accepted."""
        return self._witnessed_at >= piece.flight.sent_at

    def accepted(self, piece: Piece) -> None:
        self._witnessed_at, self.misses = max(self._witnessed_at, piece.flight.sent_at), 0
        self._flakiness += 0.1 * (bool(piece.failures) - self._flakiness)
        while self.unproven:
            self.add(self.unproven.popleft())

    def failed(self, piece: Piece, error: ExportError, now: float, *, may_convict: bool) -> bool:
        """Whether the piece is one item that is to blame. If not, it waits here, whole or in parts."""
        is_timeout = isinstance(error, TimedOut)
        is_strike = self._witnessed_at >= piece.failed_at
        self.misses += 1
        piece.failures += 1
        piece.timeouts += is_timeout
        piece.strikes += is_strike
        was_suspect, piece.is_suspect, piece.failed_at = piece.is_suspect, True, now
        piece.due = now if is_timeout else now + backoff(piece.failures, self._rng)

        if piece.items == 1:
            failed_enough = piece.failures + piece.timeouts >= _FAILURES_ALONE
            if may_convict and failed_enough and piece.strikes >= self._strikes_needed(error):
                return True
            goes_on = piece.strikes and not failed_enough
        else:
            goes_on = is_strike or (piece.strikes and self.misses <= 8) or (is_timeout and self.is_overtaken(piece))
            if goes_on and (is_timeout or (was_suspect and piece.failures > 8 * self._flakiness)):
                for part in piece.parts(8 if is_timeout else 2):  # each timeout is a long wait, so have few
                    self.add(part)
                return False
        (self.add if goes_on else self.unproven.append)(piece)
        return False

    def _strikes_needed(self, error: ExportError) -> float:
        by_chance = math.log(_FALSE_BLAME) / math.log(min(self._flakiness, 0.9)) if self._flakiness > 0.01 else 1
        return max(by_chance, _STRIKES_IF_UNAVAILABLE if isinstance(error, Unavailable) else 1)


def backoff(failures: int, rng: random.Random) -> float:
    return min(_FIRST_WAIT * 2.0 ** min(failures - 1, 10), _LONGEST_WAIT) * rng.uniform(0.5, 1)
