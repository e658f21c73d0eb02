"""A scorer as bytes for the registry, and back.

What an importable module defines is stored by reference, with the folder that it is imported from. What a
script or a notebook defines is stored by value.
"""

import contextlib
import functools
import inspect
import io
import os
import pickle
import re
import sys
from importlib import import_module
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import msgspec

import tracegrade.pii as pii
from tracegrade.errors import ConfigError
from tracegrade.introspection import annotations_as_text
from tracegrade.registry.key_finder import KeyFinder
from tracegrade.registry.spec import Source
from tracegrade.registry.user_code import explained, is_installed, loading
from tracegrade.scoring import Scorer
from tracegrade.scoring.decorator import FunctionScorer
from tracegrade.scoring.runner import Runner

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# Under a name such as api_key, these are no key: where to find one, or a pattern that looks for one.
_ABOUT_A_KEY = re.compile(r"\A[A-Z]+(?:_[A-Z0-9]+)+\Z|[\\\[{(|]")


class _Package(msgspec.Struct):
    pickled: bytes
    folders: list[str]
    python: str | None  # set if it holds bytecode, which no other version of Python runs


def pack(scorer: Scorer) -> bytes:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, scorer.name)
    try:
        pickler.dump(scorer)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"Cannot register {scorer.name!r}: it refers to something that cannot be stored ({error}). Create "
            "clients, connections and locks inside the scorer, or define the scorer in a module and import it."
        ) from error
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    # The script's own folder is for imports inside the scorer's body, which pickling cannot see.
    folders = dict.fromkeys([*pickler.folders, *map(os.path.abspath, sys.path[:1])])
    own = [folder for folder in folders if not is_installed(folder)]
    return msgspec.msgpack.encode(_Package(buffer.getvalue(), own, _PYTHON if pickler.has_code else None))


def unpack(source: Source) -> Scorer:
    if source.damage:
        raise ConfigError(f"Cannot load {source}: {source.damage}")
    try:
        package = msgspec.msgpack.decode(source.payload, type=_Package)
    except ValueError:
        raise ConfigError(f"Cannot load {source}: its copy in the registry is damaged. Register it again.") from None
    if package.python not in (None, _PYTHON):
        raise ConfigError(
            f"Cannot load {source}: it was stored by Python {package.python}, and this is {_PYTHON}. Register it "
            "again with this version, or define it in a module."
        )
    try:
        with loading(package.folders):
            scorer: Scorer = pickle.loads(package.pickled)
        if not isinstance(scorer, Scorer):
            raise ConfigError("it is no longer a scorer. Register it again.")
        # A module may have changed since, and the collector must not find that out while it loads other scorers.
        Runner(scorer, 0)
    except (Exception, SystemExit) as error:
        advice = ". Install what it imports, or register it again." if isinstance(error, ImportError) else ""
        raise ConfigError(f"{explained(error, str(source))}{advice}") from None
    scorer._registration = source.registration
    return scorer


def definition(scorer: Scorer) -> str:
    """What a person reads to see what was registered: the source of their own code, or a built-in's arguments."""
    code: Any = scorer.function if isinstance(scorer, FunctionScorer) else type(scorer)
    arguments = ", ".join(f"{key}={getattr(scorer, key)!r}" for key in sorted(scorer.model_fields_set))
    text = f"{getattr(code, '__name__', type(code).__name__)}({arguments})"
    with contextlib.suppress(OSError, TypeError):  # a prompt keeps no source
        if not is_installed(inspect.getfile(code)):
            text = inspect.getsource(code) + ("" if isinstance(scorer, FunctionScorer) else f"\n{text}")
    for start, end, kind in reversed(pii.find(text, ["secret"])):  # comments are not pickled, so not checked
        text = text[:start] + pii.marker(kind) + text[end:]
    return text


def decorated_function(module: str, name: str) -> Any:
    """The function under a module's `@scorer`. Stored scorers refer to this by name, so it must stay here."""
    found = getattr(import_module(module), name)
    return found.function if isinstance(found, FunctionScorer) else found


def cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    """A script's `@lru_cache` function, with an empty cache. Stored scorers refer to this by name too."""
    return functools.lru_cache(**parameters)(function)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, buffer: io.BytesIO, scorer: str) -> None:
        super().__init__(buffer)
        self.scorer = scorer
        self.folders: dict[str, None] = {}
        self.by_value: set[ModuleType] = set()
        self.has_code = False
        self._keys = KeyFinder()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, FunctionType | type | ModuleType):
            module = obj if isinstance(obj, ModuleType) else sys.modules.get(obj.__module__)
            if module is not None and self._importable(module):
                # The module's name for a decorated function is the scorer, so pickle would not find it.
                named = vars(module).get(obj.__name__)
                if isinstance(named, FunctionScorer) and named.function is obj:
                    return decorated_function, (module.__name__, obj.__name__)
        elif callable(obj) and hasattr(obj, "__qualname__"):
            # Some wrappers are pickled as their bare name, which means nothing outside the script.
            module = sys.modules.get(getattr(obj, "__module__", None) or "")
            if module is not None and not self._importable(module) and isinstance(obj.__reduce_ex__(5), str):
                if not hasattr(obj, "cache_parameters"):
                    raise pickle.PicklingError(f"{obj.__qualname__} exists only in this process")
                return cached_function, (obj.__wrapped__, obj.cache_parameters())
        try:
            return super().reducer_override(obj)
        except NameError:  # in a function's annotations, which cloudpickle reads
            obj.__annotations__ = annotations_as_text(obj)
            return super().reducer_override(obj)

    def persistent_id(self, obj: Any) -> None:
        """The one hook that sees every object, plain strings included."""
        if isinstance(obj, str | bytes):
            self._refuse_key(obj if isinstance(obj, str) else obj.decode("latin-1"))
        elif isinstance(obj, dict):
            for label, value in obj.items():
                if isinstance(label, str) and isinstance(value, str) and not _ABOUT_A_KEY.search(value):
                    self._refuse_key(value, label)
        elif inspect.iscode(obj):
            self.has_code = True

    def _refuse_key(self, text: str, label: str = "") -> None:
        if what := self._keys.describe(text, label):
            variable = self._keys.variable_in(text)
            raise ConfigError(
                f"Cannot register {self.scorer!r}: it would store {what}. Read it from the environment inside the "
                f"scorer, as os.environ[{variable or 'MY_API_KEY'!r}], and set that variable where the collector runs."
            )

    def _importable(self, module: ModuleType) -> bool:
        """Note where another process finds this module. If it cannot, have the module's code stored instead."""
        file = getattr(module, "__file__", None)
        if module.__name__ == "__main__" or module in self.by_value:
            return False
        if not file or is_installed(file):
            return True
        path = Path(file).absolute()
        parts = (path.parent if path.stem == "__init__" else path.with_name(path.name.partition(".")[0])).parts
        names = tuple(module.__name__.split("."))
        if parts[-len(names) :] == names:
            self.folders[str(Path(*parts[: -len(names)]))] = None
            return True
        self.folders[str(path.parent)] = None
        if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.by_value.add(module)
        return False
