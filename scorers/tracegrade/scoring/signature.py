"""Which arguments a scorer declares, and how each is filled."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tracegrade.errors import ConfigError
from tracegrade.introspection import signature_of
from tracegrade.scoring.case import Case

ARGUMENTS = ("inputs", "outputs", "expectations", "trace", "session", "span")
_AS_TEXT = {"inputs": "question", "outputs": "answer"}
# Annotations are matched as text, so that postponed ones need no evaluation.
_TEXT_HINT = re.compile(r"(typing\.)?Optional\[str\]|(None ?\| ?)?str( ?\| ?None)?|<class 'str'>")


class Parameter(NamedTuple):
    """One scorer argument that a function declares."""

    name: str
    source: str  # the attribute of `Case` that fills it
    required: bool
    has_default: bool


def declared(function: Callable[..., Any], owner: str, *, method: bool = False) -> tuple[Parameter, ...]:
    """The scorer arguments of `function`. Raises if the runner could not call it."""
    found = []
    for name, parameter in list(signature_of(function).parameters.items())[1 if method else 0 :]:
        has_default = parameter.default is not parameter.empty
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in ARGUMENTS and parameter.kind is not parameter.POSITIONAL_ONLY:
            hint = str(parameter.annotation).strip("'\"")
            source = _AS_TEXT.get(name, name) if _TEXT_HINT.fullmatch(hint) else name
            optional = has_default or bool(re.search(r"^(typing\.)?Optional\[|^None ?\||\| ?None$", hint))
            found.append(Parameter(name, source, not optional, has_default))
        elif not has_default:
            raise ConfigError(
                f"Scorer {owner!r} requires the parameter {name!r}, which is never passed. A scorer takes any of "
                f"{', '.join(ARGUMENTS)}, by keyword. Rename it, or give it a default."
            )
    names = {parameter.name for parameter in found}
    if "session" in names and (others := names - {"session", "expectations"}):
        raise ConfigError(
            f"Scorer {owner!r} takes `session`, which combines only with `expectations`. Remove "
            f"{', '.join(sorted(others))}: each turn of the session is a trace that has them."
        )
    return tuple(found)


def bind(parameters: tuple[Parameter, ...], case: Case) -> dict[str, Any]:
    """Keyword arguments for one call. Raises `Skip` if the case lacks a required one."""
    arguments = {}
    for name, source, required, has_default in parameters:
        value = getattr(case, source)
        if value is not None:
            arguments[name] = value
        elif required and name != "expectations":
            case.need(source)
        elif not has_default:
            arguments[name] = None
    return arguments
