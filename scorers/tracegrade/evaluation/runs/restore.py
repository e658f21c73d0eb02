"""Turns stored rows back into traces."""

from collections.abc import Iterable, Sequence
from typing import Any

from tracegrade import keys
from tracegrade.assessments import Assessment, Expectation
from tracegrade.evaluation.runs.records import Row
from tracegrade.otlp.groups import Origin, split
from tracegrade.otlp.wire import attribute, field
from tracegrade.traces import Trace


def bare_trace(row: Row, marked_as: str | None = None) -> Trace:
    """The row's trace without its results. With `marked_as`, its resources name that run."""
    if row.spans:
        trace = Trace(split(row.spans), split(row.logs))
    else:
        trace = Trace.from_values(
            row.inputs,
            row.outputs,
            trace_id=row.trace_id,
            service=row.service,
            session_id=row.session_id,
            tags=row.tags,
            start_time_ns=row.time_ns,
        )
    if marked_as:
        mark, key = field(1, attribute(1, keys.RUN_ID, marked_as)), keys.RUN_ID.encode()
        groups = [
            (Origin(resource if key in resource else resource + mark, scope), spans)
            for (resource, scope), spans in trace.groups()
        ]
        trace = Trace(groups, trace.log_groups())
    if row.spans:
        trace.session_id = row.session_id or trace.session_id
        trace.info.tags |= row.tags
        trace.info.trace_metadata |= row.metadata
    return trace


def restored(rows: Sequence[tuple[str, Row]], labels: Iterable[dict[str, Any]], *, marked: bool = False) -> Trace:
    """One trace from its rows, oldest first and each with its run's id. A newer result replaces one of its name."""
    run_id, row = rows[-1]
    trace = bare_trace(row, run_id if marked else None)
    assessments: list[Assessment] = []
    for run_id, row in rows:
        assessments += map(Assessment.from_dict, row.earlier)
        made: list[Assessment] = [
            Expectation(name, value, trace_id=row.trace_id, create_time_ms=row.time_ns // 1_000_000)
            for name, value in row.expectations.items()
            if value is not None  # JSON has no NaN
        ]
        made += [score.feedback(row) for grade in row.grades for score in grade.scores]
        for number, assessment in enumerate(made):
            assessment.assessment_id, assessment.run_id = f"a-{run_id[:16]}-{row.position}-{number}", run_id
        replaced = {_kind(each) for each in made} | {(each.scorer, "machine") for each in row.grades if each.scores}
        assessments = [each for each in assessments if _kind(each) not in replaced] + made
    trace.info.assessments = assessments
    return labelled(trace, labels)


def _kind(assessment: Assessment) -> tuple[str, str]:
    if isinstance(assessment, Expectation):
        return assessment.name, "expectation"
    is_label = assessment.source.source_type == "HUMAN" and assessment.run_id is None
    return assessment.name, "label" if is_label else "machine"


def labelled(trace: Trace, labels: Iterable[dict[str, Any]]) -> Trace:
    """Add stored labels to the trace, each once, and mark what they override."""
    unique: dict[Any, Assessment] = {}
    for assessment in (*trace.info.assessments, *map(Assessment.from_dict, labels)):
        if not assessment.assessment_id:  # results read from spans have none, and need one to be overridden
            assessment.assessment_id = f"a-{(assessment.trace_id or '')[:16]}-{assessment.name}-{len(unique)}"
        unique[assessment.assessment_id] = assessment
    for assessment in unique.values():
        if assessment.overrides in unique:
            unique[assessment.overrides].valid = False
    trace.info.assessments = list(unique.values())
    return trace
