"""Everything that `evaluate()` takes as `data`, as one list of rows."""

import contextlib
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from tracegrade.errors import ConfigError
from tracegrade.evaluation.datasets import files, grids, layouts
from tracegrade.evaluation.datasets.cells import structured
from tracegrade.evaluation.datasets.columns import INPUT_NAMES, STEP_FIELDS, Columns
from tracegrade.scoring.foreign import converted
from tracegrade.text import as_text
from tracegrade.traces import Trace, parse_traces, read_traces
from tracegrade.traces.files import JSON_SUFFIXES

_TRACE_SUFFIXES = {".pb", ".bin", ".binpb", ".protobuf", ".otlp", ".gz"}
_TRACE_KEYS = {"resourceSpans", "resource_spans", "resourceLogs", "resource_logs", "batches", "traceID"}
_PLAIN_FIELDS = {"inputs", "outputs", "expectations", "tags", "trace", "request_id", "session_id"}
_OBJECT_START = re.compile(r"\s*(//.*\s*)*\{")
_JSON_START = re.compile(r'\s*(//.*\s*)*(\{\s*["}]|\[\s*[{\]])')


class DataRow(Struct):
    """One row of the data."""

    inputs: Any = None
    outputs: Any = None
    expectations: dict[str, Any] = {}
    tags: dict[str, str] = {}
    trace: Trace | None = None
    request_id: str | None = None
    session_id: str | None = None
    documents: list[Any] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    available_tools: list[Any] | None = None

    @property
    def application_inputs(self) -> Any:
        return self.trace.inputs if self.inputs is None and self.trace else self.inputs


def data_rows(data: Any, predict_fn: Callable[..., Any] | None) -> list[DataRow]:
    is_table = hasattr(data, "columns") and hasattr(data, "to_dict")
    if isinstance(data, str | os.PathLike):
        data = read_dataset(data, predict_fn=predict_fn)
    elif is_table:
        data = _table_records(data)
    elif isinstance(data := converted(data), Trace):
        data = [data]
    elif isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise ConfigError(
            f"`data` is a {type(data).__name__}. Give a list of dicts, a DataFrame, a list of traces or a file's path."
        )
    records = list(data)
    columns = Columns(predict_fn)
    columns.survey(record for record in records if not _is_plain(record))
    given_rows = []
    for number, record in enumerate(records, 1):
        try:
            if _is_plain(record) or record.get("trace") is not None:
                given_rows.append(_data_row(record))
            elif "inputs" in record:  # its other keys are the caller's own business
                steps = {key: value for key, value in record.items() if columns.role(key) in STEP_FIELDS}
                fields = {key: value for key, value in record.items() if key in _PLAIN_FIELDS}
                given_rows.append(_data_row(columns.row(steps, from_text=False) | fields))
            else:
                given_rows += map(_data_row, _rows(record, number, columns, from_text=is_table))
        except ValueError as error:
            raise ConfigError(f"Cannot use row {number} of the data: {str(error).rstrip('.')}.") from None
    if not given_rows:
        raise ConfigError("The data has no rows.")
    return given_rows


def _is_plain(record: Any) -> bool:
    """Whether it has no column to interpret."""
    return not isinstance(record, dict | Mapping) or record.keys() <= _PLAIN_FIELDS


def _table_records(table: Any) -> list[dict[str, Any]]:
    if hasattr(table, "notna"):  # pandas has several spellings of "missing"
        table = table.astype(object).where(table.notna(), None)
    records: list[dict[str, Any]] = table.to_dict("records")
    for record in records:  # a table that was read from a CSV file holds its dicts as text
        for field in ("inputs", "expectations", "tags"):
            if isinstance(record.get(field), str):
                record[field] = structured(record[field], field)
    return records


def _rows(record: Any, number: int, columns: Columns, *, from_text: bool) -> list[dict[str, Any]]:
    """The row that a record's columns make, or one for each turn if it is a recorded conversation."""
    if not isinstance(record, dict | Mapping):
        raise ValueError(f'it is a {type(record).__name__}, and a row is an object: {{"inputs": {{...}}}}')
    row = columns.row(layouts.opened(record), from_text=from_text)
    rows = layouts.turns_of(row, f"conversation-{number}", columns) if columns.splits_turns(row) else [row]
    if "inputs" not in rows[0] and "trace" not in rows[0]:
        raise ValueError(f"it has no inputs. Give it one of `inputs`, {', '.join(INPUT_NAMES)}")
    return rows


def _data_row(record: Any) -> DataRow:
    if not isinstance(record, dict | Mapping):
        if isinstance(record := converted(record), Trace):
            return DataRow(trace=record)
        raise ValueError(f"it is a {type(record).__name__}, and a row is a dict with `inputs`, or a Trace")
    get = record.get
    if (trace := get("trace")) is not None and not isinstance(trace := converted(trace), Trace):
        trace = Trace.from_json(trace) if isinstance(trace, str | bytes) else Trace.from_dict(trace)
    if trace is None and get("inputs") is None:
        raise ValueError('it has neither `inputs` nor a `trace`. Write it as {"inputs": {"question": ...}, ...}')
    expectations, tags = _named_values(record, "expectations"), _named_values(record, "tags")
    given = DataRow(get("inputs"), get("outputs"), expectations, trace=trace)
    if tags:
        given.tags = {key: as_text(value) for key, value in tags.items()}
    for field in ("request_id", "session_id"):
        if get(field) is not None:
            setattr(given, field, str(get(field)))
    given.documents, given.tool_calls, given.available_tools = map(get, STEP_FIELDS)
    return given


def _named_values(record: Mapping[str, Any], field: str) -> dict[str, Any]:
    if (values := record.get(field)) is None:
        return {}
    if field == "tags" and isinstance(values, list):
        return dict.fromkeys(map(str, values), "true")
    if not isinstance(values, dict | Mapping):
        raise ValueError(f'its `{field}` is a {type(values).__name__}. Give a dict, such as {{"name": "value"}}')
    return {str(key): value for key, value in values.items() if value is not None}


def read_dataset(
    path: str | os.PathLike[str],
    *,
    encoding: str | None = None,
    predict_fn: Callable[..., Any] | None = None,
    sheet: str | None = None,
) -> list[Any]:
    """The rows of a CSV, JSON, JSON Lines or .xlsx file as dicts, or the traces of a trace file.

    A column that is named after a parameter of `predict_fn` is an input. `sheet` names one of a workbook's sheets.
    """
    file = Path(path).expanduser()
    if file.suffix.lower() in _TRACE_SUFFIXES or file.is_dir():
        return read_traces(file)
    raw = files.read_bytes(file)
    if raw.startswith((b"\n", b"\0", b"\x1f\x8b")):  # OTLP protobuf, or gzip, under any other name
        with contextlib.suppress(ConfigError):
            if traces := read_traces(file):
                return traces
    if raw.startswith((b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise ConfigError(f"{file} is an .xls, encrypted or Parquet file. Save it as CSV UTF-8, or as plain .xlsx.")
    columns = Columns(predict_fn)
    if raw.startswith(b"PK\x03\x04"):
        return _file_rows(file, grids.workbook_records(file, raw, columns, sheet), columns, from_text=True)
    if sheet is not None:
        raise ConfigError(f"{file} is not a workbook, so it has no sheet {sheet!r}.")
    text = files.read_text(file, raw, encoding)
    del raw
    if file.suffix.lower() not in JSON_SUFFIXES and not _JSON_START.match(text):
        records = grids.csv_records(file, text, columns) if text.strip() else []
        return _file_rows(file, records, columns, from_text=True)
    records = files.json_records(file, text)
    if records and _holds_traces(records[0][1]):
        return parse_traces([document for _, document in records])
    if len(records) == 1 and _OBJECT_START.match(text) and (rows := layouts.rows_in(file, records[0][1], columns)):
        records = [(f"row {number}", row) for number, row in enumerate(rows, 1)]
    if not unicodedata.is_normalized("NFC", text):
        records = [(where, files.composed(record)) for where, record in records]
    return _file_rows(file, records, columns, from_text=False)


def _file_rows(file: Path, records: list[files.FileRecord], columns: Columns, *, from_text: bool) -> list[Any]:
    if not records:
        raise ConfigError(f"{file} has no rows.")
    columns.survey(layouts.opened(record) for _, record in records if isinstance(record, dict))
    rows = []
    for number, (where, record) in enumerate(records, 1):
        try:
            for row in _rows(record, number, columns, from_text=from_text):
                if trace := _data_row(row).trace:
                    row["trace"] = trace
                rows.append(row)
        except ValueError as error:
            raise ConfigError(f"{file}, {where}: {str(error).rstrip('.')}.") from None
    return rows


def _holds_traces(document: Any) -> bool:
    if not isinstance(document, dict) or "inputs" in document:
        return False
    if _TRACE_KEYS & document.keys() or {"info", "data"} <= document.keys():
        return True
    inner = document.get("result") or document.get("data")
    return _holds_traces(inner[0] if isinstance(inner, list) and inner else inner)
