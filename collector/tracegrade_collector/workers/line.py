"""One scorer's queued calls: how many may run at once, and which are given up when it cannot keep up. No I/O, no clock.

What is left must be a random sample, with a known rate. So each call has a random `draw` from 0 to 1, and a line that
is too long loses its highest draws, not its newest calls. A call that stays would have stayed with any draw below the
lowest that was lost beside it. That bound is exactly its chance of being scored: its `share`.
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

SHORTEST = 4  # a line keeps this many, since a draw means nothing without others to compare it with
_FIRST_WINDOW = 8
_GRACE_SECONDS = 2  # before a line's pace means anything
_LASTING_SECONDS = 5  # once calls have been given up for this long, the overload is no burst
_LASTING_WAIT = 8  # seconds that a call may then wait: a longer line gives later verdicts, not more
_SAMPLE_WAIT = 1  # seconds, after which a call of the random sample goes before those of rules and suspects
_MOST_RETURNS = 3
_MOST_HELD_SECONDS = 5
_MEMORY_SECONDS = 60


@dataclass(slots=True, eq=False)
class Call(Generic[T]):
    """One scorer on one task."""

    task: T
    scorer: str
    draw: float
    since: float
    share: float = 1.0
    returns: int = 0  # how often it has come back from a worker without a result

    @property
    def is_sampled(self) -> bool:
        """The draws of rules and suspects are higher, so that those calls are lost first."""
        return self.draw < 1


class Line(Generic[T]):
    """The calls that wait, and what is known of their scorer's pace."""

    def __init__(self, ceiling: int, timeout: float | None, patience: float) -> None:
        """`patience` is the longest that a call should wait here."""
        self._ceiling, self._timeout, self._patience = ceiling, timeout or math.inf, patience
        self.calls: deque[Call[T]] = deque()
        self.in_flight = 0
        self.share = 1.0  # the mean `share` of recent calls
        self.gives_way = False  # whether its calls outside the random sample are held back
        self.used = 0.0  # the seconds of a worker's time that it has lately had
        self._window = min(_FIRST_WINDOW, ceiling)
        self._held = 0.0  # for how long a call keeps others from the interpreter
        self._rest_until = 0.0
        self._excused_until = -math.inf
        self._looked_at = math.inf
        self._has_room = True  # whether its worker last reported that no call was queued there
        self._start_afresh()

    def _start_afresh(self) -> None:
        # Only while calls are queued does the pace of results show the capacity, and not just the traffic.
        self._busy_seconds = self._finished = 0.0
        self._first_loss = math.inf
        self._is_lasting = False

    def is_ready(self, now: float) -> bool:
        fair = min(self._timeout / 4, _MOST_HELD_SECONDS) / self._held if self._held else math.inf
        return bool(self.calls) and now >= self._rest_until and self.in_flight + 1 <= max(min(self._window, fair), 1)

    def sample_has_waited(self, now: float) -> bool:
        oldest = next((call.since for call in self.calls if call.is_sampled), now)
        return now - oldest > _SAMPLE_WAIT

    def advance(self) -> bool:
        """Put first the call whose turn it is, if any has one."""
        if not self.gives_way:
            return True
        for index, call in enumerate(self.calls):
            if call.is_sampled:
                del self.calls[index]
                self.calls.appendleft(call)
                return True
        return False

    def take(self) -> Call[T]:
        call = self.calls.popleft()
        self.in_flight += 1
        self.share += (call.share - self.share) * 0.1
        if not self.calls:
            self._start_afresh()
        return call

    def finished(self, seconds: float, held: float) -> None:
        self.in_flight -= 1
        self._finished += bool(self.calls)
        self.used += seconds
        if self.calls and self._has_room:
            self._window = min(self._window + 1, self._ceiling)
        self._held += (held - self._held) * (0.5 if held > self._held else 0.2)

    def had_no_room(self, call: Call[T], now: float) -> bool:
        """The call's model could not take it, and nothing was paid. Gives whether the call is queued again."""
        self.in_flight -= 1
        call.returns += 1
        if call.returns >= _MOST_RETURNS and now - max(call.since, self._excused_until) > self._patience:
            return False  # a provider may refuse one prompt for ever, and take all others
        self.calls.appendleft(call)
        self._window = min(self.in_flight + 2, self._ceiling)
        self._rest_until = now + 0.25
        return True

    def adjust(self, running: int, queued: int) -> None:
        """Of the `running` calls that a worker has, `queued` only wait for their model or the CPU."""
        self._has_room = not queued
        if queued:
            served = running - queued
            self._window = min(served + max(2, served // 4), self._ceiling)
        elif self.calls and running >= self._window:
            self._window = min(2 * self._window, self._ceiling)

    def overflow(self, now: float, *, excused: bool) -> list[Call[T]]:
        """Take out the calls that would not start in time. Waiting does not count while the line is `excused`."""
        if not self.gives_way:
            return self._beyond_pace(now, excused=excused)
        # The pace says nothing of calls that are held back. They stay until they have waited too long.
        held = [call for call in self.calls if not call.is_sampled]
        self.calls = deque(call for call in self.calls if call.is_sampled)
        lost = self._beyond_pace(now, excused=excused)
        for call in held:
            is_late = now - max(call.since, self._excused_until) > self._patience / 2
            (lost if is_late else self.calls).append(call)
        self.calls = deque(sorted(self.calls, key=lambda call: call.since))
        return lost

    def _beyond_pace(self, now: float, *, excused: bool) -> list[Call[T]]:
        elapsed, self._looked_at = min(max(now - self._looked_at, 0), 1), now
        fading = math.exp(-elapsed / _MEMORY_SECONDS)
        self.used *= fading
        if excused or not self.calls:
            self._excused_until = now if excused else self._excused_until
            self._start_afresh()
            return []
        if self._has_room and self._window <= self.in_flight < self._ceiling:
            return []  # the window is still growing, so the pace does not show the capacity yet
        self._busy_seconds = self._busy_seconds * fading + elapsed
        self._finished *= fading
        if self._busy_seconds < _GRACE_SECONDS:
            return []
        # Calls in flight count as finished. That errs on the side of keeping calls, since a skip cannot be undone.
        pace = (self._finished + self.in_flight) / self._busy_seconds
        wait = _LASTING_WAIT if self._is_lasting else self._patience / 2
        left = [self._patience - (now - max(call.since, self._excused_until)) for call in self.calls]
        lost = self._keep_lowest([pace * min(wait, seconds) for seconds in left])
        if lost:
            self._first_loss = min(self._first_loss, now)
            self._is_lasting = now - self._first_loss > _LASTING_SECONDS
        return lost

    def shorten(self) -> list[Call[T]]:
        """Take out a tenth of the calls, for want of memory."""
        return self._keep_lowest([0.9 * len(self.calls)] * len(self.calls))

    def _keep_lowest(self, rooms: list[float]) -> list[Call[T]]:
        """`rooms` says, for each call, how many may stay of it and those before it."""
        kept: list[float] = []  # a heap of negated draws
        bounds = []  # for each call, the lowest draw that was lost on coming to it
        for call, room in zip(self.calls, rooms, strict=True):
            heapq.heappush(kept, -call.draw)
            bounds.append(math.inf)
            while len(kept) > max(room, SHORTEST):
                bounds[-1] = -heapq.heappop(kept)
        if len(kept) == len(bounds):
            return []
        calls, self.calls = self.calls, deque()
        lost, bound = [], math.inf
        for call, own in zip(reversed(calls), reversed(bounds), strict=True):
            bound = min(bound, own)
            if call.draw < bound:
                call.share = min(call.share, bound)
                self.calls.appendleft(call)
            else:
                lost.append(call)
        return lost
