"""`Scorer`, and the base of the scorers that ship with tracegrade."""

import inspect
import statistics
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, Unpack

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator

from tracegrade.assessments import Feedback, as_number
from tracegrade.scoring.case import Arguments, Case
from tracegrade.scoring.runner import Runner
from tracegrade.scoring.sampling import Registration, ScorerSamplingConfig, ScorerStatus
from tracegrade.scoring.signature import Parameter, bind, declared
from tracegrade.traces import Trace

AGGREGATIONS = ("min", "max", "mean", "median", "variance", "p90")
Aggregation = str | Callable[[list[float]], Any]


class Scorer(BaseModel):
    """Subclass this, add fields, and define `__call__` with any of the five scorer arguments."""

    model_config = ConfigDict(arbitrary_types_allowed=True, defer_build=True, protected_namespaces=())

    name: str = Field(min_length=1)
    description: str | None = None
    aggregations: list[Aggregation] | None = None
    timeout: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    pass_if: Callable[[Any], Any] | None = None

    # True where every call goes to a model, so that budgets apply to it.
    calls_model: ClassVar[bool] = False

    _registration: Registration | None = PrivateAttr(default=None)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "__call__" in vars(cls) and cls.__module__ != __name__:  # BuiltInScorer takes all five
            declared(cls.__call__, cls.__name__, method=True)

    @field_validator("aggregations")
    @classmethod
    def _known_aggregations(cls, aggregations: list[Aggregation] | None) -> list[Aggregation] | None:
        for aggregation in aggregations or ():
            if isinstance(aggregation, str) and aggregation not in AGGREGATIONS:
                raise ValueError(f"unknown aggregation {aggregation!r}: use {', '.join(AGGREGATIONS)} or a function")
        return aggregations

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, *, outputs, ...).")

    def run(self, **arguments: Unpack[Arguments]) -> Any:
        """Call the scorer as the runner does: declared arguments only, a time limit, and a checked result."""
        return Runner(self).call(Case(**arguments))

    @property
    def is_session_level_scorer(self) -> bool:
        return any(parameter.name == "session" for parameter in self._parameters())

    def check_ready(self) -> None:
        """Raise `ConfigError` if a model, key or extra is missing. Called before anything is scored."""
        for member in self._members():
            member.check_ready()

    def declared_models(self) -> set[str]:
        """Each `<provider>:/<model>` that it is known to call, before it has run."""
        return {model for member in self._members() for model in member.declared_models()}

    def runs_user_code(self) -> bool:
        """Whether scoring may run code that is not ours, and so may block, hang or crash."""
        return True

    def _members(self) -> Sequence["Scorer"]:
        """The scorers that run inside this one."""
        return ()

    def _needs_expectations(self) -> bool:
        """Whether it is known to skip every case that has none."""
        return any(member._needs_expectations() for member in self._members())

    def _body(self) -> Callable[..., Any]:
        return self.__call__

    def _parameters(self) -> tuple[Parameter, ...]:
        return declared(self._body(), self.name)

    def _entry_point(self) -> tuple[Callable[[Case], Any], bool]:
        """How the runner calls it on a case, and whether that gives something to await."""
        body, parameters = self._body(), self._parameters()
        return lambda case: body(**bind(parameters, case)), inspect.iscoroutinefunction(body)

    # How results are read

    def passes(self, feedback: Feedback) -> bool | None:
        """Whether one result passes, or None if it is neutral."""
        value = feedback.value
        if value is None:
            return None
        if self.pass_if is not None:
            return bool(self.pass_if(value))
        number = as_number(value) if isinstance(value, (bool, str)) else None
        return None if number is None else number == 1

    def passes_overall(self, feedbacks: list[Feedback]) -> bool | None:
        """Whether a trace with these results passes, or None if all are neutral."""
        if len(feedbacks) == 1:
            return self.passes(feedbacks[0])
        verdicts = set(map(self.passes, feedbacks))
        return False if False in verdicts else True if True in verdicts else None

    def roll_up(self, feedbacks: list[Feedback]) -> Any:
        """One value for several results of one name: the mean, or the worst verdict."""
        if all(type(feedback.value) in (int, float) for feedback in feedbacks):
            return statistics.mean(feedback.value for feedback in feedbacks)
        return min(feedbacks, key=lambda feedback: (False, None, True).index(self.passes(feedback))).value

    # Live scoring. The registry imports this module, so it is imported here only at a call.

    def register(self, name: str | None = None, experiment_id: str | None = None) -> Self:
        """Store a copy of this scorer for the collector. It does not score until it is started."""
        from tracegrade.registry import lifecycle

        return lifecycle.register(self, name, experiment_id)

    def start(
        self, *, sampling_config: ScorerSamplingConfig, name: str | None = None, experiment_id: str | None = None
    ) -> Self:
        """Score a share of live traces with this registered scorer."""
        from tracegrade.registry import lifecycle

        return lifecycle.start(self, sampling_config, name, experiment_id)

    def update(
        self, *, sampling_config: ScorerSamplingConfig, name: str | None = None, experiment_id: str | None = None
    ) -> Self:
        """Change the rate or the filter. A field that is None stays as it is."""
        from tracegrade.registry import lifecycle

        return lifecycle.update(self, sampling_config, name, experiment_id)

    def stop(self, *, name: str | None = None, experiment_id: str | None = None) -> Self:
        """Stop scoring, and stay registered."""
        return self.update(sampling_config=ScorerSamplingConfig(0.0), name=name, experiment_id=experiment_id)

    @property
    def status(self) -> ScorerStatus:
        if self._registration is None:
            return ScorerStatus.UNREGISTERED
        return ScorerStatus.STARTED if self._registration.sample_rate > 0 else ScorerStatus.STOPPED

    @property
    def sample_rate(self) -> float | None:
        return self._registration.sample_rate if self._registration else None

    @property
    def filter_string(self) -> str | None:
        return self._registration.filter_string if self._registration else None

    @property
    def scorer_version(self) -> int | None:
        return self._registration.version if self._registration else None


class BuiltInScorer(Scorer):
    """Takes any of the five arguments, and reads the rest from the trace. A misspelt option is an error."""

    model_config = ConfigDict(extra="forbid")

    def __call__(
        self,
        *,
        inputs: Any = None,
        outputs: Any = None,
        expectations: dict[str, Any] | None = None,
        trace: Trace | None = None,
        session: list[Trace] | None = None,
    ) -> Any:
        # Spelled out, since `@scorer` reads the signature of whatever it wraps.
        return self.score_case(Case(trace, inputs=inputs, outputs=outputs, expectations=expectations, session=session))

    def score_case(self, case: Case) -> Any:
        """A scorer that waits also defines `async ascore_case(case)`, which the runner then calls."""
        raise NotImplementedError

    def _entry_point(self) -> tuple[Callable[[Case], Any], bool]:
        if type(self).__call__ is not BuiltInScorer.__call__:  # a user's subclass has its own
            return super()._entry_point()
        score = getattr(self, "ascore_case", self.score_case)
        return score, inspect.iscoroutinefunction(score)

    @property
    def is_session_level_scorer(self) -> bool:
        return False

    def runs_user_code(self) -> bool:
        is_ours = type(self).__module__.startswith("tracegrade.") and self.pass_if is None
        return not is_ours or any(member.runs_user_code() for member in self._members())
