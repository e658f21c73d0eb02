"""What to send next, and when. No I/O: it is told the time, and how each request ended.

An item stays here until `finish` is called for its piece: once that is accepted, or `failed` has given it up.
"""

import math
import random
from bisect import bisect_left
from collections import deque
from operator import attrgetter

from tracegrade_collector.exporter import transport
from tracegrade_collector.exporter.pending import Done, PendingExport, Run, cut_after, take_batch
from tracegrade_collector.exporter.suspects import Piece, Suspects, backoff
from tracegrade_collector.exporter.window import SizeLimit, Window

_FULL_BYTES = 16 * 2**20
# If every queued item makes the backend fail, only newer ones can show that it is up. So each failure lets more in.
_ROOM_FOR_A_MISS, _MOST_MISSES = 2 * 2**20, 16
_GOOD_BATCH, _MANY_EXPORTS, _LINGER = 256 * 2**10, 256, 0.02  # small exports wait a moment for company
_LONGEST_ASKED = 300.0
_OUTAGE, _ROUNDS_TO_DOUBT_SIZE = 3, 7  # rounds of failure
_SURELY_SMALL = 128 * 2**10


class Schedule:
    """The queued items of one signal: fresh ones in order, and the `Suspects` that have failed."""

    def __init__(self, timeout: float | None, *, parks: bool = True, rng: random.Random | None = None) -> None:
        """Unless it `parks`, a small request that is refused is given up whole."""
        self._parks, self.linger, self._rng = parks, _LINGER, rng or random.Random()
        self.window, self._limit, self._suspects = Window(timeout), SizeLimit(), Suspects(self._rng)
        self._fresh: deque[Run] = deque()
        self._flying: list[Piece] = []
        self._weight = 0  # of all that is queued or in flight
        self._moved_at = 0.0
        self._failed_at = self._paused_until = self._asked_until = self._retry_at = self._linger_until = -math.inf
        self._longest_pause = self._deadline = math.inf
        self._clear_failures()

    def _clear_failures(self) -> None:
        self.failing = False  # whether the backend seems to take nothing
        self.error: transport.ExportError | None = None  # the last one
        self.rounds = 0  # of failure. Requests that were in flight together make one
        self._newly_failed = self._probes = 0
        self._probed = -1  # the number of the newest export that a probe was taken from

    @property
    def full(self) -> bool:
        if self._weight < _FULL_BYTES:
            return False
        misses = min(self._suspects.misses, _MOST_MISSES) if self.may_be_poison else 0
        return self._weight >= _FULL_BYTES + misses * _ROOM_FOR_A_MISS

    @property
    def idle(self) -> bool:
        return not self._weight

    @property
    def may_be_poison(self) -> bool:
        """Whether the last failure may have been caused by an item, rather than by the backend."""
        return isinstance(self.error, transport.Fault) and not isinstance(self.error, transport.Unavailable)

    def stuck_seconds(self, now: float) -> float:
        return 0.0 if self.idle else now - self._moved_at

    def put(self, export: PendingExport, now: float) -> bool:
        """Queue an export. Gives whether it is first in line, since only then can `take` have a new answer."""
        if not self._weight:
            self._moved_at = now
        if is_first := not self._fresh:
            self._linger_until = now + self.linger
        self._fresh.append(Run(export, 0, export.count, export.size))
        self._weight += export.weight
        return is_first

    def hurry(self, deadline: float) -> None:
        """Shutdown has begun: try again now and often, but start nothing that would be cut off, and so repeat."""
        self._deadline, self._longest_pause = deadline, 1
        self._paused_until = self._retry_at = -math.inf

    def take(self, now: float) -> Piece | float:
        """The next request, or else when to ask again if nothing happens before."""
        if not self._fresh and not self._suspects:
            return math.inf
        self.window.refresh(now)
        if now + 2 * self.window.latency + 0.5 > self._deadline or (self.failing and self._flying):
            return math.inf
        if now < self._paused_until:
            return self._paused_until
        piece = self._choose(now)
        if isinstance(piece, Piece):
            piece.flight = self.window.sent(piece.size, self._bytes_in_flight, len(self._flying), now)
            self._flying.append(piece)
        return piece

    def accepted(self, piece: Piece, now: float) -> None:
        self._land(piece, is_over=True)
        self.window.accepted(piece.flight, now)
        self._limit.accepted(piece.flight.size)
        self._suspects.accepted(piece)
        self._clear_failures()
        self._paused_until = min(self._paused_until, self._asked_until)

    def failed(self, piece: Piece, error: transport.ExportError, now: float) -> bool:
        """Whether the piece is given up. If not, its items will be sent again."""
        if isinstance(error, transport.Refused):
            return self._refused(piece, error)
        self._land(piece, is_over=False)
        is_new_round = piece.flight.sent_at >= self._failed_at or not self.rounds
        if is_new_round:
            self.rounds, self._failed_at = self.rounds + 1, now
        self.error = error
        if isinstance(error, transport.Down):
            given_up = self._turned_away(piece, error, now, is_new_round=is_new_round)
        else:
            given_up = self._faulted(piece, error, now)
        wait = min(backoff(self.rounds, self._rng), self._longest_pause)
        self._retry_at = now + wait
        if self.failing:
            self._paused_until = max(self._paused_until, self._asked_until if self._asked_until > now else now + wait)
            if self.rounds >= _OUTAGE and not isinstance(error, transport.Throttled | transport.TimedOut):
                self.window.restart(now)
        return given_up

    def withdraw(self, piece: Piece) -> None:
        """Give the piece up, whatever the backend would say."""
        self._land(piece, is_over=True)
        self._clear_failures()

    def finish(self, piece: Piece, now: float) -> list[Done]:
        """Forget the piece, and give the callbacks that are due."""
        self._moved_at, callbacks = now, []
        for export, start, stop, _ in piece.runs:
            self._weight -= export.weight
            callbacks += export.finish(start, stop)
            self._weight += export.weight
        return callbacks

    @property
    def _bytes_in_flight(self) -> int:
        return sum(piece.flight.size for piece in self._flying)

    def _choose(self, now: float) -> Piece | float:
        suspects, window = self._suspects, self.window
        batch = min(window.batch, self._limit.size)
        if self.failing and suspects.unproven:
            return self._probe(batch)

        # Suspects go first. But they may hang, so they leave a place for the rest, which may also overtake them.
        sent_at = [piece.flight.sent_at for piece in self._flying if piece.is_suspect]
        wake_at = suspects.due if len(sent_at) < max(window.requests - 1, 1) else math.inf
        if wake_at <= now:
            if self._has_room(min(suspects.next_size, batch)):
                return self._fitted(suspects.take_due(), batch)
            if not sent_at:
                return math.inf
            wake_at = math.inf
        if not self._fresh:
            if self._flying or not suspects.unproven:
                return wake_at
            return self._probe(batch) if now >= self._retry_at else min(wake_at, self._retry_at)

        first, gather = self._fresh[0], min(batch, window.gather)
        if now < self._linger_until and first.size < min(_GOOD_BATCH, batch) and len(self._fresh) < _MANY_EXPORTS:
            return min(wake_at, self._linger_until)
        if not self._has_room(max(first.size if first.items == 1 else min(first.size, batch), gather)):
            overtake_at = max(sent_at) + 2 * window.latency + 0.1 if len(sent_at) == len(self._flying) else math.inf
            if now < overtake_at:
                return min(wake_at, overtake_at)
        return Piece(take_batch(self._fresh, batch, gather, fills=window.fills))

    def _has_room(self, size: float) -> bool:
        fits = self._bytes_in_flight + size <= 1.25 * self.window.size
        return not self._flying or (fits and len(self._flying) < self.window.requests)

    def _fitted(self, piece: Piece, batch: float) -> Piece:
        """The piece, or as much of it as fits."""
        runs = deque(piece.runs)
        first = piece.runs if piece.size <= batch else take_batch(runs, batch, batch)
        if first == piece.runs:
            return piece
        rest = piece.part(list(runs))
        rest.then = piece.then
        self._suspects.add(rest)
        return piece.part(first)

    def _probe(self, batch: float) -> Piece:
        """A request for when nothing gets through: one item, from another place in the queue each time."""
        self._probes += 1
        if self._fresh and self._probes % 4 and self._fresh[-1].export.number > self._probed:
            self._probed = self._fresh[-1].export.number
            source = Piece([self._fresh.pop()])
        elif self._fresh and self._probes % 2 == 0:
            index = self._rng.randrange(len(self._fresh))
            source = Piece([self._fresh[index]])
            del self._fresh[index]
        else:
            source = self._suspects.unproven.popleft()
            is_blip = self._probes == 1 and source.size <= batch and not source.timeouts
            if source.items == 1 or is_blip:
                return source
        position = self._rng.randrange(source.items) if self.may_be_poison and self._probes > 3 else 0
        before, rest = cut_after(source.runs, position)
        item, after = cut_after(rest, 1)
        return Piece(item, source=source, others=before + after)

    def _land(self, piece: Piece, *, is_over: bool) -> None:
        """`is_over` if the piece's items will not be sent again."""
        self._flying.remove(piece)
        if piece.then:
            self._suspects.add(piece.then)
            piece.then = None
        source = piece.source
        if source and is_over:  # the probe is through, so the items that it was taken from go next
            if piece.others:
                self._suspects.add(source.part(piece.others))
        elif source and source.is_suspect:  # a failed probe rejoins its source, or an outage would split the queue
            self._suspects.unproven.append(source)
        elif source:
            self._put_back(source.runs)

    def _put_back(self, runs: list[Run]) -> None:
        """In their old order."""
        for run in reversed(runs):
            self._fresh.insert(bisect_left(self._fresh, run.rank, key=attrgetter("rank")), run)

    def _refused(self, piece: Piece, error: transport.Refused) -> bool:
        is_too_large = isinstance(error, transport.TooLarge)
        # Logs and metrics are not searched: a backend that refuses them all would get two requests for each item.
        is_searched = self._parks or is_too_large or len(piece.runs) > 1 or piece.size > _SURELY_SMALL
        is_split = is_searched and piece.items > 1
        if is_split:
            first, second = piece.parts(2)
            piece.then, first.then, second.then = first, second, piece.then
            if is_too_large:
                self._limit.exceeded(piece.size)
        self.withdraw(piece)
        return not is_split

    def _turned_away(self, piece: Piece, error: transport.Down, now: float, *, is_new_round: bool) -> bool:
        self.failing = True
        if error.after:
            self._asked_until = max(self._asked_until, now + min(error.after, _LONGEST_ASKED, self._longest_pause))
        if piece.source:
            return False
        if isinstance(error, transport.Throttled):
            may_be_size = isinstance(error, transport.Exhausted)
            if piece.items == 1 and self._limit.is_unproven(piece.size):  # it may never pass, so it waits apart
                return self._suspects.failed(piece, error, now, may_convict=may_be_size)
            if is_new_round:
                self._slow_down(piece.size, now, may_be_size=may_be_size)
        if piece.is_suspect:
            self._suspects.add(piece)
        else:
            self._put_back(piece.runs)
        return False

    def _slow_down(self, size: int, now: float, *, may_be_size: bool) -> None:
        self.window.restrain(max(2 * self.window.latency, 1), now)
        # A rate limit has a burst, and a request that is larger never passes. But a limit on the number of requests
        # is best met with large ones, so a size that has passed before is kept for longer.
        if self._limit.is_unproven(size):
            rounds = 1 if may_be_size else 2
        else:
            rounds = _ROUNDS_TO_DOUBT_SIZE if may_be_size else 3 * _ROUNDS_TO_DOUBT_SIZE
        if self.rounds >= rounds:
            self._limit.exceeded(size)

    def _faulted(self, piece: Piece, error: transport.ExportError, now: float) -> bool:
        hangs = piece.strikes and piece.size <= self.window.batch / 8  # larger ones get through
        if isinstance(error, transport.TimedOut) and not hangs:
            self.window.timed_out(piece.flight, now)
        if not piece.strikes and not self._suspects.is_overtaken(piece):
            self._newly_failed += not piece.failures
            # One payload that gets a 500 may be poison. A second one, a 503 or a timeout points at the backend.
            is_plain = isinstance(error, transport.TimedOut | transport.Unavailable) and not piece.failures
            self.failing |= is_plain or self._newly_failed > 1
        if piece.source:
            self._suspects.misses += 1
            return False
        return self._suspects.failed(piece, error, now, may_convict=not self.failing)
