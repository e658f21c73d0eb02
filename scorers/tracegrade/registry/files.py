"""Runs a scorer file, and finds its scorers."""

import ast
import hashlib
import linecache
import os
import sys
from types import ModuleType

from tracegrade.errors import ConfigError
from tracegrade.registry.user_code import explained, loading
from tracegrade.scoring import Scorer
from tracegrade.text import did_you_mean


class ScorerFile:
    """The result of running `text` as the file at `path`."""

    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.version = hashlib.sha256(text.encode()).hexdigest()[:8]
        # Not the file's own name: json.py must not replace the real module, nor one checks.py another.
        self.module = ModuleType(f"_tracegrade_file_{hashlib.sha256(path.encode()).hexdigest()[:8]}")
        self.module.__file__ = path
        sys.modules[self.module.__name__] = self.module
        linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
        folders = dict.fromkeys(map(os.path.dirname, (path, os.path.realpath(path))))
        try:
            self._tree = ast.parse(text, path)
            with loading(list(folders), fresh=True) as self._recorded:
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
        found = [scorer for scorer in own if id(scorer) not in replaced and scorer.scorer_version is None]
        found += self._recorded.scorers.values()
        # A file of nothing but imports is a list of the scorers to run.
        found = found or [scorer for _, scorer in public]
        if not found:
            raise ConfigError(
                f"{self.path} has no scorer. Put @scorer on a function, or assign an instance of a scorer class "
                "to a variable, at the file's top level."
            )
        return list({id(scorer): scorer for scorer in found}.values())

    def select(self, name: str) -> Scorer:
        """The scorer with this name, or else in the variable or of the class with this name."""
        variables = self._variables()
        choices = dict(variables) | {scorer.name: scorer for _, scorer in variables} | self._recorded.scorers
        if name in choices:
            return self._recorded.scorers.get(choices[name].name, choices[name])
        value = vars(self.module).get(name)
        if isinstance(value, type) and issubclass(value, Scorer):
            try:
                return value()  # type: ignore[call-arg,unused-ignore]
            except Exception as error:
                raise explained(error, f"{self.path}:{name}") from None
        if callable(value):
            raise ConfigError(f"{name} in {self.path} is not a scorer. Put @scorer on it.")
        close = did_you_mean(name, choices)
        listed = ", ".join(sorted({scorer.name for scorer in choices.values()})) or "none"
        raise ConfigError(f"{self.path} has no scorer named {name!r}.{close} Its scorers: {listed}.")

    def _variables(self) -> list[tuple[str, Scorer]]:
        return [
            (variable, item)
            for variable, value in vars(self.module).items()
            for item in (value if type(value) in (list, tuple) else [value])
            if isinstance(item, Scorer)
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
