"""What agent frameworks do that the captures do not show: other languages' SDKs, limits and rarer turns."""

import json

import pytest

from tests.library.traces.building import Node, plain
from tests.support.corpus import case
from tracegrade.traces import read_traces
from tracegrade.traces.content import strip_span

ASKED, SAID = "When does the pool open?", "It opens at seven."


def captured(name, question):
    return next(trace for trace in read_traces(case(name).folder) if trace.question == question)


def spring_chat(prompt, completion, tokens=(0, 0), finish="STOP"):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.prompt": prompt,
        "gen_ai.completion": completion,
        "gen_ai.response.finish_reasons": f'["{finish}"]',
        "gen_ai.usage.input_tokens": str(tokens[0]),
        "gen_ai.usage.output_tokens": str(tokens[1]),
    }
    return Node(attributes, scope="org.springframework.boot")


@pytest.mark.parametrize("text", ['Is it "pool", "gym" or "spa"?', 'A 5" screen?', "C:\\temp\\new", "One.\nTwo."])
def test_spring_texts_are_whole_although_nothing_in_them_is_escaped(text):
    trace = spring_chat(f'["Be brief.", "{text}"]', f'["{text}"]').trace()
    assert (trace.question, trace.answer) == (text, text)


@pytest.mark.parametrize(
    ("counts", "total"),
    [([(30, 8), (80, 14), (150, 20)], (150, 20)), ([(30, 8), (50, 9)], (80, 17))],
    ids=["running totals", "each call's own"],
)
def test_spring_tokens_count_once(counts, total):
    calls = [spring_chat(f'["{ASKED}"]', "[]", tokens, "TOOL_CALLS") for tokens in counts[:-1]]
    usage = plain(*calls, spring_chat(f'["{ASKED}", ""]', f'["{SAID}"]', counts[-1])).trace().info.token_usage
    assert (usage["input_tokens"], usage["output_tokens"]) == total


def test_a_spring_tool_that_lost_its_parent_is_no_exchange():
    attributes = {"spring.ai.kind": "tool_call", "spring.ai.tool.call.result": f'"{SAID}"'}
    trace = Node(attributes | {"spring.ai.tool.call.arguments": json.dumps({"query": ASKED})}).trace()
    assert (trace.question, trace.answer) == (None, None)


def test_springs_retriever_says_how_to_record_its_documents():
    skip = captured("spring-ai-scenarios", "May I bring my dog along?").why_missing("documents")
    assert "db.vector.query.response.documents" in skip.reason


def test_semantic_kernel_for_dotnet_is_read_from_span_events():
    def event(name, body):
        return 0, name, {"gen_ai.event.content": json.dumps(body)}

    events = [
        event("gen_ai.user.message", {"role": "user", "content": ASKED, "tool_calls": []}),
        event("gen_ai.choice", {"index": 0, "message": {"role": "Assistant", "content": SAID}, "tool_calls": []}),
    ]
    attributes = {"gen_ai.operation.name": "chat.completions", "gen_ai.request.model": "small"}
    attributes |= {"gen_ai.response.prompt_tokens": 40, "gen_ai.response.completion_tokens": 9}
    chat = Node(attributes, scope="Microsoft.SemanticKernel.Diagnostics", events=events)
    function = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "ask"}
    trace = plain(Node(function, chat, scope="Microsoft.SemanticKernel")).trace()
    assert (trace.question, trace.answer, trace.tool_calls) == (ASKED, SAID, [])
    assert trace.info.token_usage["total_tokens"] == 49


def test_any_agents_final_answer_tool_is_the_answer_and_no_tool_call():
    arguments = json.dumps({"answer": SAID})
    call = {
        "gen_ai.operation.name": "call_llm",
        "gen_ai.input.messages": json.dumps([{"role": "user", "content": ASKED}]),
        "gen_ai.output": json.dumps([{"tool.name": "final_answer", "tool.args": arguments}]),
    }
    tool = {"gen_ai.tool.name": "final_answer", "gen_ai.tool.args": arguments, "gen_ai.output": SAID}
    trace = plain(Node(call), Node(tool)).trace()
    assert (trace.question, trace.answer, trace.tool_calls) == (ASKED, SAID, [])


def test_text_that_mastra_cut_is_skipped_with_mastras_own_remedy():
    run = {
        "mastra.span.type": "agent_run",
        "mastra.agent_run.input": json.dumps([{"role": "user", "content": "Hello there."}, "[…3 more items]"]),
        "mastra.agent_run.output": json.dumps({"text": "It opens…[truncated]"}),
    }
    trace = Node(run).trace()
    assert (trace.question, trace.answer) == (None, None)
    assert all("serializationOptions" in trace.why_missing(what).reason for what in ("inputs", "outputs"))


def test_mastras_metadata_is_the_apps_and_a_bare_thread_id_counts_only_on_its_spans():
    run = {"mastra.span.type": "agent_run", "mastra.metadata.tier": "gold", "mastra.metadata.body": SAID}
    trace = Node({"threadId": 17}, Node(run)).trace()
    assert (trace.info.trace_metadata, trace.session_id) == ({"tier": "gold"}, None)


def livekit(name, attributes, *children):
    return Node(attributes, *children, name=name, scope="livekit-agents")


def livekit_turn(speech, said, **more):
    node = livekit("llm_node", {"lk.response.text": said})
    return livekit("agent_turn", {"lk.speech_id": speech} | {f"lk.{key}": text for key, text in more.items()}, node)


def test_what_a_livekit_agent_says_unasked_after_its_reply_is_not_the_answer():
    reply = livekit_turn("1", SAID, user_input=ASKED)
    nudge = livekit_turn("2", "Are you still there?", instructions="Ask whether the caller is there.")
    trace = livekit("agent_session", {"lk.agent_label": "desk"}, reply, nudge).trace()
    assert (trace.question, trace.answer) == (ASKED, SAID)


def test_a_realtime_livekit_turn_has_the_transcript_before_it_as_its_question():
    def exchange(speech, heard, said):
        turn = {"lk.speech_id": speech, "gen_ai.request.model": "voice", "lk.pii.response.text": said}
        return livekit("user_turn", {"lk.pii.user_transcript": heard}), livekit("agent_turn", turn)

    turns = (*exchange("1", "Hello there.", "Good evening."), *exchange("2", ASKED, SAID))
    trace = livekit("agent_session", {"lk.agent_label": "desk"}, *turns).trace()
    assert (trace.question, trace.answer) == (ASKED, SAID)


def test_a_livekit_call_has_its_earlier_turns_as_history():
    trace = captured("livekit-old-scenarios", "And on Sundays, is it any later?")
    assert [message.role for message in trace.history] == ["system", "user", "assistant"]


@pytest.mark.parametrize(
    "name", ["claude-agent-scenarios", "claude-agent-openinference-scenarios", "any-agent-scenarios"]
)
def test_a_tool_that_failed_has_its_exception(name):
    [call] = captured(name, "When does the observatory open?").tool_calls
    assert call.exception


def claude(kind, attributes, *children):
    return Node({"span.type": kind} | attributes, *children, scope="com.anthropic.claude_code.tracing")


@pytest.mark.parametrize("decision", ["accept", "reject"])
def test_a_tool_that_claude_was_denied_has_an_exception(decision):
    tool = claude("tool", {"tool_name": "Read"}, claude("tool.blocked_on_user", {"decision": decision}))
    [call] = claude("interaction", {"user_prompt": ASKED}, tool).trace().tool_calls
    assert ("denied" in (call.exception or "")) == (decision == "reject")


def test_claudes_chores_do_not_answer():
    reply = claude("llm_request", {"query_source": "sdk", "response.model_output": SAID})
    chore = claude("llm_request", {"query_source": "prompt_suggestion", "response.model_output": "And the gym?"})
    assert claude("interaction", {"user_prompt": ASKED}, reply, chore).trace().answer == SAID


@pytest.mark.parametrize("operation", ["chat", "invoke_agent"])
def test_a_span_around_a_whole_tool_loop_gives_its_calls_with_their_results(operation):
    def message(role, **part):
        return {"role": role, "parts": [part]}

    loop = [
        message("assistant", type="tool_call", id="1", name="hours", arguments={"place": "pool"}),
        message("tool", type="tool_call_response", id="1", response="07:00-21:00"),
        message("assistant", type="text", content=SAID),
    ]
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.input.messages": json.dumps([message("user", type="text", content=ASKED)]),
        "gen_ai.output.messages": json.dumps(loop),
    }
    trace = Node(attributes, scope="Experimental.Microsoft.Agents.AI").trace()
    calls = [(call.name, call.arguments, call.result) for call in trace.tool_calls]
    assert (trace.question, trace.answer, calls) == (ASKED, SAID, [("hours", {"place": "pool"}, "07:00-21:00")])


def test_pydantic_ais_first_format_is_read_and_stripped():
    asked = {"event.name": "gen_ai.user.message", "role": "user", "content": ASKED}
    choice = {"event.name": "gen_ai.choice", "index": 0, "message": {"role": "assistant", "content": SAID}}
    chat = Node({"gen_ai.operation.name": "chat", "events": json.dumps([asked, choice])}, scope="pydantic-ai")
    trace = Node({"all_messages_events": json.dumps([asked])}, chat, scope="pydantic-ai").trace()
    assert (trace.question, trace.answer) == (ASKED, SAID)
    assert not any(b"open" in strip_span(span, origin) for origin, spans in trace.groups() for span in spans)


def test_the_state_around_an_old_genkit_flow_is_not_its_answer():
    flow = {"genkit:type": "flow", "genkit:input": json.dumps(ASKED), "genkit:output": json.dumps(SAID)}
    wrapper = {"genkit:type": "action", "genkit:metadata:flow:wrapperAction": "true"}
    wrapper["genkit:output"] = json.dumps({"flowId": "7", "name": "ask", "input": ASKED})
    trace = Node(wrapper, Node(flow)).trace()
    assert (trace.question, trace.answer) == (ASKED, SAID)


def test_a_genkit_prompt_that_failed_before_the_model_keeps_its_question():
    rendered = json.dumps({"messages": [{"role": "user", "content": [{"text": ASKED}]}]})
    render = Node({"genkit:type": "promptTemplate", "genkit:output": rendered})
    trace = Node({"genkit:type": "action", "genkit:input": '{"city": ""}'}, render, status=2).trace()
    assert (trace.question, trace.why_missing("outputs").code) == (ASKED, "trace_failed")


def test_langchains_record_of_a_tool_run_is_not_taken_for_its_arguments():
    message = {"lc": 1, "kwargs": {"content": "07:00", "tool_call_id": "1"}}
    tool = {
        "traceloop.span.kind": "tool",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.call.arguments": json.dumps({"input_str": "{'day': 1}", "tags": [], "inputs": {"day": 1}}),
        "gen_ai.tool.call.result": json.dumps({"output": message, "kwargs": {}}),
    }
    [call] = Node(tool).trace().tool_calls
    assert (call.arguments, call.result) == ({"day": 1}, "07:00")


def test_openllmetrys_keys_are_read_on_a_span_without_a_kind():
    values = {"traceloop.entity.input": {"prompt": ASKED}, "traceloop.entity.output": {"response": SAID}}
    trace = Node({key: json.dumps(value) for key, value in values.items()}).trace()
    assert (trace.question, trace.answer) == (ASKED, SAID)


def test_a_tool_result_that_is_a_printed_list_of_dicts_is_kept():
    found = [{"place": "pool", "open": True}]
    [call] = Node({"gen_ai.tool.name": "search", "gen_ai.tool.call.result": str(found)}).trace().tool_calls
    assert call.result == found


def test_copilots_notification_is_not_the_question():
    texts = ASKED, "<system_notification>The agent has finished.</system_notification>"
    messages = json.dumps([{"role": "user", "content": text} for text in texts])
    run = Node({"gen_ai.operation.name": "invoke_agent", "gen_ai.input.messages": messages}, scope="github.copilot")
    assert run.trace().question == ASKED
