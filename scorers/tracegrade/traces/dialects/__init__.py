"""Finds out which library wrote a span. One trace often mixes several, so each span is asked on its own.

Every public `Dialect` subclass in this folder is a built-in dialect. They are imported when the first span is read.
"""

import logging
import pkgutil
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar

from tracegrade.errors import ConfigError
from tracegrade.traces.dialects.base import Dialect
from tracegrade.traces.values import scope_name

if TYPE_CHECKING:
    from tracegrade.traces.span import Span

__all__ = ["Dialect", "register_dialect"]

ENTRY_POINTS = "tracegrade.dialects"
D = TypeVar("D", bound=Dialect | type[Dialect])
_FIRST_TESTS = 5  # looking up a few markers is quicker than listing a span's keys
_KEY_LISTS = ("markers", "scopes", "namespaces", "content_keys", "harmless_keys")


class _Plain(Dialect):
    """An HTTP, database or wrapper span."""

    is_genai = False

    def span_type(self, span: "Span") -> str:
        return "UNKNOWN"

    def inputs(self, span: "Span") -> None:
        return None

    outputs = inputs


PLAIN = _Plain()


@cache
def _dialects() -> list[Dialect]:
    """In the order in which they are tried. Users' own are added to this list."""
    classes = sorted(_built_in(), key=lambda kind: (-kind.precedence, -len(kind.__mro__), kind.__name__))
    return [kind() for kind in classes]


@cache
def _built_in() -> list[type[Dialect]]:
    classes = []
    for found in pkgutil.iter_modules(__path__, f"{__name__}."):
        for name, value in vars(import_module(found.name)).items():
            is_own = isinstance(value, type) and value.__module__ == found.name and not name.startswith("_")
            if is_own and issubclass(value, Dialect) and value is not Dialect:
                classes.append(value)
    return classes


def register_dialect(dialect: D) -> D:
    """Teach tracegrade another library's spans. Also a class decorator.

    The newest dialect is tried first, and replaces an earlier one of the same name.
    """
    instance = dialect() if isinstance(dialect, type) else dialect
    if not isinstance(instance, Dialect):
        raise ConfigError(f"register_dialect takes a subclass of tracegrade.Dialect, not {dialect!r}.")
    for field in _KEY_LISTS:
        if isinstance(value := getattr(instance, field), str):
            raise ConfigError(f"`{field}` is a tuple. Write ({value!r},).")
    if not instance.markers and not instance.scopes and type(instance).matches is Dialect.matches:
        raise ConfigError(f"{type(instance).__name__} would claim every span. Give it `markers` or a `matches` method.")
    if "name" not in vars(type(instance)) and "name" not in vars(instance):
        instance.name = type(instance).__name__
    _use([instance, *(other for other in _dialects() if other.name != instance.name)])
    return dialect


def _use(dialects: Sequence[Dialect]) -> None:
    _dialects()[:] = dialects
    for cached in (registered, _candidates, declared, label_keys):
        cached.cache_clear()


@cache
def registered() -> tuple[Dialect, ...]:
    _register_installed()
    return tuple(_dialects())


@cache
def _register_installed() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS):
        try:
            register_dialect(entry.load())
        except Exception as error:  # one broken package must not stop every trace from being read
            logging.getLogger("tracegrade").error("The dialect %s could not be loaded: %r", entry.value, error)


class _Candidates:
    """The dialects that the spans of one instrumentation scope can be in, indexed by their markers."""

    def __init__(self, envelope: bytes) -> None:
        scope = scope_name(envelope)
        self.dialects = [dialect for dialect in registered() if dialect.reads_scope(scope)]
        tests = [(marker, dialect) for dialect in self.dialects for marker in dialect.markers or ("",)]
        self.first_tests = tests[:_FIRST_TESTS]
        self.markers = frozenset(marker for marker, _ in tests)
        self.marked_by = lru_cache(maxsize=256)(self._marked_by)

    def _marked_by(self, present: frozenset[str]) -> list[Dialect]:
        return [dialect for dialect in self.dialects if not dialect.markers or not present.isdisjoint(dialect.markers)]


_candidates = lru_cache(maxsize=256)(_Candidates)


def recognise(span: "Span") -> Dialect:
    candidates, attributes = _candidates(span.origin.scope), span.view.attributes
    for marker, dialect in candidates.first_tests:
        if (not marker or marker in attributes) and dialect.matches(span):
            return dialect
    # One pass over the span's own keys, so that the cost does not grow with the number of dialects.
    for dialect in candidates.marked_by(candidates.markers.intersection(attributes)):
        if dialect.matches(span):
            return dialect
    return _conventions() if span.logs else PLAIN


@cache
def _conventions() -> Dialect:
    from tracegrade.traces.dialects.genai import GenAi

    return GenAi()


@cache
def declared(field: str) -> tuple[str, ...]:
    """All that the dialects list under one of their class attributes, such as "namespaces"."""
    # A built-in dialect that a user has replaced still knows where its library puts content.
    return tuple(dict.fromkeys(key for dialect in (*registered(), *_built_in()) for key in getattr(dialect, field)))


@cache
def label_keys(label: str) -> tuple[str, ...]:
    """The attributes that can name the "session" or the "user". An id that a library may make up comes last."""
    keys = dict.fromkeys((f"{label}.id", *declared(f"{label}_keys")))
    return tuple(sorted(keys, key=lambda key: (key in declared("made_up_keys"), key.startswith("gen_ai."))))
