"""Keep by score: decides, once for the whole trace, whether it is forwarded."""

from tracegrade.annotation import verdict
from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade.scoring.sampling import sample_point
from tracegrade_collector.assembler import LiveTrace
from tracegrade_collector.processors import Resume
from tracegrade_collector.processors.score import GIVEN_UP
from tracegrade_collector.telemetry.metrics import Metrics

_STATUS_ERROR = 2


class Follow:
    """Makes late spans wait for their trace's decision. It runs before `Hold`."""

    def process(self, trace: LiveTrace) -> None:
        if trace.keep is None and (earlier := trace.earlier):
            if earlier.keep is None:
                trace.waiting = True
                earlier.followers = [*(other for other in earlier.followers or () if other is not trace), trace]
            elif earlier.keep or (trace.reason and not (trace.grading or trace.wants_scoring)):
                trace.keep = earlier.keep


class Keep:
    def __init__(self, rate: float, metrics: Metrics, resume: Resume) -> None:
        self._rate, self._metrics, self._resume = rate, metrics, resume

    def process(self, trace: LiveTrace) -> None:
        if trace.keep is None and (trace.leaving or (trace.reason and not trace.waiting)):
            trace.keep = self._worth_keeping(trace)
        if trace.keep is False:
            self._metrics.discarded["traces", "keep_rate"] += len(trace.leaving)
        if trace.keep is not None and (memory := trace.memory) and memory.live is trace:
            memory.keep, followers, memory.followers = trace.keep, memory.followers, None
            for follower in followers or ():
                self._resume(follower)

    def _worth_keeping(self, trace: LiveTrace) -> bool:
        return (
            trace.reason is None
            or trace.waiting
            or trace.reason in GIVEN_UP
            # Its own salt, so that being kept says nothing about being scored.
            or sample_point(b"keep" + trace.trace_id) < self._rate
            or (trace.grading is not None and verdict(trace.grading.results) in ("fail", "error"))
            or any(SpanHead.FromString(item.raw).status.code == _STATUS_ERROR for item in trace.spans.values())
            # Before a restart, some of it went out.
            or len(trace.leaving) < sum(item.record is not None for item in trace.spans.values())
        )
