"""The budget as the collector runs it: on the wall clock, stored with the journal, and shown in `/metrics`."""

import time
from collections.abc import Sequence

import msgspec

from tracegrade.scoring.sampling import SelectedBy, Targeted, sample_point
from tracegrade.scoring.usage import ModelCall
from tracegrade_collector.budget import UNKNOWN_CALL, Budget, is_paid, parse_budget, parse_prices
from tracegrade_collector.settings import Settings
from tracegrade_collector.store.base import Store
from tracegrade_collector.telemetry.logs import log
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.workers.protocol import ScorerInfo

_BYTES_A_TOKEN = 4


class Spending:
    """Lowers sample rates to fit the budget, and reserves and settles each paid call."""

    def __init__(self, limit: str, settings: Settings, store: Store, metrics: Metrics) -> None:
        self._store = store
        terms = parse_budget(limit), parse_prices(settings.prices)
        try:
            budget = Budget(*terms, store.recall_state("budget"))
        except (msgspec.DecodeError, TypeError):
            metrics.damaged["journal",] += 1
            log.warning("The record of what the budget has spent in this period is damaged, so it starts from nothing.")
            budget = Budget(*terms)
        self.budget = budget
        self._unsaved = False
        metrics.gauge(
            "budget_spent", "Spent in this period, in the budget's unit.", lambda: budget.spent_by_scorer, "scorer"
        )
        metrics.gauge(
            "budget_rate_factor", "What the budget multiplies sample rates by.", lambda: budget.factor(time.time())
        )

    def check(self, scorers: list[ScorerInfo]) -> None:
        self.budget.check_priced(model for info in scorers for model in info.models)

    def covers(self, info: ScorerInfo) -> bool:
        """Whether the scorer's calls may cost. Users' code may call more models than it declares."""
        if any(map(is_paid, info.models)):
            return True
        return not info.ours and (self.budget.spends(info.name) or (info.calls_model and not info.models))

    def rate_of(self, info: ScorerInfo) -> float:
        """The rate in force. Once nothing is left it is the scorer's own, and its traces get a skip that says so."""
        now = time.time()
        if not self.covers(info) or self.budget.exhausted(now):
            return info.rate
        return float(f"{info.rate * self.budget.factor(now):.6g}")

    def want(self, info: ScorerInfo, way: Targeted, calls: float) -> float:
        """The share of these calls, outside the random sample, that the budget has room for."""
        return self.budget.want(info.name, way, calls, time.time()) if self.covers(info) else 1.0

    def allows_rule(self, info: ScorerInfo, trace_id: bytes, size: int) -> bool:
        """Whether a trace of this size, which matches the scorer's rule, gets a call.

        Until a first call has shown its cost, the whole trace counts as its prompt. Otherwise a burst of long traces
        could spend what the samples need for the rest of the period.
        """
        calls = 1 if self.budget.spends(info.name) else max(size / _BYTES_A_TOKEN / UNKNOWN_CALL.input_tokens, 1)
        return sample_point(b"rule" + trace_id) < self.want(info, "rule", calls)

    def reserve(self, scorer: str) -> bool:
        if self.budget.exhausted(time.time()):
            return False
        self.budget.reserve(scorer, time.time())
        return True

    def settle(self, scorer: str, calls: Sequence[ModelCall], way: SelectedBy) -> None:
        self.budget.settle(scorer, calls, time.time(), way)
        self._unsaved = True

    def save(self) -> None:
        if self._unsaved:
            self._unsaved = False
            self._store.save_state("budget", self.budget.dump())
