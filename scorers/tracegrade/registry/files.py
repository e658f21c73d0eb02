"""Runs a scorer file, and finds its scorers."""

import ast
import contextlib
import hashlib
import linecache
import re
import sys
from types import ModuleType
from typing import Any, cast

from tracegrade.errors import ConfigError
from tracegrade.registry.user_code import explained, folders_of, loading
from tracegrade.registry.versions import version_of, version_of_scorer
from tracegrade.scoring import Scorer
from tracegrade.scoring.foreign import adapted, adapter, is_foreign_scorer
from tracegrade.text import did_you_mean


class ScorerFile:
    """The result of running `text` as the file at `path`."""

    def __init__(self, path: str, text: str) -> None:
        self.path, self._text = path, text
        # Not the file's own name: json.py must not replace the real module, nor one checks.py another.
        self.module = ModuleType(f"_tracegrade_file_{hashlib.sha256(path.encode()).hexdigest()[:8]}")
        self.module.__file__ = path
        sys.modules[self.module.__name__] = self.module
        linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
        try:
            self._tree = ast.parse(text, path)
            with loading(folders_of(path), fresh=True) as self._recorded:
                _prepare_for_mlflow(text)
                exec(compile(self._tree, path, "exec", dont_inherit=True), vars(self.module))
        except (Exception, SystemExit) as error:
            raise explained(error, path) from None

    def scorers(self) -> list[Scorer]:
        """Those that it starts, if it starts any. Otherwise those of its top level."""
        if self._recorded.any_started:
            return [scorer for scorer in self._recorded.scorers.values() if scorer.status == "STARTED"]
        public = [(variable, scorer) for variable, scorer in self._variables() if not variable.startswith("_")]
        imported = self._imported_names()
        own = [scorer for variable, scorer in public if variable not in imported]
        replaced = set(map(id, self._recorded.originals))
        found = [scorer for scorer in own if id(scorer) not in replaced and not _is_registered(scorer)]
        found += self._recorded.scorers.values()
        # A file of nothing but imports is a list of the scorers to run.
        found = found or [scorer for _, scorer in public]
        if not found:
            raise ConfigError(
                f"{self.path} has no scorer. Put @scorer on a function, or assign an instance of a scorer class "
                "to a variable, at the file's top level."
            )
        return list(map(self._ours, {id(scorer): scorer for scorer in found}.values()))

    def select(self, name: str) -> Scorer:
        """The scorer with this name, or else in the variable or of the class with this name."""
        variables = self._variables()
        choices = dict(variables) | {self._name_of(scorer): scorer for _, scorer in variables} | self._recorded.scorers
        if name in choices:
            return self._recorded.scorers.get(self._name_of(choices[name])) or self._ours(choices[name])
        value = vars(self.module).get(name)
        if isinstance(value, type) and _is_scorer(value):
            try:
                return cast(Scorer, adapted(value()))
            except Exception as error:
                raise explained(error, f"{self.path}:{name}") from None
        if callable(value):
            raise ConfigError(f"{name} in {self.path} is not a scorer. Put @scorer on it.")
        close = did_you_mean(name, choices)
        listed = ", ".join(sorted(set(map(self._name_of, choices.values())))) or "none"
        raise ConfigError(f"{self.path} has no scorer named {name!r}.{close} Its scorers: {listed}.")

    def versions(self, scorers: list[Scorer]) -> list[str]:
        names = [(variable, self._name_of(item)) for variable, item in self._variables()]
        holders = ({variable for variable, name in names if name == scorer.name} for scorer in scorers)
        try:
            return [version_of_scorer(self._tree, self.path, own, dict(names)) for own in holders]
        except RecursionError:  # Python compiles deeper expressions than `ast` can write
            return [version_of(self._text)] * len(scorers)

    def _ours(self, scorer: Any) -> Scorer:
        try:
            return cast(Scorer, adapted(scorer))
        except ConfigError as error:
            raise ConfigError(f"Cannot load {self.path}: line {self._line_of(scorer)}: {error}") from None

    def _name_of(self, scorer: Any) -> str:
        try:
            return str(adapted(scorer).name)
        except ConfigError:  # it is refused only if it is chosen
            return str(getattr(scorer, "name", type(scorer).__name__))

    def _line_of(self, scorer: Any) -> int:
        """Where the first variable that holds it is set."""
        variable = next(variable for variable, item in self._variables() if item is scorer)
        for node in ast.walk(self._tree):
            match node:
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.List(elts=items) | ast.Tuple(elts=items)):
                    if name == variable and len(items) == len(held := vars(self.module)[name]):
                        return next(item.lineno for item, one in zip(items, held, strict=True) if one is scorer)
                case ast.FunctionDef(name=name, decorator_list=[first, *_]) if name == variable:
                    return first.lineno
                case ast.Name(ctx=ast.Store()) if node.id == variable:
                    return node.lineno
                case ast.alias() if variable == (node.asname or node.name):
                    return node.lineno
        return 1

    def _variables(self) -> list[tuple[str, Any]]:
        return [
            (variable, item)
            for variable, value in vars(self.module).items()
            for item in (value if type(value) in (list, tuple) else [value])
            if _is_scorer(type(item))
        ]

    def _imported_names(self) -> set[str]:
        names: set[str] = set()
        for node in self._tree.body:
            if isinstance(node, ast.ImportFrom):
                exported = getattr(sys.modules.get(node.module or ""), "__dict__", {})
                for alias in node.names:
                    for name in exported if alias.name == "*" else [alias.name]:
                        if vars(self.module).get(alias.asname or name) is exported.get(name):
                            names.add(alias.asname or name)
        return names


def _is_scorer(kind: type) -> bool:
    return Scorer in kind.__mro__ or is_foreign_scorer(kind)


def _is_registered(scorer: Any) -> bool:
    return isinstance(scorer, Scorer) and scorer.scorer_version is not None


def _prepare_for_mlflow(text: str) -> None:
    """Before the file runs, or its `.register()` and `.start()` would go to MLflow's server."""
    if "mlflow.genai" in sys.modules or re.search(r"^[ \t]*(from|import) mlflow\b", text, re.MULTILINE):
        with contextlib.suppress(ImportError):  # the file's own import says so, with its line
            adapter("mlflow").divert()
