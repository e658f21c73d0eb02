"""The `Trace` and `Span` surface, and traces of odd shapes."""

import copy
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.library.traces.building import TRACE_ID, Node, llm, plain, step
from tests.support.corpus import case, cases, observed
from tracegrade import keys
from tracegrade.assessments import Expectation, Feedback
from tracegrade.errors import ConfigError
from tracegrade.otlp.groups import join
from tracegrade.otlp.wire import attribute, field
from tracegrade.traces import Dialect, Trace, dialects, is_genai_log, read_traces, register_dialect
from tracegrade.traces.formats.encoding import encode_origin, encode_span

CAPTURED = [trace for one in cases() for trace in read_traces(one.folder)]


def linked(parents, last=None):
    """A trace from the number of each span's parent, counted from 1. The last span can be given attributes."""
    spans = [
        encode_span(
            trace_id=TRACE_ID,
            span_id=number.to_bytes(8),
            parent_id=parent.to_bytes(8),
            name=str(number),
            start=number,
            end=10**6,
            attributes=last.attributes if last and number == len(parents) else {},
        )
        for number, parent in enumerate(parents, 1)
    ]
    return Trace.from_groups([(encode_origin({}, "app"), spans)])


def test_the_surface_is_mlflows():
    [trace] = read_traces(case("mlflow-rag").folder)
    root, retriever, model = trace.data.spans
    assert (root.parent_id, retriever.parent_id, root.trace_id) == (None, root.span_id, trace.info.request_id)
    assert (model.span_type, model.model_name, model.status.status_code) == ("CHAT_MODEL", "gpt-4o-mini", "OK")
    assert model.get_attribute("mlflow.chat.tokenUsage") == model.attributes["mlflow.chat.tokenUsage"]
    assert model.get_attribute("mlflow.chat.tokenUsage")["total_tokens"] == 76
    assert model.get_attribute("absent") is None
    assert json.loads(trace.data.request) == root.inputs == {"question": trace.question}
    assert trace.data.response == f'"{trace.answer}"'
    assert trace.search_spans(name=re.compile("notices")) == trace.search_spans("RETRIEVER") == [retriever]
    assert trace.search_spans("RETRIEVER", name="answer") == []
    assert trace.info.tags == {"mlflow.traceName": "answer", "service.name": root.resource["service.name"]}
    assert trace.info.timestamp_ms == root.start_time_ns // 10**6
    assert trace.info.execution_duration == (root.end_time_ns - root.start_time_ns) // 10**6


def test_session_user_and_tags_lose_their_json_quotes():
    info = read_traces(case("mlflow-session").folder)[-1].info
    assert info.trace_metadata == {"mlflow.trace.session": "conv-7801a4cb", "mlflow.trace.user": "visitor-843"}
    assert info.tags["channel"] == "kiosk"


def test_the_apps_session_wins_over_one_that_a_library_made_up():
    agent = Node(
        {"gen_ai.operation.name": "invoke_agent", "gen_ai.conversation.id": "made-up"}, Node({"session.id": 7})
    )
    assert agent.trace().session_id == "7"


def test_a_health_check_is_not_genai_even_on_mlflows_provider():
    assert [trace.is_genai for trace in read_traces(case("mlflow-http-rag").folder)] == [False, True]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, len(CAPTURED) - 1), st.randoms(use_true_random=True))
def test_order_batching_and_repeats_change_nothing(index, random):
    trace = CAPTURED[index]

    def shuffled(groups):
        items = [(origin, [item]) for origin, group in groups for item in group]
        items += random.sample(items, len(items) // 2)
        return random.sample(items, len(items))

    other = Trace.from_groups(shuffled(trace.groups()), shuffled(trace.log_groups()))
    assert observed(other) == observed(trace)
    assert other.data.to_dict() == trace.data.to_dict()
    assert other.info.token_usage == trace.info.token_usage


def test_the_finished_copy_of_a_span_wins():
    unfinished, finished = step("CHAIN", "Why?", times=(5, 0)), step("CHAIN", "Why?", "Because.", times=(5, 9))
    finished.id = unfinished.id
    for groups in (unfinished.groups() + finished.groups(), finished.groups() + unfinished.groups()):
        assert [span.outputs for span in Trace.from_groups(groups).data.spans] == ["Because."]


@pytest.mark.parametrize(
    ("parents", "root"),
    [
        ([0, 1], "1"),
        ([9, 1], "1"),
        ([9, 0], "2"),
        ([2, 1, 2], "1"),
        ([1], "1"),
        ([0, 3, 2], "1"),
        ([9, 8], None),
        ([0, 0], None),
    ],
)
def test_the_root_is_the_true_one_or_the_only_topmost_span(parents, root):
    trace = linked(parents, llm("Why?", "Because."))
    assert (trace.root and trace.root.name, trace.is_complete) == (root, root is not None)
    assert trace.answer == ("Because." if root else None)
    assert len(trace.data.spans) == len(parents)


def test_deep_wide_and_circular_traces_are_read():
    for parents in (range(5000), [0] + [1] * 19_999, [5000, *range(1, 5000)]):
        trace = linked(parents, llm("Why?", "Because."))
        assert (trace.question, trace.answer, trace.tool_calls, trace.history) == ("Why?", "Because.", [], [])


def result(name, **fields):
    return (
        5 * 10**6,
        keys.EVENT,
        {keys.NAME: name} | {getattr(keys, key.upper()): value for key, value in fields.items()},
    )


def test_results_on_spans_come_back_as_feedback():
    late = Node(
        {keys.SCORED_AT: 1, "gen_ai.operation.name": "chat"}, name="evaluation", events=[result("slow", value=0.5)]
    )
    child = step("RETRIEVER", "Why?", [], late)
    events = [
        result("polite", label="true", value=1.0, source="LLM_JUDGE", source_id="openai:/small", explanation="It is."),
        result("quoted", label="true"),
        result("words", value=12.0, scorer="counts"),
        result("topics", json_value='["tea"]'),
        result("broken", error_type="SCORER_ERROR", error_message="boom"),
    ]
    events[0][2][keys.METADATA_PREFIX + "model"] = "small"
    root = Node({"eval.words": 12}, child, events=events)
    trace = root.trace()
    found = {item.name: item for item in trace.info.assessments}
    assert [repr(item.value) for item in found.values()] == ["True", "'true'", "12", "['tea']", "None", "0.5"]
    polite = found["polite"]
    assert (polite.source.source_id, polite.rationale, polite.metadata) == (
        "openai:/small",
        "It is.",
        {"model": "small"},
    )
    assert (polite.span_id, found["slow"].span_id) == (root.id.hex(), child.id.hex())
    assert (found["broken"].error_code, found["broken"].error_message) == ("SCORER_ERROR", "boom")
    assert trace.scored_by == {"polite", "quoted", "counts", "topics", "slow"}
    assert len(trace.data.spans) == 2
    alone = late.trace()
    assert (alone.root, alone.is_genai, alone.trace_id) == (None, False, TRACE_ID.hex())


def test_a_trace_survives_json_and_pickle():
    for trace in CAPTURED[::3]:
        trace = copy.copy(trace)
        trace.info.tags["team"] = "search"
        trace.info.assessments = [Feedback("good", False, rationale="No."), Expectation("facts", ["a"])]
        for back in (Trace.from_json(trace.to_json(pretty=True)), pickle.loads(pickle.dumps(trace))):
            assert back.to_dict() == trace.to_dict()
            assert [item.name for item in back.search_assessments(type="expectation")] == ["facts"]


def test_a_dict_without_the_encoded_spans_is_still_read():
    [trace] = read_traces(case("mlflow-agent").folder)
    document = trace.to_dict()
    del document["otlp"]
    assert observed(Trace.from_dict(document)) == observed(trace)
    with pytest.raises(ConfigError, match="to_dict"):
        Trace.from_dict({"spans": []})


def test_only_records_with_messages_are_genai_logs():
    assert is_genai_log(field(12, b"gen_ai.choice"))
    assert is_genai_log(attribute(6, "event.name", "gen_ai.user.message"))
    assert not is_genai_log(field(12, keys.EVENT.encode()))
    assert not is_genai_log(field(5, field(1, b"setting gen_ai.choice")))
    assert not is_genai_log(b"\xffgen_ai.")


def test_a_user_can_add_a_dialect():
    node = plain(Node({"acme.step": "model", "acme.in": "Why?", "acme.out": "Because.", "acme.chat": "c1"}))
    assert not node.trace().is_genai
    before = dialects.registered()
    try:

        @register_dialect
        class Acme(Dialect):
            markers = ("acme.step",)
            type_key = "acme.step"
            types = {"model": "LLM"}
            input_keys, output_keys, session_keys = ("acme.in",), ("acme.out",), ("acme.chat",)

        trace = node.trace()
        assert (trace.question, trace.answer, trace.session_id) == ("Why?", "Because.", "c1")
    finally:
        dialects._use(before)
    with pytest.raises(ConfigError, match="every span"):
        register_dialect(Dialect)


def test_an_installed_package_can_add_a_dialect(tmp_path):
    (tmp_path / "acme.py").write_text("from tracegrade import Dialect\nclass Acme(Dialect):\n    markers = ('acme',)\n")
    (tmp_path / "acme-1.dist-info").mkdir()
    (tmp_path / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (tmp_path / "acme-1.dist-info/entry_points.txt").write_text("[tracegrade.dialects]\na = acme:Acme\nb = acme:Absent")
    (tmp_path / "a.pb").write_bytes(join(Node({"acme": 1}).groups()))
    code = "import tracegrade; print(tracegrade.read_traces('a.pb')[0].root.dialect.name)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "Acme\n"
    assert "acme:Absent could not be loaded" in done.stderr


def test_what_mlflows_own_to_json_wrote_is_read():
    trace = Trace.from_json(Path(__file__).with_name("mlflow_trace.json").read_bytes())
    assert (trace.question, trace.answer, trace.session_id) == ("When is it open?", "At nine.", "s1")
    assert [document.page_content for document in trace.documents] == ["Open at nine."]
    assert {item.name: item.value for item in trace.info.assessments} == {"facts": ["nine"], "ok": True}
