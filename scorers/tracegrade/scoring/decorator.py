"""`@scorer`: a function as a `Scorer`."""

from collections.abc import Callable
from typing import Any, TypedDict, Unpack, overload

from pydantic import BaseModel, PrivateAttr

from tracegrade.errors import ConfigError
from tracegrade.scoring.base import Aggregation, Scorer
from tracegrade.scoring.foreign import adapted, is_foreign_scorer


class FunctionScorer(Scorer):
    """What `@scorer` makes. A direct call goes to the function as it is."""

    _function: Callable[..., Any] = PrivateAttr()

    def __init__(self, function: Callable[..., Any], /, **options: Any) -> None:
        BaseModel.__init__(self, **options)
        self._function = function
        self._check_arguments()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    @property
    def function(self) -> Callable[..., Any]:
        return self._function

    def _body(self) -> Callable[..., Any]:
        return self._function


class _Options(TypedDict, total=False):
    name: str | None
    description: str | None
    aggregations: list[Aggregation] | None
    pass_if: Callable[[Any], Any] | None
    timeout: float | None
    on_spans: str | None


@overload
def scorer(func: Callable[..., Any], **options: Unpack[_Options]) -> Scorer: ...
@overload
def scorer(**options: Unpack[_Options]) -> Callable[[Callable[..., Any]], Scorer]: ...
def scorer(
    func: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    aggregations: list[Aggregation] | None = None,
    pass_if: Callable[[Any], Any] | None = None,
    timeout: float | None = None,
    on_spans: str | None = None,
) -> Any:
    """Make a scorer from a function, sync or async, of any of inputs, outputs, expectations, trace, session, span.

    Given another library's metric, it sets these options on that.
    """
    options: dict[str, Any] = {"name": name, "description": description, "aggregations": aggregations}
    options |= {"pass_if": pass_if, "timeout": timeout, "on_spans": on_spans}
    options = {key: value for key, value in options.items() if value is not None}

    def make(function: Callable[..., Any]) -> Scorer:
        if is_foreign_scorer(type(function)):
            return _with_options(adapted(function), options)
        if not callable(function) or isinstance(function, type):
            raise ConfigError(
                f"@scorer takes a function, not {function!r}. Name it with @scorer(name=...); for a class, "
                "subclass Scorer."
            )
        return FunctionScorer(
            function, **options | {"name": name or getattr(function, "__name__", type(function).__name__)}
        )

    return make if func is None else make(func)


def _with_options(original: Scorer, options: dict[str, Any]) -> Scorer:
    checked = Scorer(**{"name": original.name} | options)
    copy = original.model_copy(update={key: getattr(checked, key) for key in options})
    copy._check_arguments()
    return copy
