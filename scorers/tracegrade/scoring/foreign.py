"""Recognises the objects of other libraries, and hands each to its module in `adapters`.

Classes are told by their names, so neither a library nor its adapter is imported until one of its objects is met.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from tracegrade.errors import ConfigError
from tracegrade.registry.user_code import cause_of

if TYPE_CHECKING:
    from tracegrade.scoring.base import Scorer

# In a Feedback's metadata: "true" or "false", where a metric holds its number against a threshold of its own.
MEETS_THRESHOLD = "meets_threshold"

# Those that cannot run are listed too, so that they are refused and not overlooked.
_SCORER_BASES = {
    "mlflow": {"Scorer", "EvaluationMetric"},
    "ragas": {"Metric", "SimpleBaseMetric"},
    "deepeval": {"BaseMetric", "BaseConversationalMetric", "BaseArenaMetric"},
    "autoevals": {"Scorer"},
}
_VALUE_BASES = {"mlflow": {"Assessment", "Trace"}}


def adapter(name: str) -> ModuleType:
    return import_module(f"tracegrade.adapters.{name}")


def is_foreign_scorer(kind: type) -> bool:
    return _library(kind, _SCORER_BASES) is not None


def adapted(value: Any) -> Any:
    """Another library's scorer or metric as a `Scorer`, and anything else as it is. Raises if it cannot run."""
    if (library := _library(type(value), _SCORER_BASES)) is None:
        return value
    try:
        return cast("Scorer", adapter(library).adapt(value))
    except Exception as error:  # also what a version that we do not know raises
        name = getattr(value, "name", None) or type(value).__name__
        raise ConfigError(f"The {library} scorer {name!r} cannot run here. {cause_of(error)}") from None


def converted(value: Any) -> Any:
    """MLflow's trace or assessment as ours, and anything else as it is."""
    return adapter("mlflow_values").convert(value) if _library(type(value), _VALUE_BASES) else value


def _library(kind: type, bases: dict[str, set[str]]) -> str | None:
    for base in kind.__mro__:
        library = str(base.__module__).partition(".")[0]
        if base.__name__ in bases.get(library, ()):
            return library
    return None
