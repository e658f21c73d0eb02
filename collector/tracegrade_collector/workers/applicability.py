"""Whether a scorer applies to a trace. Workers ask, and so does the collector when it cannot wait for one."""

from tracegrade import keys
from tracegrade.filters import applies, compile_filter
from tracegrade.judges.own_calls import is_judge_call
from tracegrade.traces import Trace
from tracegrade_collector.workers.protocol import ScorerInfo

_RUN_ID = keys.RUN_ID.encode()


def is_our_own(trace: Trace) -> bool:
    """Traces of a judge's calls and of `evaluate()` are never scored."""
    root = trace.root
    if root is None or (root.origin.resource.find(_RUN_ID) < 0 and root.raw.find(_RUN_ID) < 0):
        return is_judge_call(trace)
    return keys.RUN_ID in root.resource or keys.RUN_ID in root.attributes or is_judge_call(trace)


def filters_of(scorer: ScorerInfo) -> str:
    """The text of all that `is_due` tests, to look for slow patterns in."""
    return f"{scorer.filter_string or ''} {scorer.on_spans or ''}"


def has_pattern(filter_string: str | None) -> bool:
    return filter_string is not None and "RLIKE" in filter_string.upper()


def is_due(scorer: ScorerInfo, trace: Trace) -> bool:
    if not applies(scorer.filter_string, scorer.service, trace) or scorer.name in trace.scored_by:
        return False
    return scorer.on_spans is None or compile_filter(scorer.on_spans).matches(trace)
