"""Everything after the journal. This loop owns the clock, so that the stages need none."""

import asyncio
import time
from collections.abc import Callable

from tracegrade.otlp.signals import Signal
from tracegrade_collector.damage import is_intact, stand_ins, traces_in
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.pipeline.checkpoint import Ledger
from tracegrade_collector.pipeline.pressure import Pressure
from tracegrade_collector.pipeline.router import Router
from tracegrade_collector.pipeline.sessions import Sessions
from tracegrade_collector.pipeline.turns import is_sampled
from tracegrade_collector.processors.chain import Chain
from tracegrade_collector.scoring.service import Grader
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import TRACE_LOGS, TURNS, Assigned, Integrity, Record, Revoked, lane_of
from tracegrade_collector.store.base import Store
from tracegrade_collector.store.formats import Gap, Loss
from tracegrade_collector.supervision import contained, report, spawn
from tracegrade_collector.system.tuning import release_memory
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.tracker import Tracker

_TICK = 0.05
_PAUSE = 0.005  # between looks at whether spans may be read again
_BURST = 16 * 2**20
_SIGNALS, _SIDE_SIGNALS = tuple(Signal), (Signal.LOGS, Signal.METRICS)
# Of the 25 s that a shutdown may take
_SCORE_SECONDS, _EXPORT_SECONDS = 15, 21
# Of a hand-over, which holds up the rebalance of the whole group
_HANDOVER_SCORE_SECONDS, _HANDOVER_EXPORT_SECONDS = 10, 3


class Pipeline:
    def __init__(self, settings: Settings, journal: Store, grader: Grader, outbox: Outbox, metrics: Metrics) -> None:
        self._journal, self._grader, self._outbox = journal, grader, outbox
        self._ledger, self._thinning = Ledger(settings, journal), settings.keep_rate < 1
        self._chain = Chain(settings, journal, grader, outbox, self._ledger, metrics)
        self._tracker = Tracker(settings, grader.plan, self._chain, self._ledger, metrics)
        self._router = Router(settings, grader.plan, self._tracker, outbox, self._ledger, metrics)
        self._pressure = Pressure(settings, journal, self._tracker, grader, outbox, metrics)
        self.sessions = Sessions(settings, journal, grader, outbox, self._ledger, self._chain.log_events, metrics)
        self._moved_at = time.monotonic()
        self._routing = asyncio.Lock()
        self._leaving: set[int] = set()  # partitions that are being handed over

    @property
    def stalled_seconds(self) -> float:
        """How long spans have waited unread although the outbox had room, and no backlog was being paced."""
        return time.monotonic() - self._moved_at if self._journal.lag else 0.0

    async def run(self) -> None:
        last_tick = last_sweep = 0.0
        routed = 0  # bytes since memory was last given back
        busy = False  # since the last sweep
        while True:
            lanes = self._lanes_with_room()
            plan = self._grader.plan
            assembled = 1 if self._thinning or plan.session_rate else plan.trace_rate
            values = await self._journal.read(_TICK if Signal.TRACES in lanes else _PAUSE, lanes, assembled)
            async with self._routing:
                for value in values:
                    if isinstance(value, Record):
                        await self._route_alone(value)
                        routed, busy = routed + value.size, True
                    elif isinstance(value, Assigned):
                        self._ledger.adopt(value.closed)
                    else:
                        self._leaving.update(value.partitions)
                        spawn(self._hand_over(value))
            await asyncio.sleep(0)
            if (now := time.monotonic()) - last_tick >= _TICK * 0.9:
                last_tick = now
                with contained("tick"):
                    self._tick()
                if now - last_sweep >= 1:
                    last_sweep = now
                    self._ledger.expire(caught_up=self._journal.lag < 1)
                    if routed > _BURST and not busy:
                        routed = 0
                        release_memory()
                    busy = False
                    self._journal.note_turns(self._awaited_turns())

    def _lanes_with_room(self) -> list[str]:
        lanes: list[str] = [signal for signal in _SIDE_SIGNALS if self._router.has_room_for(signal)]
        if self.sessions.ask_for_turns():
            lanes.append(TURNS)
        if self._pressure.may_read:
            lanes.append(Signal.TRACES)
        return lanes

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
        await self._journal.set_aside(record, payload)
        if lane_of(record.stream) == TURNS:
            self.sessions.lose(record, Loss.DAMAGED)
        else:
            self._give_up_scores(record, payload, then=lambda: self._ledger.settle(record))

    def _give_up_scores(self, record: Record, payload: bytes, then: Callable[[], None] = lambda: None) -> None:
        """Neither the traces that have a part in this record nor their sessions may be scored."""
        self._journal.note_gap(traces_in(record, payload), Gap.DAMAGED)
        plan, turns = self._grader.plan, []
        if plan.session_rate:
            with contained("records"):
                turns = [turn for turn in stand_ins(record, payload) if is_sampled(turn, plan)]

        async def tell_sessions() -> None:
            await asyncio.gather(*map(self._journal.append_turn, turns))
            then()

        spawn(tell_sessions())

    async def _route(self, record: Record) -> None:
        if lane_of(record.stream) == Signal.TRACES:
            self._moved_at = time.monotonic()
            if record.partition in self._tracker.assemblers and self._journal.lag > _TICK:
                # In a backlog, a tick spans many arrivals. Closing must not depend on how fast we read.
                self._close_due(record.partition, record.arrival)
        if record.stream == Signal.TRACES:
            await self._router.route_spans(record, self._pressure.delay)
        elif record.stream == TRACE_LOGS:
            self._router.join_logs(record)
        elif record.stream in _SIDE_SIGNALS:
            self._router.forward(record, record.payload)
        else:
            self.sessions.add(record)

    def _close_due(self, partition: int, now: float) -> None:
        with contained("tick"):
            self._tracker.close_due(partition, now)

    def _tick(self) -> None:
        for partition in self._tracker.assemblers.keys() - self._leaving:
            self._close_due(partition, self._journal.clock(partition))
        if self._outbox.full or not self._journal.lag or self._pressure.scorers_behind():
            self._moved_at = time.monotonic()
        self._pressure.update()
        self._router.count_unsampled()
        self._grader.plan.tick(self._journal.share)
        if self._chain.traces:
            self._grader.plan.pool.warm_up()
        if spending := self._grader.spending:
            spending.budget.share = self._journal.share
            spending.save()

    def _awaited_turns(self) -> dict[int, float]:
        """The earliest arrival, by partition, of the closed traces that may yet become turns."""
        awaited: dict[int, float] = {}
        for trace in self._chain.traces if self._grader.plan.session_rate else ():
            grading = trace.grading
            if grading and (grading.summary is None or trace.keep is None or trace.in_flight):
                awaited[trace.partition] = min(trace.last_seen, awaited.get(trace.partition, trace.last_seen))
        return awaited

    async def drain(self) -> None:
        """Forward everything, with scores where there is time. `run` keeps going meanwhile."""
        start, tracker, chain = time.monotonic(), self._tracker, self._chain
        self.sessions.paused = True
        self._outbox.hurry(start + _EXPORT_SECONDS)
        if await self._journal.leave():  # the rest of an open trace goes to the next owner, and so must all of it
            return
        if await _within(start + _SCORE_SECONDS, lambda: not self._journal.lag and not self._routing.locked()):
            for assembler in tracker.assemblers.values():
                for trace in assembler.close_rooted():
                    tracker.closed(trace)
            self._release(only_open=True)
        await _within(
            start + _SCORE_SECONDS, lambda: self.sessions.idle and not any(each.waiting for each in chain.traces)
        )
        self._release(only_open=False)
        await _within(start + _EXPORT_SECONDS, self._emptied)

    def _release(self, *, only_open: bool) -> None:
        """Let held spans go. Their traces stay in the journal, and are scored after the restart."""
        self._tracker.holding = False
        for trace in list(self._chain.traces):
            if trace.reason is None or not only_open:
                trace.holds, trace.overdue = False, True
                self._chain.advance(trace)

    def _emptied(self) -> bool:
        in_flight = any(trace.in_flight for trace in self._chain.traces)
        unread = any(map(self._journal.lag_of, _SIGNALS))
        return not (unread or self._routing.locked() or in_flight) and self._outbox.idle

    async def _hand_over(self, revoked: Revoked) -> None:
        """Finish the closed traces of these partitions, and let go of the open ones."""
        partitions = revoked.partitions

        def finished() -> bool:
            closed = any(each.partition in partitions and each.reason for each in self._chain.traces)
            return not (closed or self.sessions.busy_in(partitions))

        if not revoked.lost:
            await _within(time.monotonic() + _HANDOVER_SCORE_SECONDS, finished)
        self._tracker.drop(partitions)
        # What is on its way out arrives anyway, so the next owner must hear of it.
        await _within(time.monotonic() + _HANDOVER_EXPORT_SECONDS, lambda: self._outbox.idle)
        await self.sessions.drop(partitions)
        self._leaving.difference_update(partitions)
        self._ledger.flush()
        self._journal.release(revoked)

    async def close(self) -> None:
        self._ledger.flush()
        if self._grader.spending:
            self._grader.spending.save()
        await self.sessions.close()


async def _within(deadline: float, condition: Callable[[], bool]) -> bool:
    while not condition():
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(0.02)
    return True
