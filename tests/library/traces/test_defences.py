"""What a library writes in place of words is never the question or the answer, but words that look like it are."""

import json

import pytest

from tests.library.traces.building import Node, llm, plain, step
from tracegrade.traces import Trace
from tracegrade.traces.reading.state import this_turn

Q, A = "When does the shop open?", "The shop opens at nine."
PIECES = ["The shop", " opens at", " nine."]

REPRS = [
    "<starlette.responses.StreamingResponse object at 0x7f3a2c>",
    "<async_generator object reply at 0x7f3a>",
    "<async_generator>",
    "<Response [200 OK]>",
    "<class 'app.Reply'>",
    "[<app.Turn object at 0x7f3a>, <app.Turn object at 0x7f3b>]",
    f"ChatMessage(_role=<ChatRole.ASSISTANT: 'assistant'>, _content=[TextContent(text={A!r})])",
    f"AgentRunResult(output={A!r})",
    f"app.models.Reply(score=0.5, text={A!r})",
    'Reply(text="It\'s at nine :)")',
    f"[HumanMessage(content={Q!r}), AIMessage(content={A!r})]",
    f"{{'messages': [AIMessage(content={A!r}, additional_kwargs={{}})]}}",
    f"content={A!r} additional_kwargs={{}} response_metadata={{}}",
    "id=UUID('00000000-0000-4000-8000-000000000001') goal='Help visitors' cache=True",
    f"ChatCompletion(id='c1', choices=[Choice(message=ChatCompletionMessage(content='{A[:9]}",
    f"namespace(text={A!r})",
    "RunResult:\n- Last agent: Agent(name='clerk')",
    f"AssistantMessage [messageType=ASSISTANT, textContent={A}]",
    f"ChatResponse{{result={A}}}",
    "reactor.core.publisher.FluxMap@1b2c3d4e",
    "System.Collections.Generic.List`1[Shop.Message]",
    "[object Object]",
    "<Task pending name='Task-1' coro=<reply() running at app.py:3>>",
    "<<non-serializable: StreamingResponse>>",
    f"Prediction(\n    reasoning='Hm.',\n    answer={A!r}\n)",
    repr(b'data: {"token": "The"}\n\n'),
]
STATES = [
    {"question": Q, "documents": ["Hours are nine to five."], "route": "search"},
    {"input": Q, "intermediate_steps": [["hours", "nine"]]},
    {"__interrupt__": [{"value": "Approve the refund?"}]},
    {"graph": None, "update": {"step": 3}, "goto": "billing"},
    {"clerk": {"log": [{"type": "human", "content": Q}]}, "count": 2},
    {"db": "<app.Pool object at 0x7f3a>", "attempt": 2},
    {"stream": "data: one\n\ndata: two\n\n", "status_code": 200},
    {"status_code": 200, "media_type": "text/event-stream", "raw_headers": []},
    {"query": Q, "search_results": [{"content": "Hours are nine to five."}], "needs_search": False},
]
# Each would be wrong to grade, and its text cannot be put together for sure.
OPAQUE_STREAMS = [
    "data: The shop\n\ndata: opens\n\n",
    "data: [DONE]",
    'data: {"status": "searching", "text": "Looking it up"}\n\n',
    [{"rewrite": {"query": "shop hours"}}, {"retrieve": {"documents": ["Hours are nine to five."]}}],
    "event: ping\ndata: {}\n\n",
    [{"type": "response.created"}, {"type": "response.output_text.delta", "delta": "The"}, {"type": "response.failed"}],
    [{"type": "text-delta", "delta": "Let me look."}, {"type": "tool-input-start"}],
]


def frames(events, end=""):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + end


def openai_chunks():
    return [{"choices": [{"index": 0, "delta": {"content": piece}}]} for piece in PIECES] + [
        {"choices": [], "usage": {}}
    ]


def message(role, text):
    return {"role": role, "content": text}


STREAMS = [
    frames([{"token": piece} for piece in PIECES], "data: [DONE]\n\n"),
    frames(openai_chunks()).replace("\n", "\r\n"),
    [frames([{"content": piece}]) for piece in PIECES],
    {"output": frames(openai_chunks())},
    'event: status\ndata: {"text": "Searching"}\n\n' + frames([{"type": "token", "text": p} for p in PIECES]),
    frames([{"type": "status", "message": "Searching the notes"}, {"type": "final", "answer": A}]),
    "\n".join(json.dumps({"model": "m", "message": message("assistant", p), "done": False}) for p in PIECES),
    "".join(json.dumps({"delta": piece}) for piece in PIECES),
    'f:{"messageId":"m"}\n' + "".join(f"0:{json.dumps(piece)}\n" for piece in PIECES) + 'd:{"finishReason":"stop"}\n',
    frames([{"token": piece} for piece in PIECES]).replace("\n", "\\n"),
    frames([{"token": piece} for piece in PIECES]).replace("\n", ""),
    frames([{"token": A}, {"type": "end", "content": "Stream finished."}]),
    frames([{"answer": A}]).strip(),
    [{"type": "start"}, {"type": "thinking", "content": "Hm."}, {"type": "text", "text": A}, {"type": "end"}],
    [{"retrieve": {"documents": ["Hours are nine to five."]}}, {"generate": {"answer": A}}],
    [{"input": Q}, {"context": ["Hours are nine to five."]}, *({"answer": piece} for piece in PIECES)],
    [
        event
        for p in PIECES
        for event in ({"event": {"contentBlockDelta": {"delta": {"text": p}}}}, {"delta": {"text": p}})
    ],
    openai_chunks(),
    [{"type": "response.reasoning_text.delta", "delta": "Hm."}]
    + [{"type": "response.output_text.delta", "delta": piece} for piece in PIECES],
    [{"type": "response.output_item.done", "item": {"type": "message", **message("assistant", A)}}],
    [{"type": "message_start", "message": message("assistant", [])}]
    + [{"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "Hm."}}]
    + [{"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": p}} for p in PIECES]
    + [{"type": "message_stop"}],
    [{"candidates": [{"content": {"role": "model", "parts": [{"text": piece}]}}]} for piece in PIECES],
    [{"contentBlockDelta": {"delta": {"text": piece}}} for piece in PIECES],
    [{"type": "AIMessageChunk", "content": piece} for piece in [*PIECES, ""]],
    [[{"type": "AIMessageChunk", "content": piece}, {"langgraph_node": "clerk"}] for piece in PIECES],
    [{"event": "on_chat_model_stream", "data": {"chunk": {"content": piece}}} for piece in PIECES],
    [{"search": {"messages": [{"type": "tool", "content": "9"}]}}, {"clerk": {"messages": [message("ai", A)]}}],
    [{"type": "RUN_STARTED"}] + [{"type": "TEXT_MESSAGE_CONTENT", "delta": piece} for piece in PIECES],
    [{"type": "text-delta", "delta": "Let me look."}, {"type": "tool-result"}, {"type": "text-delta", "delta": A}],
    [{"delta": "".join(PIECES[:count])} for count in (1, 2, 3)],
    [{"author": "clerk", "invocation_id": "1", "content": {"role": "model", "parts": [{"text": A}]}}],
]


@pytest.mark.parametrize("outputs", [*REPRS, *({"answer": text} for text in REPRS[:8]), *STATES, *OPAQUE_STREAMS])
def test_machinery_gives_way_to_the_models_text_or_to_a_true_skip(outputs):
    assert step("CHAIN", Q, outputs, llm(Q, A)).trace().answer == A
    for trace in (step("CHAIN", Q, outputs).trace(), Trace.from_values(Q, outputs)):
        assert (trace.answer, trace.why_missing("outputs").code) == (None, "content_unreadable")


@pytest.mark.parametrize("inputs", [*REPRS, *({"input": text} for text in REPRS[:8]), STATES[3], STATES[5]])
def test_machinery_is_not_the_question(inputs):
    assert step("CHAIN", inputs, A, llm(Q, A)).trace().question == Q
    alone = step("CHAIN", inputs, A).trace()
    assert (alone.question, alone.why_missing("inputs").code) == (None, "content_unreadable")


@pytest.mark.parametrize("outputs", STREAMS)
def test_a_stream_is_put_together(outputs):
    assert step("CHAIN", Q, outputs).trace().answer == A
    assert step("CHAIN", Q, outputs, llm(Q, A)).trace().answer == A
    assert Trace.from_values(Q, outputs).answer == A
    if not isinstance(outputs, dict):
        assert step("LLM", Q, outputs).trace().answer == A


def test_what_the_app_streamed_wins_over_what_the_model_said():
    assert (
        step("CHAIN", Q, frames([{"token": "I cannot"}, {"token": " say."}]), llm(Q, A)).trace().answer
        == "I cannot say."
    )
    both = frames([{"token": "shop hours"}, {"token": A}])
    assert step("CHAIN", Q, both, llm(Q, "shop hours"), llm(Q, A)).trace().answer == A


LOOKALIKES = [
    "Foo(bar=1)",
    "Point(x=1, y=2)",
    'ChatOpenAI(model="small", temperature=0)',
    'ChatMessage(role="user", content="Hello")',
    "ChatMessage(role='user') raises a TypeError. Why?",
    "<generator object f at 0x7f3a> is printed because nothing iterates over it.",
    "<Button variant='flat'>Buy</Button>",
    "<p>The object is lost.</p>",
    "x=1 y=2",
    "name='Ann' is the right way to write it.",
    "data: 42",
    "data: the plural of datum\nevent: a thing that happens",
    "id: 7\nname: Ann",
    "[1] says that it opens at nine.",
    "['tea', 'milk']",
    "{'tea': 2}",
    '{"tea": 2}\n{"milk": 1}',
    '[{"type": "concert", "text": "Jazz at nine"}, {"type": "stream", "text": "Online at ten"}]',
    "java.util.ArrayList",
    "kim@example.com",
]


@pytest.mark.parametrize("text", LOOKALIKES)
def test_words_that_look_like_machinery_are_read(text):
    for trace in (step("CHAIN", text, text), step("LLM", text, text), llm(text, text), plain(llm(text, text))):
        assert (trace.trace().question, trace.trace().answer) == (text, text)
    assert Trace.from_values(Q, text).answer == text


@pytest.mark.parametrize(
    "text", [f"AIMessage(content={A!r})", frames([{"token": "Hi"}], "data: [DONE]\n\n"), json.dumps(STATES[0])]
)
def test_whatever_was_really_said_to_or_by_the_model_is_read(text):
    for outputs in (text, {"answer": text}, None):
        trace = step("CHAIN", text, outputs, llm(text, text)).trace()
        assert (trace.question, trace.answer) == (text, text)


@pytest.mark.parametrize(
    "outputs",
    [
        [{"token": "Paris", "label": "place"}, {"token": "Ann", "label": "person"}],
        [{"event": "Jazz night", "day": 4}, {"event": "Quiz", "day": 5}],
        [{"text": "Buy tea"}, {"text": "Buy milk"}],
        {"steps": ["Boil water", "Add tea"], "minutes": 4},
        {"name": "Ann", "backstory": "She grew up at sea.", "role": "captain"},
        {"question": Q, "label": "hours"},
        {"query": "SELECT opens FROM shops", "results": [[9]]},
    ],
)
def test_structured_answers_are_read_whole(outputs):
    assert json.loads(step("CHAIN", Q, outputs).trace().answer) == outputs


def test_a_repr_in_a_messages_text_is_not_what_the_model_said():
    trace = llm(Q, REPRS[6]).trace()
    assert (trace.answer, trace.why_missing("outputs").code) == (None, "content_unreadable")


def test_a_state_written_as_a_python_dict_is_read():
    state = {"messages": [message("user", Q), message("assistant", A)], "done": True}
    trace = step("CHAIN", str({"messages": state["messages"][:1]}), str(state)).trace()
    assert (trace.question, trace.answer) == (Q, A)


def test_of_a_state_the_field_that_was_made_from_the_models_text_is_the_answer():
    assert step("CHAIN", Q, {"question": Q, "letter": f"{A} Kim", "tries": 1}, llm(Q, A)).trace().answer == f"{A} Kim"


def test_reasoning_is_left_out_where_the_template_opened_it():
    assert llm(Q, f"Let me think.\n</think>\n\n{A}").trace().answer == A
    assert llm(Q, text := "It ends with `</think>`.").trace().answer == text


def test_a_workers_reply_is_the_answer_even_as_a_users_message():
    state = {"messages": [message("user", Q), message("user", A)]}
    finish = llm(A, [("1", "route", {"next": "FINISH"})])
    assert step("CHAIN", Q, state, llm(Q, A), finish).trace().answer == A
    assert step("CHAIN", Q, state, finish).trace().answer is None


def test_a_flow_that_fills_an_index_answers_nothing():
    trace = step("CHAIN", "hours.html", None, step("CHAIN", "hours.html", A), step("CHAIN", {"chunks": [A]})).trace()
    assert (trace.answer, trace.why_missing("outputs").code) == (None, "no_answer")


def test_one_field_of_a_form_is_not_the_whole_request():
    prompt = "Write a vegan recipe with rice and beans."
    assert step("CHAIN", {"foods": "rice and beans", "diet": "vegan"}, A, llm(prompt, A)).trace().question == prompt


def test_an_unfilled_field_of_a_state_is_not_the_answer():
    assert step("CHAIN", Q, {"response": "", "messages": [message("user", Q), message("ai", A)]}).trace().answer == A


@pytest.mark.parametrize(
    "inputs", [{"agent": {"prompt": "You are a clerk."}}, {"persona": "You are a clerk."}, {"customer": "Ann Smith"}]
)
def test_a_persona_or_a_name_is_not_the_question(inputs):
    prompt = [message("system", "You are a clerk. Be brief."), message("user", Q)]
    assert step("CHAIN", inputs, A, llm(prompt, A)).trace().question == Q


@pytest.mark.parametrize(
    "lacking",
    [
        Node({"gen_ai.operation.name": "chat", "acme.reply_text": A}),
        Node({"gen_ai.operation.name": "chat"}, events=[(0, "acme.completion", {"body": A})]),
        Node({"app.answer": A}, Node({"gen_ai.operation.name": "chat"})),
    ],
)
def test_content_under_an_unknown_key_is_not_called_uncaptured(lacking):
    skip = lacking.trace().why_missing("outputs")
    assert (skip.code, "acme." in skip.reason or "app.answer" in skip.reason) == ("content_unreadable", True)


def test_other_reasons_for_a_skip_are_true_too():
    assert plain(step("TOOL", Q, "nine", llm(Q, A))).trace().why_missing("outputs").code == "no_answer"
    assert "recorded its input but no output" in llm(Q, None).trace().why_missing("outputs").reason
    answered = llm([message("user", Q), message("assistant", A)], "Anything else?").trace()
    assert "only of earlier turns" in answered.why_missing("inputs").reason
    odd = plain(step("RETRIEVER", Q, [{"absatz": "Hours are nine to five."}])).trace()
    assert odd.why_missing("documents").code == "content_unreadable"


def test_this_turn_leaves_out_the_earlier_ones():
    earlier = [message("user", "Is there a shop?"), message("assistant", "There is one.")]
    system, asked, answered = message("system", "Be brief."), message("user", Q), message("assistant", A)
    assert this_turn([system, *earlier, asked]) == [system, asked]
    state = {"messages": [*earlier, asked, answered], "tier": "pro"}
    assert this_turn(state, replies_only=True) == {"messages": [answered], "tier": "pro"}
    assert this_turn({"question": Q, "chat_history": earlier}) == this_turn({"question": Q, "messages": earlier})
    for value in (Q, {"question": Q}, {"messages": [system, asked]}, [1, 2], {"history": "The town is old."}):
        assert this_turn(value) == value
