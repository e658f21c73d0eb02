"""Spans whose content AWS's distribution has moved to log records."""

import json

import pytest

from tests.library.traces.building import TRACE_ID, Node
from tracegrade.otlp.wire import any_value, attribute, field
from tracegrade.traces import Trace, is_genai_log
from tracegrade.traces.content import strip_log
from tracegrade.traces.formats.encoding import encode_origin

Q, A = "When does the pool open?", "It opens at seven."
STRANDS = "strands.telemetry.tracer"


def moved(node, inputs, outputs):
    """The record of a span. `inputs` and `outputs` are lists of (role, content)."""
    body = {
        direction: {"messages": [{"role": role, "content": content} for role, content in messages]}
        for direction, messages in (("input", inputs), ("output", outputs))
    }
    ids = field(9, TRACE_ID) + field(10, node.id)
    return field(5, any_value(body)) + attribute(6, "event.name", node.scope) + ids


def read(root, *records):
    return Trace.from_groups(root.groups(), [(encode_origin({}, root.scope), list(records))])


def strands(operation, *children, more=None):
    attributes = {"gen_ai.event.start_time": "now", "gen_ai.operation.name": operation} | (more or {})
    return Node(attributes, *children, scope=STRANDS)


def blocks(text):
    return json.dumps([{"text": text}])


def test_a_strands_agent_and_its_tool_are_read():
    tool = strands("execute_tool", more={"gen_ai.tool.name": "hours"})
    agent = strands("invoke_agent", tool, strands("chat"))
    trace = read(
        agent,
        moved(agent, [("system", "Be brief."), ("user", {"content": blocks(Q)})], [("assistant", {"message": A})]),
        moved(tool, [("tool", {"content": '{"place": "pool"}'})], [("assistant", {"message": blocks("7 to 21")})]),
    )
    assert (trace.question, trace.answer) == (Q, A)
    assert [(call.name, call.arguments, call.result) for call in trace.tool_calls] == [
        ("hours", {"place": "pool"}, "7 to 21")
    ]


@pytest.mark.parametrize("answer", [A, None])
def test_an_earlier_turn_among_the_outputs_is_not_the_answer(answer):
    chat = strands("chat")
    said = [("assistant", {"content": blocks("Hello there.")})]
    said += [("assistant", {"message": blocks(answer)})] if answer else []
    trace = read(chat, moved(chat, [("user", {"content": blocks(Q)})], said))
    assert (trace.question, trace.answer) == (Q, answer)


@pytest.mark.parametrize(
    ("library", "attributes", "inputs", "outputs"),
    [
        (
            "opentelemetry",
            {"traceloop.span.kind": "workflow"},
            {"inputs": {"question": Q}, "tags": []},
            {"outputs": {"answer": A}, "kwargs": {}},
        ),
        ("openinference", {"openinference.span.kind": "CHAIN"}, {"question": Q}, {"answer": A}),
    ],
)
def test_a_langchain_chain_is_read(library, attributes, inputs, outputs):
    chain = Node(attributes, scope=f"{library}.instrumentation.langchain")
    trace = read(chain, moved(chain, [("user", json.dumps(inputs))], [("assistant", json.dumps(outputs))]))
    assert (trace.question, trace.answer) == (Q, A)


def test_the_record_stays_with_its_trace_and_is_stripped():
    record = moved(strands("chat"), [("user", {"content": blocks(Q)})], [])
    assert is_genai_log(record)
    assert b"pool" not in strip_log(record)


def test_spans_without_their_records_name_the_logs_as_the_remedy():
    skip = strands("chat", more={"aws.local.service": "desk"}).trace().why_missing("outputs")
    assert skip.code == "content_not_captured"
    assert "export the app's logs" in str(skip)
