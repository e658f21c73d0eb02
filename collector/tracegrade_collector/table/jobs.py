"""Tells the work that a queue ran after a request had ended from the request's own steps."""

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
    entries = []
    for top in outside.values():
        if top.parent_id in outside or top.is_root or not top.end:
            continue
        caller = root or spans.get(top.parent_id)
        if caller and trace.earlier is None and top.is_server and top.end <= caller.end:
            continue  # a service that ran inside the request, and flushed late
        caller_has_ended = request_has_ended or caller is not None
        # Under a consumer that is its one topmost span, a trace closes anyway.
        if (caller_has_ended and top.is_entry) or (top.is_consumer and (caller_has_ended or is_in_parts)):
            entries.append(top)
    return entries
