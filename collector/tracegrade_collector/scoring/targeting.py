"""Chooses traces outside the random sample: by a scorer's rule, or as suspects.

A worker reads the trace once, and the choice is made here, as soon as the results that it depends on have come. When
there is not enough money or time for all, suspects give way first, and then rules.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracegrade.annotation import Result
from tracegrade.scoring.sampling import Targeted
from tracegrade_collector.scoring import Request
from tracegrade_collector.scoring.rules import Rules, report_slow_rule
from tracegrade_collector.telemetry.logs import warn_rarely
from tracegrade_collector.workers.protocol import ScorerInfo, Survey

# How near the collector may come to shedding all scoring, before traces are no longer read for each way.
_MOST_STRAIN: dict[Targeted, float] = {"suspect": 0.3, "rule": 0.6}


@dataclass(slots=True, eq=False)
class Choices:
    """What is still to be decided about one request."""

    request: Request
    rules: Rules
    undecided: list[ScorerInfo]  # in the order of `rules`
    values: dict[str, Any] = field(default_factory=dict)  # that rules ask for
    heard: int = 0  # how many of the request's results are in `values`


class Targeting:
    """Decides which scorers take a trace that they did not sample."""

    def __init__(self) -> None:
        self.strain = 0.0  # 1 where all scoring is shed

    def open(self, request: Request, rules: Rules, sampled: Collection[str]) -> Choices | None:
        """None if there is nothing to decide."""
        if request.skip or request.session:
            return None
        candidates = [info for info in rules.order if info.also_when and info.name not in sampled]
        if request.earlier is not None:
            judged = {result.scorer for result in request.earlier if not (result.skip or result.error)}
            candidates = [info for info in candidates if info.name in rules.after_feedback - judged]
        elif candidates and self.strain > _MOST_STRAIN["rule"]:
            warn_rarely(
                "rules cut", "also_when rules are not tested for now: the workers need the time for the samples."
            )
            return None
        return Choices(request, rules, candidates, rules.values_in(request.earlier or ())) if candidates else None

    def advance(
        self, choices: Choices, survey: Survey | None, results: Sequence[Result], running: Collection[str]
    ) -> dict[str, Targeted]:
        """The scorers that take the trace now, given its results so far and the scorers that still owe one."""
        if survey is None:
            choices.undecided = []
            return {}
        rules, chosen, undecided = choices.rules, dict[str, Targeted](), []
        choices.values |= rules.values_in(results[choices.heard :])
        choices.heard = len(results)
        owing, answered = set(running), {result.scorer for result in results}
        for info in choices.undecided:
            name = info.name
            if name in survey.too_slow:
                report_slow_rule(name)
            if name in answered or (reading := survey.readings.get(name)) is None:
                continue
            holds = rules.decide(name, reading, choices.values, choices.request.human, owing)
            if holds is None:
                undecided.append(info)
            elif holds:
                chosen[name] = "rule"
            else:
                continue
            owing.add(name)
        choices.undecided = undecided
        return chosen
