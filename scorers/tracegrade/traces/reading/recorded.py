"""What a trace's spans carry beside the conversation: our results, and the app's expectations and metadata."""

from collections.abc import Iterator
from typing import Any

from tracegrade import keys
from tracegrade.assessments import Assessment, AssessmentError, AssessmentSource, Expectation, Feedback
from tracegrade.errors import ConfigError
from tracegrade.text import as_text
from tracegrade.traces.dialects import declared
from tracegrade.traces.dialects.mlflow import EXPECTATION_PREFIX
from tracegrade.traces.graph import SpanGraph, start_order
from tracegrade.traces.span import Span, SpanEvent
from tracegrade.traces.values import as_dict, as_str, from_json, is_placeholder, maybe_structure, whole

EVENT_MARK = keys.EVENT.encode()
EXPECTATION_MARK = EXPECTATION_PREFIX.encode()


def recorded_assessments(graph: SpanGraph) -> list[Assessment]:
    found: list[Assessment] = [feedback_of(span, span_id, event) for span, span_id, event in _results(graph)]
    expectations: dict[str, Expectation] = {}
    for span in graph.spans:
        for name, text in span.under(EXPECTATION_PREFIX).items():
            if (value := whole(from_json(text))) is not None and name not in expectations:
                made = span.start_time_ns // 1_000_000
                expectations[name] = Expectation(name, value, trace_id=span.trace_id, create_time_ms=made)
    return found + list(expectations.values())


def scorers_with_results(graph: SpanGraph) -> frozenset[str]:
    return frozenset(
        str(event.attributes.get(keys.SCORER, event.attributes[keys.NAME]))
        for _, _, event in _results(graph)
        if keys.ERROR_TYPE not in event.attributes and event.attributes.get(keys.SOURCE) != "HUMAN"
    )


def _results(graph: SpanGraph) -> Iterator[tuple[Span, str | None, SpanEvent]]:
    """Each result event, with the span that holds it and the id of the span that it is about."""
    holders = [(span, span.span_id or None) for span in graph.spans]
    holders += [(span, span.parent_id) for span in sorted(graph.evaluations.values(), key=start_order)]
    for span, about in holders:
        if EVENT_MARK in span.raw:
            for event in span.events:
                if event.name == keys.EVENT and isinstance(event.attributes.get(keys.NAME), str):
                    yield span, about, event


def feedback_of(holder: Span, span_id: str | None, event: SpanEvent) -> Feedback:
    fields = event.attributes
    error = None
    if keys.ERROR_TYPE in fields:
        error = AssessmentError(str(fields[keys.ERROR_TYPE]), as_str(fields.get(keys.ERROR_MESSAGE)))
    try:
        source = AssessmentSource(str(fields.get(keys.SOURCE, "CODE")), str(fields.get(keys.SOURCE_ID, "default")))
    except ConfigError:
        source = AssessmentSource("SOURCE_TYPE_UNSPECIFIED")
    prefix = keys.METADATA_PREFIX
    metadata = {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}
    return Feedback(
        name=fields[keys.NAME],
        value=None if error else _value(fields, holder.get(keys.EVAL_PREFIX + fields[keys.NAME])),
        error=error,
        source=source,
        trace_id=holder.trace_id,
        span_id=span_id,
        metadata=metadata or None,
        rationale=as_str(fields.get(keys.EXPLANATION)),
        create_time_ms=(event.timestamp or 0) // 1_000_000,
    )


def _value(fields: dict[str, Any], typed: Any) -> Any:
    if keys.JSON_VALUE in fields:
        return whole(from_json(fields[keys.JSON_VALUE]))
    label, number = fields.get(keys.LABEL), fields.get(keys.VALUE)
    if label is None:
        # The event's number is always a double. The span's attribute still knows whether it was an integer.
        return typed if type(typed) is int and typed == number else number
    return label == "true" if label in ("true", "false") and number is not None else label


def app_metadata(spans: list[Span]) -> dict[str, str]:
    """Of several values for a key, the one on the earliest span counts. Any that is not text is given as JSON."""
    internal = declared("internal_metadata")
    found: dict[str, str] = {}
    for span in spans:
        for key, value in _entries(span):
            if key not in found and value is not None and not key.startswith(internal) and not is_placeholder(value):
                found[key] = as_text(value)
    return found


def _entries(span: Span) -> Iterator[tuple[str, Any]]:
    for prefix in declared("metadata_prefixes"):
        for key, value in span.under(prefix).items():
            if (prefix + key).startswith(declared("internal_metadata")):
                continue
            unquoted = from_json(value) if isinstance(value, str) and value.startswith('"') else None
            yield key, unquoted if isinstance(unquoted, str) else value
    for key in declared("metadata_keys"):
        yield from as_dict(maybe_structure(span.get(key))).items()
