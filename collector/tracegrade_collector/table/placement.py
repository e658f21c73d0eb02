"""Which results can leave now, and on which span. A backend never merges a re-sent span, so each has one chance."""

from collections.abc import Callable
from typing import NamedTuple

from tracegrade.annotation import additions, trace_verdict
from tracegrade.annotation.encode import ROOT
from tracegrade_collector.table.trace import Item, LiveTrace, Phase


class Placement(NamedTuple):
    """What one departure carries."""

    notes: dict[Item, bytes]  # what to add to each span
    carried: dict[tuple[str, bytes], Item]  # the scorer and target of each result in them, and its span
    promised: bytes | None  # the span that has the verdict `pending` afterwards


def place(
    trace: LiveTrace, leaving: list[Item], late_too: bool, expects_results: Callable[[LiveTrace], bool]
) -> Placement:
    """Results go on the `leaving` spans, and if `late_too` also under those that have left."""
    update, spans = trace.update, trace.spans
    if trace.root is None:
        return Placement({}, {}, trace.promised)
    summary = update and update.summary
    root = spans.get(summary.root_id, trace.root) if summary else trace.root
    results = update.results if update else ()
    writable = {item for item in leaving if not item.has_left}
    notes: dict[Item, bytes] = {}
    carried = {}
    for result in results:
        for target, note in result.additions.items():
            item = spans.get(target, root)
            # The copies of a trace that was scored before have their own results already.
            is_news = item.record is not None or trace.earlier is None or target == ROOT
            can_leave = item in writable or (late_too and item.has_left and is_news)
            if can_leave and (result.scorer, target) not in trace.delivered:
                notes[item] = notes.get(item, b"") + note
                carried[result.scorer, target] = item

    if trace.phase is Phase.LEAVING and trace.promised in spans:
        # Even if the scorers had nothing to say: whoever read `pending` is waiting for this span.
        notes.setdefault(spans[trace.promised], b"")
    if root not in notes and root not in writable:
        return Placement(notes, carried, trace.promised)
    is_unread = trace.phase is Phase.OPEN or (trace.phase is Phase.SCORING and not summary)
    pending = expects_results(trace) if is_unread else trace.phase is Phase.SCORING
    if overall := trace_verdict(results, pending):
        notes[root] = notes.get(root, b"") + additions((), overall)[ROOT]
    return Placement(notes, carried, root.span_id if overall == "pending" else None)
