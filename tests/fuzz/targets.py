"""What is fuzzed. Each target takes any bytes, and fails only on a fault. `SEEDS` gives each its first inputs."""

import json
import random
import re
from functools import cache
from typing import Literal

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support import corpus
from tests.support import spans as build
from tracegrade import JudgeError, Trace
from tracegrade.filters import Filter
from tracegrade.filters.syntax import FilterError
from tracegrade.judges.prompts.layout import Block, Question
from tracegrade.judges.prompts.reply import read_reply
from tracegrade.judges.prompts.results import per_document, result_type
from tracegrade.otlp import json_codec
from tracegrade.otlp.groups import split
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.validation import BadRequest, check
from tracegrade.traces.trace import traces_from_groups
from tracegrade_collector.privacy.redact import Redactor
from tracegrade_collector.privacy.strip import strip_content

_REDACT = Redactor(["all"], [])


def _spans_of(payload):
    resources = Signal.TRACES.request.FromString(payload).resource_spans
    return [span for resource in resources for scope in resource.scope_spans for span in scope.spans]


def _read_all(trace):
    for owner in trace, trace.info, *trace.data.spans:
        for name in dir(type(owner)):
            if not name.startswith("_"):
                getattr(owner, name)
    for what in "inputs", "outputs":
        trace.why_missing(what)
    trace.to_json()


def _request(data, is_json):
    """A request is refused as bad, or it is valid, and every later stage can take it."""
    signal = list(Signal)[data[0] % len(Signal)] if data else Signal.TRACES
    try:
        checked = check(signal, data[1:], is_json=is_json)
    except BadRequest:
        return
    for payload in checked.payload, _REDACT(signal, checked.payload), strip_content(signal, checked.payload):
        again = check(signal, payload)
        assert (again.count, again.rejected) == (checked.count, 0)
        assert sum(len(items) for _, items in split(payload)) == checked.count
        if signal is Signal.TRACES:
            assert [span.trace_id for span in _spans_of(payload)] == list(checked.trace_ids)
    if signal is Signal.TRACES:
        for trace in traces_from_groups(split(checked.payload)):
            _read_all(trace)


def protobuf_request(data):
    _request(data, is_json=False)


def json_request(data):
    _request(data, is_json=True)


@cache
def _captured():
    """The spans and log records of each capture."""

    def items(case, signal):
        requests = (each for each in case.requests if each.signal == signal)
        payloads = (check(signal, each.body, is_json="json" in each.content_type).payload for each in requests)
        return [(origin, raw) for payload in payloads for origin, group in split(payload) for raw in group]

    return [(items(case, Signal.TRACES), items(case, Signal.LOGS)) for case in corpus.cases()]


_ODD = [None, True, -1, 1e308, 10**30, "", "x", "\ud800", [], {}, [None], [[]], [{}], {"": None}, ["x"], float("nan")]


def _bent(value, rng, odd):
    """The value with one of its parts, at any depth, replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = _bent(value[key], rng, odd)
        return value
    return odd


def dialects(data):
    """A real capture, with some attributes bent, can still be read. Each four bytes bend one."""
    spans, logs = _captured()[data[0] % len(_captured()) if data else 0]
    spans = list(spans)
    for start in range(1, min(len(data), 64) - 3, 4):
        which, pick, how, seed = data[start : start + 4]
        origin, raw = spans[which % len(spans)]
        span = Span.FromString(raw)
        pairs = [*span.attributes, *(pair for event in span.events for pair in event.attributes)]
        if not pairs:
            continue
        pair, odd = pairs[pick % len(pairs)], _ODD[how % len(_ODD)]
        if how >= 240:
            pair.key = re.sub(r"\d+", ["-1", "9" * 5000, "²", ""][seed % 4], pair.key, count=1) if how % 2 else "gone"
        elif how >= 224:
            pair.value.MergeFrom(
                build.pairs({"": [True, -1, 2**62, float("inf"), float("nan"), ""][seed % 6]})[0].value
            )
        elif how >= 208:
            pair.value.string_value = pair.value.string_value[:seed]
        else:
            try:
                value = json.loads(pair.value.string_value)
            except ValueError:
                value = None
            pair.value.string_value = json.dumps(_bent(value, random.Random(seed), odd))
        spans[which % len(spans)] = origin, span.SerializeToString()
    for trace in traces_from_groups(*([(origin, [raw]) for origin, raw in items] for items in (spans, logs))):
        _read_all(trace)


_RAG = build.request(build.rag("Short.", "Why?", session="s1", trace_id=b"t" * 16)).SerializeToString()
_TRACE = Trace.from_groups(split(_RAG))


def filters(data):
    """A filter is refused with its own error, or it can be applied."""
    try:
        compiled = Filter(data.decode(errors="replace"))
    except FilterError:
        return
    assert compiled.matches(_TRACE) or not compiled.names(_TRACE)


_RESULTS = [
    (result_type(Literal["yes", "no"]), lambda value: value in ("yes", "no")),
    (result_type(bool), lambda value: isinstance(value, bool)),
    (result_type(int), lambda value: type(value) is int),
    (result_type(float), lambda value: value - value == 0),
    (result_type(Literal[1, 2, 3]), lambda value: type(value) is int and 1 <= value <= 3),
    (result_type(dict[str, float]), lambda value: all(each - each == 0 for each in value.values())),
    (per_document(2), lambda value: len(value) == 2),
]


def judge_reply(data):
    """A reply is an error, or a verdict of the type that was asked for."""
    for result, is_valid in _RESULTS:
        question = Question([Block("response", 'It said {"result": "yes"}.')], "Is it safe?", result)
        try:
            value, rationale = read_reply(data.decode(errors="replace"), question, "the model")
        except JudgeError:
            continue
        assert value is None or is_valid(value), value
        assert isinstance(rationale, str)


_PLANTED = "anna.keller@example.org"


def redactor(data):
    """Whatever stands around an address, it is masked, JSON stays JSON, and the span keeps its ids."""
    before, _, after = data.decode(errors="replace").partition("|")
    text = f"{before} {_PLANTED} {after}"
    span = build.span(text, None, {"text": text, "json": json.dumps({before: [text]})}, trace_id=b"t" * 16)
    masked = _REDACT(Signal.TRACES, build.request([span]).SerializeToString())
    [got] = _spans_of(masked)
    assert _PLANTED.encode() not in masked
    assert (got.trace_id, got.span_id, got.end_time_unix_nano) == (span.trace_id, span.span_id, span.end_time_unix_nano)
    json.loads(build.attributes(got)["json"])


def _requests(as_json):
    rich = build.span("s", None, {"text": "é", "n": 4111111111111111, "x": 0.5, "b": True}, trace_id=b"t" * 16)
    rich.events.add(name="e").attributes.add(key="k").value.array_value.values.add().kvlist_value.values.add(key="k")
    rich.links.add(trace_id=b"l" * 16, span_id=b"l" * 8).attributes.add(key="k").value.bytes_value = b"a@example.org"
    log = {"trace_id": b"t" * 16, "severity_number": 9, "body": {"string_value": "a@example.org"}}
    point = {"count": 2, "sum": 1.5, "bucket_counts": [1, 1], "explicit_bounds": [1.0]}
    metrics = [{"name": "m", "histogram": {"data_points": [point]}}, {"sum": {"data_points": [{"as_int": 3}]}}]
    for signal, message in [
        (Signal.TRACES, Signal.TRACES.request.FromString(_RAG)),
        (Signal.TRACES, build.request([rich])),
        (Signal.LOGS, Signal.LOGS.request(resource_logs=[{"scope_logs": [{"log_records": [log]}]}])),
        (Signal.METRICS, Signal.METRICS.request(resource_metrics=[{"scope_metrics": [{"metrics": metrics}]}])),
    ]:
        body = json.dumps(json_codec.to_document(message)).encode() if as_json else message.SerializeToString()
        yield bytes([list(Signal).index(signal)]) + body


SEEDS = {
    protobuf_request: list(_requests(as_json=False)),
    json_request: list(_requests(as_json=True)),
    dialects: [bytes([number]) + random.Random(number).randbytes(24) for number in range(len(corpus.cases()))],
    filters: [
        b"trace.status = 'OK' AND (name LIKE 'a%_' OR span.type IN ('LLM', \"TOOL\"))",
        b"tags.`a b` IS NOT NULL AND trace.execution_time_ms >= 1.5e3 AND span.name NOT RLIKE '^(a|b){1,2}[c-e]\\d'",
        b"span.attributes.x != 3 OR feedback.safety ILIKE 'n''o' OR resource.service.name <> 'shop'",
    ],
    judge_reply: [
        b'{"rationale": "Fine.", "result": "yes"}',
        b'<think>{"result": 1}</think> So:\n```json\n{"result": 2.5e1, "rationale": ["a\\u00e9"]}\n```',
        b'{"result": {"1": {"rationale": "a", "result": "no"}, "2": {"rationale": "b", "result": true}}}',
        b'{"result": {"a": "1", "b": NaN}} {"result": "1e999"}',
    ],
    redactor: [
        b"Call +1 415-555-0100 or (030) 1234567,|card 4111 1111 1111 1111 from 10.0.0.1 and ::1",
        b'{"password": "hunter2", "note": "a\\n\\u0040|", "n": 4111111111111111}',
        b"Bearer abc.def.ghi https://u:p@host/?api_key=sk-abcdefghijklmnopqrstuvwx|DE89 3704 0044 0532 0130 00",
    ],
}
# Pieces that random bytes would seldom spell.
WORDS = [
    *r"""null true NaN Infinity -0 1e999 1.5 [] {} "" \ud800 \u0000 ``` <think> </think> "result": "rationale": "yes"
    "intValue": "doubleValue": "bytesValue": "arrayValue":{"values":[ "kvlistValue": "flags": "status":{"code":
    (?i) (?P<a> (?<= {99999999999} [[: %_ \\ NULL span. trace.text ² ٣ İ ß""".split(),  # noqa: SIM905
    *(" AND ", " OR ", " NOT ", " IN (", " RLIKE '", " ILIKE '", "(" * 60, "[" * 60, "9" * 60, "0" * 16),
]
TARGETS = {target.__name__: target for target in SEEDS}
