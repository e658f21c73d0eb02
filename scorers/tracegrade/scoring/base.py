"""`Scorer`, and the base of the scorers that ship with tracegrade."""

import inspect
import statistics
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, Unpack

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_validator

from tracegrade.assessments import Feedback, as_number
from tracegrade.errors import ConfigError
from tracegrade.filters import FilterError, span_filter
from tracegrade.registry.registration import STOPPED, Registration, ScorerSamplingConfig
from tracegrade.scoring.case import Arguments, Case
from tracegrade.scoring.parts import parts_of
from tracegrade.scoring.runner import Runner
from tracegrade.scoring.sampling import ScorerStatus
from tracegrade.scoring.signature import Parameter, bind, declared
from tracegrade.traces import Span, Trace

AGGREGATIONS = ("min", "max", "mean", "median", "variance", "p90")
EXTREMES = (0, 10**12)  # of a score, a cost or a count
Aggregation = str | Callable[[list[float]], Any]


class Scorer(BaseModel):
    """Subclass this, add fields, and define `__call__` with any of the scorer arguments."""

    model_config = ConfigDict(arbitrary_types_allowed=True, defer_build=True, protected_namespaces=())

    name: str = Field(min_length=1)
    description: str | None = None
    aggregations: list[Aggregation] | None = None
    timeout: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    pass_if: Callable[[Any], Any] | None = None
    on_spans: str | None = None

    # True where every call goes to a model, so that budgets apply to it.
    calls_model: ClassVar[bool] = False

    _registration: Registration | None = PrivateAttr(default=None)

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(**fields)
        self._check_arguments()  # not in a validator, whose errors pydantic would wrap

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A scorer that an earlier release registered lacks the newer fields, and so may its pickled class."""
        super().__setstate__(state)
        for kind in type(self).__mro__:
            for name, field in kind.model_fields.items() if issubclass(kind, Scorer) else ():
                if name not in vars(self) and not field.is_required():
                    vars(self)[name] = field.get_default(call_default_factory=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "__call__" in vars(cls) and cls.__module__ != __name__:  # BuiltInScorer takes them all
            declared(cls.__call__, cls.__name__, method=True)

    @field_validator("aggregations")
    @classmethod
    def _known_aggregations(cls, aggregations: list[Aggregation] | None) -> list[Aggregation] | None:
        for aggregation in aggregations or ():
            if isinstance(aggregation, str) and aggregation not in AGGREGATIONS:
                raise ValueError(f"unknown aggregation {aggregation!r}: use {', '.join(AGGREGATIONS)} or a function")
        return aggregations

    def _check_arguments(self) -> None:
        """What could not be called fails when it is made, not on every trace."""
        if self.on_spans is None:
            if self._needs_span():
                raise ConfigError(
                    f"Scorer {self.name!r} takes `span`, so it must say which spans, as in "
                    "on_spans=\"span.type = 'TOOL'\". To score the whole trace, take `trace`."
                )
            return
        try:
            span_filter(self.on_spans)
        except FilterError as error:
            error.args = (f"The on_spans of {self.name!r} must be like \"span.name = 'billing'\". {error}",)
            raise
        if self.is_session_level_scorer:
            raise ConfigError(
                f"Scorer {self.name!r} scores a whole session, so it cannot have on_spans. Remove on_spans, or use a "
                "scorer of one turn."
            )

    def _needs_span(self) -> bool:
        return any(parameter.name == "span" and not parameter.has_default for parameter in self._parameters())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, *, outputs, ...).")

    def run(self, **arguments: Unpack[Arguments]) -> Any:
        """Call the scorer as the runner does: declared arguments only, a time limit, and a checked result.

        With `on_spans`, a trace gives a list of every matching span's Feedback, errors included.
        """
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

    def shares_calls(self) -> bool:
        """Whether its questions go in one request with those of other judges that start with it."""
        return bool(members := self._members()) and all(member.shares_calls() for member in members)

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

    def _greater_is_better(self) -> bool | None:
        """Which way its numbers improve, if its pass mark tells. This runs users' code, which may raise."""
        if self.pass_if is None:
            return None
        low, high = (bool(self.pass_if(number)) for number in EXTREMES)
        return None if low == high else high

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
        """Change the rates, the rule or the filter. A field that is None stays as it is."""
        from tracegrade.registry import lifecycle

        return lifecycle.update(self, sampling_config, name, experiment_id)

    def stop(self, *, name: str | None = None, experiment_id: str | None = None) -> Self:
        """Stop scoring, and stay registered."""
        return self.update(sampling_config=STOPPED, name=name, experiment_id=experiment_id)

    @property
    def status(self) -> ScorerStatus:
        if self._registration is None:
            return ScorerStatus.UNREGISTERED
        return ScorerStatus.STARTED if self._registration.is_started else ScorerStatus.STOPPED

    @property
    def sample_rate(self) -> float | None:
        return self._registration.sample_rate if self._registration else None

    @property
    def filter_string(self) -> str | None:
        return self._registration.filter_string if self._registration else None

    @property
    def also_when(self) -> str | None:
        return self._registration.also_when if self._registration else None

    @property
    def suspect_rate(self) -> float | None:
        return self._registration.suspect_rate if self._registration else None

    @property
    def scorer_version(self) -> int | None:
        return self._registration.version if self._registration else None


class BuiltInScorer(Scorer):
    """Takes any of the scorer arguments, and reads the rest from the trace. A misspelt option is an error."""

    model_config = ConfigDict(extra="forbid")

    def __call__(
        self,
        *,
        inputs: Any = None,
        outputs: Any = None,
        expectations: dict[str, Any] | None = None,
        trace: Trace | None = None,
        span: Span | None = None,
        session: list[Trace] | None = None,
    ) -> Any:
        # Spelled out, since `@scorer` reads the signature of whatever it wraps.
        case = Case(trace, inputs=inputs, outputs=outputs, expectations=expectations, span=span, session=session)
        return Runner(self).call(case) if parts_of(self.on_spans, case) else self.score_case(case)

    def score_case(self, case: Case) -> Any:
        """A scorer that waits also defines `async ascore_case(case)`, which the runner then calls."""
        raise NotImplementedError

    def _entry_point(self) -> tuple[Callable[[Case], Any], bool]:
        if self._has_own_call():
            return super()._entry_point()
        score = getattr(self, "ascore_case", self.score_case)
        return score, inspect.iscoroutinefunction(score)

    def _has_own_call(self) -> bool:
        """A user's subclass may."""
        return type(self).__call__ is not BuiltInScorer.__call__

    def _needs_span(self) -> bool:
        return self._has_own_call() and super()._needs_span()

    @property
    def is_session_level_scorer(self) -> bool:
        return False

    def runs_user_code(self) -> bool:
        is_ours = type(self).__module__.startswith("tracegrade.") and self.pass_if is None
        return not is_ours or any(member.runs_user_code() for member in self._members())
