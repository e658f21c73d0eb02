"""A stored run as OTLP requests, in the collector's wire format."""

from collections.abc import Iterator
from hashlib import blake2s

import msgspec

from tracegrade.annotation import Result, annotate_trace, encode
from tracegrade.errors import ConfigError, Skip
from tracegrade.evaluation.result import EvaluationResult
from tracegrade.evaluation.runs.records import Grade, Row
from tracegrade.evaluation.runs.restore import bare_trace
from tracegrade.otlp.groups import join
from tracegrade.otlp.wire import field
from tracegrade.scoring.outcome import Outcome
from tracegrade.traces import Trace


def whole_traces(result: EvaluationResult) -> Iterator[bytes]:
    """Each row's spans with its results on them, as if a collector had scored them."""
    for row in result.rows(spans=True):
        trace = bare_trace(row, marked_as=result.run_id)
        grades = [grade for grade in row.grades if grade.why_skipped != "filtered"]
        groups = annotate_trace(trace, [_result(grade, row, trace) for grade in grades])
        if row.sent:
            # A backend that has these spans would show each twice, so they go as a trace of their own.
            new_id = field(1, blake2s(row.trace_id.encode(), digest_size=16).digest())
            groups = [(origin, [span + new_id for span in spans]) for origin, spans in groups]
        yield join(groups)


def evaluation_spans(result: EvaluationResult) -> Iterator[bytes]:
    """Only `evaluation` spans, for traces that the backend has. Skips and errors would tell its readers nothing."""
    if not any(row.origin == "trace" for row in result.rows()):
        raise ConfigError(
            "This run scored no existing traces, so there is nothing to write back to. Export it instead."
        )
    for row in result.rows(spans=True):
        if row.origin == "trace" and (scored := list(filter(_is_scored, row.grades))):
            trace = bare_trace(row)
            yield join(annotate_trace(trace, [_result(grade, row, trace) for grade in scored], late=[result.run_id]))


def _is_scored(grade: Grade) -> bool:
    return any(call.has_scores and not call.error for call in grade.each_call)


def _result(grade: Grade, row: Row, trace: Trace) -> Result:
    feedbacks = [score.feedback(row) for score in grade.scores]
    skip = None if grade.skip is None else Skip(grade.skip)
    result = encode(Outcome(grade.scorer, feedbacks, grade.passed, skip), trace)
    if grade.additions is None:
        return result
    return msgspec.structs.replace(
        result, additions={bytes.fromhex(span): raw for span, raw in grade.additions.items()}
    )
