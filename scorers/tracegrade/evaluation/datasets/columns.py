"""What the columns of a table mean, and so how a flat record becomes a row."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from tracegrade.evaluation.datasets.cells import between_bars, listed, messages_or_text, structured
from tracegrade.evaluation.datasets.steps import documents_of, tool_calls_of
from tracegrade.introspection import signature_of
from tracegrade.text import as_text
from tracegrade.traces.values import as_dict

INPUT_NAMES = ("question", "query", "input", "prompt", "request", "user_input", "messages")
SUBJECT_FIELDS = ("inputs", "trace", "conversation")  # a row needs one of these
STEP_FIELDS = ("documents", "tool_calls", "available_tools")
SESSION_ID, HISTORY = "session_id", "history"  # the parameters through which a `predict_fn` follows a conversation
_GROUPS = ("inputs", "outputs", "expectations", "tags")
_LISTS = ("expected_facts", "expected_tool_calls", "expected_retrieved_context", "guidelines", "messages")
_PREFIXED = re.compile(r"(input|output|expectation|tag)s?\s*[./]\s*(\w.*)", re.IGNORECASE)

Place = tuple[str, str | None]  # a field of a row, and the key within that field, if any

_NAMES: dict[Place, tuple[str, ...]] = {
    **{("inputs", name): (name,) for name in INPUT_NAMES},
    ("request_id", None): ("request_id",),
    ("session_id", None): ("session_id",),
    ("outputs", None): ("output", "answer", "response", "prediction", "actual_output"),
    ("documents", None): ("documents", "retrieved_contexts", "retrieval_context", "contexts", "context"),
    ("tool_calls", None): ("tool_calls", "tools_called"),
    ("available_tools", None): ("available_tools", "tool_definitions"),
    ("conversation", None): ("conversation", "turns"),
    ("expectations", "expected_response"): (
        *("expected", "expected_answer", "expected_output", "ground_truth", "ground_truths"),
        *("truth", "ideal", "reference"),
    ),
    ("expectations", "guidelines"): ("guidelines",),
    ("expectations", "expected_tool_calls"): ("reference_tool_calls",),
}
_PLACES = {name: place for place, names in _NAMES.items() for name in names}


class Columns:
    """The meaning of one table's columns. One that is named after a parameter of `predict_fn` is an input."""

    def __init__(self, predict_fn: Callable[..., Any] | None = None) -> None:
        self._has_predict_fn = predict_fn is not None
        parameters = signature_of(predict_fn).parameters.values() if callable(predict_fn) else ()
        named = (each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
        self._parameters = {_plain(name): name for name in named}
        self._places: dict[str, Place] = {}
        self._bars_separate = False
        self._has_retrieved = False

    def survey(self, records: Iterable[Mapping[str, Any]]) -> None:
        """Learn what only the whole table shows. Beside what was retrieved, `context` is what should have been."""
        filled: dict[Any, bool] = {}
        has_turns = False  # DeepEval's, each of which records what it retrieved
        for record in records:
            turns = record.get("turns")
            has_turns = has_turns or isinstance(turns, list) or (isinstance(turns, str) and turns.startswith("["))
            for column, value in record.items():
                filled[column] = filled.get(column) or value is not None
        names = {_plain(str(column)): has_value for column, has_value in filled.items()}
        self._bars_separate = "retrieval_context" in names or "actual_output" in names
        retrieved = (names.get(name) for name in _NAMES["documents", None] if name != "context")
        self._has_retrieved = has_turns or any(retrieved)
        self._places.clear()

    def splits_turns(self, row: Mapping[str, Any]) -> bool:
        """Whether a recorded conversation becomes a row for each turn. A `predict_fn` must have a way to follow it."""
        if not self._has_predict_fn:
            return True
        parameters = set(self._parameters.values())
        return bool(parameters & {HISTORY, SESSION_ID}) and parameters.isdisjoint(as_dict(row.get("inputs")))

    def role(self, column: str) -> str:
        return self._place(column)[0]

    def _place(self, column: str) -> Place:
        if column not in self._places:
            self._places[column] = self._work_out(str(column))
        return self._places[column]

    def _work_out(self, column: str) -> Place:
        name = _plain(column)
        if found := _PREFIXED.fullmatch(column.strip()):
            group, key = found[1].lower() + "s", found[2]
            # Keys keep their camelCase, but not the capitals and spaces of a heading.
            return group, self._parameters.get(_plain(key), key if key[0].islower() and " " not in key else _plain(key))
        if name in _GROUPS or name == "trace":
            return name, None
        if name in self._parameters:
            return "inputs", self._parameters[name]
        if name == "context" and self._has_retrieved:
            return "tags", name
        if name.startswith("expected_"):
            return _PLACES.get(name, ("expectations", name))
        from_camel_case = _plain(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column))
        return _PLACES.get(name) or _PLACES.get(from_camel_case, ("tags", name))

    def row(self, record: Mapping[str, Any], *, from_text: bool) -> dict[str, Any]:
        """Raises ValueError. With `from_text`, every string is a cell, which may hold JSON."""
        whole: dict[str, Any] = {}
        parts: dict[str, dict[str, Any]] = {}
        filled_by: dict[Place, str] = {}
        for column, value in record.items():
            field, key = place = self._place(column)
            if value is None:
                if field == "inputs" and key is not None:
                    parts.setdefault(field, {}).setdefault(key, "" if from_text else None)
                continue
            if field in STEP_FIELDS or field == "conversation":
                field, key, value = self._list_column(column, value)
                place = field, key
            elif isinstance(value, str) and (from_text or (key is None and field != "outputs")):
                value = _cell(value, column, field, key)
            if filled_by.setdefault(place, column) != column:
                raise ValueError(f"both {filled_by[place]!r} and {column!r} give its {key or field}. Rename one")
            if key is None or (key == "input" and isinstance(value, dict) and key not in self._parameters):
                whole[field] = value
            elif field == "expectations":
                _add_label(parts.setdefault(field, {}), column, key, value)
            else:
                parts.setdefault(field, {})[key] = value
        if "trace" in whole:  # a saved table of traces, whose other columns repeat what the trace holds
            return {field: value for field, value in whole.items() if field != "outputs" or "outputs" in record}
        if from_text and all(isinstance(value, str) and not value for value in parts.get("inputs", {}).values()):
            parts.pop("inputs", None)
        for field, items in parts.items():
            if not isinstance(whole.setdefault(field, {}), dict):
                raise ValueError(f"{filled_by[field, None]!r} and {next(iter(items))!r} both give its {field}")
            whole[field] = items | whole[field]
        return whole

    def _list_column(self, column: str, value: Any) -> tuple[str, str | None, Any]:
        """The field, key and value. Names as common as `context` and `turns` are tags where they hold no such list."""
        field, name = self.role(column), _plain(column)
        if isinstance(value, str) and self._bars_separate and name in ("retrieval_context", "context"):
            value = between_bars(value)
        if isinstance(value, str):
            value = listed(value, column)
        if isinstance(value, int | float) or (isinstance(value, str) and value.isdigit() and field != "documents"):
            return "tags", name, value  # a count
        if field == "tool_calls":
            return field, None, tool_calls_of(value, column)
        if field != "documents":
            return ("tags", name, value) if isinstance(value, str) else (field, None, value)
        try:
            return field, None, documents_of(value, column)
        except ValueError:
            if name != "context":
                raise
            return "tags", name, value


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _cell(text: str, column: str, field: str, key: str | None) -> Any:
    """Text stays text, unless its column holds lists or dicts."""
    if key in _LISTS and text.startswith("["):
        return structured(text, column, required=True)
    if key == "expected_facts":
        return [line.strip() for line in text.splitlines() if line.strip()]
    if key is not None or field not in _GROUPS:
        return messages_or_text(text, column) if field == "inputs" else text
    if field == "outputs":  # an answer that is JSON text stays text, but no model writes a Python dict
        return structured(text, column) if text.startswith("{'") else messages_or_text(text, column)
    value = structured(text, column, required=text.startswith(('{"', "{'") if field == "inputs" else "{"))
    if isinstance(value, str) and field != "inputs":
        return {"expected_response" if field == "expectations" else field: value}
    return value


def _add_label(labels: dict[str, Any], column: str, key: str, value: Any) -> None:
    """Other tools' labels take the form that our judges read."""
    labels[key] = value
    name = _plain(str(column))
    if name in ("expected_tools", "reference_tool_calls"):
        calls = tool_calls_of(value, column)
        expected = [{part: call[part] for part in ("name", "arguments") if part in call} for call in calls]
        if key == "expected_tool_calls" or "expected_tool_calls" not in labels:
            labels["expected_tool_calls"] = expected
    elif name in ("ideal", "ground_truths"):
        answers = listed(value, column) if isinstance(value, str) and value.startswith(('["', "['")) else value
        if not isinstance(answers, list):
            return
        if len(answers) < 2:
            labels[key] = answers[0] if answers else None
        elif name == "ground_truths":
            labels[key] = "\n".join(map(as_text, answers))
        else:  # in OpenAI Evals any one of them is right, whereas a judge would ask for all of a list
            labels[key] = f"Any one of these: {' | '.join(map(as_text, answers))}"
            labels["accepted_responses"] = answers
