"""Keeps a run within TRACEGRADE_JUDGE_RATE_LIMITS without losing rows.

A judge's time limit runs while it queues for the rate limit, and live it is then skipped. Offline every row must be
scored, so rows wait in the scheduler, where no clock runs, and a judge that still got no turn is asked again.
"""

from collections.abc import Iterable

from tracegrade.environment import current_settings
from tracegrade.judges import Judge
from tracegrade.judges.failures import NoRoom
from tracegrade.judges.providers import named_model
from tracegrade.judges.settings import rate_limit
from tracegrade.scoring import Scorer
from tracegrade.scoring.outcome import Outcome
from tracegrade.scoring.runner import Runner

_QUEUE_SHARE = 0.25  # of a judge's time limit


def calls_at_once(scorers: Iterable[Scorer], concurrency: int) -> int:
    """No more scorer calls than the rate limit serves early in their time limit."""
    if not current_settings().judge_rate_limits:
        return concurrency
    for scorer in scorers:
        # Any other scorer may call a judge, most likely on the default model.
        model = named_model(scorer.model if isinstance(scorer, Judge) else None)
        per_minute = rate_limit(model) if model else None
        if per_minute and (seconds := Runner(scorer).timeout):
            concurrency = min(concurrency, max(1, int(per_minute / 60 * seconds * _QUEUE_SHARE)))
    return concurrency


def only_queued(outcome: Outcome) -> bool:
    """Whether to try again. Without the verdict cache, calls that were answered would be bought again for ever."""
    if not isinstance(outcome.skip, NoRoom):
        return False
    return not any(call.ok for call in outcome.calls) or current_settings().judge_cache_days > 0
