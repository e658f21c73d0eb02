"""Finds out which library wrote a span. One trace often mixes several, so each span is asked on its own."""

import logging
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from tracegrade.errors import ConfigError
from tracegrade.traces.dialects.adk import Adk
from tracegrade.traces.dialects.base import Dialect
from tracegrade.traces.dialects.genai import GenAi
from tracegrade.traces.dialects.langfuse import Langfuse
from tracegrade.traces.dialects.langsmith import LangSmith
from tracegrade.traces.dialects.litellm import LiteLLM, LiteLLMRaw
from tracegrade.traces.dialects.logfire import Logfire
from tracegrade.traces.dialects.mlflow import MLflow
from tracegrade.traces.dialects.openinference import OpenInference, UntypedOpenInference
from tracegrade.traces.dialects.pydantic_ai import PydanticAi
from tracegrade.traces.dialects.strands import Strands
from tracegrade.traces.dialects.traceloop import IndexedMessages, Traceloop
from tracegrade.traces.dialects.vercel import Vercel

if TYPE_CHECKING:
    from tracegrade.traces.span import Span

__all__ = ["PLAIN", "Dialect", "label_keys", "recognise", "register_dialect", "registered"]

ENTRY_POINTS = "tracegrade.dialects"
D = TypeVar("D", bound=Dialect | type[Dialect])


class _Plain(Dialect):
    """An HTTP, database or wrapper span."""

    is_genai = False

    def span_type(self, span: "Span") -> str:
        return "UNKNOWN"

    def inputs(self, span: "Span") -> None:
        return None

    outputs = inputs


PLAIN = _Plain()
# Most vendors also write `gen_ai.*` keys, some with another meaning, so their own markers are tried first.
_dialects: list[Dialect] = [
    *(MLflow(), OpenInference(), Langfuse(), LangSmith(), Vercel(), Traceloop(), LiteLLM(), IndexedMessages()),
    *(Adk(), PydanticAi(), Strands(), Logfire(), GenAi(), UntypedOpenInference(), LiteLLMRaw()),
]


def register_dialect(dialect: D) -> D:
    """Teach tracegrade another library's spans. Also a class decorator.

    The newest dialect is tried first, and replaces an earlier one of the same name.
    """
    instance = dialect() if isinstance(dialect, type) else dialect
    if not isinstance(instance, Dialect):
        raise ConfigError(f"register_dialect takes a subclass of tracegrade.Dialect, not {dialect!r}.")
    if isinstance(instance.markers, str):
        raise ConfigError(f"`markers` is a tuple of attribute keys. Write ({instance.markers!r},).")
    if not instance.markers and type(instance).matches is Dialect.matches:
        raise ConfigError(f"{type(instance).__name__} would claim every span. Give it `markers` or a `matches` method.")
    if "name" not in vars(type(instance)) and "name" not in vars(instance):
        instance.name = type(instance).__name__
    _use([instance, *(other for other in _dialects if other.name != instance.name)])
    return dialect


def _use(dialects: Sequence[Dialect]) -> None:
    _dialects[:] = dialects
    _tests.cache_clear()
    label_keys.cache_clear()


def registered() -> tuple[Dialect, ...]:
    _register_installed()
    return tuple(_dialects)


@cache
def _register_installed() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            register_dialect(entry.load())
        except Exception as error:  # one broken package must not stop every trace from being read
            logging.getLogger("tracegrade").error("The dialect %s could not be loaded: %r", entry.value, error)


@cache
def _tests() -> list[tuple[str, Dialect]]:
    return [(marker, dialect) for dialect in registered() for marker in dialect.markers or ("",)]


def recognise(span: "Span") -> Dialect:
    attributes = span.view.attributes
    for marker, dialect in _tests():
        if (marker in attributes or not marker) and dialect.matches(span):
            return dialect
    return _GENAI if span.logs else PLAIN


@cache
def label_keys(label: str) -> tuple[str, ...]:
    """The attributes that can name the "session" or the "user". An id that a library may make up comes last."""
    keys = [f"{label}.id", *(key for dialect in registered() for key in getattr(dialect, f"{label}_keys"))]
    return tuple(sorted(dict.fromkeys(keys), key=lambda key: key.startswith(("gen_ai.", "gcp."))))


_GENAI = GenAi()
