"""When there is too much: pause reading, then shed scoring. Only the journal's cap pushes senders back.

Of `TRACEGRADE_MEMORY_MB`, open traces may take a half, traces that wait for slow scorers a quarter, and the
memory of closed traces an eighth.
"""

import time
from collections import Counter

from tracegrade_collector.assembler import CloseReason
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.pipeline.catch_up import Backlog, CatchUp
from tracegrade_collector.scoring.service import Grader
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store.base import Store
from tracegrade_collector.telemetry.logs import log, warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.tracker import Tracker

# Shedding ends at a lower level than it starts at, so that it does not flap.
_RESUME = 0.8
_OVERSHOOT = 1.1
_JOURNAL_LIMIT = 0.8
_AHEAD = 16  # queued calls that keep a scorer busy while more of a backlog is read


class Pressure:
    def __init__(
        self, settings: Settings, journal: Store, tracker: Tracker, grader: Grader, outbox: Outbox, metrics: Metrics
    ) -> None:
        self._journal, self._tracker, self._grader, self._outbox = journal, tracker, grader, outbox
        self._open_room = settings.memory_mb * MIB / 2
        self._queue_room = settings.memory_mb * MIB / 128
        self._patience = max(settings.hold_seconds / 2, 5)
        self.delay = 0.0  # how long scoring has kept the next record waiting
        self._lag, self._updated = 0.0, time.monotonic()
        self._catch_up = CatchUp(settings.hold_seconds, settings.settle_seconds, inherited=journal.unread_bytes > 0)
        metrics.gauge("shedding", "1 while traces are forwarded unscored.", lambda: int(tracker.shedding))
        metrics.gauge("journal_lag_seconds", "How long the oldest unread record has waited.", lambda: journal.lag)

    @property
    def may_read(self) -> bool:
        if self._outbox.full:
            return False
        return self._tracker.shedding or not (self._workers_behind or self.scorers_behind())

    def scorers_behind(self) -> set[str]:
        """The slow scorers that the reading of a backlog waits for."""
        grader, patient = self._grader, self._grader.plan.pool.patient
        return {
            name
            for name, line in (grader.plan.pool.lines() if patient else ())
            if name in patient and (len(line.calls) > max(line.in_flight, _AHEAD) or grader.is_crowding(name, 0.5))
        }

    @property
    def _workers_behind(self) -> bool:
        return sum(pool.queued_bytes for pool in self._grader.plan.pools) > self._queue_room

    def update(self) -> None:
        tracker, lag, workers_behind = self._tracker, self._journal.lag, self._workers_behind
        backend_behind = self._outbox.full or self._outbox.failing
        # Lag that downtime, the backend or a new partition brought is not scoring's, and is scored at leisure.
        now = time.monotonic()
        blamed = now - self._updated if workers_behind and not backend_behind else 0
        self.delay = min(max(self.delay + min(lag - self._lag, blamed), 0), lag)
        self._lag, self._updated = lag, now
        self._pace_backlog(now, backend_behind=backend_behind)
        self._give_up(self._open_room * _RESUME, stalled_only=True)
        self._give_up(self._open_room * _OVERSHOOT, stalled_only=False)
        # A full journal is scoring's fault only if it is all read, and the backend keeps up.
        pinned = 0 if backend_behind or (lag > 1 and not workers_behind) else self._journal.fullness / _JOURNAL_LIMIT
        if pinned > _OVERSHOOT:
            self._give_up(tracker.weight * _RESUME, stalled_only=False)
            self._grader.shed_queued()

        loads = {
            "open traces are near TRACEGRADE_MEMORY_MB": tracker.weight / self._open_room,
            "traces that wait for scores are filling the journal (TRACEGRADE_JOURNAL_MB)": pinned,
            "the scorers cannot keep up (lower their rates, or raise TRACEGRADE_WORKERS)": max(
                self.delay / self._patience, tracker.shedding and workers_behind and _RESUME + 0.01
            ),
        }
        cause = max(loads, key=loads.__getitem__)
        shedding = loads[cause] > (_RESUME if tracker.shedding else 1)
        if shedding and not tracker.shedding:
            warn_rarely("shedding", "New traces are forwarded unscored, because %s.", cause)
        elif tracker.shedding and not shedding:
            log.debug("Scoring has resumed.")
        tracker.shedding = shedding

    def _pace_backlog(self, now: float, *, backend_behind: bool) -> None:
        journal, pool, catch_up = self._journal, self._grader.plan.pool, self._catch_up
        queued: Counter[str] = Counter()
        for name, line in pool.lines():
            queued[name] += len(line.calls)
        backlog = Backlog(
            lag=journal.lag,
            unread_bytes=journal.unread_bytes,
            fullness=journal.fullness,
            admitted=self._grader.admitted.copy(),
            queued=queued,
            behind=self.scorers_behind(),
        )
        catch_up.update(now, backlog, outage=self._outbox.failing, backend_behind=backend_behind)
        for replaced in self._grader.plan.pools[:-1]:
            replaced.patient = set(replaced.patient) - catch_up.too_slow if catch_up.is_on else ()
        pool.patient = pool.scorers.keys() - catch_up.too_slow if catch_up.is_on else ()

    def _give_up(self, room: float, *, stalled_only: bool) -> None:
        """Close the quietest open traces, unscored, until the rest fit."""
        if (excess := self._tracker.weight - room) <= 0:
            return
        for assembler in sorted(self._tracker.assemblers.values(), key=lambda each: -each.weight):
            for trace in assembler.longest_quiet(stalled_only=stalled_only):
                if excess <= 0:
                    return
                warn_rarely("given up", "Open traces are forwarded unscored: the memory or the journal is nearly full.")
                excess -= trace.weight
                self._tracker.closed(assembler.close(trace, CloseReason.OVERLOADED))
