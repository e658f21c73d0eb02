"""Follows each trace or session from the choice of its scorers to their last result."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tracegrade.annotation import Result, encode
from tracegrade.errors import Skip
from tracegrade.otlp.groups import Packed
from tracegrade.scoring.outcome import NameOwners, Outcome
from tracegrade.scoring.sampling import sample_point
from tracegrade.scoring.usage import ModelCall
from tracegrade_collector.scoring.active import Plan
from tracegrade_collector.scoring.spending import Spending
from tracegrade_collector.scoring.tally import labels_of, tally
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import Checkpoint
from tracegrade_collector.store.base import Store
from tracegrade_collector.store.formats import SavedResult
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.workers.pool import Pool
from tracegrade_collector.workers.protocol import ScorerInfo, TraceSummary
from tracegrade_collector.workers.task import Task

OVERLOADED = Skip("overloaded: the collector shed scoring to keep spans moving", "overloaded")
OVER_BUDGET = Skip("over budget: TRACEGRADE_BUDGET is spent for this period", "over_budget")


@dataclass(slots=True, eq=False, kw_only=True)
class Grading(Task):
    key: bytes  # the same after a restart
    trace_id: bytes
    pool: "Pool[Grading]"
    since: float  # when its last span came
    on_done: Callable[[], None] | None = None
    results: list[Result] = field(default_factory=list)
    delivered: list[tuple[str, bytes]] | None = None  # by an earlier run
    counted: int = 0  # how many of the results are in the metrics
    slow_calls: dict[str, bool] | None = None  # and whether each holds a part of the budget
    owners: NameOwners | None = None

    @property
    def done(self) -> bool:
        return not self.rates and self.summary is not None


class Grader:
    def __init__(self, settings: Settings, store: Store, metrics: Metrics) -> None:
        self._metrics = metrics
        self._store = store
        self.spending = Spending(settings.budget, settings, store, metrics) if settings.budget else None
        self.plan = Plan(settings, metrics, self, self.spending.check if self.spending else lambda scorers: None)
        self._slow_bytes = 0  # of the traces that wait for slow scorers
        self._slow_bytes_of: Counter[str] = Counter()  # the same, for each scorer
        self.admitted: Counter[str] = Counter()  # slow calls, by scorer
        self._slow_room = settings.memory_mb * MIB / 4
        metrics.gauge("scorer_sample_rate", "The rate in force.", self._rates_in_force, "scorer")

    def rate_of(self, info: ScorerInfo) -> float:
        return self.spending.rate_of(info) if self.spending else info.rate

    def _rates_in_force(self) -> dict[str, float]:
        pool = self.plan.pool
        return {name: float(f"{self.rate_of(info) * pool.coverage(name):.4g}") for name, info in pool.scorers.items()}

    def choose(self, point: float, *, session: bool = False) -> dict[str, float]:
        """The scorers that sample a trace or session at this point, each with the rate in force."""
        counts, rates = self._metrics.scorer_traces, {}
        for info in self.plan.session_scorers if session else self.plan.trace_scorers:
            rate = self.rate_of(info)
            counts[info.name, "seen"] += 1
            if point < rate:
                rates[info.name] = rate
            else:
                counts[info.name, "sampled_out"] += 1
        return rates

    def prepare(
        self,
        key: bytes,
        trace_id: bytes,
        traces: list[Packed],
        size: int,
        rates: dict[str, float],
        *,
        quiet: float,
        session: bool = False,
    ) -> Grading:
        since = time.monotonic() - quiet
        return Grading(traces, size, session, rates, key=key, trace_id=trace_id, pool=self.plan.pool, since=since)

    def begin(self, grading: Grading, on_done: Callable[[], None]) -> None:
        if receipt := self._store.recall(grading.key):
            grading.delivered = receipt.delivered
            for result in receipt.results:
                grading.rates.pop(result.scorer, None)
                grading.results.append(result)
            grading.counted = len(grading.results)
        grading.on_done = on_done
        grading.pool.submit(grading)

    def skip(self, grading: Grading, skip: Skip, summary: TraceSummary) -> None:
        """Give every scorer this skip, without a worker."""
        grading.summary = summary
        grading.pool.answer(grading, *(Outcome(name, skip=skip) for name in grading.rates))

    def cancel(self, grading: Grading) -> None:
        grading.on_done = None
        for name in list(grading.rates):
            self._close_call(grading, name, None)

    def shed_queued(self) -> None:
        for pool in self.plan.pools:
            pool.shed()

    def is_budgeted(self, info: ScorerInfo) -> bool:
        return self.spending is not None and self.spending.covers(info)

    def is_crowding(self, scorer: str, part: float = 1.0) -> bool:
        """Whether this `part` of the room for slow calls is full, and the scorer has more than its share of it."""
        room = self._slow_room * part
        return self._slow_bytes > room and self._slow_bytes_of[scorer] > room / len(+self._slow_bytes_of)

    # What the workers report

    def admit(self, task: Grading, scorer: str) -> float | None:
        if scorer not in task.rates:
            return None
        covered = self.is_budgeted(task.pool.scorers[scorer])
        if covered and self.spending and not self.spending.reserve(scorer):
            task.pool.answer(task, Outcome(scorer, skip=OVER_BUDGET))
            return None
        if not task.slow_calls:
            task.slow_calls = {}
            self._slow_bytes += task.size
        self._slow_bytes_of[scorer] += task.size
        task.slow_calls[scorer] = covered
        self.admitted[scorer] += 1
        # By the point that sampled the trace, so that a lower rate in force keeps samples nested.
        point = sample_point(task.trace_id)
        return point if task.session else point / task.rates[scorer]

    def on_results(
        self, task: Grading, results: Sequence[Result], filtered: Sequence[str] = (), *, paid: bool = False
    ) -> None:
        for result in results:
            self._take(task, result, paid)
        for scorer in filtered:
            if self._close_call(task, scorer, None):
                self._metrics.scorer_traces[scorer, "filtered"] += 1
        self._progress(task)

    def _take(self, task: Grading, result: Result, paid: bool) -> None:
        name = result.scorer
        if not self._close_call(task, name, result):
            return
        if result.values and (len(result.values) > 1 or result.values[0][0] != name):
            task.owners = task.owners or NameOwners([name, *task.rates, *(other.scorer for other in task.results)])
            if clash := task.owners.claim(name, [label for label, _ in result.values]):
                clash.calls = result.calls
                result = encode(clash, task.subject())
        task.results.append(result)
        if paid and not result.skip:
            self._store.commit(Checkpoint(saved=[SavedResult(task.key, result)]))

    def on_spent(self, task: Grading, scorer: str, calls: Sequence[ModelCall]) -> None:
        """Charge an attempt that gave no result."""
        if calls and self.spending and task.slow_calls and scorer in task.slow_calls:
            self.spending.settle(scorer, calls)
            task.slow_calls[scorer] = self.spending.reserve(scorer)

    def _progress(self, task: Grading) -> None:
        if task.summary is None:
            return
        if task.counted < len(task.results):
            labels, seconds = labels_of(self._metrics, task.summary), time.monotonic() - task.since
            for result in task.results[task.counted :]:
                tally(self._metrics, result, labels, task.trace_id, seconds)
            task.counted = len(task.results)
        if not task.rates and (on_done := task.on_done):
            task.on_done = None
            on_done()
        elif task.summary.session_id and task.on_done and not task.session:
            task.on_done()  # the trace is a turn, and its session must not wait for its judges

    def _close_call(self, task: Grading, scorer: str, result: Result | None) -> bool:
        """Whether the scorer still owed a result."""
        reserved = False
        if task.slow_calls and scorer in task.slow_calls:
            reserved = task.slow_calls.pop(scorer)
            self._slow_bytes -= 0 if task.slow_calls else task.size
            self._slow_bytes_of[scorer] -= task.size
        if self.spending and (reserved or (result and result.calls)):
            self.spending.settle(scorer, result.calls if result else ())
        return task.rates.pop(scorer, None) is not None
