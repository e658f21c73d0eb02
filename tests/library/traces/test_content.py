import json

import pytest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from tests.library.traces.building import Node, plain, step
from tests.support.corpus import cases
from tracegrade import keys
from tracegrade.otlp.wire import any_value, attribute, field
from tracegrade.traces import Dialect, Trace, dialects, read_traces, register_dialect
from tracegrade.traces.content import strip_log, strip_span


def stripped(trace):
    return Trace.from_groups(
        [(origin, [strip_span(span, origin) for span in spans]) for origin, spans in trace.groups()],
        [(origin, list(map(strip_log, records))) for origin, records in trace.log_groups()],
    )


def everything(trace):
    return b"".join(item for _, items in trace.groups() + trace.log_groups() for item in items)


def outline(trace):
    spans = [(s.span_id, s.parent_id, s.start_time_ns, s.end_time_ns, s.span_type, s.failed) for s in trace.data.spans]
    models = [s.model_name for s in trace.data.spans if s.get(*s.dialect.model_keys)]
    return spans, trace.session_id, trace.is_genai, trace.info.state, models


@pytest.mark.parametrize("case", cases(), ids=str)
def test_no_content_of_a_capture_survives_and_its_outline_does(case):
    for trace in read_traces(case.folder):
        after = stripped(trace)
        texts = [trace.question, trace.answer, *(item.page_content for item in trace.documents)]
        texts += [message.content for message in trace.history]
        for call in trace.tool_calls:
            texts += [call.result, *(value for value in (call.arguments or {}).values() if value != "expert")]
        for text in (text for text in texts if isinstance(text, str) and len(text) > 5):
            for piece in (text[:16], text[-16:]):
                assert piece.encode() not in everything(after)
                assert json.dumps(piece)[1:-1].encode() not in everything(after)
        assert (after.question, after.answer, after.documents) == (None, None, [])
        assert outline(after) == outline(trace)
        assert everything(stripped(after)) == everything(after)


def test_scores_stay_and_what_they_say_about_the_content_goes():
    event = {
        keys.NAME: "safety",
        keys.LABEL: "no",
        keys.VALUE: 0.0,
        keys.SOURCE: "LLM_JUDGE",
        keys.EXPLANATION: "It says SECRET.",
        keys.JSON_VALUE: '["SECRET"]',
        keys.ERROR_MESSAGE: "SECRET",
        keys.METADATA_PREFIX + "quote": "SECRET",
        keys.METADATA_PREFIX + "chunk_index": "2",
    }
    attributes = {
        "eval.safety": "no",
        "eval.summary": "The user told us a SECRET, and went on to say a good deal more about it than that.",
        keys.VERDICT: "fail",
        keys.ERROR_PREFIX + "tone": "KeyError: SECRET",
        keys.SKIPPED_PREFIX + "style": "SECRET is not English",
        "http.route": "/ask",
    }
    after = stripped(Node(attributes, events=[(0, keys.EVENT, event)]).trace())
    assert b"SECRET" not in everything(after)
    [feedback] = after.info.assessments
    assert (feedback.value, feedback.source.source_type, feedback.metadata) == ("no", "LLM_JUDGE", {"chunk_index": "2"})
    assert after.root.attributes.keys() == attributes.keys()
    assert (after.root.attributes["eval.safety"], after.root.attributes[keys.VERDICT]) == ("no", "fail")


def test_a_genai_span_loses_unknown_text_and_an_ordinary_one_keeps_it():
    database = Node({"db.query.text": "SELECT 1", "shop.aisle": "tea"})
    failure = {"status": 2, "status_message": "SECRET", "events": [(0, "exception", {"exception.message": "SECRET"})]}
    chain = step("CHAIN", "Why?", 4, more={"my.note": "SECRET", "mlflow.chat.tokenUsage": {"input_tokens": 9}})
    after = stripped(plain(database, chain, **failure).trace())
    assert b"SECRET" not in everything(after)
    assert after.data.spans[1].attributes == database.attributes
    assert (after.info.state, after.info.token_usage["input_tokens"]) == ("ERROR", 9)


def test_a_dialect_says_which_of_its_keys_hold_content():
    node = Node(
        {"acme.step": "model", "acme.note": "SECRET", "acme.vector.0": 0.5, "acme.region": "north"}, scope="acme"
    )
    elsewhere = Node({"acme.step": "model"})
    before = dialects.registered()
    try:

        @register_dialect
        class Acme(Dialect):
            scopes, namespaces = ("acme",), ("acme.",)
            content_keys, harmless_keys = ("acme.vector.*",), ("acme.step", "acme.region")

        assert stripped(node.trace()).root.attributes == {"acme.step": "model", "acme.region": "north"}
        assert (node.trace().is_genai, elsewhere.trace().is_genai) == (True, False)
    finally:
        dialects._use(before)


def test_an_ordinary_log_keeps_its_body():
    record = field(5, any_value("cache warmed")) + attribute(6, "entries", 4)
    assert LogRecord.FromString(strip_log(record)) == LogRecord.FromString(record)
