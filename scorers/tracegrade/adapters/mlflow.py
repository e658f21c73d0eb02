"""MLflow's scorers. Its judges become ours, with their arguments, and users' own code runs as it is.

That code may call MLflow's judges, or register and start scorers. Those calls are diverted to ours while we run it,
and only then, so MLflow goes on working in the same process.
"""

import functools
import inspect
import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from mlflow.genai import judges as their_judges
from mlflow.genai.judges.instructions_judge import InstructionsJudge
from mlflow.genai.judges.utils import get_default_model
from mlflow.genai.scorers import base as their_base
from mlflow.genai.scorers import builtin_scorers

from tracegrade import builtin, judges
from tracegrade.errors import ConfigError
from tracegrade.registry.registration import ScorerSamplingConfig
from tracegrade.registry.user_code import recording
from tracegrade.scoring import Scorer, scorer
from tracegrade.scoring.foreign import adapted

_BUILT_IN = {
    getattr(builtin_scorers, ours.__name__): ours
    for ours in builtin.BY_NAME.values()
    if hasattr(builtin_scorers, ours.__name__)
}
_OPTIONS = ("name", "description", "aggregations", "pass_if", "timeout")
_APIS = {"chat_completions": "chat", "decisions": "decisions"}
_is_scoring = ContextVar("tracegrade_in_mlflow_scorer", default=False)
_diverted: dict[int, Callable[..., Any]] = {}  # by the id of MLflow's function, which its stand-in keeps alive


def adapt(theirs: Any) -> Scorer:
    if not isinstance(theirs, their_base.Scorer):
        raise ConfigError("It is a metric of mlflow.evaluate(). Write it as a @scorer function.")
    if getattr(theirs, "session_level", None):
        raise ConfigError("Sessions have no levels here. Remove `session_level=`.")
    options: dict[str, Any] = {name: getattr(theirs, name, None) for name in _OPTIONS}
    if function := getattr(theirs, "_original_func", None):
        return scorer(_Body(function), **options)
    author = next(kind for kind in type(theirs).__mro__ if "__call__" in vars(kind))
    if not _is_mlflows(author):
        _unwrap_calls(type(theirs))
        return scorer(_Body(theirs.__call__), **options)
    if author.__name__ == "EnsembleScorer":
        timeout, combine = options.pop("timeout"), theirs._ensemble_fn_name or theirs._ensemble_fn
        ensemble = judges.make_scorer_ensemble(scorers=theirs._scorers, ensemble_fn=combine, **options)
        return ensemble.model_copy(update={"timeout": timeout})
    return _judge(theirs)


def _is_mlflows(kind: type) -> bool:
    return kind.__module__.startswith("mlflow.")


def _unwrap_calls(subclass: type[Any]) -> None:
    """MLflow wraps each `__call__` in its usage telemetry, with which the class could not be registered."""
    for kind in subclass.__mro__:
        call: Any = vars(kind).get("__call__")
        if not _is_mlflows(kind) and hasattr(call, "_telemetry_wrapped"):
            kind.__call__ = call.__wrapped__  # type: ignore[method-assign]


def _judge(theirs: Any) -> Scorer:
    kinds = type(theirs).__mro__
    base: Any = next(filter(_is_mlflows, kinds))
    if base is not InstructionsJudge and base not in _BUILT_IN:
        raise ConfigError(f"{base.__name__} has no counterpart in tracegrade. {_instead_of(base)}")
    for kind in kinds[: kinds.index(base)]:
        for name, member in vars(kind).items():
            is_code = inspect.isfunction(member) or isinstance(member, property)
            if is_code and hasattr(base, name) and not name.startswith(("__", "model_")):
                raise ConfigError(f"It overrides `{name}`, which our judges do not have. Write it with make_judge.")
    if base is InstructionsJudge:
        return _custom_judge(theirs)
    ours = _BUILT_IN[base]
    arguments = {
        name: getattr(theirs, name)
        for name, field in base.model_fields.items()
        if name != "required_columns" and getattr(theirs, name) != field.default
    }
    if "last_turn_scorer" in arguments:
        member = arguments.pop("last_turn_scorer")
        if type(member).__name__ != "_LastTurnKnowledgeRetention":
            arguments["last_turn_scorer"] = adapted(member)
    if "model_api" in arguments:
        arguments["model_api"] = _APIS.get(arguments["model_api"])
    if "model" in ours.model_fields:
        arguments["model"] = _model(arguments.get("model"))
    return ours(**{"name": theirs.name} | arguments)


def _custom_judge(theirs: Any) -> Scorer:
    if theirs._include_tool_calls_in_conversation:
        raise ConfigError("A custom judge sees no tool calls in a conversation. Use {{ trace }}, on each turn.")
    return judges.make_judge(
        theirs.name,
        theirs._instructions,
        # Where no model was named, MLflow has filled in its own constant. Equal text that a user wrote is not it.
        _model(None if theirs._model is get_default_model() else theirs._model),
        theirs.description,
        theirs._feedback_value_type,
        theirs._inference_params,
        theirs._base_url,
        theirs._extra_headers,
        theirs._include_timing_in_conversation,
        aggregations=None if theirs.aggregations in ([], ["mean"]) else theirs.aggregations,
        timeout=getattr(theirs, "timeout", None),
        model_api=_APIS.get(getattr(theirs, "_model_api", "")),  # type: ignore[arg-type]
    )


def _model(named: str | None) -> str | None:
    return named or os.environ.get("MLFLOW_GENAI_JUDGE_DEFAULT_MODEL") or None


def _instead_of(kind: type) -> str:
    for library in ("ragas", "deepeval"):
        if f".{library}" in kind.__module__:
            return f"Give the metric of {library} itself, which needs no wrapper."
    if kind.__name__ == "MemoryAugmentedJudge":
        return "Align tracegrade's make_judge on the same traces, and keep it with save_judge."
    return "Write it as a @scorer function, or with make_judge."


class _Body:
    """A user's function, inside which MLflow's judges are diverted."""

    def __init__(self, function: Callable[..., Any]) -> None:
        divert()
        # `from mlflow.genai.judges import is_safe` may have run before there was a stand-in to import.
        names = getattr(inspect.unwrap(function), "__globals__", {})
        names.update({name: _diverted[id(value)] for name, value in list(names.items()) if id(value) in _diverted})
        self.__wrapped__ = function

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        token = _is_scoring.set(True)
        try:
            return self.__wrapped__(*arguments, **options)
        finally:
            _is_scoring.reset(token)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Body, (self.__wrapped__,)


@functools.cache
def divert() -> None:
    for name in set(their_judges.__all__) & set(judges.__all__):
        if name.startswith(("is_", "meets_")):
            _replace(their_judges, name, functools.partial(_ask, name), _is_scoring.get)
            setattr(their_judges.builtin, name, getattr(their_judges, name))  # where pickle looks for it
    for kind in (InstructionsJudge, *_BUILT_IN):
        _replace(kind, "__call__", lambda theirs, **arguments: _judge(theirs)(**arguments), _is_scoring.get)
    for name in ("register", "start", "update", "stop"):
        _replace(their_base.Scorer, name, functools.partial(_monitor, name), recording.get)


def _replace(owner: Any, name: str, ours: Callable[..., Any], applies: Callable[[], object]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def stand_in(*arguments: Any, **options: Any) -> Any:
        return (ours if applies() else original)(*arguments, **options)

    _diverted[id(original)] = stand_in
    setattr(owner, name, stand_in)


def _ask(function: str, *, model: str | None = None, **arguments: Any) -> Any:
    return getattr(judges, function)(model=_model(model), **arguments)


def _monitor(
    method: str, theirs: Any, *, name: str | None = None, experiment_id: str | None = None, sampling_config: Any = None
) -> Any:
    """A scorer file's `register`, `start`, `update` and `stop` choose what the collector runs, as ours do."""
    if experiment_id is not None:
        raise ConfigError(
            "Traces carry no MLflow experiment here. Remove `experiment_id=`, or start the scorer with "
            "filter_string=\"service = '<its name>'\"."
        )
    options = {} if sampling_config is None else {"sampling_config": ScorerSamplingConfig(**vars(sampling_config))}
    ours = getattr(adapted(theirs), method)(name=name, **options)
    copy = theirs.model_copy(update={"name": ours.name})
    if recorded := recording.get():
        recorded.originals += [theirs, copy]
    return copy
