"""Lets a young learner hear a few verdicts before it chooses on.

A burst or a backlog brings many traces at once. Without this, all its suspects would be chosen blind, before the first
verdict came. A learner that knows much is never ahead of its verdicts, and so nothing waits for it.
"""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Callable

from tracegrade_collector.scoring import Request
from tracegrade_collector.scoring.suspects.learners import Learner


class Turns:
    """The requests that wait for each learner, in order: none for over `seconds`, and in all at most `room` bytes."""

    def __init__(self, seconds: float, room: float, resume: Callable[[Request], None]) -> None:
        self._seconds, self._room, self._resume = seconds, room, resume
        self._waiting: dict[Learner, OrderedDict[Request, float]] = {}  # each with its deadline
        self._bytes = 0
        self._called: tuple[Learner, Request] | None = None

    def has_turn(self, learner: Learner, request: Request) -> bool:
        """If not, the request is resumed when it has."""
        if self._called == (learner, request) or not (learner.is_ahead or learner in self._waiting):
            return True
        if request not in (waiting := self._waiting.setdefault(learner, OrderedDict())):
            waiting[request] = time.monotonic() + self._seconds
            self._bytes += request.size
        return False

    def release_soon(self) -> None:
        if self._waiting:
            asyncio.get_running_loop().call_soon(self.release)

    def release(self, *, everything: bool = False) -> None:
        now = math.inf if everything else time.monotonic()
        for learner, waiting in list(self._waiting.items()):
            while waiting and (not learner.is_ahead or next(iter(waiting.values())) < now or self._bytes > self._room):
                request, _ = waiting.popitem(last=False)
                self._bytes -= request.size
                self._called = learner, request
                self._resume(request)
            if not waiting:
                del self._waiting[learner]
        self._called = None
