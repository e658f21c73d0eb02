"""Whether a scorer applies to a trace. Workers ask, and so does the collector when it cannot wait for one."""

from tracegrade import keys
from tracegrade.filters import applies, compile_filter
from tracegrade.judges.own_calls import is_judge_call
from tracegrade.traces import Trace
from tracegrade.traces.values import resource_attributes
from tracegrade_collector.workers.protocol import ScorerInfo


def is_our_own(trace: Trace) -> bool:
    """Traces of a judge's calls and of `evaluate()` are never scored."""
    root = trace.root
    if root and (keys.RUN_ID in root.view.attributes or keys.RUN_ID in resource_attributes(root.origin.resource)):
        return True
    return is_judge_call(trace)


def filters_of(scorer: ScorerInfo) -> str:
    """The text of all that `is_due` tests, to look for slow patterns in."""
    return f"{scorer.filter_string or ''} {scorer.on_spans or ''}"


def has_pattern(filter_string: str | None) -> bool:
    return filter_string is not None and "RLIKE" in filter_string.upper()


def is_due(scorer: ScorerInfo, trace: Trace) -> bool:
    if not applies(scorer.filter_string, scorer.service, trace) or scorer.name in trace.scored_by:
        return False
    return scorer.on_spans is None or compile_filter(scorer.on_spans).matches(trace)
