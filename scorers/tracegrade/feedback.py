"""Feedback that travels to a collector: its limits, and the attributes of the event that carries it.

It travels as an `evaluation` span of its trace, in the scope `SCOPE`. So the journal, redaction and
whatever routes by trace id treat it as they treat any span, and a backend that gets it directly can show it.
"""

import re
import time
from itertools import islice
from typing import Any

from tracegrade import keys
from tracegrade.assessments import Feedback, as_number
from tracegrade.errors import ConfigError
from tracegrade.text import bare_trace_id, encodable

SCOPE = "tracegrade.feedback"
# In characters. Its senders may be browsers, so the limits are tighter than a scorer's.
MAX_NAME, MAX_VALUE, MAX_RATIONALE = 100, 200, 8_000
MAX_METADATA = 16  # keys
_MAX_NUMBER = 9e18  # OTLP's largest integer, with room to be rounded as a float


def checked_trace_id(given: object) -> bytes:
    digits = bare_trace_id(given) if isinstance(given, str) else ""
    # Jaeger shows an id whose first half is zero without that half.
    if not re.fullmatch("[0-9a-f]{32}|[0-9a-f]{16}", digits) or not int(digits, 16):
        raise ConfigError("`trace_id` must be 32 hex digits, not all zero.")
    return bytes.fromhex(digits.zfill(32))


def checked_span_id(given: object) -> bytes:
    """Empty for feedback on the whole trace."""
    if given is None:
        return b""
    if not isinstance(given, str) or not re.fullmatch("[0-9a-fA-F]{16}", given) or not int(given, 16):
        raise ConfigError("`span_id` must be 16 hex digits, not all zero. Leave it out for the whole trace.")
    return bytes.fromhex(given)


def check_feedback(feedback: Feedback) -> None:
    """Raises a ConfigError that names the field."""
    for field, text in ("name", feedback.name), ("source_id", feedback.source.source_id):
        if not (isinstance(text, str) and text.strip() and len(text) <= MAX_NAME and text.isprintable()):
            raise ConfigError(f"`{field}` must be text of 1 to {MAX_NAME} printable characters.")
    value = feedback.value
    if isinstance(value, str):
        if not value.strip() or len(value) > MAX_VALUE:
            raise ConfigError(f"`value` must have 1 to {MAX_VALUE} characters. Put a comment in `rationale`.")
    elif not isinstance(value, int | float) or not abs(value) <= _MAX_NUMBER:  # which NaN fails too
        raise ConfigError("`value` must be true, false, a finite number or a short text.")
    if not isinstance(feedback.rationale, str | None):
        raise ConfigError("`rationale` must be text.")


def event_attributes(feedback: Feedback) -> dict[str, Any]:
    """Of the `gen_ai.evaluation.result` event, within the limits."""
    value = feedback.value
    attributes = {
        keys.NAME: feedback.name,
        keys.SOURCE: feedback.source.source_type,
        keys.SOURCE_ID: feedback.source.source_id,
        keys.VALUE: as_number(value),
        keys.LABEL: str(value).lower() if isinstance(value, bool) else value if isinstance(value, str) else None,
        keys.EXPLANATION: feedback.rationale[:MAX_RATIONALE] if feedback.rationale else None,
    }
    for key, item in islice((feedback.metadata or {}).items(), MAX_METADATA):
        attributes[keys.METADATA_PREFIX + encodable(str(key))[:MAX_NAME]] = str(item)[:MAX_VALUE]
    return {key: _plain(item) for key, item in attributes.items() if item is not None}


def span_attributes(feedback: Feedback) -> dict[str, Any]:
    """Of an `evaluation` span that carries it."""
    scored_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return {keys.SCORED_AT: scored_at, keys.EVAL_PREFIX + feedback.name: _plain(feedback.value)}


def _plain(value: Any) -> Any:
    return encodable(str(value)) if isinstance(value, str) else value
