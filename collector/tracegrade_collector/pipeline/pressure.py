"""When there is too much: pause reading, then shed scoring. Only the journal's cap pushes senders back."""

import time
from collections import Counter

from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.pipeline.catch_up import Backlog, CatchUp
from tracegrade_collector.scoring.service import ScoringService
from tracegrade_collector.settings import Settings
from tracegrade_collector.store.base import Store
from tracegrade_collector.table.table import TraceTable
from tracegrade_collector.telemetry.logs import log, warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

# Shedding ends at a lower level than it starts at, so that it does not flap.
_RESUME = 0.8
_OVERSHOOT = 1.1
_JOURNAL_LIMIT = 0.8
# Shedding spares a random share of new traces, or no weight could make up for that time. It halves as shedding lasts.
_MOST_SPARED, _MOST_HALVINGS = 1 / 16, 6
_AHEAD = 16  # queued calls that keep a scorer busy while more of a backlog is read


class Pressure:
    """Turns the loads on memory, journal and workers into the pace of reading, and tells the table when to shed."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        table: TraceTable,
        scoring: ScoringService,
        outbox: Outbox,
        metrics: Metrics,
    ) -> None:
        self._store, self._table, self._scoring, self._outbox = store, table, scoring, outbox
        self._open_room = settings.memory.open_traces
        self._queue_room = settings.memory.worker_queue
        self._patience = max(settings.hold_seconds / 2, 5)
        self.delay = 0.0  # how long scoring has kept the next record waiting
        self._lag, self._updated = 0.0, time.monotonic()
        self._shedding_since = self._updated
        self._catch_up = CatchUp(settings.hold_seconds, settings.settle_seconds, inherited=store.unread_bytes > 0)
        metrics.gauge("shedding", "1 while traces are forwarded unscored.", lambda: int(table.shedding))
        metrics.gauge("journal_lag_seconds", "How long the oldest unread record has waited.", lambda: store.lag)

    @property
    def may_read(self) -> bool:
        if self._outbox.full:
            return False
        return self._table.shedding or not (self._workers_behind or self.scorers_behind())

    @property
    def ordinary_room(self) -> float:
        """Ordinary spans have the memory that open traces leave, and a little in any case."""
        return max(self._open_room * _RESUME - self._table.open_weight, self._open_room / 16)

    def scorers_behind(self) -> set[str]:
        """The slow scorers that the reading of a backlog waits for."""
        scoring, patient = self._scoring, self._scoring.active.pool.patient
        return {
            name
            for name, line in (scoring.active.pool.lines() if patient else ())
            if name in patient and (len(line.calls) > max(line.in_flight, _AHEAD) or scoring.is_crowding(name, 0.5))
        }

    @property
    def _workers_behind(self) -> bool:
        return self._queued_bytes > self._queue_room

    @property
    def _queued_bytes(self) -> int:
        return sum(pool.queued_bytes for pool in self._scoring.active.pools)

    def update(self) -> None:
        table, lag, workers_behind = self._table, self._store.lag, self._workers_behind
        backend_behind = self._outbox.full or self._outbox.failing
        # Lag that downtime, the backend or a new partition brought is not scoring's, and is scored at leisure.
        now = time.monotonic()
        blamed = now - self._updated if workers_behind and not backend_behind else 0
        self.delay = min(max(self.delay + min(lag - self._lag, blamed), 0), lag)
        self._lag, self._updated = lag, now
        self._scoring.targeting.strain = self.delay / self._patience
        self._pace_backlog(now, backend_behind=backend_behind)
        self._give_up(self._open_room * _RESUME, stalled_only=True)
        self._give_up(self._open_room * _OVERSHOOT, stalled_only=False)
        # A full journal is scoring's fault only if it is all read, and the backend keeps up.
        pinned = 0 if backend_behind or (lag > 1 and not workers_behind) else self._store.fullness / _JOURNAL_LIMIT
        if pinned > _OVERSHOOT:
            self._give_up(table.open_weight * _RESUME, stalled_only=False)
            for pool in self._scoring.active.pools:
                pool.shed()

        # Once begun, shedding goes on until the workers' queue has room again.
        still_queued = _RESUME + 0.01 if table.shedding and workers_behind else 0
        waited = max(self.delay / self._patience, still_queued)
        loads = {
            "open traces are near TRACEGRADE_MEMORY_MB": table.open_weight / self._open_room,
            "traces that wait for scores are filling the journal (TRACEGRADE_JOURNAL_MB)": pinned,
            "the scorers cannot keep up (lower their rates, or raise TRACEGRADE_WORKERS)": waited,
        }
        cause = max(loads, key=loads.__getitem__)
        shedding = loads[cause] > (_RESUME if table.shedding else 1)
        if shedding and not table.shedding:
            self._shedding_since = now
            warn_rarely("shedding", "Most new traces are forwarded unscored, because %s.", cause)
        elif table.shedding and not shedding:
            log.debug("Scoring has resumed.")
        table.shedding = shedding
        halvings = min((now - self._shedding_since) // self._patience, _MOST_HALVINGS)
        has_room = max((table.open_weight + self._queued_bytes) / self._open_room, pinned) < _OVERSHOOT
        table.spared = _MOST_SPARED / 2**halvings if has_room else 0

    def _pace_backlog(self, now: float, *, backend_behind: bool) -> None:
        store, pool, catch_up = self._store, self._scoring.active.pool, self._catch_up
        queued: Counter[str] = Counter()
        for name, line in pool.lines():
            queued[name] += len(line.calls)
        backlog = Backlog(
            lag=store.lag,
            unread_bytes=store.unread_bytes,
            fullness=store.fullness,
            admitted=self._scoring.admitted.copy(),
            queued=queued,
            behind=self.scorers_behind(),
        )
        catch_up.update(now, backlog, outage=self._outbox.failing, backend_behind=backend_behind)
        for replaced in self._scoring.active.pools[:-1]:
            replaced.patient = set(replaced.patient) - catch_up.too_slow if catch_up.is_on else ()
        pool.patient = pool.scorers.keys() - catch_up.too_slow if catch_up.is_on else ()

    def _give_up(self, room: float, *, stalled_only: bool) -> None:
        if self._table.shed(room, stalled_only=stalled_only):
            warn_rarely("given up", "Open traces are forwarded unscored: the memory or the journal is nearly full.")
