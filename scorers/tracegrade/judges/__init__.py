"""LLM judges: custom ones, the judge functions, ensembles, alignment, and the client that all of them share.

Names are loaded on first use, because a worker that runs only code scorers imports this package for `own_calls`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

_FOR_THE_COLLECTOR = {"is_judge_call": "own_calls", "parse_rate_limits": "settings", "set_rate_share": "rate"}
_MODULES = ("failures", "lessons", "previews", "ensemble", "custom", "functions", "alignment")  # cheapest first

if TYPE_CHECKING:
    from tracegrade.judges.alignment import AlignmentOptimizer, RulesAndExamples
    from tracegrade.judges.base import Judge
    from tracegrade.judges.custom import make_judge
    from tracegrade.judges.ensemble import agg_all, agg_any, majority_vote, make_scorer_ensemble, maximum, mean, minimum
    from tracegrade.judges.failures import JudgeError
    from tracegrade.judges.functions import (
        is_context_relevant,
        is_context_sufficient,
        is_correct,
        is_grounded,
        is_safe,
        is_tool_call_correct,
        is_tool_call_efficient,
        meets_guidelines,
    )
    from tracegrade.judges.lessons import AlignmentReport
    from tracegrade.judges.previews import preview
else:

    def __getattr__(name):
        if name in _FOR_THE_COLLECTOR:
            return getattr(import_module(f"{__name__}.{_FOR_THE_COLLECTOR[name]}"), name)
        if name in __all__:
            for module in (import_module(f"{__name__}.{part}") for part in _MODULES):
                if name in vars(module):
                    globals()[name] = vars(module)[name]
                    return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__


__all__ = [
    "AlignmentOptimizer",
    "AlignmentReport",
    "Judge",
    "JudgeError",
    "RulesAndExamples",
    "agg_all",
    "agg_any",
    "is_context_relevant",
    "is_context_sufficient",
    "is_correct",
    "is_grounded",
    "is_safe",
    "is_tool_call_correct",
    "is_tool_call_efficient",
    "majority_vote",
    "make_judge",
    "make_scorer_ensemble",
    "maximum",
    "mean",
    "meets_guidelines",
    "minimum",
    "preview",
]
