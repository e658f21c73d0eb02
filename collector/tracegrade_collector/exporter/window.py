"""How much to have in flight, and in how many requests. No I/O: it is told the time and what happened.

A request that times out is wasted or stored twice, so the window grows only as far as latency shows to be safe. It
aims at the backend's quickest reply plus an allowance for transfer and queueing: a backend that is far away but has
room gets large requests, and one that is near but slow gets small ones.
"""

import math
from dataclasses import dataclass

from tracegrade_collector.exporter.destination import DEFAULT_TIMEOUT

MAX_BATCH = 4 * 2**20 - 4096  # receivers take 4 MiB by default, framing included
MOST_REQUESTS = 4
_FIRST_BYTES, _FEWEST_BYTES = 128 * 2**10, 4 * 2**10
_QUICK_SECONDS, _QUICK_BATCH = 0.25, 2**20
_SLOW_LINK = 200_000  # bytes a second
_MOST_GROWTH = 8
_LATE_ROUNDS = 12
_MEMORY_SECONDS = 300


@dataclass(slots=True)
class Flight:
    """A request on its way."""

    size: int
    sent_at: float
    bytes_ahead: int  # in flight when it left
    requests_ahead: int
    bytes_before: int  # accepted before it left
    requests_before: int


class Window:
    """Bytes and requests that may be in flight."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._budget = timeout or DEFAULT_TIMEOUT  # seconds for a request; less if a gateway gives up sooner
        self._budget_until = math.inf
        self._accepted_bytes = self._accepted_requests = 0
        self._accepted_at = self._overlap_until = self._restrained_until = -math.inf
        self._restraint = 0.0  # seconds between tries at one more request in flight
        self._rate: float = _SLOW_LINK  # bytes a second, as last measured
        self._most_requests = MOST_REQUESTS
        self.latency = 0.0  # of the last request that was accepted
        self.restart(-math.inf)

    def restart(self, now: float) -> None:
        """What was learned of the backend's speed no longer holds. One small request measures it anew."""
        self.size = self._first
        self._quickest = math.inf  # the latency of the quickest reply since, taken as the fixed cost of a request
        self._late_rounds = 0
        self._restarted_at = self._confirmed_at = self._late_at = now

    def refresh(self, now: float) -> None:
        """Forget what is too old to hold."""
        if now >= self._restrained_until and self._most_requests < MOST_REQUESTS:
            self._most_requests += 1
            self._restrained_until = now + self._restraint
        if now >= self._budget_until:
            self._budget, self._budget_until = self._timeout or DEFAULT_TIMEOUT, math.inf
        if now - self._confirmed_at > 3 * self._budget:  # light traffic says nothing of what the backend takes now
            self.size, self._confirmed_at = min(self.size, self._first), now

    @property
    def requests(self) -> int:
        if self._quickest == math.inf:
            return 1
        # A backend that serves one at a time pays its fixed cost for each, so it is better off with few.
        are_cheap = self._accepted_at < self._overlap_until or self._quickest < self._budget / 200
        return min(MOST_REQUESTS if are_cheap else 2, self._most_requests)

    @property
    def batch(self) -> float:
        """Bytes above which a request is cut."""
        if self._timeout is None:  # nothing is cut off, and the terminal view needs whole traces
            return MAX_BATCH
        return min(max(self.size / self.requests, min(self.size, self._first)), MAX_BATCH)

    @property
    def _is_quick(self) -> bool:
        """Whether the backend answers so soon that fewer copies matter more than fewer requests."""
        return self.latency < _QUICK_SECONDS and self._quickest < _QUICK_SECONDS / 10

    @property
    def fills(self) -> bool:
        """Whether full requests are worth the cutting."""
        return self._timeout is not None and not self._is_quick

    @property
    def gather(self) -> float:
        """Bytes up to which requests are joined."""
        return min(self.batch, _QUICK_BATCH) if self._is_quick else self.batch

    def seconds_for(self, size: int, items: int, timeouts: int) -> float | None:
        """The time limit of a request. A large item cannot be cut, so it gets the time that it needs."""
        if self._timeout is None or items > 1 or size <= self._first:
            return self._timeout
        return max(self._timeout, 2 * size / self._rate) * 2.0 ** min(timeouts, 4)

    def sent(self, size: int, bytes_ahead: int, requests_ahead: int, now: float) -> Flight:
        return Flight(size, now, bytes_ahead, requests_ahead, self._accepted_bytes, self._accepted_requests)

    def accepted(self, flight: Flight, now: float) -> None:
        latency = self.latency = max(now - flight.sent_at, 1e-6)
        load = self._load(flight)
        self._accepted_bytes += flight.size
        self._accepted_requests += 1
        gap, self._accepted_at = now - self._accepted_at, now
        if flight.sent_at < self._restarted_at:
            return
        # A small request that went alone and was slow all the same shows that the fixed cost has risen.
        is_smallest = load == flight.size <= self._first and latency > self._target
        self._quickest = latency if is_smallest else min(self._quickest, latency)
        if gap < max(self._quickest / 2, latency / 8):  # too close for a backend that serves one at a time
            self._overlap_until = now + 6 * self._budget
        if load > self._first / 2:
            self._rate = load / latency
        had_to_wait = flight.requests_ahead and latency > 1.8 * self._quickest and gap > 0.9 * self._quickest
        if had_to_wait and self.requests == 2 and self._quickest > self._budget / 12:
            self.restrain(6 * self._budget, now)
        if latency <= self._target:
            self._grow(load, latency, now)
        else:
            self._shrink(load, latency, now)
        self._count_late_round(flight, latency, now)

    def timed_out(self, flight: Flight, now: float) -> None:
        if flight.sent_at < self._restarted_at:
            return
        waited = now - flight.sent_at
        if self._quickest < math.inf:
            # A gateway gave up before we did.
            if max(self._budget / 10, 2 * self._quickest) < waited < 0.9 * self._budget:
                self._budget, self._budget_until = waited, now + _MEMORY_SECONDS
            if self._quickest > self._budget / 4:  # then a few in a queue are enough to time out
                self.restrain(_MEMORY_SECONDS, now)
        self._rate = min(self._rate, _SLOW_LINK)
        was_first = self._first / 2 < flight.size <= self._first
        self.restart(now)
        if was_first:
            self.size /= 4

    def restrain(self, seconds: float, now: float) -> None:
        """Halve the requests in flight. One more is tried every so many `seconds`."""
        self._most_requests = max(self.requests // 2, 1)
        self._restraint, self._restrained_until = seconds, now + seconds

    @property
    def _first(self) -> float:
        return max(_FIRST_BYTES * min(self._budget / DEFAULT_TIMEOUT, 1), _FEWEST_BYTES)

    @property
    def _target(self) -> float:
        """The latency to aim at: long enough to dwarf the fixed cost, and short enough to survive a slowdown."""
        allowance = max(12 * self._quickest, self._budget / 20)
        return self._quickest + min(allowance, 0.45 * max(self._budget - self._quickest, self._budget / 10))

    def _load(self, flight: Flight) -> int:
        """The bytes that the backend got through during this flight."""
        others = max(flight.bytes_ahead, self._accepted_bytes - flight.bytes_before)
        # Where requests share the backend, a small one is done long before the large ones beside it.
        company = max(flight.requests_ahead, self._accepted_requests - flight.requests_before)
        return flight.size + min(others, company * flight.size)

    def _grow(self, load: int, latency: float, now: float) -> None:
        # The quickest reply includes some transfer, so to count on it as a fixed cost is a bet. This limits the stake.
        safe = 0.6 * self._budget / latency
        hoped = (self._target - self._quickest) / max(latency - self._quickest, 1e-6)
        is_flat = load >= 1.5 * self._first and latency < 1.1 * self._quickest
        size = min(load * min(hoped, max(safe, 4 if is_flat else 2), _MOST_GROWTH), self.requests * MAX_BATCH)
        if size >= 0.8 * self.size:
            self.size, self._confirmed_at = max(size, self.size), now

    def _shrink(self, load: int, latency: float, now: float) -> None:
        self._confirmed_at = now
        if latency > (limit := max(self._target, 0.3 * self._budget)):  # below this it may be mere jitter
            self.size = max(min(self.size, 0.9 * load * limit / latency), _FEWEST_BYTES)

    def _count_late_round(self, flight: Flight, latency: float, now: float) -> None:
        """A fixed cost that has risen looks like a backend that is full, until it is measured anew."""
        if latency < max(self._target / 2, 4 * self._quickest) and latency <= self._target:
            self._late_rounds = 0
        elif flight.sent_at >= self._late_at:
            self._late_rounds += 3 if latency > 1.1 * self._target else 1
            self._late_at = now
            if self._late_rounds >= _LATE_ROUNDS:
                self.restart(now)


class SizeLimit:
    """The size of request that the backend is thought to take. It is tested again, ever more rarely."""

    _LOWEST, _MOST_PATIENCE = 16 * 2**10, 64

    def __init__(self) -> None:
        self.size = math.inf
        self._largest_accepted = 0
        self._patience, self._accepted, self._on_trial = 1, 0, False

    def is_unproven(self, size: int) -> bool:
        return size > max(self._largest_accepted, self._LOWEST)

    def exceeded(self, size: int) -> None:
        if size <= self._largest_accepted:  # the limit has been lowered
            self._largest_accepted = 0
        if self._on_trial:
            self._patience = min(self._patience * 4, self._MOST_PATIENCE)
        self.size = min(self.size, max(size / 2, self._largest_accepted, self._LOWEST))
        self._accepted, self._on_trial = 0, False

    def accepted(self, size: int) -> None:
        if self._on_trial and size > max(self._largest_accepted, 0.75 * self.size):
            self._patience = 1
        self._largest_accepted = max(self._largest_accepted, size)
        self._accepted += size > self.size / 2
        if self._accepted >= self._patience:
            self.size, self._accepted, self._on_trial = self.size * 2, 0, True
