"""The tables of `search_traces` and `result_df`."""

from collections.abc import Iterable
from typing import Any

from tracegrade.evaluation.runs.records import Row
from tracegrade.evaluation.runs.table import make_table
from tracegrade.traces import Trace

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
    return cells | {(grade.scorer, "skip_reason"): grade.skip for grade in row.grades if grade.skip is not None}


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
