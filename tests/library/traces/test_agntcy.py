"""The spans of AGNTCY's decorators."""

import json

from tests.library.traces.building import Node, llm

Q, A = "When does the pool open?", "It opens at seven."
OBJECT = {"__class__": "Desk", "__module__": "app", "attributes": {"sign": "Ask us anything here."}}


def observed(kind, inputs, outputs, *children):
    content = {"ioa_observe.entity.input": json.dumps(inputs), "ioa_observe.entity.output": json.dumps(outputs)}
    return Node({"ioa_observe.span.kind": kind, "ioa_observe.entity.name": "hours"} | content, *children)


def test_an_agent_and_its_tool_are_read():
    tool = observed("tool", {"args": [], "kwargs": {"place": "pool"}}, "7 to 21")
    trace = observed("agent", {"args": [], "kwargs": {"question": Q}}, {"answer": A}, tool).trace()
    assert (trace.question, trace.answer) == (Q, A)
    assert [(call.name, call.arguments) for call in trace.tool_calls] == [("hours", {"place": "pool"})]


def test_an_objects_fields_are_neither_question_nor_answer():
    arguments = {"args": [OBJECT], "kwargs": {}}
    alone, asking = (observed("agent", arguments, OBJECT, *below).trace() for below in ([], [llm(Q, A)]))
    assert (alone.question, alone.answer) == (None, None)
    assert (asking.question, asking.answer) == (Q, A)


def test_building_the_graph_is_no_request():
    assert not observed("graph", {"args": [], "kwargs": {}}, "CompiledStateGraph").trace().is_genai


def test_returned_text_is_read_without_its_json_quotes():
    said = 'The "café" opens at seven.\nThe pool too.'
    assert observed("agent", {"args": [Q], "kwargs": {}}, said).trace().answer == said


def test_returned_text_that_was_cut_is_no_answer():
    trace = Node({"ioa_observe.span.kind": "agent", "ioa_observe.entity.output": json.dumps(A)[:-6]}).trace()
    assert (trace.answer, trace.why_missing("outputs").code) == (None, "content_truncated")


def test_text_under_unknown_keys_is_unreadable_and_not_absent():
    arguments = {"args": [Q], "kwargs": {}}
    worded, bare = (observed("agent", arguments, {"by_desk": {"pool": text}}).trace() for text in (A, "desk-1"))
    assert (worded.answer, worded.why_missing("outputs").code) == (None, "content_unreadable")
    assert (bare.answer, bare.why_missing("outputs").code) == (None, "no_answer")
