"""Runs the processors on a trace, and sends what they chose."""

from collections.abc import Coroutine
from functools import partial
from typing import Any

from tracegrade_collector.assembler import Item, LiveTrace, Place
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.pipeline.checkpoint import Ledger
from tracegrade_collector.pipeline.turns import RecordTurn
from tracegrade_collector.processors import Processor
from tracegrade_collector.processors.annotate import Annotate
from tracegrade_collector.processors.hold import Hold
from tracegrade_collector.processors.keep import Follow, Keep
from tracegrade_collector.processors.log_events import LogEvents
from tracegrade_collector.processors.score import Score
from tracegrade_collector.scoring.service import Grader
from tracegrade_collector.settings import Settings
from tracegrade_collector.store.base import Store
from tracegrade_collector.supervision import contained, report, spawn
from tracegrade_collector.telemetry.metrics import Metrics


class Chain:
    def __init__(
        self, settings: Settings, journal: Store, grader: Grader, outbox: Outbox, ledger: Ledger, metrics: Metrics
    ) -> None:
        self._outbox, self._ledger, self._grader = outbox, ledger, grader
        self.traces: set[LiveTrace] = set()  # every one that has not finished
        score = Score(grader, self.advance, journal)
        self.log_events = LogEvents(outbox) if settings.export_log_events else None
        self._turns = RecordTurn(grader.plan, journal, self.before_finish)
        thinning = settings.keep_rate < 1
        processors: list[Processor | None] = [
            score,
            Follow() if thinning else None,
            Hold(settings.hold_seconds, self.advance, lambda: outbox.full),
            Keep(settings.keep_rate, metrics, self.advance) if thinning else None,
            Annotate(score.will_score),
            self.log_events,
            self._turns,
        ]
        self._steps = [processor.process for processor in processors if processor]

    def advance(self, trace: LiveTrace) -> None:
        if trace.decided:
            return
        self.traces.add(trace)
        try:
            for process in self._steps:
                process(trace)
        except Exception as error:
            report("processors", error)
            self._forward_as_it_came(trace)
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

    def _forward_as_it_came(self, trace: LiveTrace) -> None:
        """A processor's fault costs the trace its results, and not its spans."""
        if trace.grading:
            self._grader.cancel(trace.grading)
        leaving = trace.leaving = list(dict.fromkeys([*trace.leaving, *trace.held]))
        trace.outgoing, trace.held, trace.carried = [(item.origin, item.raw) for item in leaving], [], []
        trace.waiting, trace.keep = False, True
        if trace.reason:
            with contained("processors"):
                self._turns.give_up(trace)

    def before_finish(self, trace: LiveTrace, chore: Coroutine[Any, Any, None]) -> None:
        """Keep the trace in the journal until `chore` is done."""

        async def run() -> None:
            with contained("processors"):
                await chore
            self._landed(trace, [], [])

        trace.in_flight += 1
        spawn(run())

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
