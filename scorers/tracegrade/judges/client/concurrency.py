"""How many requests a model gets at once: as many as it takes, and no more than it can answer in time.

Providers show their capacity in two ways. Hosted ones refuse what is too much, and the requests still in flight are
then the ones that they took. A server of one's own queues it, and its replies get slower until all of them time out.

A provider that refuses a request while it has fewer than it took before counts them by the second, not at once. Its
requests are then evenly spaced, however long each takes.
"""

import asyncio
import math
import time
from collections import deque
from typing import NamedTuple

FEW = 4  # this many in flight are taken not to queue at the provider
LONGEST_HOLD = 24  # seconds without a rise, so that probing for more costs under a tenth of the capacity
SHARED_SECONDS = 60  # for which a model that was asked keeps its part of the ceiling
_SPELL_GAP_SECONDS = 10  # of freely trying for more, after which a refusal begins a new spell
_SMOOTHING = 0.2
_MARGIN = 0.97  # of the rate at which the provider refused
_SLOWEST_RATE = 0.1  # requests a second
_RECORD_SECONDS = 30  # for which it is remembered how many the provider took at once


class Ceiling:
    """The most requests to one address. Its models each get a part, so that one that hangs cannot take it all."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._asked_at: dict[object, float] = {}

    def part_of(self, model: object) -> int:
        now = self._asked_at[model] = time.monotonic()
        return max(self.size // sum(now - at < SHARED_SECONDS for at in self._asked_at.values()), 1)


class Sent(NamedTuple):
    """How things stood when a request was sent."""

    at: float
    load: int  # the requests in flight, with this one
    answers: int
    refusals: int


class Concurrency:
    """The queue for one model. Each `acquire` is followed by one `release`."""

    def __init__(self, ceiling: Ceiling) -> None:
        self._ceiling = ceiling
        self._taken = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self.in_flight = 0  # the holders of a slot that have sent their request
        self.latency = 0.0
        self._answers = self._refusals = 0
        self._pace, self._paced_at = 0.0, 0.0  # recent answers a second, and when that was so

        self._limit = float(ceiling.size)  # the requests at once that the provider takes
        self._refused_at = 0  # the limit that the last refusal set
        self._refusing_since = math.inf  # the first refusal's time, until a request sent after it is answered
        self._limited_since = 0.0  # when it began to refuse at about the present level
        self._held_until = 0.0  # until when the limit may not rise
        self._careful_until = 0.0  # until when it rises only slowly
        self._next_start = 0.0

        self._record, self._record_at = 0, 0.0  # the most that it has lately taken at once, and when
        self._rate = self._refused_rate = math.inf  # requests a second, if that is what it counts
        self._starts: deque[float] = deque()  # of the last second's requests, but for those that it refused

        self._timely = math.inf  # the requests at once that the provider answers in time
        self._mean_load = 0.0  # the mean of the requests in flight when one is sent
        self._unqueued_latency = 0.0

    async def acquire(self) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        self._taken -= 1
        self._admit()

    def early_by(self) -> float:
        """Seconds until the next request is due. A provider that counts by the second refuses a burst."""
        if self._rate < math.inf:
            gap, slack = 1 / self._rate, 0.01
        elif self._refused_at and self._limit < self._ceiling.size:
            gap, slack = _MARGIN * self.latency / self._limit, self.latency / 8
        else:
            return 0.0
        now = time.monotonic()
        if (early := self._next_start - now) <= 0:
            self._next_start = max(self._next_start, now - slack) + gap
        return early

    @property
    def is_over_limit(self) -> bool:
        """Whether the limit has fallen since the holder of a slot got it."""
        return self.in_flight + 1 > self._allowed()

    def send(self) -> Sent:
        """The caller takes one from `in_flight` when the request has ended, and then says how."""
        self.in_flight += 1
        self._starts.append(now := time.monotonic())
        while self._starts[0] < now - 1:
            self._starts.popleft()
        return Sent(now, self.in_flight, self._answers, self._refusals)

    def answered(self, sent: Sent, time_limit: float) -> None:
        now, load = time.monotonic(), sent.load
        seconds = now - sent.at
        self._answers += 1
        self._pace, self._paced_at = self._pace_at(now) + 1 / self._averaging_seconds, now
        if sent.at > self._refusing_since:
            self._refusing_since = math.inf
        at_once = load - (self._refusals - sent.refusals)
        if at_once >= self._record or now > self._record_at + _RECORD_SECONDS:
            self._record, self._record_at = at_once, now
        if now >= self._held_until:
            self._try_for_more(load, is_careful=now < self._careful_until)
        self.latency = _smoothed(self.latency, seconds)
        self._mean_load = _smoothed(self._mean_load, load)
        if load <= FEW:
            self._unqueued_latency = _smoothed(self._unqueued_latency, seconds)
        # By Little's law, this many in flight are answered within the time that we can spare.
        spare = max(time_limit / 6, 2 * self._unqueued_latency)
        self._timely = max(self._mean_load * spare / max(self.latency, 1e-6), FEW)

    def refused(self, sent: Sent, retry_after: float) -> None:
        """The provider had no room for this request."""
        self._refusals += 1
        if sent.at in self._starts:
            self._starts.remove(sent.at)
        if sent.at > self._refusing_since:
            return  # a quota that is used up says nothing about how many it takes at once
        now = time.monotonic()
        is_known = self._lower_rate(now) if self._counts_rate(sent, now) else self._lower_limit(sent, now)
        self._refusing_since = min(self._refusing_since, now)
        self._next_start = max(self._next_start, now + retry_after)  # or the wait would end in a burst
        if now < self._held_until:
            return
        if not is_known or now > self._careful_until + _SPELL_GAP_SECONDS:
            self._limited_since = now
        # A limit is believed for about as long as it has lasted, so that a short spell of refusals is soon over.
        lasted = min(now - self._limited_since, LONGEST_HOLD)
        self._held_until = now + max(retry_after + min(retry_after, 1) * lasted, 0.1)
        self._careful_until = self._held_until + lasted / 2

    def _counts_rate(self, refused: Sent, now: float) -> bool:
        if not self._starts and self._pace_at(now) < _SLOWEST_RATE:  # it took nothing lately, so there is no rate
            return False
        if self._rate < math.inf:  # a rate that is a little too high also puts one more in flight
            return refused.load <= self._record + 1
        # The record can be a little high, since it counts replies that were already on their way to us.
        return refused.load <= max(0.85 * self._record, 1)

    def _lower_limit(self, sent: Sent, now: float) -> bool:
        """Gives whether the last refusal came at about this level."""
        # Its capacity is the larger of two counts: the requests that it took beside this one, and its recent load.
        taken = max(self.in_flight + self._answers - sent.answers, round(self._pace_at(now) * self.latency), 1)
        is_known = taken <= 1.25 * self._refused_at + 1
        self._rate, self._limit = math.inf, min(self._limit, taken)
        self._refused_at = int(self._limit)
        return is_known

    def _lower_rate(self, now: float) -> bool:
        """Gives whether the last refusal came at about this level."""
        taken = _MARGIN * max(len(self._starts), self._pace_at(now))
        is_known = taken <= 1.25 * self._refused_rate
        is_first = self._refusing_since == math.inf
        self._rate = self._refused_rate = min(taken, self._rate * (_MARGIN if is_first else 1))
        self._limit = max(self._limit, 2 * self._rate * self.latency + 2)
        return is_known

    def _try_for_more(self, load: int, *, is_careful: bool) -> None:
        """Slowly near the level of the last refusals, and fast once it is well past."""
        is_near = is_careful and self._rate <= 1.15 * self._refused_rate
        is_lifted = self._rate > 1.3 * self._refused_rate
        self._rate += 0.03 if is_near else 2 if is_lifted else 0.3
        if self._rate > 4 * len(self._starts) + 4:  # the traffic is far below it
            self._rate = math.inf
        if load + 1 > self._limit / 2:
            is_near = is_careful and self._limit <= 1.25 * self._refused_at + 1
            self._limit = min(self._limit + (max(0.5 / self._limit, 0.1) if is_near else 1), self._ceiling.size)

    def timed_out(self) -> None:
        self._timely = max(min(self._timely, self.in_flight / 2), FEW)

    @property
    def _averaging_seconds(self) -> float:
        return 3 + 2 * self.latency

    def _pace_at(self, now: float) -> float:
        return self._pace * math.exp((self._paced_at - now) / self._averaging_seconds)

    def _allowed(self) -> float:
        return min(self._limit, self._timely, self._ceiling.part_of(self))

    def _admit(self) -> None:
        allowed = self._allowed()
        while self._waiting and self._taken + 1 <= allowed:
            if not (turn := self._waiting.popleft()).done():
                self._taken += 1
                turn.set_result(None)


def _smoothed(mean: float, value: float) -> float:
    return mean + (value - mean) * _SMOOTHING if mean else value
