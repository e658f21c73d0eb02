"""What live scorers would spend on some traces, from the prompts that they would send.

Nothing is drawn at random: a trace counts for each scorer with its chance of being chosen, so that a small file and a
low rate still give a steady figure.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from tracegrade.annotation import encode
from tracegrade.errors import Skip
from tracegrade.filters import applies
from tracegrade.filters.rules import compile_rule
from tracegrade.judges.base import Judge, subject_of
from tracegrade.judges.client.call import estimated_tokens
from tracegrade.judges.previews import innermost_calls
from tracegrade.judges.prompts import decisions
from tracegrade.judges.prompts.layout import Question, shown
from tracegrade.judges.providers import ModelName, named_model
from tracegrade.judges.settings import max_chars
from tracegrade.loading import LiveScorer
from tracegrade.scoring.base import BuiltInScorer, Scorer
from tracegrade.scoring.case import Case
from tracegrade.scoring.runner import Runner
from tracegrade.scoring.usage import ModelCall
from tracegrade.traces import Trace
from tracegrade_collector.budget import Price, is_paid
from tracegrade_collector.scoring.rules import values_on_root
from tracegrade_collector.workers.applicability import is_our_own

NO_MODEL = "a judge with no model"


class Amount(NamedTuple):
    """Of calls, and what they cost."""

    calls: float = 0.0
    input_tokens: float = 0.0
    output_tokens: float = 0.0
    money: float = 0.0

    def plus(self, other: "Amount", times: float = 1.0) -> "Amount":
        return Amount(*(own + added * times for own, added in zip(self, other, strict=True)))


@dataclass
class Spending:
    """One scorer's, on all the traces. `least` and `most` differ where a rule cannot be decided."""

    least: Amount = field(default_factory=Amount)
    most: Amount = field(default_factory=Amount)
    models: set[str] = field(default_factory=set)
    filtered: int = 0
    skips: Counter[str] = field(default_factory=Counter)  # by reason
    shares_calls: bool = False
    runs_unseen_code: bool = False


class _Asked(NamedTuple):
    """What one judge would ask about one case."""

    scorer: str
    model: ModelName | None
    questions: list[Question]
    company: Hashable  # equal for decision judges that can share a request, and None for chat


class Estimate:
    """Adds up the spending of `scorers` over traces."""

    def __init__(self, scorers: Sequence[LiveScorer], prices: Mapping[str, Price], reply_tokens: int) -> None:
        """The scorers' rules must make no cycle."""
        self._scorers = {live.scorer.name: live for live in scorers}
        self._prices, self._reply_tokens = prices, reply_tokens
        self.spending = {name: Spending() for name in self._scorers}

    def add(self, traces: Sequence[Trace]) -> None:
        sessions: defaultdict[Hashable, list[Trace]] = defaultdict(list)
        for trace in traces:
            if not is_our_own(trace):
                self._add(Case(trace), [trace])
                if trace.session_id and trace.is_genai and trace.is_complete:
                    sessions[trace.service, trace.session_id].append(trace)
        for turns in sessions.values():
            self._add(Case(session=turns), turns)

    def _add(self, case: Case, traces: list[Trace]) -> None:
        due = {}
        for name, live in self._scorers.items():
            if live.scorer.is_session_level_scorer == bool(case.session):
                if any(applies(live.filter_string, live.service, trace) for trace in traces):
                    due[name] = live
                else:
                    self.spending[name].filtered += 1
        asked = {name: self._asked_by(live.scorer, case) for name, live in due.items()}
        priced: dict[tuple[str, ...], dict[str, Amount]] = {}

        def spend(bound: str, together: tuple[str, ...], chance: float) -> None:
            if together not in priced:
                priced[together] = self._cost([one for name in together for one in asked[name]])
            for name, amount in priced[together].items():
                setattr(self.spending[name], bound, getattr(self.spending[name], bound).plus(amount, chance))

        # Samples nest, so between two rates the same scorers take a trace.
        choice = _Choice(due, case)
        for point, end in pairwise(sorted({0.0, 1.0, *(live.rate for live in due.values())})):
            for bound in "least", "most":
                waves = choice.waves(point, when_unsure=bound == "most")
                for together in waves:
                    spend(bound, together, end - point)
                for name in due.keys() - {name for together in waves for name in together}:
                    if rate := due[name].suspect_rate:
                        spend(bound, (name,), (end - point) * rate / (1 - due[name].rate))

    def _asked_by(self, scorer: Scorer, case: Case) -> list[_Asked]:
        spending, asked, reasons = self.spending[scorer.name], [], []
        calls = list(innermost_calls(scorer, case))
        spending.filtered += not calls
        for judge, part in calls:
            if not _is_plain(judge):
                spending.runs_unseen_code = True
            elif isinstance(judge, Judge) and is_paid(str(model := named_model(judge.model))):
                try:
                    part.check_whole()
                    questions = judge.questions_about(part)
                except Skip as skip:
                    reasons.append(skip.code)
                    continue
                setup = msgspec.json.encode([model, judge.base_url, judge.extra_headers], order="sorted")
                company = (setup, subject_of(part)) if judge.shares_calls() else None
                asked.append(_Asked(scorer.name, model, questions, company))
        if reasons and not asked:
            spending.skips[reasons[0]] += 1
        return asked

    def _cost(self, asked: Iterable[_Asked]) -> dict[str, Amount]:
        """By scorer. Those that share a request each bear an even part, as in `/metrics`."""
        requests: defaultdict[Hashable, list[_Asked]] = defaultdict(list)
        for one in asked:
            if one.questions:
                requests[one.company or object()].append(one)
        amounts: defaultdict[str, Amount] = defaultdict(Amount)
        for sharing in requests.values():
            model, questions = sharing[0].model, [question for one in sharing for question in one.questions]
            try:
                prompts = (decisions.shown if sharing[0].company else shown)(questions, max_chars(model))
            except Skip:  # too long to send
                continue
            verdicts = 0 if sharing[0].company else sum(map(decisions.width, questions))
            used = ModelCall(str(model or NO_MODEL), sum(map(estimated_tokens, prompts)), verdicts * self._reply_tokens)
            price = self._prices.get(used.model)
            amount = Amount(len(prompts), used.input_tokens, used.output_tokens, price.of(used) if price else 0.0)
            for one in sharing:
                amounts[one.scorer] = amounts[one.scorer].plus(amount, 1 / len(sharing))
                self.spending[one.scorer].models.add(used.model)
                self.spending[one.scorer].shares_calls |= any(other.scorer != one.scorer for other in sharing)
        return amounts


class _Choice:
    """Which scorers take one trace at random or by rule, as far as that can be known without a call."""

    def __init__(self, due: Mapping[str, LiveScorer], case: Case) -> None:
        self._due, self._case = due, case
        self._values: dict[str, list[Any]] = {}
        self._rules = {name: compile_rule(live.also_when) for name, live in due.items() if live.also_when}
        self._readings = {name: rule.read(case.need("trace")) for name, rule in self._rules.items()}

    def waves(self, point: float, *, when_unsure: bool) -> list[tuple[str, ...]]:
        """The scorers that take a trace at this sample point, in the groups that start together."""
        waves: defaultdict[frozenset[str], list[str]] = defaultdict(list)
        for name, live in self._due.items():
            if point < live.rate:
                waves[frozenset()].append(name)
            elif when_unsure if (takes := self._takes(name, point)) is None else takes:
                waves[frozenset(self._rules[name].feedback_names | self._rules[name].human_names)].append(name)
        return list(map(tuple, waves.values()))

    def _takes(self, name: str, point: float) -> bool | None:
        if point < self._due[name].rate:
            return True
        if (rule := self._rules.get(name)) is None:
            return False
        reading, values, pending = self._readings[name], {}, set()
        for other in rule.feedback_names - reading.arrived_with.keys():
            if other not in self._due:
                # Users' code may give its results any name.
                if any(not _is_plain(live.scorer) for live in self._due.values()):
                    pending.add(other)
            elif (takes := self._takes(other, point)) and _is_free(self._due[other].scorer):
                values[other] = self._values_of(other)
            elif takes is not False or self._due[other].suspect_rate:
                pending.add(other)
        decided = rule.decide(reading, values, {}, pending)
        return None if rule.human_names and not decided else decided

    def _values_of(self, name: str) -> list[Any]:
        if name not in self._values:
            scorer = self._due[name].scorer
            result = encode(Runner(scorer).score(self._case), self._case.need("trace"), scorer)
            self._values[name] = values_on_root([result], [name]).get(name, [])
        return self._values[name]


def _is_plain(scorer: Scorer) -> bool:
    """Whether its prompts, if any, are all that it sends."""
    is_ours = isinstance(scorer, Judge) or type(scorer).__module__.startswith("tracegrade.")
    return is_ours and type(scorer).__call__ is BuiltInScorer.__call__


def _is_free(scorer: Scorer) -> bool:
    """Whether running it is sure to call nobody."""
    return not (scorer.calls_model or scorer.runs_user_code())
