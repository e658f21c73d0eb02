"""Reads the journal, tells the table what has happened and what time it is, drains at shutdown, and hands over."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tracegrade.otlp.signals import Signal
from tracegrade_collector.alerts.service import Alerts
from tracegrade_collector.damage import is_intact, stand_ins, traces_in
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.pipeline.checkpoint import Checkpointer
from tracegrade_collector.pipeline.dispatch import Dispatcher
from tracegrade_collector.pipeline.feedback import FeedbackStage
from tracegrade_collector.pipeline.pressure import Pressure
from tracegrade_collector.pipeline.router import Router
from tracegrade_collector.pipeline.sessions import SessionScorer
from tracegrade_collector.pipeline.turns import is_sampled
from tracegrade_collector.processors.chain import Chain
from tracegrade_collector.results.keeper import Keeper
from tracegrade_collector.scoring.service import ScoringService
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import SCORES, TRACE_LOGS, TURNS, Assigned, Integrity, Read, Record, Revoked, lane_of
from tracegrade_collector.store.base import Store
from tracegrade_collector.store.formats import Gap, Loss
from tracegrade_collector.supervision import contained, keep_running, report, spawn
from tracegrade_collector.table.table import TraceTable
from tracegrade_collector.table.trace import Phase
from tracegrade_collector.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from tracegrade_collector.score_api.writer import ScoreWriter

_TICK = 0.05
_PAUSE = 0.005  # between looks at whether spans may be read again
_SIGNALS, _SIDE_SIGNALS = tuple(Signal), (Signal.LOGS, Signal.METRICS)
# Of the 25 s that a shutdown may take
_SCORE_SECONDS, _EXPORT_SECONDS, _SCORE_API_SECONDS = 15, 21, 3
# Of a hand-over, which holds up the rebalance of the whole group
_HANDOVER_SCORE_SECONDS, _HANDOVER_EXPORT_SECONDS = 10, 3


class Pipeline:
    """Everything from the journal to the outbox."""

    def __init__(
        self, settings: Settings, store: Store, scoring: ScoringService, outbox: Outbox, metrics: Metrics
    ) -> None:
        self._store, self._scoring, self._outbox = store, scoring, outbox
        checkpointer = self._checkpointer = Checkpointer(store)
        table = self._table = TraceTable(settings, scoring, store.gap_in, metrics)
        self.results = Keeper(settings, metrics)
        self._alerts = Alerts(settings, self.results, metrics, leads=lambda: 0 in self._partitions)
        self.scores: ScoreWriter | None = None
        if settings.score_api:
            from tracegrade_collector.score_api import writer

            self.scores = writer.ScoreWriter(settings, store, outbox, checkpointer.settle, metrics)
        chain = Chain(settings, outbox, self.results, self.scores.keep if self.scores else None)
        feedback = self.feedback = FeedbackStage(
            settings, store, table, scoring, chain, checkpointer, self.results, metrics
        )
        self._dispatcher = Dispatcher(table, scoring, chain, store, checkpointer, feedback)
        self._router = Router(settings, store, scoring, table, outbox, checkpointer, feedback, metrics)
        self._ordinary = self._router.ordinary
        self._sessions = SessionScorer(settings, store, scoring, chain, outbox, checkpointer)
        self._pressure = Pressure(settings, store, table, scoring, outbox, metrics)
        self._partitions: set[int] = set()  # ours, and not being handed over
        self._is_routing = False
        self._moved_at = time.monotonic()
        metrics.gauge("open_traces", "Traces that wait for more spans.", lambda: table.open_count)

    @property
    def stalled_seconds(self) -> float:
        """How long spans have waited unread although the outbox had room, and no backlog was being paced."""
        return time.monotonic() - self._moved_at if self._store.lag else 0.0

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_hold_times())
            tasks.create_task(self._take_results())
            tasks.create_task(self.results.run())
            tasks.create_task(self.feedback.run())
            tasks.create_task(keep_running("alerts", self._alerts.run))
            tasks.create_task(keep_running("sessions", self._sessions.run))
            if self.scores:
                tasks.create_task(keep_running("score_api", self.scores.run))
            await self._read()

    async def _keep_hold_times(self) -> None:
        """Apart from reading, which may wait for the disk."""
        while True:
            with contained("tick"):
                self._table.tick(time.monotonic(), exporter_is_full=self._outbox.full)
                self._ordinary.tick(time.monotonic(), self._pressure.ordinary_room)
            self._dispatcher.run()
            await asyncio.sleep(_TICK)

    async def _take_results(self) -> None:
        while True:
            for update in await self._scoring.updates():
                try:
                    if update.request.earlier is not None:
                        self.feedback.diagnoses.scored(update)
                    else:
                        (self._sessions if update.request.session else self._table).scored(update)
                except Exception as error:
                    report("scoring", error)
            self._dispatcher.run()

    async def _read(self) -> None:
        last_tick = last_sweep = 0.0
        while True:
            lanes = self._lanes_with_room()
            values = await self._store.read(_TICK if Signal.TRACES in lanes else _PAUSE, lanes, self._router.rate)
            self._is_routing = True
            for value in values:
                await self._take(value)
                self._dispatcher.run()
            self._is_routing = False
            await asyncio.sleep(0)
            if (now := time.monotonic()) - last_tick >= _TICK * 0.9:
                last_tick = now
                with contained("tick"):
                    self._tick()
                self._dispatcher.run()
            if now == last_tick and now - last_sweep >= 1:
                last_sweep = now
                self._sweep(now)

    def _lanes_with_room(self) -> list[str]:
        lanes: list[str] = [signal for signal in _SIDE_SIGNALS if self._router.has_room_for(signal)]
        if self._sessions.ask_for_turns():
            lanes.append(TURNS)
        if self.scores and self.scores.has_room:
            lanes.append(SCORES)
        if self._pressure.may_read:
            lanes.append(Signal.TRACES)
        return lanes

    async def _take(self, value: Read) -> None:
        if isinstance(value, Record):
            await self._route_alone(value)
        elif isinstance(value, Assigned):
            self._partitions.add(value.partition)
            self._table.assigned(value.closed)
            self._ordinary.assigned(value)
        else:
            self._partitions -= value.partitions
            spawn(self._hand_over(value))

    async def _route(self, record: Record) -> None:
        if lane_of(record.stream) == Signal.TRACES:
            self._moved_at = time.monotonic()
            if self._store.lag > _TICK:
                # In a backlog, a tick spans many arrivals. Closing must not depend on how fast we read.
                self._read_up_to(record.partition, record.arrival)
        if record.stream == Signal.TRACES:
            await self._router.route_spans(record, time.monotonic() - self._pressure.delay)
        elif record.stream == TRACE_LOGS:
            await self._router.join_logs(record)
        elif record.stream in _SIDE_SIGNALS:
            self._router.forward(record, record.payload)
        elif self.scores and record.stream == SCORES:
            self.scores.add(record)
        else:
            self._sessions.add(record)

    def _read_up_to(self, partition: int, arrival: float) -> None:
        with contained("tick"):
            self._ordinary.read_up_to(partition, arrival)
            self._table.read_up_to(partition, arrival)
            self.feedback.desk.read_up_to(partition, arrival)

    def _tick(self) -> None:
        for partition in self._partitions:
            self._read_up_to(partition, self._store.clock(partition))
        self._dispatcher.run()
        if self._outbox.full or not self._store.lag or self._pressure.scorers_behind():
            self._moved_at = time.monotonic()
        self._pressure.update()
        self._scoring.tick()
        if self._table.traces:
            self._scoring.active.pool.warm_up()

    def _sweep(self, now: float) -> None:
        self._table.expire(now, caught_up=self._store.lag < 1)
        self._ordinary.renew(now, self._table.traces)
        traces = self._table.traces if self._scoring.session_rate else ()
        self._sessions.expect([trace for trace in traces if trace.may_become_turn])

    # Records that are damaged, or that our own code fails on

    async def _route_alone(self, record: Record) -> None:
        """Whatever is wrong with a record, the next one is read."""
        payload = record.payload
        if record.integrity is not Integrity.SOUND and not is_intact(record, payload):
            await self._set_aside(record, payload)
            return
        try:
            await self._route(record)
        except Exception as error:
            report("records", error)
            if not (record.stream in _SIGNALS and is_intact(record, payload) and self._forward_anyway(record, payload)):
                await self._set_aside(record, payload)

    def _forward_anyway(self, record: Record, payload: bytes) -> bool:
        """Some of its spans may have gone ahead, and then repeat."""
        with contained("records"):
            self._give_up_scores(record, payload)
            self._router.forward(record, payload)
            return True
        return False

    async def _set_aside(self, record: Record, payload: bytes) -> None:
        await self._store.set_aside(record, payload)
        if lane_of(record.stream) == TURNS:
            self._sessions.lose(record, Loss.DAMAGED)
        elif record.stream == SCORES:
            self._checkpointer.settle(record)
        else:
            self._give_up_scores(record, payload, then=lambda: self._checkpointer.settle(record))

    def _give_up_scores(self, record: Record, payload: bytes, then: Callable[[], None] = lambda: None) -> None:
        """Neither the traces that have a part in this record nor their sessions may be scored."""
        self._store.note_gap(traces_in(record, payload), Gap.DAMAGED)
        turns = []
        if rate := self._scoring.session_rate:
            with contained("records"):
                turns = [turn for turn in stand_ins(record, payload) if is_sampled(turn, rate)]

        async def tell_sessions() -> None:
            await asyncio.gather(*map(self._store.append_turn, turns))
            then()

        spawn(tell_sessions())

    # Stopping

    async def drain(self) -> None:
        """Forward everything, with scores where there is time. `run` keeps going meanwhile."""
        start, table = time.monotonic(), self._table
        self._sessions.paused = True
        self._outbox.hurry(start + _EXPORT_SECONDS)
        if await self._store.leave():  # the rest of an open trace goes to the next owner, and so must all of it
            return
        if await _within(start + _SCORE_SECONDS, lambda: not self._store.lag and not self._is_routing):
            table.close_rooted()
            self._stop_holding(Phase.OPEN)

        def all_scored() -> bool:
            return self._sessions.idle and all(trace.phase in (Phase.OPEN, Phase.LEAVING) for trace in table.traces)

        await _within(start + _SCORE_SECONDS, all_scored)
        self._stop_holding(Phase.OPEN, Phase.SCORING, Phase.FOLLOWING)
        await _within(start + _EXPORT_SECONDS, self._is_empty)
        if scores := self.scores:
            await _within(min(time.monotonic() + _SCORE_API_SECONDS, start + _EXPORT_SECONDS), lambda: scores.idle)

    def _stop_holding(self, *phases: Phase) -> None:
        self._ordinary.stop_holding()
        self._table.stop_holding(phases)
        self._dispatcher.run()

    def _is_empty(self) -> bool:
        in_flight = any(trace.in_flight or trace.held for trace in self._table.traces)
        unread = any(map(self._store.lag_of, _SIGNALS))
        return not (unread or self._is_routing or in_flight) and self._outbox.idle

    async def _hand_over(self, revoked: Revoked) -> None:
        """Finish the closed traces of these partitions, and let go of the open ones."""
        partitions = revoked.partitions

        def finished() -> bool:
            closed = any(each.partition in partitions and each.phase is not Phase.OPEN for each in self._table.traces)
            return not (closed or self._sessions.busy_in(partitions))

        if not revoked.lost:
            await _within(time.monotonic() + _HANDOVER_SCORE_SECONDS, finished)
        self._table.revoked(partitions)
        self._ordinary.revoked(partitions)
        self.feedback.revoked(partitions)
        self._dispatcher.run()
        # What is on its way out arrives anyway, so the next owner must hear of it.
        await _within(time.monotonic() + _HANDOVER_EXPORT_SECONDS, lambda: self._outbox.idle)
        self._sessions.stop(partitions)
        if self.scores:
            self.scores.revoked(partitions)
        self._checkpointer.flush()
        self._store.release(revoked)

    def close(self) -> None:
        self._checkpointer.flush()
        self._sessions.stop()


async def _within(deadline: float, condition: Callable[[], bool]) -> bool:
    while not condition():
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(0.02)
    return True
