"""What the columns of a file mean, and so how a flat record becomes a row."""

import ast
import json
import re
from collections.abc import Collection
from typing import Any

INPUT_NAMES = ("question", "query", "input", "prompt", "request", "user_input", "messages")
_GROUPS = ("inputs", "outputs", "expectations", "tags")
_FIELDS = ("trace", "request_id", "session_id")
_OUTPUT_NAMES = ("output", "answer", "response", "prediction", "actual_output")
_EXPECTED_RESPONSE = ("expected", "expected_answer", "expected_output", "ground_truth", "reference")
_LISTS = ("expected_facts", "expected_tool_calls", "expected_retrieved_context", "guidelines", "messages")
_PREFIXED = re.compile(r"(input|output|expectation|tag)s?\s*[./]\s*(\w.*)", re.IGNORECASE)


class Columns:
    """`parameters` are those of the `predict_fn`: a column that is named after one is an input."""

    def __init__(self, parameters: Collection[str] = ()) -> None:
        self._parameters = {_plain(name): name for name in parameters}
        self._places: dict[str, tuple[str, str | None]] = {}

    def role(self, column: str) -> str:
        return self._place(column)[0]

    def _place(self, column: str) -> tuple[str, str | None]:
        """The field of a row that this column fills, and the key within that field, if any."""
        if column not in self._places:
            self._places[column] = self._work_out(column)
        return self._places[column]

    def _work_out(self, column: str) -> tuple[str, str | None]:
        name = _plain(column)
        if found := _PREFIXED.fullmatch(column.strip()):
            group, key = found[1].lower() + "s", found[2]
            # Keys keep their camelCase, but not the capitals and spaces of a heading.
            return group, self._parameters.get(_plain(key), key if key[0].islower() and " " not in key else _plain(key))
        if name in _GROUPS or name == "trace":
            return name, None
        if name in self._parameters:
            return "inputs", self._parameters[name]
        if name in _FIELDS:
            return name, None
        if name in INPUT_NAMES:
            return "inputs", name
        if name in _OUTPUT_NAMES:
            return "outputs", None
        if name in _EXPECTED_RESPONSE:
            return "expectations", "expected_response"
        return "expectations" if name.startswith("expected_") or name == "guidelines" else "tags", name

    def row(self, record: dict[str, Any], *, from_text: bool) -> dict[str, Any]:
        """Raises ValueError. With `from_text`, every value is a cell, which may hold JSON."""
        whole: dict[str, Any] = {}
        parts: dict[str, dict[str, Any]] = {}
        filled_by: dict[tuple[str, str | None], str] = {}
        for column, value in record.items():
            field, key = place = self._place(column)
            if value is None:
                if field == "inputs" and key is not None:
                    parts.setdefault(field, {}).setdefault(key, "" if from_text else None)
                continue
            if filled_by.setdefault(place, column) != column:
                raise ValueError(f"both {filled_by[place]!r} and {column!r} give its {key or field}. Rename one")
            if isinstance(value, str):
                value = _cell(value, column, field, key) if from_text or (key is None and field != "outputs") else value
            if key is None or (key == "input" and isinstance(value, dict) and key not in self._parameters):
                whole[field] = value
            else:
                parts.setdefault(field, {})[key] = value
        if "trace" in whole:  # a saved table of traces, whose other columns repeat what the trace holds
            return {field: value for field, value in whole.items() if field != "outputs" or "outputs" in record}
        if from_text and not any(parts.get("inputs", {}).values()):
            parts.pop("inputs", None)
        for field, items in parts.items():
            if not isinstance(whole.setdefault(field, {}), dict):
                raise ValueError(f"{filled_by[field, None]!r} and {next(iter(items))!r} both give its {field}")
            whole[field] = items | whole[field]
        return whole


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _cell(text: str, column: str, field: str, key: str | None) -> Any:
    """Text stays text, unless its column holds lists or dicts."""
    if key in _LISTS and text.startswith("["):
        return structured(text, column, required=True)
    if key == "expected_facts":
        return [line.strip() for line in text.splitlines() if line.strip()]
    if key is not None or field not in _GROUPS:
        return text
    if field == "outputs":  # an answer that is JSON text stays text, but no model writes a Python dict
        return structured(text, column) if text.startswith("{'") else text
    value = structured(text, column, required=text.startswith(('{"', "{'") if field == "inputs" else "{"))
    if isinstance(value, str) and field != "inputs":
        return {"expected_response" if field == "expectations" else field: value}
    return value


def structured(text: str, column: str, *, required: bool = False) -> Any:
    """JSON, or the Python spelling that pandas writes to a CSV file."""
    if text.startswith(("{", "[")):
        for parse in (json.loads, ast.literal_eval):
            try:
                if isinstance(value := parse(text), dict | list):
                    return value
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if required:
        raise ValueError(f"its {column!r} is not valid JSON. Fix it, or use one column a key, such as {column}.<key>")
    return text
