"""Decides when a trace is whole. There is one assembler for each partition of the journal.

A trace closes when it has been quiet for:

- the settle time, once its root is here;
- twice that, if its one topmost span is a service's entry span. A load balancer never sends the root,
  whereas a caller of ours ends its client span at once;
- otherwise the trace timeout.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from tracegrade_collector.assembler.trace import CloseReason, Item, LiveTrace
from tracegrade_collector.store.formats import MAX_BYTES, MAX_SPANS


class Assembler:
    def __init__(self, settle: float, timeout: float, max_age: float = float("inf")) -> None:
        self._quiet_times = settle, min(2 * settle, max(timeout, settle)), timeout
        self._max_age = max_age
        self.open: dict[bytes, LiveTrace] = {}
        self.weight = 0
        # One queue for each quiet time above. Each is in the order of last arrival, so only its head can be due.
        self._queues: list[OrderedDict[bytes, LiveTrace]] = [OrderedDict(), OrderedDict(), OrderedDict()]

    def add(self, trace: LiveTrace, spans: Sequence[Item], logs: list[Item], now: float) -> list[Item]:
        """Add to a trace, opening it if it is new, and give back the repeats. One over a limit closes at once."""
        if trace.trace_id in self.open:
            self._forget(trace)
        else:
            trace.first_seen = now
        repeats = trace.add_spans(spans)
        if logs:
            trace.add_logs(logs)
        trace.last_seen = now
        self.open[trace.trace_id] = self._queues[0][trace.trace_id] = trace
        self.weight += trace.weight
        if len(trace.spans) > MAX_SPANS or trace.size > MAX_BYTES:
            self.close(trace, CloseReason.TOO_LARGE)
        elif now - trace.first_seen > self._max_age:
            self.close(trace, CloseReason.TOO_OLD)
        return repeats

    def close_due(self, now: float) -> list[LiveTrace]:
        closed = []
        for stage, queue in enumerate(self._queues):
            while queue:
                trace = next(iter(queue.values()))
                if trace.last_seen + self._quiet_times[stage] > now:
                    break
                if reason := _reason_to_close(trace, stage):
                    closed.append(self.close(trace, reason))
                else:
                    self._queues[stage + 1][trace.trace_id] = queue.pop(trace.trace_id)
        return closed

    def close_rooted(self) -> list[LiveTrace]:
        """At shutdown: close what has its root, without waiting for it to settle."""
        return [self.close(trace, CloseReason.SETTLED) for trace in list(self.open.values()) if trace.root]

    def longest_quiet(self, *, stalled_only: bool) -> Iterator[LiveTrace]:
        """The traces to give up first. The caller closes each before it asks for the next."""
        for queue in self._queues[: 0 if stalled_only else None : -1]:
            while queue:
                yield next(iter(queue.values()))

    def close(self, trace: LiveTrace, reason: CloseReason) -> LiveTrace:
        self._forget(trace)
        del self.open[trace.trace_id]
        trace.reason = reason
        return trace

    def _forget(self, trace: LiveTrace) -> None:
        self.weight -= trace.weight
        for queue in self._queues:
            if queue.pop(trace.trace_id, None) is not None:
                break


def _reason_to_close(trace: LiveTrace, stage: int) -> CloseReason | None:
    if stage == 0:
        return CloseReason.SETTLED if trace.root else None
    topmost = trace.topmost()
    if stage == 1:
        if not (len(topmost) == 1 and topmost[0].end and topmost[0].is_entry):
            return None
        trace.root = topmost[0]
        return CloseReason.ENTRY_SPAN
    # In a cycle, no span is topmost.
    trace.root = min(topmost or trace.spans.values(), key=lambda item: item.span_id, default=None)
    return CloseReason.ROOT_NEVER_ARRIVED
