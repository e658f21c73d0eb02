"""`on_spans`: which spans of a trace get a call each, and how those calls make the trace's one outcome."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from tracegrade import keys
from tracegrade.environment import current_settings
from tracegrade.errors import Skip
from tracegrade.filters import span_filter
from tracegrade.scoring.case import Case
from tracegrade.scoring.outcome import Outcome
from tracegrade.scoring.sampling import sample_point
from tracegrade.traces import Span

NO_MATCH = "no_matching_span"


class Parts(NamedTuple):
    """The calls of one scorer on one trace."""

    on_spans: str
    cases: dict[str, Case]  # by span id, in start order
    left_out: int  # the matching spans that were over the limit

    def no_match(self) -> Skip:
        return Skip(f"no span matches on_spans: {self.on_spans}", NO_MATCH)

    def joined(self, scorer: str, outcomes: Sequence[Outcome]) -> Outcome:
        """The trace's outcome, given each case's. It is a skip only if all of them are."""
        if not outcomes:
            return Outcome(scorer, skip=self.no_match())
        parts = dict(zip(self.cases, outcomes, strict=True))
        for span_id, outcome in parts.items():
            for feedback in outcome.feedbacks:
                feedback.span_id = feedback.span_id or span_id
                if self.left_out:
                    sampled = f"{len(parts)} of {len(parts) + self.left_out}"
                    feedback.metadata = {keys.SAMPLED_SPANS: sampled} | (feedback.metadata or {})
        verdicts = {outcome.passed for outcome in outcomes}
        return Outcome(
            scorer,
            [feedback for outcome in outcomes for feedback in outcome.feedbacks],
            False if False in verdicts else True if True in verdicts else None,
            outcomes[0].skip if all(outcome.skip for outcome in outcomes) else None,
            [call for outcome in outcomes for call in outcome.calls],
            parts,
            self.left_out,
        )


def parts_of(on_spans: str | None, case: Case) -> Parts | None:
    """None if the case is scored as it is: it is a matching span already, or has no whole trace to search."""
    trace = case.trace
    if on_spans is None or trace is None or not trace.is_complete:
        return None
    wanted = span_filter(on_spans)
    if case.span is not None and wanted.matches_span(trace, case.span):
        return None
    spans = matching = [span for span in trace.data.spans if wanted.matches_span(trace, span)]
    if len(matching) > 1 and len(matching) > (limit := current_settings().max_scored_spans):
        drawn = set(heapq.nsmallest(limit, matching, key=_draw))
        spans = [span for span in matching if span in drawn]
    return Parts(on_spans, {span.span_id: case.of_span(span) for span in spans}, len(matching) - len(spans))


def _draw(span: Span) -> float:
    """From the ids alone, so that a replay, another replica and another scorer all choose the same spans."""
    return sample_point(span.view.trace_id + span.view.span_id)
