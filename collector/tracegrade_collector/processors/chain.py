"""Runs the processors on a trace, and sends what they chose."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any

from tracegrade_collector.assembler import Item, LiveTrace, Place
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.grading.grader import Grader
from tracegrade_collector.journal import Journal
from tracegrade_collector.ledger import Ledger
from tracegrade_collector.metrics import Metrics
from tracegrade_collector.processors import Processor
from tracegrade_collector.processors.annotate import Annotate
from tracegrade_collector.processors.hold import Hold
from tracegrade_collector.processors.keep import Follow, Keep
from tracegrade_collector.processors.log_events import LogEvents
from tracegrade_collector.processors.score import Score
from tracegrade_collector.processors.turns import RecordTurn
from tracegrade_collector.settings import Settings


class Chain:
    def __init__(
        self, settings: Settings, journal: Journal, grader: Grader, outbox: Outbox, ledger: Ledger, metrics: Metrics
    ) -> None:
        self._outbox, self._ledger, self._grader = outbox, ledger, grader
        self.traces: set[LiveTrace] = set()  # every one that has not finished
        self._chores: set[asyncio.Task[None]] = set()
        score = Score(grader, self.advance)
        self.log_events = LogEvents(outbox) if settings.export_log_events else None
        thinning = settings.keep_rate < 1
        processors: list[Processor | None] = [
            score,
            Follow() if thinning else None,
            Hold(settings.hold_seconds, self.advance, lambda: outbox.full),
            Keep(settings.keep_rate, metrics, self.advance) if thinning else None,
            Annotate(score.will_score),
            self.log_events,
            RecordTurn(grader.plan, journal, self.before_finish),
        ]
        self._steps = [processor.process for processor in processors if processor]

    def advance(self, trace: LiveTrace) -> None:
        if trace.decided:
            return
        self.traces.add(trace)
        for process in self._steps:
            process(trace)
        trace.overdue = False
        trace.decided = trace.reason is not None and not trace.waiting
        leaving, outgoing, carried = trace.leaving, trace.outgoing, trace.carried
        if not (leaving or outgoing or trace.decided):
            return
        trace.leaving, trace.outgoing, trace.carried = [], [], []
        for item in leaving:
            item.place = Place.LEFT
        trace.in_flight += 1
        if outgoing:
            self._outbox.add_spans(outgoing, partial(self._landed, trace, leaving, carried))
        else:
            self._landed(trace, leaving, carried)

    def before_finish(self, trace: LiveTrace, chore: Coroutine[Any, Any, None]) -> None:
        """Keep the trace in the journal until `chore` is done."""

        async def run() -> None:
            await chore
            self._landed(trace, [], [])

        trace.in_flight += 1
        self._chores.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._chores.discard)

    def drop(self, trace: LiveTrace) -> None:
        """Let go of a trace without settling it: its partition is another replica's now."""
        self.traces.discard(trace)
        trace.decided = True
        if trace.alarm:
            trace.alarm.pop(trace, None)
        if trace.grading:
            self._grader.cancel(trace.grading)
        self._ledger.abandon(trace)

    def _landed(self, trace: LiveTrace, left: list[Item], carried: list[tuple[str, bytes]]) -> None:
        trace.in_flight -= 1
        if trace.decided and not trace.in_flight and trace in self.traces:
            self.traces.remove(trace)
            self._ledger.finish(trace)
        else:
            self._ledger.sent(trace, left, carried)
