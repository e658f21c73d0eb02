"""A trace as a dict or as JSON.

`info` and `data` are laid out like MLflow's, for people and their tools. `otlp` holds the encoded spans and log
records, so that a trace comes back with nothing lost.
"""

import base64
import struct
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from google.protobuf.message import DecodeError

from tracegrade import keys
from tracegrade.assessments import Assessment
from tracegrade.errors import ConfigError
from tracegrade.otlp import json_codec
from tracegrade.otlp.groups import Group, join, split
from tracegrade.text import to_json
from tracegrade.traces.dialects import mlflow
from tracegrade.traces.formats.encoding import encode_origin, encode_span
from tracegrade.traces.info import TraceState

if TYPE_CHECKING:
    from tracegrade.traces.trace import Trace

MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError, DecodeError, struct.error)


def to_dict(trace: "Trace") -> dict[str, Any]:
    signals = {"traces": trace.groups(), "logs": trace.log_groups()}
    otlp = {signal: base64.b64encode(join(groups)).decode() for signal, groups in signals.items() if groups}
    return {"info": trace.info.to_dict(), "data": trace.data.to_dict(), "otlp": otlp}


def from_dict(make: Callable[[list[Group], list[Group]], "Trace"], document: Mapping[str, Any]) -> "Trace":
    try:
        info = document["info"]
        if "otlp" in document:
            spans, logs = (split(base64.b64decode(document["otlp"].get(signal, ""))) for signal in ("traces", "logs"))
        else:
            spans, logs = [(encode_origin({}, "mlflow"), list(map(_span, document["data"]["spans"])))], []
        trace = make(spans, logs)
        for name in ("tags", "trace_metadata"):
            if name in info:
                setattr(trace.info, name, dict(info[name]))
        for name in ("client_request_id", "experiment_id", "request_preview", "response_preview"):
            if name in info:
                setattr(trace.info, name, info[name])
        if "state" in info:
            trace.info.state = TraceState(info["state"])
        if "assessments" in info:
            trace.info.assessments = list(map(_assessment, info["assessments"]))
        if session_id := trace.info.trace_metadata.get(keys.SESSION):
            trace.session_id = session_id
    except MALFORMED as error:
        raise ConfigError(f"This is not what Trace.to_dict() writes: {type(error).__name__}: {error}") from None
    return trace


def dumps(document: dict[str, Any], pretty: bool) -> str:
    text = to_json(document)
    return msgspec.json.format(text, indent=2) if pretty else text


def loads(text: str | bytes) -> Any:
    try:
        return json_codec.loads(text)
    except json_codec.BadJson as error:
        raise ConfigError(f"This is not what Trace.to_json() writes: {error}") from None


def _assessment(fields: dict[str, Any]) -> Assessment:
    # MLflow writes an expectation that is a list or a dict as JSON text.
    if serialized := fields.get("expectation", {}).get("serialized_value"):
        fields = fields | {"expectation": {"value": loads(serialized["value"])}}
    return Assessment.from_dict(fields)


def _span(span: Mapping[str, Any]) -> bytes:
    """A span from its dict alone. In MLflow's, ids are base64 and attributes are JSON text already."""
    attributes = dict(span.get("attributes") or {})
    if "span_type" in span:
        attributes |= {mlflow.TYPE: span["span_type"], mlflow.INPUTS: span["inputs"], mlflow.OUTPUTS: span["outputs"]}
        attributes = {key: to_json(value) for key, value in attributes.items() if value is not None}
    status = span.get("status") or {}
    code = str(status.get("code")).removeprefix("STATUS_CODE_")
    return encode_span(
        trace_id=_id(span["trace_id"]),
        span_id=_id(span["span_id"]),
        parent_id=_id(span.get("parent_span_id") or ""),
        name=span["name"],
        start=int(span["start_time_unix_nano"]),
        end=int(span.get("end_time_unix_nano") or 0),
        attributes=attributes,
        events=map(_event, span.get("events") or ()),
        status={"OK": 1, "ERROR": 2}.get(code, 0),
        status_message=status.get("message") or "",
    )


def _event(event: Mapping[str, Any]) -> tuple[int, str, Mapping[str, Any]]:
    return int(event.get("time_unix_nano") or event.get("timestamp") or 0), event["name"], event.get("attributes", {})


def _id(text: str) -> bytes:
    return base64.b64decode(text) if text.endswith("=") else bytes.fromhex(text.removeprefix("tr-"))
