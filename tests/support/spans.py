"""Builds spans and requests for tests, and reads what a backend got."""

import json
import os
import time

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

ENTRY = 0x300  # span flags: the parent is known to be remote


def pairs(attributes):
    kinds = {str: "string_value", bool: "bool_value", int: "int_value", float: "double_value"}
    return [KeyValue(key=key, value=AnyValue(**{kinds[type(value)]: value})) for key, value in attributes.items()]


def span(name, parent=None, attributes=None, *, trace_id=None, **fields):
    """A span under `parent`, or a root. Children lie inside their parents."""
    start = parent.start_time_unix_nano + 1000 if parent else time.time_ns()
    defaults = {
        "span_id": os.urandom(8),
        "parent_span_id": parent.span_id if parent else b"",
        "start_time_unix_nano": start,
        "end_time_unix_nano": parent.end_time_unix_nano - 1000 if parent else start + 10**9,
    }
    trace_id = parent.trace_id if parent else trace_id or os.urandom(16)
    return Span(name=name, trace_id=trace_id, attributes=pairs(attributes or {}), **defaults | fields)


def typed(span_type, inputs=None, outputs=None, **more):
    """Attributes in MLflow's dialect."""
    values = {"mlflow.spanType": span_type, "mlflow.spanInputs": inputs, "mlflow.spanOutputs": outputs} | more
    return {key: json.dumps(value) for key, value in values.items() if value is not None}


def rag(
    answer="Returns take 30 days.", question="How long do returns take?", *, session=None, padding=0, **root_fields
):
    """A trace as [root, retriever, llm]."""
    extra = {"session.id": session} if session else {}
    root = span("answer", None, typed("CHAIN", {"question": question}, answer, **extra), **root_fields)
    documents = [{"page_content": "Returns take 30 days." + " " * padding, "metadata": {}}]
    retriever = span("retrieve", root, typed("RETRIEVER", {"query": question}, documents))
    reply = {"choices": [{"message": {"role": "assistant", "content": answer}}]}
    llm = span("generate", root, typed("CHAT_MODEL", {"messages": [{"role": "user", "content": question}]}, reply))
    return [root, retriever, llm]


def request(spans, service="shop", **resource):
    message = ExportTraceServiceRequest()
    group = message.resource_spans.add(resource={"attributes": pairs({"service.name": service} | resource)})
    group.scope_spans.add(scope={"name": "tests"}, spans=spans)
    return message


def attributes(owner):
    """Of a span, an event or a log record, as a dict. No key may appear twice."""
    found = {pair.key: _value(pair.value) for pair in owner.attributes}
    assert len(found) == len(owner.attributes), "an attribute key appears twice"
    return found


def assessments(*spans):
    """The attributes of the evaluation events on these spans, by name. No name may appear twice."""
    events = [attributes(event) for one in spans for event in one.events if event.name == "gen_ai.evaluation.result"]
    found = {event["gen_ai.evaluation.name"]: event for event in events}
    assert len(found) == len(events), "an assessment appears twice"
    return found


def _value(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_value(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return {pair.key: _value(pair.value) for pair in value.kvlist_value.values}
    return getattr(value, kind) if kind else None
