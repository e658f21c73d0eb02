"""Follows each trace or session from the choice of its scorers to their last result."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from tracegrade.annotation import Result, encode
from tracegrade.errors import Skip
from tracegrade.otlp.groups import Packed
from tracegrade.scoring.outcome import NameOwners, Outcome
from tracegrade.scoring.sampling import Selection, sample_point, selected_by
from tracegrade.scoring.usage import ModelCall
from tracegrade.traces import Trace
from tracegrade_collector.scoring import Request, Update
from tracegrade_collector.scoring.active import ActiveScorers
from tracegrade_collector.scoring.screening import Screen
from tracegrade_collector.scoring.spending import Spending
from tracegrade_collector.scoring.tally import failures_per_call, labels_of, tally
from tracegrade_collector.scoring.targeting import Choices, Targeting
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import Checkpoint
from tracegrade_collector.store.base import Store
from tracegrade_collector.store.formats import SavedResult
from tracegrade_collector.supervision import contained
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.workers.pool import Pool
from tracegrade_collector.workers.protocol import ScorerInfo, TraceSummary
from tracegrade_collector.workers.task import Task

_OVER_BUDGET = Skip("over budget: TRACEGRADE_BUDGET is spent for this period", "over_budget")
_SAMPLE_FIRST = Skip("over budget: TRACEGRADE_BUDGET is short, and the random samples come before rules", "over_budget")
# A line that is too long loses its highest draws. Those of the random sample are below 1.
_LOWEST_DRAW = {"rule": 1, "suspect": 2}


@dataclass(slots=True, eq=False, kw_only=True)
class _Job(Task):
    """A request that some scorer has sampled, or may yet choose."""

    request: Request
    pool: "Pool[_Job]"
    since: float  # when its last span came
    results: list[Result] = field(default_factory=list)
    counted: int = 0  # how many of the results are in the metrics
    slow_calls: dict[str, bool] = field(default_factory=dict)  # by scorer: whether the call has reserved budget
    owners: NameOwners | None = None
    choices: Choices | None = None


class ScoringService:
    """Takes requests in `submit`, and gives every answer through `updates`."""

    def __init__(self, settings: Settings, store: Store, metrics: Metrics) -> None:
        self._store, self._metrics = store, metrics
        self._spending = Spending(settings.budget, settings, store, metrics) if settings.budget else None
        check = self._spending.check if self._spending else lambda scorers: None
        self.active = ActiveScorers(settings, metrics, self, check)
        self._screen = Screen()
        self.targeting = Targeting(settings, self.active, self._spending, store, metrics, self._resume)
        self._jobs: dict[Request, _Job] = {}
        self._updates: list[Update] = []
        self._has_updates = asyncio.Event()
        self._slow_room = settings.memory.slow_calls
        self._slow_bytes = 0  # of the traces that wait for slow scorers
        self._slow_bytes_of: Counter[str] = Counter()  # the same, for each scorer
        self.admitted: Counter[str] = Counter()  # slow calls, by scorer
        self._tried: set[str] = set()  # the scorers that have finished a slow call, or broken
        metrics.gauge("scorer_sample_rate", "The rate in force.", self._rates_in_force, "scorer")
        found = partial(failures_per_call, metrics)
        metrics.gauge("failures_per_call", "The share of verdicts that failed.", found, "scorer", "selected_by")

    def submit(self, request: Request) -> None:
        is_new = request.earlier is None
        rates = self._sample(request) if is_new else {}
        choices = self.targeting.open(request, rates)
        # Only a worker can say which session a trace is a turn of.
        if not (rates or choices) and (request.skip or request.session or not (is_new and self.active.session_rate)):
            self._publish(Update(request, (), TraceSummary(), is_final=True))
            return
        pool, since = self.active.pool, time.monotonic() - request.quiet
        job = _Job(request.traces, request.size, request.session, rates, request=request, pool=pool, since=since)
        self._jobs[request] = job
        if choices:
            job.choices, job.candidates, job.wants_features = choices, choices.candidates, bool(choices.learners)
        if request.skip:
            self._skip(job, request.skip)
            return
        if saved := self._store.recall(request.key):
            for result in saved.results:
                rates.pop(result.scorer, None)
            job.results, job.counted = saved.results, len(saved.results)
            self._publish(Update(request, tuple(saved.results), None, is_final=False, delivered=saved.delivered))
        pool.submit(job)

    def cancel(self, request: Request) -> None:
        if job := self._jobs.pop(request, None):
            for name in list(job.rates):
                self._close_call(job, name, None)
            if job.choices:
                self.targeting.cancel(job.choices)

    async def updates(self) -> list[Update]:
        await self._has_updates.wait()
        self._has_updates.clear()
        updates, self._updates = self._updates, []
        return updates

    def tick(self) -> None:
        self.targeting.tick()  # first, since it may give calls to a pool that would otherwise be closed as idle
        self._spare_the_workers()
        self.active.tick(self._store.share)
        if self._spending:
            self._spending.budget.share = self._store.share
            self._spending.save()

    def close(self) -> None:
        if self._spending:
            self._spending.save()
        self.targeting.close()
        self.active.close()

    def _spare_the_workers(self) -> None:
        """Under strain, rules and suspects also give up the traces that are queued, which the samples wait behind."""
        if self.targeting.has_time_for("suspect"):
            return
        keeps_rules = self.targeting.has_time_for("rule")
        for job in self._jobs.values():
            if job.summary is None and job.request.earlier is None:
                job.candidates, job.wants_features = job.candidates if keeps_rules else (), False

    # Sampling

    @property
    def trace_rate(self) -> float:
        return self.active.trace_rate

    @property
    def session_rate(self) -> float:
        return self.active.session_rate

    def expects_results(self, point: float, trace: Packed) -> bool:
        scorers = [info for info in self.active.trace_scorers if point < self._rate_of(info)]
        with contained("scoring"):
            return bool(scorers and self._screen.due(scorers, Trace(*trace), if_unsure=True))
        return False

    def count_unassembled(self, stage: str, traces: int) -> None:
        """For traces that never become requests: they are "sampled_out", or "filtered" for having no GenAI span."""
        for info in self.active.trace_scorers if traces else ():
            self._metrics.scorer_traces[info.name, "seen"] += traces
            self._metrics.scorer_traces[info.name, stage] += traces

    def _sample(self, request: Request) -> dict[str, Selection]:
        """The scorers that sample it, each with the rate in force."""
        counts, rates = self._metrics.scorer_traces, dict[str, Selection]()
        for info in self.active.session_scorers if request.session else self.active.trace_scorers:
            rate = self._rate_of(info)
            counts[info.name, "seen"] += 1
            if request.point < rate:
                rates[info.name] = rate * request.share
            else:
                counts[info.name, "sampled_out"] += 1
        return rates

    def _rate_of(self, info: ScorerInfo) -> float:
        return self._spending.rate_of(info) if self._spending else info.rate

    def _rates_in_force(self) -> dict[str, float]:
        pool, infos = self.active.pool, self.active.trace_scorers + self.active.session_scorers
        return {info.name: float(f"{self._rate_of(info) * pool.coverage(info.name):.4g}") for info in infos}

    def _skip(self, job: _Job, skip: Skip) -> None:
        """Answer without a worker, for those scorers whose filters take what there is of the trace."""
        part = job.subject()
        if job.request.is_genai:
            part.is_genai = True
        due = self._screen.due([job.pool.scorers[name] for name in job.rates], part, if_unsure=False)
        self.on_results(job, (), [name for name in job.rates if name not in due])
        job.summary = TraceSummary(service=part.service or "")
        job.pool.answer(job, *(Outcome(name, skip=skip) for name in due))

    # The workers' `Submitter`

    def is_budgeted(self, info: ScorerInfo) -> bool:
        return self._spending is not None and self._spending.covers(info)

    def is_crowding(self, scorer: str, part: float = 1.0) -> bool:
        """Whether this `part` of the room for slow calls is full, and the scorer has more than its share of it."""
        room = self._slow_room * part
        return self._slow_bytes > room and self._slow_bytes_of[scorer] > room / len(+self._slow_bytes_of)

    def admit(self, task: _Job, scorer: str) -> float | None:
        if scorer not in task.rates:
            return None
        info, selection, trace_id = task.pool.scorers[scorer], task.rates[scorer], task.request.trace_id
        covered = self.is_budgeted(info)
        if selection == "rule" and self._spending and not self._spending.allows_rule(info, trace_id, task.size):
            task.pool.answer(task, Outcome(scorer, skip=_SAMPLE_FIRST))
            return None
        if covered and self._spending and not self._spending.reserve(scorer):
            task.pool.answer(task, Outcome(scorer, skip=_OVER_BUDGET))
            return None
        if not task.slow_calls:
            self._slow_bytes += task.size
        self._slow_bytes_of[scorer] += task.size
        task.slow_calls[scorer] = covered
        self.admitted[scorer] += 1
        if isinstance(selection, str):
            return _LOWEST_DRAW[selection] + task.request.point
        # By the point that sampled the trace, so that a lower rate in force keeps samples nested.
        return sample_point(trace_id) if task.session else task.request.point * task.request.share / selection

    def on_start(self, task: _Job, scorer: str) -> None:
        """The call may have been queued before its scorer was seen to spend."""
        if self._spending and task.slow_calls.get(scorer) is False and self.is_budgeted(task.pool.scorers[scorer]):
            task.slow_calls[scorer] = self._spending.reserve(scorer)
            if not task.slow_calls[scorer]:
                task.pool.answer(task, Outcome(scorer, skip=_OVER_BUDGET))

    def is_on_trial(self, scorer: str) -> bool:
        if self._spending is None or scorer in self._tried or (info := self.active.pool.scorers.get(scorer)) is None:
            return False
        return not (info.ours or self.is_budgeted(info))

    def on_spent(self, task: _Job, scorer: str, calls: Sequence[ModelCall]) -> None:
        if calls and self._spending and scorer in task.slow_calls:
            self._spending.settle(scorer, calls, selected_by(task.rates.get(scorer)))
            task.slow_calls[scorer] = self._spending.reserve(scorer)

    def on_results(
        self, task: _Job, results: Sequence[Result], filtered: Sequence[str] = (), *, paid: bool = False
    ) -> None:
        for result in results:
            if paid or result.error:
                self._tried.add(result.scorer)
            if self._close_call(task, result.scorer, result):
                self._take(task, result, paid)
        for scorer in filtered:
            if self._close_call(task, scorer, None):
                self._metrics.scorer_traces[scorer, "filtered"] += 1
        if task.summary is None or task.request not in self._jobs:
            return
        chosen = self._choose(task, task.choices) if task.choices else ()
        if is_final := not (task.rates or (task.choices and task.choices.undecided)):
            del self._jobs[task.request]
        self._publish(Update(task.request, tuple(task.results), task.summary, is_final))
        labels, seconds = labels_of(self._metrics, task.summary), time.monotonic() - task.since
        for result in task.results[task.counted :]:
            tally(self._metrics, result, labels, task.request.trace_id, seconds)
        task.counted = len(task.results)
        if chosen:  # last, since a call may be answered at once, which comes back here
            self._call(task, chosen)

    def _call(self, job: _Job, scorers: Collection[str]) -> None:
        # A batch runs all that the job is owed, so it will do only if no other call has begun, or may yet begin.
        is_the_rest = len(job.rates) == len(scorers) and not (job.choices and job.choices.undecided)
        if is_the_rest and all(map(job.pool.is_quick, scorers)):
            job.candidates = ()
            job.pool.submit(job)
        else:
            for scorer in scorers:
                job.pool.call_slowly(job, scorer)

    def _resume(self, request: Request) -> None:
        if job := self._jobs.get(request):
            self.on_results(job, ())

    def _choose(self, job: _Job, choices: Choices) -> Collection[str]:
        """The scorers that take the trace now. They owe a result from here on."""
        with contained("scoring"):
            chosen = self.targeting.advance(choices, job.survey, job.results, job.rates)
            job.rates.update(chosen)
            return chosen
        self.targeting.cancel(choices)
        job.choices = None
        return ()

    def _take(self, job: _Job, result: Result, paid: bool) -> None:
        name = result.scorer
        if result.values and (len(result.values) > 1 or result.values[0][0] != name):
            job.owners = job.owners or NameOwners(
                [name, *job.rates, *job.candidates, *(other.scorer for other in job.results)]
            )
            if clash := job.owners.claim(name, [label for label, _ in result.values]):
                clash.calls = result.calls
                selection = result.sample_rate if result.selected_by == "sample" else result.selected_by
                result = encode(clash, job.subject(), None, selection, result.version)
        job.results.append(result)
        if paid and not result.skip:
            self._store.commit(Checkpoint(saved=[SavedResult(job.request.key, result)]))

    def _close_call(self, job: _Job, scorer: str, result: Result | None) -> bool:
        """Whether the scorer still owed a result."""
        reserved = False
        if scorer in job.slow_calls:
            reserved = job.slow_calls.pop(scorer)
            self._slow_bytes -= 0 if job.slow_calls else job.size
            self._slow_bytes_of[scorer] -= job.size
        if self._spending and (reserved or (result and result.calls)):
            self._spending.settle(scorer, result.calls if result else (), selected_by(job.rates.get(scorer)))
        return job.rates.pop(scorer, None) is not None

    def _publish(self, update: Update) -> None:
        self._updates.append(update)
        self._has_updates.set()
