"""Writes results on the spans that leave, or on `evaluation` spans for those that already have."""

from collections.abc import Callable

from tracegrade.annotation import additions, evaluation_span, splice, verdict
from tracegrade.annotation.encode import ROOT
from tracegrade_collector.assembler import LiveTrace, Place


class Annotate:
    def __init__(self, will_score: Callable[[LiveTrace], bool]) -> None:
        self._will_score = will_score

    def process(self, trace: LiveTrace) -> None:
        # Late results wait for each other, so that one `evaluation` span carries them all.
        late_too = trace.overdue or not trace.waiting
        if trace.keep is False or not (trace.leaving or (late_too and (trace.grading or trace.promised))):
            return
        promised = trace.promised
        marks, scorers = self._marks(trace, late_too)
        trace.outgoing = [
            (item.origin, splice(item.raw, marks[item.span_id]))
            if item.span_id in marks and item.place is Place.LEAVING
            else (item.origin, item.raw)
            for item in trace.leaving
        ]
        for span_id, mark in marks.items():
            item = trace.spans[span_id]
            if item.place is Place.LEFT and (mark or item.span_id == promised):
                trace.outgoing.append((item.origin, evaluation_span(item.raw, mark, scorers)))

    def _marks(self, trace: LiveTrace, late_too: bool) -> tuple[dict[bytes, bytes], list[str]]:
        """What to add to each span now, and whose results those are."""
        grading, root, spans = trace.grading, trace.root, trace.spans
        if root is None:
            return {}, []
        summary = grading and grading.summary
        root_id = summary.root_id if summary and summary.root_id in spans else root.span_id
        marks: dict[bytes, bytes] = {}
        for result in grading.results if grading else ():
            for target, mark in result.marks.items():
                item, key = spans.get(target or root_id, root), (result.scorer, target)
                if item.place is Place.HELD or key in trace.delivered:
                    continue
                # A span that was scored under an entry span has its own results already.
                if item.place is Place.LEAVING or (late_too and (item.record or target == ROOT)):
                    marks[item.span_id] = marks.get(item.span_id, b"") + mark
                    trace.carried.append(key)
        if trace.waiting:
            trace.delivered = trace.delivered.union(trace.carried)

        if trace.promised and trace.reason and not trace.waiting:
            # Even if the scorers had nothing to say: whoever read `pending` is waiting for this span.
            marks.setdefault(trace.promised, b"")
        if root_id in marks or spans[root_id].place is Place.LEAVING:
            undecided = trace.reason is None or (grading is not None and summary is None)
            pending = self._will_score(trace) if undecided else bool(grading and grading.rates)
            if overall := verdict(grading.results if grading else (), pending):
                marks[root_id] = marks.get(root_id, b"") + additions((), overall)[ROOT]
            trace.promised = root_id if overall == "pending" else None
        return marks, [scorer for scorer, _ in trace.carried]
