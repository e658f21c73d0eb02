"""A closed trace as a turn of its session. One that is not whole gives a stand-in, so that its session is skipped."""

from tracegrade.scoring.sampling import sample_point
from tracegrade.traces import Trace
from tracegrade_collector.store.formats import Turn, bare, rootless_stand_in
from tracegrade_collector.table.trace import LiveTrace
from tracegrade_collector.workers.applicability import is_our_own


def turn_of(trace: LiveTrace) -> Turn | None:
    """None if the trace is no turn, as far as this part of it and the earlier ones show."""
    memory, root, summary = trace.memory, trace.root, trace.update and trace.update.summary
    start = root.start if root else 0
    if trace.loss is None:
        if not (summary and summary.session_id):
            return None
        return Turn(summary.service, summary.session_id, trace.trace_id, start, bool(trace.keep), trace.packed())
    part = Trace(*trace.packed())
    if not (memory and memory.session_id and memory.genai) or is_our_own(part):
        return None
    turn = rootless_stand_in(trace.trace_id, part, memory.session_id, trace.loss)
    if root:
        turn.start, turn.kept = start, bool(trace.keep)
        turn.trace = bare(root.origin, root.raw), []
    return turn


def is_sampled(turn: Turn, session_rate: float) -> bool:
    return sample_point(turn.session_id.encode()) < session_rate
