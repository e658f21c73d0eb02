"""Turns feedback that comes as JSON into the span that `log_feedback` sends."""

import json
import os
import time
from typing import Any

from tracegrade import keys
from tracegrade.assessments import DEFAULT_NAME, AssessmentSource, Feedback
from tracegrade.errors import ConfigError
from tracegrade.feedback import (
    SCOPE,
    check_feedback,
    checked_span_id,
    checked_trace_id,
    event_attributes,
    span_attributes,
)
from tracegrade.otlp.groups import join
from tracegrade.text import did_you_mean
from tracegrade.traces.formats.encoding import encode_origin, encode_span
from tracegrade_collector.receiver.bodies import Room
from tracegrade_collector.receiver.refusals import Refusal, Status

_FIELDS = ("trace_id", "name", "value", "rationale", "span_id", "source_id")
_SHAPE = "the body must be one JSON object with `trace_id`, `name` and `value`"
_ORIGIN = encode_origin({"service.name": "tracegrade-feedback"}, SCOPE)
_MAX_BODY, _BODIES = 64 * 2**10, 64


class FeedbackRoom(Room):
    """Apart from that of OTLP requests, so that a token that is given to browsers cannot crowd out spans."""

    def __init__(self) -> None:
        super().__init__(_BODIES * _MAX_BODY, _MAX_BODY)

    def check_size(self, size: int) -> None:
        if size > self.max_request:
            raise Refusal(Status.TOO_LARGE, f"feedback may have up to {_MAX_BODY >> 10} KiB. Shorten the `rationale`")


def feedback_in_json(body: bytes) -> bytes:
    """An export request for the body of `POST /v1/feedback`. Raises `Refusal`."""
    try:
        fields = _fields_of(body)
        trace_id, span_id = checked_trace_id(fields.get("trace_id")), checked_span_id(fields.get("span_id"))
        source = AssessmentSource("HUMAN", fields.get("source_id", "default"))
        name, value = fields.get("name", DEFAULT_NAME), fields.get("value")
        check_feedback(feedback := Feedback(name, value, source=source, rationale=fields.get("rationale")))
    except ConfigError as error:
        raise Refusal(Status.BAD_REQUEST, str(error)) from None
    now = time.time_ns()
    span = encode_span(
        trace_id=trace_id,
        span_id=os.urandom(8),
        parent_id=span_id,
        name=keys.EVALUATION_SPAN,
        start=now,
        end=now + 1000,
        attributes=span_attributes(feedback),
        events=[(now, keys.EVENT, event_attributes(feedback))],
    )
    return join([(_ORIGIN, [span])])


def _fields_of(body: bytes) -> dict[str, Any]:
    try:
        # Not msgspec, which refuses the half of an emoji that a page leaves when it cuts a comment short.
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{_SHAPE} ({error})") from None
    if not isinstance(fields, dict):
        raise ConfigError(_SHAPE)
    for key in fields:
        if key not in _FIELDS:
            raise ConfigError(
                f"there is no field {key[:40]!r}.{did_you_mean(key[:40], _FIELDS)} Use {', '.join(_FIELDS)}."
            )
    return {key: value for key, value in fields.items() if value is not None}
