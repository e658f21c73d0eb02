"""The prompts that a scorer would send."""

from tracegrade.errors import Skip
from tracegrade.scoring.base import Scorer
from tracegrade.scoring.case import Case
from tracegrade.scoring.runner import INCOMPLETE
from tracegrade.traces import Trace


def preview(scorer: Scorer, trace: Trace | list[Trace]) -> list[str]:
    """Each prompt as its system message, a blank line and its user message. It needs no key, and calls nobody.

    A session judge takes a list of traces, or one as a session of one turn. A code scorer has no prompts. Raises `Skip`
    where the judge would.
    """
    traces = trace if isinstance(trace, list) else [trace]
    if not scorer.is_session_level_scorer and not all(one.is_complete for one in traces):
        raise Skip(INCOMPLETE.reason, INCOMPLETE.code)
    cases = [Case(session=traces)] if scorer.is_session_level_scorer else list(map(Case, traces))
    return [prompt for case in cases for prompt in prompts_of(scorer, case)]


def prompts_of(scorer: Scorer, case: Case) -> list[str]:
    return scorer.prompts(case) if hasattr(scorer, "prompts") else []
