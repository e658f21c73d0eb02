"""Everything that `evaluate()` takes as `data`, as one list of examples."""

import contextlib
import inspect
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from tracegrade.errors import ConfigError
from tracegrade.evaluation import datafiles
from tracegrade.evaluation.columns import INPUT_NAMES, Columns, structured
from tracegrade.traces import Trace, parse_traces, read_traces
from tracegrade.traces.values import as_text

_TRACE_SUFFIXES = {".pb", ".bin", ".binpb", ".protobuf", ".otlp", ".gz"}
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TRACE_KEYS = {"resourceSpans", "resource_spans", "resourceLogs", "resource_logs", "batches", "traceID"}
_JSON_START = re.compile(r'\s*(//.*\s*)*(\{\s*["}]|\[\s*[{\]])')


class Example(Struct):
    inputs: Any = None
    outputs: Any = None
    expectations: dict[str, Any] = {}
    tags: dict[str, str] = {}
    trace: Trace | None = None
    request_id: str | None = None
    session_id: str | None = None


def examples_of(data: Any, predict_fn: Callable[..., Any] | None) -> list[Example]:
    if isinstance(data, str | os.PathLike):
        data = read_dataset(data, predict_fn=predict_fn)
    elif hasattr(data, "columns") and hasattr(data, "to_dict"):
        if hasattr(data, "notna"):  # pandas has several spellings of "missing"
            data = data.astype(object).where(data.notna(), None)
        data = data.to_dict("records")
        for record in data:  # a table that was read from a CSV file holds its dicts as text
            for field in ("inputs", "expectations", "tags"):
                if isinstance(record.get(field), str):
                    record[field] = structured(record[field], field)
    elif isinstance(data, Trace):
        data = [data]
    elif isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise ConfigError(
            f"`data` is a {type(data).__name__}. Give a list of dicts, a DataFrame, a list of traces or a file's path."
        )
    examples = []
    for number, record in enumerate(data, 1):
        try:
            examples.append(_example(record))
        except ValueError as error:
            raise ConfigError(f"Cannot use row {number} of the data: {str(error).rstrip('.')}.") from None
    if not examples:
        raise ConfigError("The data has no rows.")
    return examples


def _example(record: Any) -> Example:
    if isinstance(record, Trace):
        return Example(trace=record)
    if not isinstance(record, dict | Mapping):
        raise ValueError(f"it is a {type(record).__name__}, and a row is a dict with `inputs`, or a Trace")
    get = record.get
    if (trace := get("trace")) is not None and not isinstance(trace, Trace):
        trace = Trace.from_json(trace) if isinstance(trace, str | bytes) else Trace.from_dict(trace)
    if trace is None and get("inputs") is None:
        raise ValueError('it has neither `inputs` nor a `trace`. Write it as {"inputs": {"question": ...}, ...}')
    expectations, tags = _named_values(record, "expectations"), _named_values(record, "tags")
    request_id, session_id = (None if get(key) is None else str(get(key)) for key in ("request_id", "session_id"))
    tags = {key: as_text(value) for key, value in tags.items()}
    return Example(get("inputs"), get("outputs"), expectations, tags, trace, request_id, session_id)


def _named_values(record: Mapping[str, Any], field: str) -> dict[str, Any]:
    if (values := record.get(field)) is None:
        return {}
    if field == "tags" and isinstance(values, list):
        return dict.fromkeys(map(str, values), "true")
    if not isinstance(values, dict | Mapping):
        raise ValueError(f'its `{field}` is a {type(values).__name__}. Give a dict, such as {{"name": "value"}}')
    return {str(key): value for key, value in values.items() if value is not None}


def read_dataset(
    path: str | os.PathLike[str], *, encoding: str | None = None, predict_fn: Callable[..., Any] | None = None
) -> list[Any]:
    """The rows of a CSV, JSON or JSON Lines file as dicts, or the traces of a trace file.

    A column that is named after a parameter of `predict_fn` is an input.
    """
    file = Path(path).expanduser()
    if file.suffix.lower() in _TRACE_SUFFIXES or file.is_dir():
        return read_traces(file)
    raw = datafiles.read_bytes(file)
    if raw.startswith((b"\n", b"\0", b"\x1f\x8b")):  # OTLP protobuf, or gzip, under any other name
        with contextlib.suppress(ConfigError):
            if traces := read_traces(file):
                return traces
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise ConfigError(f"{file} is a workbook or a Parquet file. Save it as CSV UTF-8.")
    text = datafiles.read_text(file, raw, encoding)
    del raw
    columns = Columns(_parameters(predict_fn))
    is_json = bool(file.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text))
    records: Iterable[datafiles.Record]
    if is_json:
        records = datafiles.json_records(file, text)
        if records and _holds_traces(records[0][1]):
            return parse_traces([document for _, document in records])
        if len(records) == 1:
            records = _unwrapped(records[0], columns)
        if not unicodedata.is_normalized("NFC", text):
            records = [(where, datafiles.composed(record)) for where, record in records]
    else:
        records = datafiles.csv_records(file, text, columns) if text.strip() else ()
    rows = []
    for where, record in records:
        try:
            if not isinstance(record, dict):
                raise ValueError(f'it is a {type(record).__name__}, and a row is an object: {{"inputs": {{...}}}}')
            row = columns.row(record, from_text=not is_json)
            if "inputs" not in row and "trace" not in row:
                raise ValueError(f"it has no inputs. Give it one of inputs, {', '.join(INPUT_NAMES)}")
            if trace := _example(row).trace:
                row["trace"] = trace
        except ValueError as error:
            raise ConfigError(f"{file}, {where}: {str(error).rstrip('.')}.") from None
        rows.append(row)
    if not rows:
        raise ConfigError(f"{file} has no rows.")
    return rows


def _parameters(function: Callable[..., Any] | None) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    except ValueError:  # a built-in
        return []
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _holds_traces(document: Any) -> bool:
    if not isinstance(document, dict) or "inputs" in document:
        return False
    if _TRACE_KEYS & document.keys() or {"info", "data"} <= document.keys():
        return True
    inner = document.get("result") or document.get("data")
    return _holds_traces(inner[0] if isinstance(inner, list) and inner else inner)


def _unwrapped(only: datafiles.Record, columns: Columns) -> list[datafiles.Record]:
    """A file of one JSON object: a row, a list of rows under some key, or a table by columns as pandas writes it."""
    document = only[1]
    if not isinstance(document, dict):
        return [only]
    values = list(document.values())
    if not any(columns.role(key) in ("inputs", "trace") for key in document):
        lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
        rows = lists[0] if len(lists) == 1 else None
    elif all(isinstance(value, dict) and value and all(map(str.isdigit, value)) for value in values):
        rows = [{key: value.get(index) for key, value in document.items()} for index in values[0]]
    elif len(values) > 1 and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        rows = [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    else:
        rows = None
    return [only] if rows is None else [(f"row {number}", row) for number, row in enumerate(rows, 1)]
