"""Carries out the table's actions, and tells the table how each has ended."""

from functools import partial

from tracegrade_collector.pipeline.checkpoint import Checkpointer
from tracegrade_collector.pipeline.feedback import FeedbackStage
from tracegrade_collector.pipeline.turns import is_sampled, turn_of
from tracegrade_collector.processors.chain import Chain
from tracegrade_collector.scoring import Update
from tracegrade_collector.scoring.service import ScoringService
from tracegrade_collector.store import SCORED
from tracegrade_collector.store.base import Store
from tracegrade_collector.supervision import contained, report, spawn
from tracegrade_collector.table.actions import Cancel, Export, Finish, Mark, RecordTurn, ReportTwins, Score
from tracegrade_collector.table.table import TraceTable
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.workers.protocol import TraceSummary

_TWINS = (
    "Span ids repeat: different spans of trace %s have the same id. All are forwarded, but not all are scored, and a "
    "backend may keep only one. An app that calls random.seed() for each request makes its SDK repeat ids."
)


class Dispatcher:
    """Call `run` after each event that the table is given."""

    def __init__(
        self,
        table: TraceTable,
        scoring: ScoringService,
        chain: Chain,
        store: Store,
        checkpointer: Checkpointer,
        feedback: FeedbackStage,
    ) -> None:
        self._table, self._scoring, self._chain = table, scoring, chain
        self._store, self._checkpointer, self._feedback = store, checkpointer, feedback

    def run(self) -> None:
        actions = self._table.actions
        while actions:
            match action := actions.popleft():
                case Score():
                    self._score(action)
                case Export():
                    with contained("feedback"):
                        self._feedback.desk.board(action)
                    progress = partial(self._partly_exported, action)
                    self._chain.send(action.departure, partial(self._exported, action), progress)
                case Finish():
                    self._finish(action)
                case Mark():
                    self._checkpointer.mark(action.items, action.flags)
                    if action.saved:
                        self._checkpointer.next.saved.append(action.saved)
                case RecordTurn():
                    self._record_turn(action)
                case Cancel():
                    self._scoring.cancel(action.request)
                case ReportTwins():
                    warn_rarely("twins", _TWINS, action.trace_id.hex())

    def _score(self, action: Score) -> None:
        try:
            self._scoring.submit(action.request)
        except Exception as error:  # which costs the trace its results, and not its spans
            report("scoring", error)
            self._scoring.cancel(action.request)
            self._table.scored(Update(action.request, (), TraceSummary(), is_final=True))

    def _exported(self, action: Export) -> None:
        self._feedback.desk.exported(action)
        self._table.acknowledged(action)
        self.run()

    def _partly_exported(self, action: Export, positions: range) -> None:
        for _, span in action.departure.spans[positions.start : positions.stop]:
            self._table.partly_exported(action, span)
        self.run()

    def _record_turn(self, action: RecordTurn) -> None:
        async def write() -> None:
            with contained("sessions"):
                await self._store.append_turn(turn)
            self._table.acknowledged(action)
            self.run()

        with contained("sessions"):
            if (found := turn_of(action.trace)) and is_sampled(turn := found, self._scoring.session_rate):
                spawn(write())
                return
        self._table.acknowledged(action)

    def _finish(self, action: Finish) -> None:
        checkpoint = self._checkpointer.next
        self._checkpointer.mark(action.items, SCORED)
        if action.key:
            checkpoint.finished.append(action.key)
        if action.copy:
            self._table.copied(action, self._store.keep_copy(action.trace.trace_id, action.copy))
        if action.row:
            checkpoint.closed[action.trace.partition].append(action.row)
        with contained("feedback"):
            self._feedback.finished(action.trace)
