"""The arrival time of one partition. It does no I/O, and is told what was read and what the brokers said.

A clock that runs slow only makes a trace wait. One that runs fast has half a trace scored. So it moves for
two reasons only: by the timestamps of records, and while the partition is seen to stay empty. A long gap
between two records counts for little, since it may have been an outage, with senders waiting to try again.
"""

import math
from collections import deque


class Clock:
    """The time by which the traces of a partition close."""

    def __init__(self, start: float, longest_step: float) -> None:
        self.now = start
        self.through = 0.0  # the wall time up to which the partition has been read
        self.limit = math.inf  # it stops here
        self._longest_step = longest_step
        self._stamp: float | None = None  # the timestamp that corresponds to `now`
        self._history: deque[tuple[float, float]] = deque()

    def record(self, stamp: float) -> float:
        """The arrival time of a record with this timestamp."""
        if self._stamp is None or stamp > self._stamp:
            self._advance(0 if self._stamp is None else min(stamp - self._stamp, self._longest_step))
            self._stamp = stamp
        self.through = max(self.through, stamp)
        return self.now

    def quiet(self, seconds: float) -> None:
        """Everything is read, and for this long nothing came although it could have."""
        self._advance(seconds)
        if self._stamp is not None:
            self._stamp += seconds

    def pause(self) -> None:
        """Until `limit` is set again."""
        self.limit = min(self.limit, self.now + self._longest_step)

    def _advance(self, seconds: float) -> None:
        self.now = max(self.now, min(self.now + seconds, self.limit))

    def remember(self) -> None:
        if not self._history or self._history[-1][0] < self.now:
            self._history.append((self.now, self.through))

    def wall_time_at(self, arrival: float) -> float:
        """A wall time that had been read up to at `arrival`, or 0. Later calls cannot ask about earlier times."""
        history = self._history
        while len(history) > 1 and history[1][0] <= arrival:
            history.popleft()
        return history[0][1] if history and history[0][0] <= arrival else 0.0
