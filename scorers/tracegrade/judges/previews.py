"""The prompts that a scorer would send."""

from collections.abc import Iterator

from tracegrade.errors import Skip
from tracegrade.scoring.base import Scorer
from tracegrade.scoring.case import Case
from tracegrade.scoring.parts import parts_of
from tracegrade.traces import Trace


def preview(scorer: Scorer, trace: Trace | list[Trace]) -> list[str]:
    """Each prompt as its system message, a blank line and its user message. It needs no key, and calls nobody.

    A session judge takes a list of traces, or one as a session of one turn. A code scorer has no prompts. Raises `Skip`
    where the judge would. With `on_spans`, it gives those of every span that would be judged.
    """
    traces = trace if isinstance(trace, list) else [trace]
    cases = [Case(session=traces)] if scorer.is_session_level_scorer else list(map(Case, traces))
    return [prompt for case in cases for prompt in _of_each_call(scorer, case)]


def _of_each_call(scorer: Scorer, case: Case) -> list[str]:
    if (parts := parts_of(scorer.on_spans, case)) is None:
        case.check_whole()
        return prompts_of(scorer, case)
    prompts, skips = [], []
    for part in parts.cases.values():
        try:
            prompts += _of_each_call(scorer, part)
        except Skip as skip:
            skips.append(skip)
    if len(skips) == len(parts.cases):
        raise skips[0] if skips else parts.no_match()
    return prompts


def innermost_calls(scorer: Scorer, case: Case) -> Iterator[tuple[Scorer, Case]]:
    """The calls that one of this scorer comes to: for each matching span, and of each scorer that runs inside it."""
    if (parts := parts_of(scorer.on_spans, case)) is not None:
        calls = [(scorer, part) for part in parts.cases.values()]
    elif scorer._members() and hasattr(scorer, "member_calls"):
        calls = scorer.member_calls(case)
    else:
        yield scorer, case
        return
    for call in calls:
        yield from innermost_calls(*call)


def prompts_of(scorer: Scorer, case: Case) -> list[str]:
    return scorer.prompts(case) if hasattr(scorer, "prompts") else []
