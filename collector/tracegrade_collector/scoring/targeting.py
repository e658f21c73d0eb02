"""Chooses traces outside the random sample: by a scorer's rule, or as suspects.

A worker reads the trace once, and the choice is made here, as soon as the results that it depends on have come. When
there is not enough money or time for all, suspects give way first, and then rules.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from zlib import crc32

from tracegrade.annotation import Result
from tracegrade.scoring.sampling import Selection, Targeted, sample_point
from tracegrade_collector.scoring import OVERLOADED, Request
from tracegrade_collector.scoring.active import ActiveScorers
from tracegrade_collector.scoring.rules import Rules, report_slow_rule
from tracegrade_collector.scoring.spending import Spending
from tracegrade_collector.scoring.suspects.learners import Learner, Learners
from tracegrade_collector.scoring.suspects.model import Vector
from tracegrade_collector.scoring.suspects.turns import Turns
from tracegrade_collector.settings import Settings
from tracegrade_collector.store.base import Store
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.workers.features import add_results
from tracegrade_collector.workers.protocol import ScorerInfo, Survey

# How near the collector may come to shedding all scoring, before traces are no longer read for each way.
_MOST_STRAIN: dict[Targeted, float] = {"suspect": 0.3, "rule": 0.6}
_PAUSE_SECONDS = 10  # of a model's suspects, after it had no room for a call that matters more
_LONGEST_WAIT = 10  # seconds, for a learner's turn


@dataclass(slots=True, eq=False)
class Choices:
    """What is still to be decided, or learned, about one request."""

    request: Request
    scorers: Mapping[str, ScorerInfo]
    rules: Rules
    undecided: list[ScorerInfo]  # in the order of `rules`
    learners: Mapping[str, Learner]  # also of the scorers that have sampled it
    values: dict[str, Any]  # that rules ask for
    heard: int = 0  # how many of the request's results have been looked at
    vectors: dict[str, Vector] | None = None  # by scorer, until it has been learned from
    suspected: set[str] = field(default_factory=set)  # by these scorers, which have yet to answer

    @property
    def candidates(self) -> list[str]:
        return list({info.name for info in self.undecided}.union(self.learners))


class Targeting:
    """Decides which scorers take a trace that they did not sample."""

    def __init__(
        self,
        settings: Settings,
        active: ActiveScorers,
        spending: Spending | None,
        store: Store,
        metrics: Metrics,
        resume: Callable[[Request], None],
    ) -> None:
        """`resume` is called when a request can `advance` without a new result."""
        self._active, self._spending = active, spending
        self.strain = 0.0  # 1 where all scoring is shed
        self._stored = Learners(store, metrics)
        self._rules: Rules | None = None  # for which the next two were chosen
        self._targeted: list[ScorerInfo] = []
        self._learners: dict[str, Learner] = {}
        longest_wait = min(_LONGEST_WAIT, settings.hold_seconds / 4) or _LONGEST_WAIT  # in time for a root that is held
        self._turns = Turns(longest_wait, settings.memory.slow_calls / 4, resume)
        self._overloaded_at: dict[str, float] = {}  # by scorer, and by model
        metrics.gauge("scorer_suspect_rate", "The suspect rate in force.", self._rates_in_force, "scorer")

    def open(self, request: Request, sampled: Collection[str]) -> Choices | None:
        """None if there is nothing to decide or to learn."""
        if self._rules is not (rules := self._active.rules):
            self._follow(rules)
        if not self._targeted or request.skip or request.session:
            return None
        undecided, learners = [info for info in self._targeted if info.name not in sampled], self._learners
        if request.earlier is not None:
            judged = {result.scorer for result in request.earlier if not (result.skip or result.error)}
            undecided, learners = [info for info in undecided if info.name in rules.after_feedback - judged], {}
        elif not self.has_time_for("rule"):
            return None
        elif learners and not self.has_time_for("suspect"):
            undecided, learners = [info for info in undecided if info.also_when], {}
        if not (undecided or learners):
            return None
        scorers = self._active.pool.scorers
        return Choices(request, scorers, rules, undecided, learners, rules.values_in(request.earlier or ()))

    def advance(
        self, choices: Choices, survey: Survey | None, results: Sequence[Result], running: Mapping[str, Selection]
    ) -> dict[str, Targeted]:
        """The scorers that take the trace now, given its results so far and the scorers that still owe one."""
        if survey is None:
            choices.undecided = []
            return {}
        self._hear(choices, results)
        if not survey.features:
            choices.learners = {}
        elif choices.vectors is None and not any(self._is_cheap(choices.scorers[name]) for name in running):
            self._observe(choices, survey, results)
        if choices.vectors:
            self._learn(choices, choices.vectors, results)

        for name in survey.too_slow:
            report_slow_rule(name)
        unanswered = survey.readings.keys() - {result.scorer for result in results}
        choices.undecided = [info for info in choices.undecided if info.name in unanswered]
        chosen: dict[str, Targeted] = {}
        if choices.rules.is_open_ended:  # so that no rule gives up on a result whose scorer is about to be chosen
            chosen = self._decide(choices, survey, {*running, *(info.name for info in choices.undecided)})
        return chosen | self._decide(choices, survey, {*running, *chosen})

    def has_time_for(self, way: Targeted) -> bool:
        return self.strain <= _MOST_STRAIN[way]

    def cancel(self, choices: Choices) -> None:
        for name in list(choices.suspected):
            self._answered(choices, name)

    def tick(self) -> None:
        if self._targeted and not self.has_time_for("rule"):
            warn_rarely("rules cut", "No rule is tested and no suspect is chosen for now: the workers cannot keep up.")
        elif self._learners and not self.has_time_for("suspect"):
            warn_rarely("suspects cut", "No suspect is chosen for now: the workers cannot keep up.")
        self._turns.release(everything=len(self._active.pools) > 1)
        self._stored.save()

    def close(self) -> None:
        self._stored.save(at_once=True)

    def _follow(self, rules: Rules) -> None:
        self._rules, sources = rules, self._active.pool.setup.sources
        self._targeted = [info for info in rules.order if info.also_when or info.suspect_rate]
        # A name that is deleted and registered again counts its versions from 1 again.
        self._learners = {
            info.name: self._stored.of(info.name, f"{info.version}/{crc32(sources[info.source].payload)}")
            for info in self._targeted
            if info.suspect_rate
        }

    def _decide(self, choices: Choices, survey: Survey, owing: set[str]) -> dict[str, Targeted]:
        """One pass over the undecided scorers. `owing` are those that may still give a result."""
        chosen, undecided = dict[str, Targeted](), []
        for info in choices.undecided:
            if (way := self._way(choices, info, survey, owing)) is False:
                continue
            owing.add(info.name)
            if way:
                chosen[info.name] = way
            else:
                undecided.append(info)
        choices.undecided = undecided
        return chosen

    def _way(
        self, choices: Choices, info: ScorerInfo, survey: Survey, owing: set[str]
    ) -> Targeted | Literal[False] | None:
        """How the scorer takes the trace: False if it does not, and None if that is not known yet."""
        name, request = info.name, choices.request
        if reading := survey.readings[name]:
            holds = choices.rules.decide(name, reading, choices.values, request.human, owing)
            if holds is not False:
                return holds and "rule"
        if (learner := choices.learners.get(name)) is None:
            return False
        if choices.vectors is None or not self._turns.has_turn(learner, request):
            return None
        learner.quota.earn(self._suspect_rate(info))
        if not learner.suspects(choices.vectors[name], sample_point(b"suspect" + request.trace_id)):
            return False
        learner.unanswered += 1
        choices.suspected.add(name)
        return "suspect"

    def _hear(self, choices: Choices, results: Sequence[Result]) -> None:
        new, choices.heard = results[choices.heard :], len(results)
        choices.values |= choices.rules.values_in(new)
        for result in new:
            if result.scorer in choices.suspected:
                self._answered(choices, result.scorer)
            elif result.skip and result.skip[0] == OVERLOADED.code and (info := choices.scorers.get(result.scorer)):
                self._overloaded_at |= dict.fromkeys([info.name, *info.models], time.monotonic())

    def _answered(self, choices: Choices, scorer: str) -> None:
        choices.suspected.remove(scorer)
        choices.learners[scorer].unanswered -= 1
        self._turns.release_soon()

    # Suspects

    def _is_cheap(self, info: ScorerInfo) -> bool:
        """Whether learners wait for its result, and read it."""
        return not (info.calls_model or info.suspect_rate or (self._spending and self._spending.covers(info)))

    def _observe(self, choices: Choices, survey: Survey, results: Sequence[Result]) -> None:
        cheap = [each for each in results if (info := choices.scorers.get(each.scorer)) and self._is_cheap(info)]
        for features in survey.features.values():
            add_results(features, cheap)
        choices.vectors = {}
        for name, learner in choices.learners.items():
            if name in survey.readings:
                choices.vectors[name] = learner.model.observe(survey.features[choices.scorers[name].on_spans or ""])

    def _learn(self, choices: Choices, vectors: dict[str, Vector], results: Sequence[Result]) -> None:
        for result in results:
            if vector := vectors.pop(result.scorer, None):
                learner = choices.learners[result.scorer]
                if result.selected_by != "suspect":  # the rate is a share of all traces
                    learner.quota.earn(self._suspect_rate(choices.scorers[result.scorer]))
                if result.passed is not None or not (result.skip or result.error):
                    learner.learn(vector, result.passed)

    def _suspect_rate(self, info: ScorerInfo) -> float:
        """The rate in force, for one more trace."""
        if self._overloaded_at:
            since = time.monotonic() - _PAUSE_SECONDS
            if any(self._overloaded_at.get(key, since) > since for key in [info.name, *info.models]):
                return 0.0
        return info.suspect_rate * (self._spending.want(info, "suspect", info.suspect_rate) if self._spending else 1)

    def _rates_in_force(self) -> dict[str, float]:
        is_on = self.has_time_for("suspect")
        return {name: float(f"{learner.quota.rate * is_on:.4g}") for name, learner in self._learners.items()}
