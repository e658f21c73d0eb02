"""Runs an export schedule against a model of a backend, in simulated time."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

from tracegrade.otlp.groups import Origin, join, split
from tracegrade_collector.exporter.pending import PendingExport
from tracegrade_collector.exporter.schedule import Schedule
from tracegrade_collector.exporter.suspects import Piece
from tracegrade_collector.exporter.transport import TimedOut

HANG = object()


@dataclass
class Model:
    """`rate` is in bytes a second. Requests share it in `turns`, `fairly`, or not at all (`each` has it whole)."""

    rate: float = 1e9
    shares: str = "turns"
    latency: float = 0.002  # which requests spend side by side
    overhead: float = 0.0  # which takes the backend's time
    finishes_abandoned: bool = True
    gateway_timeout: float = math.inf
    answer: object = lambda request: None  # at arrival: an ExportError, HANG, or None to store it


@dataclass(eq=False)
class Request:
    piece: Piece
    at: float
    deadline: float
    size: int
    heads: list  # the start of each item
    others: int  # in flight
    work: float = 0.0  # bytes
    reply_at: float = math.inf
    error: object = None

    @property
    def is_poisoned(self):
        return any(head.startswith(b"!") for head in self.heads)


@dataclass
class Simulation:
    model: Model
    timeout: float = 10
    seed: int = 0
    now: float = 0.0
    requests: list = field(default_factory=list)
    stored: Counter = field(default_factory=Counter)
    parked: list = field(default_factory=list)
    timeouts: int = 0
    items: int = 0

    def __post_init__(self):
        self.schedule = Schedule(self.timeout, rng=random.Random(self.seed))
        self.journal = []  # what waits for room in the schedule
        self.unsettled = set()  # what a restart would send
        self._waiting, self._working = [], []

    def send(self, requests=1, items=50, size=10_000, poison=lambda number: False):
        """Give the start of each item, which is ! for poison."""
        sent = []
        for _ in range(requests):
            numbers = range(self.items, self.items + items)
            heads = [b"%c%09d" % (b"!" if poison(number) else b".", number) for number in numbers]
            self.items += items
            self.unsettled.update(heads)
            self.journal.append((heads, size))
            sent += heads
        return sent

    @property
    def repeats(self):
        return self.stored.total() - len(self.stored)

    def drain(self, limit=3600):
        """Seconds until nothing is left."""
        start = self.now
        self.run(limit, until_idle=True)
        assert not self.unsettled, f"{len(self.unsettled)} items are left"
        return self.now - start

    def run(self, seconds, until_idle=False):
        end = self.now + seconds
        while self.now < end and not (until_idle and self.schedule.idle and not self.journal):
            while self.journal and not self.schedule.full:
                self._put(*self.journal.pop(0))
            while isinstance(wake_at := self.schedule.take(self.now), Piece):
                self._start(wake_at)
            assert wake_at > self.now
            self._advance(min(wake_at, end, *(min(each.reply_at, each.deadline) for each in self._waiting)))
            for request in [each for each in self._waiting if min(each.reply_at, each.deadline) <= self.now]:
                self._end(request)

    def _put(self, heads, size):
        def settle(part):
            self.unsettled.difference_update(heads[part.start : part.stop])

        payload = join([(Origin(b"", b""), [head.ljust(size) for head in heads])])
        self.schedule.put(PendingExport(payload, len(heads), lambda: settle(range(len(heads))), settle), self.now)

    def _start(self, piece):
        model, payload = self.model, piece.payload()
        seconds = min(self.schedule.window.seconds_for(piece.size, piece.items, piece.timeouts), model.gateway_timeout)
        heads = [item[:10] for _, items in split(payload) for item in items]
        request = Request(piece, self.now, self.now + seconds, len(payload), heads, len(self._waiting))
        request.error = model.answer(request)
        self.requests.append(request)
        self._waiting.append(request)
        if request.error is None:
            request.work = model.overhead * model.rate + request.size
            self._working.append(request)
        elif request.error is not HANG:
            request.reply_at = self.now + model.latency

    def _advance(self, until):
        """To that time, or to when the backend has stored a request if that is sooner."""
        active = self._working[:1] if self.model.shares == "turns" else list(self._working)
        rate = self.model.rate / (len(active) if active and self.model.shares == "fairly" else 1)
        until = min([until, *(self.now + each.work / rate for each in active)])
        for request in active:
            request.work -= (until - self.now) * rate
            if request.work < rate * 1e-9:
                self._working.remove(request)
                self.stored.update(request.heads)
                request.reply_at = until + self.model.latency
        self.now = until

    def _end(self, request):
        self._waiting.remove(request)
        if request.reply_at > self.now:
            self.timeouts += 1
            request.error = TimedOut("no reply in time")
            if request in self._working and not self.model.finishes_abandoned:
                self._working.remove(request)
        if request.error is None:
            self.schedule.accepted(request.piece, self.now)
        elif self.schedule.failed(request.piece, request.error, self.now):
            self.parked += request.heads
        else:
            return
        for callback in self.schedule.finish(request.piece, self.now):
            callback()
