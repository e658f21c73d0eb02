"""Export requests with one text in every place that can carry text."""

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from tests.support import spans as build
from tracegrade.otlp.signals import Signal


def attributes(text):
    plain = AnyValue(string_value=text)
    return [
        KeyValue(key="plain", value=plain),
        KeyValue(key=f"about {text}", value=AnyValue(bool_value=True)),
        KeyValue(key="bytes", value=AnyValue(bytes_value=b"\xff " + text.encode())),
        KeyValue(key="list", value={"array_value": {"values": [{"int_value": 7}, plain]}}),
        KeyValue(key="map", value={"kvlist_value": {"values": [{"key": text, "value": plain}]}}),
    ]


def _envelope(text, scopes, items_name, items):
    scope = {"name": text, "version": text, "attributes": attributes(text)}
    resource = {"attributes": [*build.pairs({"service.name": "shop"}), *attributes(text)]}
    return [{"resource": resource, "schema_url": text, scopes: [{"scope": scope, items_name: items}]}]


def traces(text, spans):
    """The last of `spans` gets the text."""
    span = spans[-1]
    span.name = span.trace_state = span.status.message = text
    span.attributes.extend(attributes(text))
    span.events.add(name=text, attributes=attributes(text))
    span.links.add(trace_id=b"t" * 16, span_id=b"s" * 8, trace_state=text, attributes=attributes(text))
    return Signal.TRACES.request(resource_spans=_envelope(text, "scope_spans", "spans", spans))


def logs(text, span):
    common = {"trace_id": span.trace_id, "span_id": span.span_id, "severity_text": text, "attributes": attributes(text)}
    records = [
        common | {"event_name": text, "body": {"string_value": text}},
        common | {"event_name": "gen_ai.user.message", "body": {"kvlist_value": {"values": attributes(text)}}},
    ]
    return Signal.LOGS.request(resource_logs=_envelope(text, "scope_logs", "log_records", records))


def metrics(text):
    point = {"as_int": 1, "attributes": attributes(text), "exemplars": [{"filtered_attributes": attributes(text)}]}
    found = [
        {"name": text, "description": text, "sum": {"data_points": [point]}},
        {"name": "sizes", "histogram": {"data_points": [{"bucket_counts": [1], "attributes": attributes(text)}]}},
    ]
    return Signal.METRICS.request(resource_metrics=_envelope(text, "scope_metrics", "metrics", found))


def requests(text, spans):
    return {Signal.TRACES: traces(text, spans), Signal.LOGS: logs(text, spans[0]), Signal.METRICS: metrics(text)}
