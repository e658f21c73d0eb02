"""How tools lay rows out in JSON: under a key, by columns, in an envelope, or as the turns of a conversation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracegrade.errors import ConfigError
from tracegrade.evaluation.datasets.columns import SUBJECT_FIELDS, Columns
from tracegrade.traces.messages import parse_messages
from tracegrade.traces.values import as_dict, as_list, first_of

_OF_LAST_TURN = ("expectations", "tool_calls")
# Inputs that may hold the replies too: in Ragas, and in chat transcripts.
_TRANSCRIPT_KEYS = ("user_input", "messages")


def rows_in(path: Path, document: dict[str, Any], columns: Columns) -> list[Any] | None:
    """The rows of a file that is one JSON object, or None if that object is itself a row."""
    inputs = [key for key in document if columns.role(key) in SUBJECT_FIELDS]
    tables = [key for key, value in document.items() if columns.role(key) == "tags" and _is_table(value, columns)]
    if not inputs:
        if len(tables) > 1:
            raise ConfigError(f"{path} has rows under each of {', '.join(map(repr, tables))}. Keep one list.")
        if "studio_url" in document and "rows" in document:
            return [_from_azure_result(as_dict(row)) for row in as_list(document["rows"])]
        return document[tables[0]] if tables else None
    values = list(document.values())
    if all(isinstance(value, dict) and value and all(map(str.isdigit, value)) for value in values):  # pandas
        numbers = dict.fromkeys(number for value in values for number in value)
        return [{key: value.get(number) for key, value in document.items()} for number in numbers]
    if path.suffix.lower() in (".jsonl", ".ndjson"):  # a line is a row, however few there are
        return None
    lists = [key for key in inputs if _is_column(document[key])]
    is_even = all(isinstance(value, list) and len(value) == len(values[0]) for value in values)
    if is_even and "inputs" in lists and all(isinstance(item, dict) for item in document["inputs"]):
        # One row's inputs are a dict, so a list of them can only be a column.
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    if unclear := lists or tables or [key for key in inputs if key != "inputs" and _is_indexed(key, document)]:
        raise ConfigError(
            f"{path} is ambiguous: it may be one row, or {unclear[0]!r} may hold an entry for each of several. Write "
            'an array with one object a row, as to_json(orient="records") does in pandas: [{"question": ...}, ...]'
        )
    return None


def _is_table(value: Any, columns: Columns) -> bool:
    keys = (key for row in as_list(value) for key in opened(as_dict(row)))
    return any(columns.role(key) in SUBJECT_FIELDS for key in keys)


def _is_column(value: Any) -> bool:
    """Whether this is a list, and not one conversation or one message's parts."""
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], list) or not (parse_messages(value) or "type" in as_dict(value[0]))


def _is_indexed(key: str, document: dict[str, Any]) -> bool:
    """Whether all of several columns have the same keys, as a table with named rows does."""
    index = as_dict(document[key]).keys()
    return len(document) > 1 and len(index) > 1 and all(as_dict(value).keys() == index for value in document.values())


def _from_azure_result(row: dict[str, Any]) -> dict[str, Any]:
    """`inputs.` marks the data's columns, `outputs.<key>` the application's, and the rest are evaluators' scores."""
    record = {key.removeprefix("inputs."): value for key, value in row.items() if not key.startswith("outputs.")}
    for key, value in row.items():
        if key.startswith("outputs."):
            name = key.removeprefix("outputs.")
            record[f"tags.{name}" if "." in name else name] = value
    return record


def opened(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's hosted evals put a row under `item`, and the model's reply under `sample`."""
    if not isinstance(record.get("item"), dict) or not record.keys() <= {"item", "sample"}:
        return record
    sample = as_dict(record.get("sample"))
    reply = {"outputs": sample.get("output_text"), "tool_calls": sample.get("output_tools")}
    return as_dict(record["item"]) | {field: value for field, value in reply.items() if value is not None}


def turns_of(row: dict[str, Any], session_id: str, columns: Columns) -> list[dict[str, Any]]:
    """A recorded conversation as a session, with a row for each turn. Any other row stays as it is."""
    conversation = row.pop("conversation", None)
    inputs = as_dict(row.get("inputs"))
    if "outputs" in row or "trace" in row:
        return [row]
    if conversation is not None and not inputs:
        messages = as_list(as_dict(conversation).get("messages", conversation))
        if (context := as_dict(conversation).get("context")) is not None:
            row = columns.row({"context": context}, from_text=False) | row
    else:
        messages = as_list(first_of(inputs, *_TRANSCRIPT_KEYS)) if len(inputs) == 1 else []
        if _role(messages[-1:]) not in ("assistant", "tool"):
            return [row]
    starts = [index for index, message in enumerate(messages) if _role([message]) == "user"]
    if not starts:
        return [row]
    shared = {"session_id": session_id} | {key: value for key, value in row.items() if key not in _OF_LAST_TURN}
    turns = []
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        replies = messages[start + 1 : end]
        turn = shared | {"inputs": {"question": parse_messages([messages[start]])[-1].content or ""}}
        turns.append(turn | ({"outputs": replies} if replies else {}) | _steps_of(replies, columns))
    turns[-1] = {key: row[key] for key in _OF_LAST_TURN if key in row} | turns[-1]
    return turns


def _role(messages: list[Any]) -> str | None:
    parsed = parse_messages(messages)
    return parsed[-1].role if parsed else None


def _steps_of(replies: list[Any], columns: Columns) -> dict[str, list[Any]]:
    """DeepEval and Azure AI Evaluation record a turn's documents and calls on its messages."""
    steps: dict[str, list[Any]] = {}
    for reply in replies:
        recorded = {key: as_dict(reply).get(key) for key in ("retrieval_context", "context", "tools_called")}
        for field, items in columns.row(recorded, from_text=False).items():
            if field in ("documents", "tool_calls"):
                steps.setdefault(field, []).extend(items)
    return steps
