"""Sends a copy of each trace of a sampled session to the journal's stream of turns. The trace does not wait.

For a trace that cannot be scored, it sends a stand-in, so that the session is not taken for whole.
"""

from collections.abc import Callable, Coroutine
from typing import Any

from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade.scoring.sampling import sample_point
from tracegrade.traces import Trace
from tracegrade_collector.assembler import CloseReason, LiveTrace
from tracegrade_collector.scoring.active import Plan
from tracegrade_collector.store.base import Store
from tracegrade_collector.store.formats import Loss, Turn, bare, rootless_stand_in
from tracegrade_collector.workers.applicability import is_our_own

_LOSSES = {
    CloseReason.OVERLOADED: Loss.OVERLOADED,
    CloseReason.TOO_LARGE: Loss.TOO_LARGE,
    CloseReason.TOO_OLD: Loss.TOO_OLD,
}


class RecordTurn:
    def __init__(
        self,
        plan: Plan,
        journal: Store,
        before_finish: Callable[[LiveTrace, Coroutine[Any, Any, None]], None],
    ) -> None:
        self._plan, self._journal, self._before_finish = plan, journal, before_finish

    def process(self, trace: LiveTrace) -> None:
        if not self._plan.session_rate or trace.reason is None or trace.keep is None or self in trace.seen_by:
            return
        grading = trace.grading
        if loss := _LOSSES.get(trace.reason):
            turn = _stand_in(trace, loss)
        elif gap := self._journal.gap_in(trace.trace_id):
            turn = _stand_in(trace, gap.loss)
        elif grading is None or (summary := grading.summary) is None:
            return
        elif summary.session_id and trace.root:
            turn = Turn(
                summary.service, summary.session_id, trace.trace_id, _start(trace), trace.keep, grading.traces[0]
            )
        elif not summary.root_id:  # the worker found no root, or was lost while it read the trace
            turn = _stand_in(trace, Loss.UNREADABLE if grading.subject().is_complete else Loss.INCOMPLETE)
        else:
            return
        self._send(trace, turn)

    def give_up(self, trace: LiveTrace) -> None:
        """For a trace that has closed, and will not pass this processor."""
        if self._plan.session_rate and self not in trace.seen_by:
            self._send(trace, _stand_in(trace, Loss.UNREADABLE))

    def _send(self, trace: LiveTrace, turn: Turn | None) -> None:
        trace.seen_by += (self,)
        if turn and is_sampled(turn, self._plan):
            self._before_finish(trace, self._journal.append_turn(turn))


def is_sampled(turn: Turn, plan: Plan) -> bool:
    return sample_point(turn.session_id.encode()) < plan.session_rate


def _stand_in(trace: LiveTrace, loss: Loss) -> Turn | None:
    """None if the trace is no turn, as far as this part of it and the earlier ones show."""
    part, memory = Trace.from_groups(*trace.packed()), trace.memory
    if memory is None or is_our_own(part):
        return None
    memory.session_id = part.session_id or memory.session_id
    if not (memory.session_id and (memory.genai or part.is_genai)):
        return None
    turn = rootless_stand_in(trace.trace_id, part, memory.session_id, loss)
    if trace.root:
        turn.start, turn.kept = _start(trace), bool(trace.keep)
        turn.trace = bare(trace.root.origin, trace.root.raw), []
    return turn


def _start(trace: LiveTrace) -> int:
    return SpanHead.FromString(trace.root.raw).start_time_unix_nano if trace.root else 0
