"""Takes the riskiest share of a stream, one trace at a time. No I/O, no clock."""

import math
from bisect import bisect_left, insort
from collections import deque

_SHORTEST, _LONGEST = 200, 20_000
_TAKEN_IN_WINDOW = 16
_GAIN, _MOST_CREDIT = 0.25, 20


class Quota:
    """A trace is taken if it ranks high among the recent ones.

    Ranks alone would drift from the rate whenever the traffic or the model moves. So each trace earns a part of a call,
    and the bar falls as unused calls add up, and rises as they are overdrawn.
    """

    def __init__(self) -> None:
        self.rate = 0.0
        self._credit = 0.0
        self._recent: deque[float] = deque()
        self._ranked: list[float] = []

    def earn(self, rate: float) -> None:
        """For every trace, also one that is judged for another reason."""
        self.rate = rate
        self._credit = min(self._credit + rate, _MOST_CREDIT)

    def takes(self, risk: float, luck: float) -> bool:
        """`luck` is random in [0, 1), and settles ties."""
        if not self.rate:
            return False
        risk += luck * 1e-9
        above = len(self._ranked) - bisect_left(self._ranked, risk)
        is_taken = (above + 1 - luck) / (len(self._ranked) + 1) <= self.rate * math.exp(_GAIN * self._credit)
        self._credit -= is_taken
        self._recent.append(risk)
        insort(self._ranked, risk)
        while len(self._recent) > min(max(_TAKEN_IN_WINDOW / self.rate, _SHORTEST), _LONGEST):
            del self._ranked[bisect_left(self._ranked, self._recent.popleft())]
        return is_taken

    def forget_ranks(self) -> None:
        """The risks so far are not comparable with those to come."""
        self._recent.clear()
        self._ranked.clear()
