"""LLM judges: custom ones, the judge functions, ensembles, alignment, and the client that all of them share."""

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
from tracegrade.judges.own_calls import is_judge_call
from tracegrade.judges.previews import preview
from tracegrade.judges.rate import set_rate_share
from tracegrade.judges.settings import parse_rate_limits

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
    "is_judge_call",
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
    "parse_rate_limits",
    "preview",
    "set_rate_share",
]
