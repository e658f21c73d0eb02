"""Finds keys in what is about to be stored."""

import os
import re

import tracegrade.pii as pii

_SECRET_VARIABLE = re.compile(r"(?:KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)


class KeyFinder:
    """Knows a key by its form, by its label, or because the environment holds it."""

    def __init__(self) -> None:
        self._variables = {
            value: name for name, value in os.environ.items() if _SECRET_VARIABLE.search(name) and len(value) >= 8
        }

    def variable_in(self, text: str) -> str | None:
        return next((name for value, name in self._variables.items() if value in text), None)

    def describe(self, text: str, label: str = "") -> str:
        """Words for the key in `text` that do not show it. Empty if it has none."""
        if variable := self.variable_in(text):
            return f"the value of {variable}"
        if pii.find(text, ["secret"], label):
            return f"a key in {label!r}" if label else "a key"
        return ""
