"""The short cut for usual spans and the general codec must read OTLP/JSON alike."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from tracegrade.otlp import json_codec
from tracegrade.otlp.json_spans import usual_spans
from tracegrade.otlp.signals import Signal

REQUEST = Signal.TRACES.request


def objects(required=None, **optional):
    return st.fixed_dictionaries(required or {}, optional=optional)


def numbers(low, high):
    return st.integers(low, high) | st.integers(low, high).map(str)


def hex_id(size):
    return st.binary(min_size=size, max_size=size).map(bytes.hex)


text = st.text(max_size=200)
scalars = st.one_of(
    objects(stringValue=text),
    objects(intValue=numbers(-(2**63), 2**63 - 1)),
    objects(boolValue=st.booleans()),
    objects(doubleValue=st.floats(allow_nan=False, allow_infinity=False) | st.just("Infinity")),
    objects(bytesValue=st.just("AQI=")),
)
values = scalars | objects({"arrayValue": objects(values=st.lists(scalars, max_size=2))})
attributes = st.lists(objects({"key": text, "value": values}), max_size=4)
times, counts = numbers(0, 2**64 - 1), st.integers(0, 2**32 - 1)
spans = objects(
    {"traceId": hex_id(16), "spanId": hex_id(8), "startTimeUnixNano": times, "endTimeUnixNano": times},
    parentSpanId=hex_id(8) | st.just(""),
    traceState=text,
    name=text,
    kind=st.integers(0, 5) | st.just("SPAN_KIND_SERVER"),
    flags=counts,
    status=objects(code=st.integers(0, 2) | st.just("STATUS_CODE_ERROR"), message=text),
    attributes=attributes,
    events=st.lists(objects(name=text, timeUnixNano=times, attributes=attributes), max_size=1),
    links=st.lists(objects(traceId=hex_id(16), spanId=hex_id(8)), max_size=1),
    droppedAttributesCount=counts,
    droppedEventsCount=counts,
    droppedLinksCount=counts,
)
odd_values = st.sampled_from([None, True, -1, 1.5, 2**64, "", "x" * 32, "٣" * 16, [], [7], {}, {"other": 1}])


def document_of(spans):
    scope = {"scope": {"name": "app"}, "schemaUrl": "scope", "spans": spans}
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "shop"}}]}
    return {"resourceSpans": [{"resource": resource, "schemaUrl": "resource", "scopeSpans": [scope]}]}


def by_the_codec(document):
    return REQUEST.FromString(json_codec.to_protobuf(document, REQUEST))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(spans, max_size=2))
def test_usual_spans_take_the_short_cut_and_read_the_same(spans):
    document = document_of(spans)
    assert REQUEST.FromString(usual_spans(json.dumps(document).encode())) == by_the_codec(document)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(spans, st.data())
def test_an_odd_field_is_read_the_same_or_left_to_the_codec(span, data):
    span[data.draw(st.sampled_from([*span, "parent_span_id", "futureField"]))] = data.draw(odd_values)
    document = document_of([span])
    if payload := usual_spans(json.dumps(document).encode()):
        assert REQUEST.FromString(payload) == by_the_codec(document)
