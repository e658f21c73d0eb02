"""Monocle's spans, whose content is in events."""

import json

from tests.library.traces.building import Node
from tracegrade.traces.content import strip_span

Q, A = "When does the pool open?", "It opens at seven."


def monocle(kind, inputs=None, response=None, *children, tokens=None, more=None, name="step"):
    events = [(0, "data.input", {"input": inputs})] if inputs else []
    events += [(0, "data.output", {"response": response})] if response else []
    events += [(0, "metadata", {"prompt_tokens": tokens, "completion_tokens": 1})] if tokens else []
    attributes = {"monocle_apptrace.version": "0.7.0", "span.type": kind} | (more or {})
    return Node(attributes, *children, events=events, name=name)


def model(reply, *later, tokens=None):
    prompt = [json.dumps(message) for message in ({"system": "Be brief."}, {"human": Q}, *later)]
    return monocle("inference", prompt, json.dumps({"ai": reply}), tokens=tokens)


def agent_run():
    request = {"type": "tool_call", "name": "hours", "args": {"place": "pool", "day": "Monday"}}
    entities = {"entity.0.type": "tool.langgraph", "entity.0.name": "hours", "entity.1.name": "desk"}
    tool = monocle("agentic.tool.invocation", ["pool", "Monday"], "7 to 21", more=entities)
    steps = model(request, tokens=10), tool, model(A, {"ai": json.dumps([request])}, tokens=20)
    turn = monocle("agentic.turn", Q, A, *steps, more={"scope.agentic.session": "chat-1"})
    return monocle("workflow", None, None, turn).trace()


def test_an_agents_run_is_read():
    trace = agent_run()
    assert (trace.question, trace.answer, trace.session_id) == (Q, A, "chat-1")
    assert trace.info.token_usage["input_tokens"] == 30
    calls = [(call.name, call.arguments, call.result) for call in trace.tool_calls]
    assert calls == [("hours", {"place": "pool", "day": "Monday"}, "7 to 21")]


def test_the_one_recorded_request_pairs_with_its_own_run_among_parallel_ones():
    request = {"type": "tool_call", "name": "hours", "args": {"place": "pool"}}
    entities = {"entity.0.type": "tool.langgraph", "entity.0.name": "hours"}
    runs = [monocle("agentic.tool.invocation", [place], f"{place}: 7", more=entities) for place in ("gym", "pool")]
    trace = monocle("agentic.turn", Q, A, model(request), *runs, model(A)).trace()
    arguments = {call.result: call.arguments for call in trace.tool_calls}
    assert arguments == {"gym: 7": ["gym"], "pool: 7": {"place": "pool"}}


def test_a_hand_off_counts_although_it_has_no_span():
    hand_off = model({"type": "tool_call", "name": "handoff", "args": {"to_agent": "desk"}})
    tool = monocle("agentic.tool.invocation", ["pool"], "7", more={"entity.0.type": "tool.x", "entity.0.name": "hours"})
    trace = monocle("agentic.turn", Q, A, hand_off, tool, model(A)).trace()
    assert [call.name for call in trace.tool_calls] == ["handoff", "hours"]


def test_a_lone_model_call_is_read():
    trace = monocle("workflow", None, None, model(A)).trace()
    assert (trace.question, trace.answer) == (Q, A)


def test_a_crew_without_inputs_is_asked_all_its_tasks():
    crew = {"entity.1.type": "agent.crewai"}
    tasks = [monocle("agentic.invocation", [task], "Done.", more=crew) for task in ("Find the hours.", "Post them.")]
    assert monocle("agentic.request", None, A, *tasks, more=crew).trace().question == "Find the hours.\n\nPost them."


def test_the_start_of_the_documents_is_not_taken_for_them():
    search = monocle("retrieval", Q, "The pool is open all week. " * 3 + "It opens at seven a...")
    trace = monocle("workflow", None, None, search, model(A)).trace()
    assert (trace.documents, trace.why_missing("documents").code) == ([], "content_truncated")


def test_stripping_leaves_no_content():
    left = b"".join(strip_span(span, origin) for origin, spans in agent_run().groups() for span in spans)
    assert b"hours" in left
    assert not any(text in left for text in (b"pool", b"seven", b"7 to 21"))


def knowledge_base():
    name, asked = "botocore.client.BedrockAgentRuntime", [json.dumps(Q)]
    found = json.dumps({"retrieved_references": [{"content": "Pool: 7 to 21."}]})
    return monocle("retrieval", asked, found, monocle("inference", asked, json.dumps(A), name=name), name=name)


def test_a_knowledge_base_that_also_answers_gives_both_documents_and_answer():
    trace = monocle("workflow", None, None, knowledge_base()).trace()
    assert (trace.question, trace.answer) == (Q, A)
    assert [document.page_content for document in trace.documents] == ["Pool: 7 to 21."]


def test_a_model_call_in_a_tools_knowledge_base_or_in_another_retriever_does_not_answer():
    for step in (monocle("agentic.tool.invocation", Q, A, knowledge_base()), monocle("retrieval", Q, "7", model(A))):
        assert monocle("workflow", None, None, step).trace().answer is None
