"""The prompts that a scorer would send."""

from tracegrade.scoring.base import Scorer
from tracegrade.scoring.case import Case
from tracegrade.traces import Trace


def preview(scorer: Scorer, trace: Trace | list[Trace]) -> list[str]:
    """Each prompt as its system message, a blank line and its user message. It needs no key, and calls nobody.

    A session judge takes a list of traces, or one as a session of one turn. A code scorer has no prompts. Raises `Skip`
    where the judge would.
    """
    traces = trace if isinstance(trace, list) else [trace]
    cases = [Case(session=traces)] if scorer.is_session_level_scorer else list(map(Case, traces))
    for case in cases:
        case.check_whole()
    return [prompt for case in cases for prompt in prompts_of(scorer, case)]


def prompts_of(scorer: Scorer, case: Case) -> list[str]:
    return scorer.prompts(case) if hasattr(scorer, "prompts") else []
