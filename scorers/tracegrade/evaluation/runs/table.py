"""The tables of `search_traces` and `result_df`: DataFrames if pandas is installed, and otherwise a small stand-in."""

from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from statistics import mean
from typing import Any

from tracegrade.evaluation.runs.records import Grade, Row
from tracegrade.traces import Trace

_SHOWN_ROWS, _SHOWN_COLUMNS, _SHOWN_WIDTH = 10, 6, 24
_NEEDS_PANDAS = "needs pandas: run `pip install 'tracegrade[pandas]'`, and this table will be a DataFrame."


class Table:
    """Columns of equal length, each a sequence."""

    def __init__(self, columns: dict[str, Sequence[Any]]) -> None:
        self._columns = columns

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __getitem__(self, key: str | list[str]) -> Any:
        if isinstance(key, str):
            return self._columns[key]
        if isinstance(key, list) and all(isinstance(name, str) for name in key):
            return Table({name: self._columns[name] for name in key})
        raise TypeError(f"Selecting rows {_NEEDS_PANDAS}")

    def to_dict(self, orient: str = "list") -> Any:
        if orient == "records":
            return [dict(zip(self._columns, row, strict=True)) for row in zip(*self._columns.values(), strict=True)]
        if orient == "list":
            return dict(self._columns)
        raise ValueError(f"to_dict({orient!r}) {_NEEDS_PANDAS}")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name if name.startswith("_") else f"`{name}` {_NEEDS_PANDAS}")

    def __repr__(self) -> str:
        shown = [
            [_cut(name), *(_cut(repr(cell)) for cell in cells[:_SHOWN_ROWS])]
            for name, cells in list(self._columns.items())[:_SHOWN_COLUMNS]
        ]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in shown]
        lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        return "\n".join([*lines, f"[{len(self)} rows; columns: {', '.join(self._columns)}]"])


def _cut(text: str) -> str:
    return text if len(text) <= _SHOWN_WIDTH else text[: _SHOWN_WIDTH - 1] + "…"


def make_table(records: Sequence[dict[str, Any]], columns: Sequence[str]) -> Any:
    cells: dict[str, Any] = {name: [record.get(name) for record in records] for name in columns}
    return import_module("pandas").DataFrame(cells) if find_spec("pandas") else Table(cells)


_COLUMNS = (
    *("trace", "client_request_id", "state", "request_time", "execution_duration"),
    *("request", "response", "trace_metadata", "tags", "spans", "assessments"),
)
_RESULT_KINDS = ("value", "rationale", "error_message", "skip_reason")


def trace_table(found: Iterable[tuple[Row | None, Trace]]) -> Any:
    records = [_trace_cells(row, trace) for row, trace in found]
    return make_table(records, ["trace_id", *_COLUMNS])


def result_table(found: Iterable[tuple[Row, Trace]]) -> Any:
    records = []
    filled: dict[str, dict[str, str]] = {}  # the columns of each name, by kind
    for row, trace in found:
        record = _trace_cells(row, trace)
        for (name, kind), cell in _result_cells(row, trace).items():
            if cell is not None or kind == "value":
                columns = filled.setdefault(name, {"value": f"{name}/value"})
                record[columns.setdefault(kind, f"{name}/{kind}")] = cell
        record["predict_error"], record["no_answer"] = row.predict_error, row.no_answer
        records.append(record)
    own = [columns[kind] for columns in filled.values() for kind in _RESULT_KINDS if kind in columns]
    own += [column for column in ("predict_error", "no_answer") if any(each[column] is not None for each in records)]
    return make_table(records, ["trace_id", *own, *_COLUMNS])


def _result_cells(row: Row, trace: Trace) -> dict[tuple[str, str], Any]:
    cells: dict[tuple[str, str], Any] = {}
    for assessment in trace.search_assessments():
        cells[assessment.name, "value"] = assessment.value
        cells[assessment.name, "rationale"] = assessment.rationale
        if error := assessment.feedback and assessment.feedback.error:
            cells[assessment.name, "error_message"] = error.error_message or error.error_code
    for grade in row.grades:
        if len(grade.parts) > 1:
            cells |= _across_spans(grade)
    return cells | {(grade.scorer, "skip_reason"): grade.skip for grade in row.grades if grade.skip is not None}


def _across_spans(grade: Grade) -> dict[tuple[str, str], Any]:
    """One row stands for several spans, as the root does: with their mean, or their worst verdict."""
    cells: dict[tuple[str, str], Any] = {}
    scored = [score for score in grade.scores if score.value is not None]
    for name in dict.fromkeys(score.name for score in scored):
        scores = [score for score in scored if score.name == name]
        worst = min(scores, key=lambda score: (False, None, True).index(score.passed))
        is_numeric = all(type(score.value) in (int, float) for score in scores)
        cells[name, "value"] = mean(score.value for score in scores) if is_numeric else worst.value
        cells[name, "rationale"] = worst.rationale
    return cells


def _trace_cells(row: Row | None, trace: Trace) -> dict[str, Any]:
    info = trace.info
    return {
        "trace_id": trace.trace_id,
        "trace": trace.to_json(),
        "client_request_id": info.client_request_id,
        "state": info.state.value,
        "request_time": info.request_time,
        "execution_duration": info.execution_duration,
        "request": (row or trace).inputs,
        "response": (row or trace).outputs,
        "trace_metadata": info.trace_metadata,
        "tags": info.tags,
        "spans": [span.to_dict() for span in trace.data.spans],
        "assessments": [assessment.to_dict() for assessment in info.assessments],
    }
