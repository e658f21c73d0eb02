"""Tells the work that a queue ran after a request had ended from the request's own steps."""

from collections import defaultdict, deque
from collections.abc import Iterable

from tracegrade_collector.table.trace import Item, LiveTrace


def finished_root(trace: LiveTrace) -> Item | None:
    """The true root, even if the trace has only a copy of it."""
    return trace.root or next((top for top in trace.topmost() if top.is_root and top.end), None)


def job_entries(trace: LiveTrace, *, request_has_ended: bool) -> list[Item]:
    """The entry spans of the jobs in a trace that has been quiet."""
    spans, root = trace.spans, finished_root(trace)
    if root and trace.is_outlived:
        outside = {span_id: item for span_id, item in spans.items() if item.record and item.end > root.end}
    else:
        outside = {span_id: item for span_id, item in spans.items() if item.record}
    is_in_parts = not trace.is_whole or len(trace.topmost()) > 1
    tops = [item for item in outside.values() if item.parent_id not in outside]
    if request_has_ended and not trace.is_whole:
        tops = _first_entries(tops, outside.values())
    entries = []
    for top in tops:
        if top.is_root or not top.end:
            continue
        caller = root or spans.get(top.parent_id)
        if caller and trace.earlier is None and top.is_server and top.end <= caller.end:
            continue  # a service that ran inside the request, and flushed late
        caller_has_ended = request_has_ended or caller is not None
        # Under a consumer that is its one topmost span, a trace closes anyway.
        if (caller_has_ended and top.is_entry) or (top.is_consumer and (caller_has_ended or is_in_parts)):
            entries.append(top)
    return entries


def _first_entries(tops: list[Item], spans: Iterable[Item]) -> list[Item]:
    """The highest entry spans at or below these. The span that queued a job may be late too."""
    children = defaultdict(list)
    for item in spans:
        children[item.parent_id].append(item)
    found, pending = [], deque(tops)
    while pending:
        item = pending.popleft()
        if item.is_entry or item.is_consumer:
            found.append(item)
        else:
            pending += children[item.span_id]
    return found
