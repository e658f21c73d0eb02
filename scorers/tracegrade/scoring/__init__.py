"""Scorers, and the one runner that the collector and `evaluate()` share."""

from tracegrade.scoring.base import Scorer
from tracegrade.scoring.decorator import scorer
from tracegrade.scoring.sampling import ScorerSamplingConfig, ScorerStatus

__all__ = ["Scorer", "ScorerSamplingConfig", "ScorerStatus", "scorer"]
