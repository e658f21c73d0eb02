"""Offline evaluation: `evaluate()`, stored runs, labels, comparison and reports."""

from tracegrade.evaluation.comparison import ComparisonResult, ScorerComparison, compare_evaluations
from tracegrade.evaluation.data import read_dataset
from tracegrade.evaluation.experiments import set_experiment
from tracegrade.evaluation.labels import load_labels, log_assessment, log_expectation, log_feedback, override_feedback
from tracegrade.evaluation.result import EvaluationResult, list_runs, load_run
from tracegrade.evaluation.running import evaluate
from tracegrade.evaluation.search import get_trace, search_traces

__all__ = [
    "ComparisonResult",
    "EvaluationResult",
    "ScorerComparison",
    "compare_evaluations",
    "evaluate",
    "get_trace",
    "list_runs",
    "load_labels",
    "load_run",
    "log_assessment",
    "log_expectation",
    "log_feedback",
    "override_feedback",
    "read_dataset",
    "search_traces",
    "set_experiment",
]
