"""People's labels: kept beside a stored trace, and sent to the collector for a live one."""

import hashlib
import os
import uuid
import warnings
from pathlib import Path
from typing import Any, TypeVar

from tracegrade.adapters.mlflow_values import active_span
from tracegrade.assessments import DEFAULT_NAME, Assessment, AssessmentError, AssessmentSource, Expectation, Feedback
from tracegrade.errors import ConfigError, TracegradeError
from tracegrade.evaluation.datasets import files
from tracegrade.evaluation.runs.store import RunStore
from tracegrade.evaluation.search import get_trace
from tracegrade.feedback import checked_trace_id
from tracegrade.scoring.foreign import converted
from tracegrade.scoring.outcome import as_feedbacks
from tracegrade.text import bare_trace_id
from tracegrade.traces import Trace
from tracegrade.traces.dialects.mlflow import EXPECTATION_PREFIX
from tracegrade.traces.values import as_dict
from tracegrade.tracing import get_active_trace_id, get_last_active_trace_id, update_current_trace
from tracegrade.tracing.feedback import send_feedback
from tracegrade.tracing.provider import may_export

A = TypeVar("A", bound=Assessment)


def log_assessment(trace_id: str, assessment: A) -> A:
    """Attach a Feedback or an Expectation to a trace, and give it back with its `assessment_id`.

    Feedback on a trace that no stored run has is also sent to the OTLP endpoint, if there is one. An Expectation on
    the trace that is open is written on its spans.
    """
    assessment = converted(assessment)
    if not isinstance(assessment, Assessment):
        raise ConfigError(f"log_assessment takes a Feedback or an Expectation, not a {type(assessment).__name__}.")
    store, assessment_id = RunStore(), f"a-{uuid.uuid4().hex}"
    if isinstance(assessment, Feedback) and may_export() and not _is_in_a_run(store, trace_id):
        _log_live(store, trace_id, assessment, assessment_id)
    elif isinstance(assessment, Expectation) and _written_on_open_trace(bare_trace_id(str(trace_id)), assessment):
        assessment.assessment_id = assessment_id
    else:
        store.add_labels([_attached(assessment, _known(trace_id), assessment_id)])
    return assessment


def _written_on_open_trace(trace_id: str, expectation: Expectation) -> bool:
    if trace_id == get_active_trace_id():
        update_current_trace(expectations={expectation.name: expectation.value})
    elif span := active_span(trace_id):
        span.set_attribute(EXPECTATION_PREFIX + expectation.name, expectation.value)  # MLflow writes it as JSON
    else:
        return False
    expectation.trace_id = trace_id
    return True


def _is_in_a_run(store: RunStore, trace_id: str) -> bool:
    return bool(store.rows_of_trace(bare_trace_id(str(trace_id)).zfill(32)))


def _log_live(store: RunStore, trace_id: str, feedback: Feedback, assessment_id: str) -> None:
    trace_id, trace = checked_trace_id(trace_id).hex(), None
    if trace_id not in (get_active_trace_id(), get_last_active_trace_id()):  # a request must not wait for Jaeger
        try:
            trace = get_trace(trace_id)
        except TracegradeError as error:
            warnings.warn(f"The feedback is sent, but not stored here. {error}", stacklevel=3)
    if trace:
        store.add_labels([_attached(feedback, trace, assessment_id)])
    else:
        _normalize(feedback)
        feedback.trace_id, feedback.assessment_id = trace_id, assessment_id
    try:
        send_feedback(trace_id, feedback)
    except ConfigError as error:
        if trace is None:
            raise ConfigError(f"Cannot send the feedback {feedback.name!r}: {error}") from None
        warnings.warn(f"The feedback {feedback.name!r} is stored here, but not sent: {error}", stacklevel=3)


def log_feedback(
    *,
    trace_id: str,
    name: str = DEFAULT_NAME,
    value: Any = None,
    source: AssessmentSource | None = None,
    error: AssessmentError | BaseException | str | None = None,
    rationale: str | None = None,
    metadata: dict[str, Any] | None = None,
    span_id: str | None = None,
) -> Feedback:
    """Label a stored or a live trace. The source is `HUMAN` unless you give one, so `judge.align` learns from it."""
    if value is None and error is None:
        raise ConfigError(f"The feedback {name!r} needs a `value` or an `error`.")
    source = source or AssessmentSource("HUMAN")
    feedback = Feedback(name, value, error, source, metadata=metadata, span_id=span_id, rationale=rationale)
    return log_assessment(trace_id, feedback)


def log_expectation(
    *,
    trace_id: str,
    name: str,
    value: Any,
    source: AssessmentSource | None = None,
    metadata: dict[str, Any] | None = None,
    span_id: str | None = None,
) -> Expectation:
    """Add ground truth to a stored trace, or to the one that is open. Scorers get it in `expectations`."""
    return log_assessment(trace_id, Expectation(name, value, source, metadata=metadata, span_id=span_id))


def override_feedback(
    *,
    trace_id: str,
    assessment_id: str,
    value: Any,
    rationale: str | None = None,
    source: AssessmentSource | None = None,
    metadata: dict[str, Any] | None = None,
) -> Feedback:
    """Replace a Feedback, which stays on the trace as invalid."""
    for old in _known(trace_id).info.assessments:
        if old.assessment_id == assessment_id and isinstance(old, Feedback):
            new = Feedback(old.name, value, None, source or AssessmentSource("HUMAN"), None, metadata, old.span_id)
            new.rationale, new.overrides = rationale, assessment_id
            return log_assessment(trace_id, new)
    raise ConfigError(f"Trace {trace_id} has no Feedback with the id {assessment_id!r}. See trace.info.assessments.")


def load_labels(path: str | os.PathLike[str], *, source_id: str = "report") -> list[Trace]:
    """Put the labels that a report's buttons saved on their traces, and give those traces, ready for `align`.

    A label replaces the one that the same `source_id` gave earlier, so loading a file twice counts it once.
    """
    file = Path(path)
    text = files.read_text(file, files.read_bytes(file), None)
    traces: dict[str, Trace] = {}
    labels = []
    for where, record in files.json_records(file, text):
        try:
            if not isinstance(record, dict) or None in map(record.get, ("trace_id", "name", "value")):
                raise ConfigError("a label needs a trace_id, a name and a value.")
            trace_id, name = str(record["trace_id"]), str(record["name"])
            trace = traces[trace_id] = traces.get(trace_id) or _known(trace_id)
            source, span_id = AssessmentSource("HUMAN", source_id), record.get("span_id") or None
            feedback = Feedback(name, record["value"], source=source, rationale=record.get("rationale") or None)
            feedback.span_id, feedback.metadata = span_id, as_dict(record.get("metadata")) or None
            identity = (trace.trace_id, name, source_id, *filter(None, [span_id]))
            digest = hashlib.blake2s(ascii(identity).encode(), digest_size=16).hexdigest()
            labels.append(_attached(feedback, trace, f"a-{digest}"))
        except ConfigError as error:
            raise ConfigError(f"{file}, {where}: {error}") from None
    if not labels:
        raise ConfigError(f"{file} has no labels. Agree or disagree with some verdicts in the report first.")
    RunStore().add_labels(labels)
    return [_known(trace_id) for trace_id in traces]


def _known(trace_id: str) -> Trace:
    if (trace := get_trace(trace_id)) is None:
        raise ConfigError(
            f"No stored run has the trace {trace_id!r}. Evaluate it first, bring its run here with "
            "`tracegrade runs import`, or set TRACEGRADE_JAEGER_URL for a trace that is in Jaeger. To send feedback "
            "on a live trace, set OTEL_EXPORTER_OTLP_ENDPOINT. An expectation can be logged while its trace is open."
        )
    return trace


def _attached(assessment: Assessment, trace: Trace, assessment_id: str) -> dict[str, Any]:
    if assessment.span_id is not None and not trace.search_spans(span_id=assessment.span_id):
        raise ConfigError(f"Trace {trace.trace_id} has no span {assessment.span_id!r}.")
    if isinstance(assessment, Feedback):
        _normalize(assessment)
    assessment.trace_id, assessment.assessment_id = trace.trace_id, assessment_id
    return assessment.to_dict()


def _normalize(feedback: Feedback) -> None:
    """Make its value a plain one, as a scorer's is made."""
    try:
        [checked] = as_feedbacks(feedback, feedback.name)
    except TypeError as error:
        raise ConfigError(f"Cannot log {feedback.name!r}: {error}") from None
    if checked.error and not feedback.error:
        raise ConfigError(f"Cannot log {feedback.name!r}: its value is NaN or infinite.")
    feedback.value = checked.value
