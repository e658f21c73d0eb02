"""Starts the scorers on a trace that has closed."""

from functools import partial

from tracegrade.errors import Skip
from tracegrade.traces import Trace
from tracegrade_collector.assembler import CloseReason, LiveTrace
from tracegrade_collector.processors import Resume
from tracegrade_collector.scoring.service import OVERLOADED, Grader, Grading
from tracegrade_collector.store.base import Store
from tracegrade_collector.store.formats import MAX_BYTES, MAX_SPANS
from tracegrade_collector.workers.applicability import is_our_own, looks_due
from tracegrade_collector.workers.protocol import TraceSummary

GIVEN_UP = {
    CloseReason.OVERLOADED: OVERLOADED,
    CloseReason.TOO_LARGE: Skip(f"too large: over {MAX_SPANS:,} spans or {MAX_BYTES >> 20} MiB", "too_large"),
    CloseReason.TOO_OLD: Skip("too old: still growing after TRACEGRADE_MAX_TRACE_AGE_SECONDS", "too_old"),
}


class Score:
    def __init__(self, grader: Grader, resume: Resume, store: Store) -> None:
        self._grader, self._resume, self._store = grader, resume, store

    def process(self, trace: LiveTrace) -> None:
        if trace.wants_scoring and trace.root:
            trace.wants_scoring = False
            self._begin(trace, trace.root.span_id)
        trace.waiting = trace.grading is not None and not trace.grading.done

    def _begin(self, trace: LiveTrace, root_id: bytes) -> None:
        grader, skip = self._grader, GIVEN_UP.get(trace.reason)  # type: ignore[arg-type]
        if not skip and (gap := self._store.gap_in(trace.trace_id)):
            skip = gap.skip
        rates = grader.choose(trace.point)
        if not rates and (skip or not grader.plan.session_rate):
            return
        grading: Grading = grader.prepare(
            trace.trace_id + root_id, trace.trace_id, [trace.packed()], trace.weight, rates, quiet=trace.quiet
        )
        trace.grading = grading
        if skip:
            view = grading.subject()
            if not (view.is_genai or (trace.memory and trace.memory.genai)):
                rates.clear()
            grader.skip(grading, skip, TraceSummary(root_id, view.service or ""))
        else:
            grader.begin(grading, partial(self._resume, trace))
            trace.delivered = frozenset(grading.delivered or ())

    def will_score(self, trace: LiveTrace) -> bool:
        """Whether results are to be expected, for a root that must leave before a worker has said."""
        scorers = [info for info in self._grader.plan.trace_scorers if trace.point < self._grader.rate_of(info)]
        if not scorers:
            return False
        view = Trace.from_groups(*trace.packed())
        return not is_our_own(view) and any(looks_due(info, view) for info in scorers)
