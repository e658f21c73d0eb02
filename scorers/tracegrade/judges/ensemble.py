"""One result from several scorers."""

import asyncio
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Unpack

import msgspec

from tracegrade.assessments import AssessmentError, AssessmentSource, Feedback, as_number
from tracegrade.errors import ConfigError
from tracegrade.introspection import signature_of
from tracegrade.judges.failures import JudgeError
from tracegrade.judges.previews import prompts_of
from tracegrade.judges.prompts.results import as_bool
from tracegrade.scoring.base import Aggregation, BuiltInScorer, Scorer
from tracegrade.scoring.case import Arguments, Case
from tracegrade.scoring.foreign import MEETS_THRESHOLD, adapted, converted
from tracegrade.scoring.outcome import SCORER_ERROR, Outcome
from tracegrade.scoring.parts import parts_of
from tracegrade.scoring.runner import Runner
from tracegrade.scoring.threads import in_thread, on_own_loop
from tracegrade.text import compact

SUB_FEEDBACKS = "mlflow.ensemble.sub_feedbacks"


def majority_vote(values: Sequence[Any]) -> Feedback:
    """The commonest value. A tie between yes and no is no, and any other goes to the first in text order."""
    votes = Counter(map(_ballot, _complete(values, "majority_vote")))
    winner = min(votes, key=lambda ballot: (-votes[ballot], ballot))
    value = next(value for value in values if _ballot(value) == winner)
    return Feedback(value=value, rationale=f"{votes[winner]} of {len(values)} scorers gave {compact(value)}.")


def mean(values: Sequence[Any]) -> Feedback:
    return _summary("mean", statistics.fmean(_numbers(values, "mean")), values)


def minimum(values: Sequence[Any]) -> Feedback:
    return _summary("minimum", min(_numbers(values, "minimum")), values)


def maximum(values: Sequence[Any]) -> Feedback:
    return _summary("maximum", max(_numbers(values, "maximum")), values)


def agg_all(values: Sequence[Any]) -> Feedback:
    passed = _bools(values, "agg_all")
    return Feedback(value=all(passed), rationale=f"{sum(passed)} of {len(passed)} scorers passed, and all must.")


def agg_any(values: Sequence[Any]) -> Feedback:
    passed = _bools(values, "agg_any")
    return Feedback(value=any(passed), rationale=f"{sum(passed)} of {len(passed)} scorers passed, and one is enough.")


_BUILT_IN = {one.__name__: one for one in (majority_vote, mean, minimum, maximum, agg_all, agg_any)}


class Ensemble(BuiltInScorer):
    """What `make_scorer_ensemble` makes: one result from those of several scorers."""

    scorers: list[Scorer]
    ensemble_fn: Callable[..., Any]

    @property
    def is_session_level_scorer(self) -> bool:
        return self.scorers[0].is_session_level_scorer

    def runs_user_code(self) -> bool:
        return self.ensemble_fn not in _BUILT_IN.values() or super().runs_user_code()

    def _members(self) -> Sequence[Scorer]:
        return self.scorers

    def member_calls(self, case: Case) -> list[tuple[Scorer, Case]]:
        return [(member, case) for member in self.scorers]

    def prompts(self, case: Case) -> list[str]:
        return [prompt for call in self.member_calls(case) for prompt in prompts_of(*call)]

    def score_case(self, case: Case) -> Feedback:
        return raising(on_own_loop(self.ascore_case(case)))

    async def acall(self, **arguments: Unpack[Arguments]) -> Any:
        """A direct call that does not block the event loop."""
        case = Case(**arguments)
        if parts_of(self.on_spans, case):
            return await Runner(self).results(case)
        return raising(await self.ascore_case(case))

    async def ascore_case(self, case: Case) -> Feedback:
        outcomes = await asyncio.gather(*(Runner(member).ascore(case) for member in self.scorers))
        feedbacks = list(map(only_feedback, outcomes))
        members = msgspec.json.encode([_described(feedback) for feedback in feedbacks], enc_hook=str).decode()
        feedback = Feedback(self.name, source=AssessmentSource("CODE", self.name), metadata={SUB_FEEDBACKS: members})
        if self.ensemble_fn in _BUILT_IN.values():
            for outcome in outcomes:
                if error := outcome.error:
                    feedback.error = AssessmentError(error.error_code, f"{outcome.scorer}: {error.error_message}")
                    return feedback
        skips = [(outcome.scorer, outcome.skip) for outcome in outcomes if outcome.skip]
        if skips and (self.ensemble_fn in _BUILT_IN.values() or len(skips) == len(outcomes)):
            name, skip = skips[0]
            raise skip.of_member(name)
        result = converted(await self._combined(feedbacks))
        if isinstance(result, Feedback):
            feedback.value, feedback.rationale, feedback.error = result.value, result.rationale, result.error
            feedback.metadata = (result.metadata or {}) | {SUB_FEEDBACKS: members}
        else:
            feedback.value = result
        return feedback

    async def _combined(self, feedbacks: list[Feedback]) -> Any:
        takes_feedbacks = next(iter(signature_of(self.ensemble_fn).parameters), None) == "feedbacks"
        arguments = feedbacks if takes_feedbacks else [member.value for member in feedbacks]
        if self.ensemble_fn in (agg_all, agg_any, majority_vote):
            arguments = list(map(_vote, feedbacks))
        if self.ensemble_fn in _BUILT_IN.values():
            return self.ensemble_fn(arguments)
        # The user's function may block, and other scorers share this loop.
        return await asyncio.wrap_future(in_thread(lambda: self.ensemble_fn(arguments)))


class _JudgeEnsemble(Ensemble):
    calls_model: ClassVar[bool] = True


def make_scorer_ensemble(
    *,
    name: str,
    scorers: Sequence[Any],
    ensemble_fn: str | Callable[..., Any],
    description: str | None = None,
    aggregations: list[Aggregation] | None = None,
    pass_if: Callable[[Any], Any] | None = None,
    on_spans: str | None = None,
) -> Scorer:
    """A scorer that runs `scorers` side by side, and combines their values with `ensemble_fn`."""
    members: list[Scorer] = list(map(adapted, scorers))
    if not members or not all(isinstance(member, Scorer) for member in members):
        raise ConfigError(f"The ensemble {name!r} needs a list of Scorer instances, such as [Safety(), Fluency()].")
    if len({member.is_session_level_scorer for member in members}) > 1:
        raise ConfigError(f"The ensemble {name!r} mixes session scorers with trace scorers. Make one for each level.")
    on_spans = members[0].on_spans if on_spans is None and all(member.on_spans for member in members) else on_spans
    if stray := next((member for member in members if member.on_spans not in (None, on_spans)), None):
        raise ConfigError(
            f"In the ensemble {name!r}, {stray.name!r} has on_spans of its own. Its scorers all judge the same span, "
            "so give the ensemble on_spans, and each scorer the same or none."
        )
    function = _BUILT_IN.get(ensemble_fn) if isinstance(ensemble_fn, str) else ensemble_fn
    if not callable(function):
        raise ConfigError(f"ensemble_fn is {ensemble_fn!r}. Give a function, or one of {', '.join(_BUILT_IN)}.")
    kind = _JudgeEnsemble if any(member.calls_model for member in members) else Ensemble
    return kind(
        name=name,
        scorers=members,
        ensemble_fn=function,
        description=description,
        aggregations=aggregations,
        pass_if=pass_if,
        on_spans=on_spans,
    )


def raising(feedback: Feedback) -> Feedback:
    """For direct calls, whose callers might take an error's missing value for a "no"."""
    if feedback.error:
        raise JudgeError(str(feedback.error_message), feedback.error.error_code)
    return feedback


def only_feedback(outcome: Outcome) -> Feedback:
    if len(outcome.feedbacks) > 1:
        message = f"{outcome.scorer} gave {len(outcome.feedbacks)} results, and only a scorer that gives one fits here."
        raise JudgeError(message, SCORER_ERROR)
    reason = f"Skipped: {outcome.skip.reason}" if outcome.skip else None
    return outcome.feedbacks[0] if outcome.feedbacks else Feedback(outcome.scorer, rationale=reason)


def _described(feedback: Feedback) -> dict[str, Any]:
    # Without times and stack traces, so that one case gives the same text each time, and it fits on a span.
    described = feedback.to_dict()
    described["feedback"].get("error", {}).pop("stack_trace", None)
    return {key: value for key, value in described.items() if not key.endswith("_time")}


def _vote(feedback: Feedback) -> Any:
    """A metric with a threshold votes with its verdict, not with its number."""
    verdict = (feedback.metadata or {}).get(MEETS_THRESHOLD)
    return feedback.value if verdict is None else verdict == "true"


def _ballot(value: Any) -> str:
    verdict = as_number(value) if isinstance(value, bool | str) else None
    return compact(value) if verdict is None else "yes" if verdict else "no"


def _complete(values: Sequence[Any], function: str) -> Sequence[Any]:
    if not values or any(value is None for value in values):
        raise ValueError(f"{function} needs a value from every scorer, and got {compact(values)}.")
    return values


def _numbers(values: Sequence[Any], function: str) -> Sequence[float]:
    if not all(isinstance(value, int | float) for value in _complete(values, function)):
        raise TypeError(f"{function} takes numbers and bools, not {compact(values)}. Use majority_vote for labels.")
    return values


def _bools(values: Sequence[Any], function: str) -> list[bool]:
    verdicts = [as_bool(value) for value in _complete(values, function)]
    if None in verdicts:
        raise TypeError(f"{function} takes bools and words such as yes and no, not {compact(values)}.")
    return list(map(bool, verdicts))


def _summary(function: str, value: float, values: Sequence[Any]) -> Feedback:
    return Feedback(value=value, rationale=f"The {function} of {compact(values)}.")
