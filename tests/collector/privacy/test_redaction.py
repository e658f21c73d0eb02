import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.collector.privacy import planted
from tests.library.scoring.test_rules import HARMLESS, PERSONAL
from tests.support import corpus
from tests.support import spans as build
from tracegrade import ConfigError
from tracegrade.otlp import json_codec
from tracegrade.otlp.groups import split
from tracegrade.otlp.signals import Signal
from tracegrade.pii import KINDS
from tracegrade.traces.dialects import label_keys
from tracegrade.traces.trace import traces_from_groups
from tracegrade_collector.privacy.redact import Redactor

EVERYTHING = Redactor(KINDS, [])
DIGEST = re.compile(rb":[a-p]{16}\]")


def redacted(attributes, redactor=EVERYTHING):
    payload = redactor(Signal.TRACES, build.request([build.span("step", None, attributes)]).SerializeToString())
    return build.attributes(Signal.TRACES.request.FromString(payload).resource_spans[0].scope_spans[0].spans[0])


@pytest.mark.parametrize("signal", Signal)
@pytest.mark.parametrize("kind", [*KINDS, "custom"])
def test_every_place_is_masked(kind, signal):
    value = "EMP-48213" if kind == "custom" else PERSONAL[kind][0]
    redactor = Redactor([], [r"EMP-\d+"]) if kind == "custom" else Redactor([kind], [])
    payload = planted.requests(f"see {value} now", build.rag())[signal].SerializeToString()
    masked = redactor(signal, payload)
    assert value.encode() not in masked
    assert DIGEST.sub(b"]", masked).count(f"see [REDACTED:{kind}] now".encode()) == payload.count(value.encode())
    assert signal.request.FromString(masked).ByteSize() == len(masked)


def test_only_the_chosen_kinds_are_masked():
    got = redacted({"text": "jane@example.com 415-555-2671"}, Redactor([" Email "], []))
    assert got == {"text": "[REDACTED:email] 415-555-2671"}


def test_ids_times_and_unknown_fields_are_untouched():
    ids = {"trace_id": b"4111111111111111", "span_id": b"a@bc.com", "start_time_unix_nano": 4111111111111111}
    span = build.span("jane@example.com", None, {"parent_span_id": "4111111111111111"}, **ids)
    span.MergeFromString(b"\xa2\x06\x03new")
    masked = EVERYTHING(Signal.TRACES, build.request([span]).SerializeToString())
    span.name = "[REDACTED:email]"
    assert masked == build.request([span]).SerializeToString()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r'{"a": "Hi\njane@example.com\tbye"}', {"a": "Hi\n[REDACTED:email]\tbye"}),
        (r'{"a": "card\n4111111111111111"}', {"a": "card\n[REDACTED:card]"}),
        (r'["jane\u0040example\u002ecom", "\u0034111111111111111"]', ["[REDACTED:email]", "[REDACTED:card]"]),
        (r'"415\u2011555\u20112671 \ud83d\ude00"', "[REDACTED:phone] 😀"),
        ('{"card": 4111111111111111, "n": 1735689600}', {"card": "[REDACTED:card]", "n": 1735689600}),
        ('{"phone": [4155552671], "order": 4155552671}', {"phone": ["[REDACTED:phone]"], "order": 4155552671}),
        ('{"password": "a \\"b\\" c", "user": "jane"}', {"password": "[REDACTED:secret]", "user": "jane"}),
        ('{"score": Infinity, "card": 4111111111111111}', {"score": float("inf"), "card": "[REDACTED:card]"}),
        (r'["cut \ud83d", 4111111111111111]', ["cut \ud83d", "[REDACTED:card]"]),
    ],
)
def test_json_stays_valid_at_any_depth_of_quoting(text, expected):
    for depth in range(3):
        got = redacted({"value": text})["value"]
        for _ in range(depth):
            got = json.loads(got)["arguments"]
        assert json.loads(got) == expected
        text = json.dumps({"arguments": text})


def test_json_that_was_cut_off_is_masked_too():
    got = redacted({"value": r'{"a": "x\n4111111111111111 and jane\u0040example.com, th'})
    assert got == {"value": r'{"a": "x\n[REDACTED:card] and [REDACTED:email], th'}


def test_a_key_can_say_what_its_value_is():
    got = redacted({"card": 4111111111111111, "user.phone": 4155552671, "order": 4155552671, "db.password": "sesame"})
    assert list(got.values()) == ["[REDACTED:card]", "[REDACTED:phone]", 4155552671, "[REDACTED:secret]"]


def test_sessions_and_keys_stay_distinct():
    def session(value, key=b""):
        return redacted({"session.id": value}, Redactor(["email"], [], key))["session.id"]

    jane = session("jane@example.com")
    assert jane.startswith("[REDACTED:email:")
    assert jane == json.loads(session('"jane@example.com"'))
    assert len({jane, session("john@example.com"), session("jane@example.com", b"other key")}) == 3
    assert len(redacted({"jane@example.com": 1, "john@example.com": 2})) == 2
    assert len(json.loads(redacted({"by": '{"jane@example.com": 1, "john@example.com": 2}'})["by"])) == 2


@pytest.mark.parametrize("key", label_keys("session"))
def test_each_dialects_session_key_keeps_sessions_apart(key):
    assert redacted({key: "+14155552671"}) != redacted({key: "+14155552672"})


def test_json_of_any_depth_is_masked():
    quoted = " jane@example.com"
    for _ in range(400):
        quoted = '"' + quoted.replace("\\", r"\u005c").replace('"', r"\u0022") + '"'
    got = redacted({"quoted": quoted, "nested": "[" * 5000 + '"jane@example.com"' + "]" * 5000})
    assert all("jane" not in value and "[REDACTED:email]" in value for value in got.values())


def test_own_patterns_spare_what_gives_a_trace_its_shape():
    shape = {"openinference.span.kind": "RETRIEVER", "mlflow.spanType": '"TOOL"', "llm.token_count.total": "120"}
    attributes = shape | {"retrieval.documents.0.document.content": "ACME owes 120"}
    assert redacted(attributes, Redactor([], [r"[A-Z]{4,}", r"\d+"])) == shape | {
        "retrieval.documents.0.document.content": "[REDACTED:custom] owes [REDACTED:custom]"
    }


@pytest.mark.parametrize("case", [case for case in corpus.cases() if "scenarios" not in case.name], ids=str)
def test_real_exports_read_the_same_after_redaction(case):
    def read(transform):
        groups = {Signal.TRACES: [], Signal.LOGS: []}
        for request in case.requests:
            signal, body = Signal(request.signal), request.body
            if request.file.suffix == ".json":
                body = json_codec.to_protobuf(json.loads(body), signal.request)
            groups[signal] += split(transform(signal, body))
        traces = traces_from_groups(groups[Signal.TRACES], groups[Signal.LOGS])
        return [(corpus.observed(trace), trace.info.token_usage, len(trace.data.spans)) for trace in traces]

    assert read(EVERYTHING) == read(lambda signal, body: body)


PIECES = [*(value for values in PERSONAL.values() for value in values), *HARMLESS, "4155552671", "123456789"]
PIECES += ["phone ", "ssn: ", "password=", "bearer ", "x://u:p4ss@h", "0.", ".", " ", "\\", "\n", '"', "é", "1", "-"]
PIECES += ["password", "x://u:p/@4@h", "<secret>4711</secret>", "['api_key', ", "'Zq8f'"]
LABELS = st.sampled_from(["text", "name", "value", "phone", "ssn", "api_key", "access_token", "session.id"])
TEXTS = st.lists(st.sampled_from(PIECES) | st.text("019 .-+()@:/a\u00a0\u2011", max_size=14), max_size=4).map("".join)


@st.composite
def encoded(draw):
    text = draw(TEXTS)
    for _ in range(draw(st.integers(0, 2))):
        escape = draw(st.sampled_from(["", "@", "1", "k", "-", ".", "e"]))
        string = json.dumps(text, ensure_ascii=draw(st.booleans()))
        string = re.sub(r"\\u....|\\.|(.)", lambda c, e=escape: f"\\u{ord(e):04x}" if c[1] == e else c[0], string)
        number = draw(st.sampled_from(["4111111111111111", "0.4111111111111111", "4155552671", "1"]))
        text = f'{{"{draw(LABELS)}":[{string},{number}]}}'
    # A length of 46 to 57 is encoded as a point or a digit, right before the text.
    return text.ljust(draw(st.sampled_from([0, 46, 49, 52])), "_")


@settings(derandomize=True, max_examples=600, deadline=None)
@given(
    st.dictionaries(LABELS, encoded() | st.integers(0, 2**62), max_size=3), st.sets(st.sampled_from(KINDS), min_size=1)
)
def test_the_screen_never_misses_what_the_full_pass_finds(attributes, kinds):
    payload = build.request([build.span("step", None, attributes)]).SerializeToString()
    unscreened = Redactor(list(kinds), ["(?!)"])  # an own pattern turns the screen off
    assert Redactor(list(kinds), [])(Signal.TRACES, payload) == unscreened(Signal.TRACES, payload)


@pytest.mark.parametrize(
    ("kinds", "patterns", "cause"), [(["emails"], [], "no kind 'emails'.*email, phone"), ([], ["("], "not a regular")]
)
def test_a_bad_setting_is_named(kinds, patterns, cause):
    with pytest.raises(ConfigError, match=cause):
        Redactor(kinds, patterns)
