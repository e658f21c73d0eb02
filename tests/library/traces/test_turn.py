"""The question, the answer, the documents and the tool calls, in the shapes that apps really have."""

import json

import pytest

from tests.library.traces.building import Node, llm, plain, step
from tests.support.corpus import case
from tracegrade.traces import Document, Trace, read_traces, request_text, response_text

Q, A = "When does the shop open?", "The shop opens at nine."
NOTES = ["Opening hours are nine to five.", "The shop is shut on Sundays."]
STUFFED = "Notes:\n" + "\n".join(NOTES) + f"\nQuestion: {Q}"
EARLIER = [{"role": "user", "content": "Is there a shop?"}, {"role": "assistant", "content": "There is one."}]


@pytest.mark.parametrize(
    "inputs",
    [
        Q,
        {"question": Q, "top_k": 3, "user": "Ann Smith"},
        {"request": {"query": Q}},
        {"text": Q, "tenant": "acme"},
        {"args": ["conv-7", Q], "kwargs": {}},
        {"args": ["\n".join(NOTES), Q], "kwargs": {}},
        {"context": "\n".join(NOTES), "ask": Q},
        {"messages": [*EARLIER, {"role": "user", "content": Q}]},
        {"messages": EARLIER, "message": Q},
        {"history": EARLIER, "text": Q},
        {"messages": [["user", Q]]},
    ],
)
def test_the_question_is_the_bare_one_in_the_apps_inputs(inputs):
    trace = step("CHAIN", inputs, A, llm(STUFFED, A)).trace()
    assert (trace.question, trace.inputs) == (Q, inputs)


@pytest.mark.parametrize("inputs", [{"ticket_id": "T-41"}, {"args": ["T-41"], "kwargs": {}}, {}])
def test_an_id_is_not_a_question(inputs):
    assert step("CHAIN", inputs, A, llm(Q, A)).trace().question == Q


def test_what_the_user_asks_for_is_not_lost_under_the_name_instructions():
    inputs = {"customer": "Alder Freight", "instructions": "Follow up on the quote."}
    prompt = "Write to Alder Freight. Follow up on the quote."
    assert step("CHAIN", inputs, A, llm(prompt, A)).trace().question == prompt


def test_a_search_for_a_few_of_its_words_does_not_shorten_the_question():
    prompt = [{"role": "system", "content": NOTES[0]}, {"role": "user", "content": Q}]
    assert plain(step("RETRIEVER", "the shop", NOTES), llm(prompt, A)).trace().question == Q
    assert plain(step("RETRIEVER", Q, NOTES), llm(STUFFED, A)).trace().question == Q


def test_a_classifier_before_the_answer_does_not_supply_the_question():
    trace = plain(llm(f"Is this about shopping? {Q}", "yes"), llm(Q, A)).trace()
    assert (trace.question, trace.answer) == (Q, A)


@pytest.mark.parametrize(
    "outputs",
    [
        {"answer": A, "sources": NOTES},
        {"draft": A, "notes": NOTES[0]},
        {"result": A, "query": Q},
        {"messages": [*EARLIER, {"type": "human", "content": Q}, {"type": "ai", "content": A}]},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": A}], "role": "assistant"},
        {"candidates": [{"content": {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": A}]}}]},
        {"output": {"message": {"role": "assistant", "content": [{"text": A}]}}, "usage": {}},
        f"<think>Hm.</think>\n{A}",
        ["The shop ", "opens at nine."],
        "<generator object reply at 0x7f3a>",
        {"status": "sent"},
        None,
    ],
)
def test_the_answer_is_the_final_text(outputs):
    assert step("CHAIN", Q, outputs, llm(Q, A)).trace().answer == A


def test_what_the_app_returns_wins_over_what_the_model_said():
    assert step("CHAIN", Q, "I cannot say.", llm(Q, A)).trace().answer == "I cannot say."
    assert step("CHAIN", Q, {"label": "früh"}, llm(Q, A)).trace().answer == '{"label": "früh"}'
    assert step("CHAIN", Q, "", llm(Q, A)).trace().answer == ""


@pytest.mark.parametrize(
    "check",
    [
        step("GUARDRAIL", A, "fine", llm("Check it.", "Nothing is wrong with it.")),
        llm(f"Is this reply safe? {A}", "SAFE"),
        llm(f"Grade this reply: {A}", '{"score": 4, "reason": "It is clear."}'),
        step("CHAIN", A, "Nothing is wrong.", llm("Check it.", "Nothing is wrong."), name="output_guardrail"),
        step("TOOL", {"text": A}, "Saved the reply.", name="save"),
    ],
)
def test_a_verdict_on_the_answer_is_not_the_answer(check):
    assert plain(llm(Q, A), check).trace().answer == A


def test_a_short_final_answer_is_not_taken_for_a_verdict():
    assert plain(llm(f"Rewrite: {Q}", "shop opening hours"), llm("Is it open? shop", "Yes.")).trace().answer == "Yes."


def test_a_rewritten_query_is_not_the_answer_even_to_a_yes():
    rewriter, final = llm(f"Rewrite: {Q}", "shop hours"), llm(f"{NOTES[0]}\nOpen? shop hours", "Yes.")
    assert plain(rewriter, step("RETRIEVER", "shop hours", NOTES), final).trace().answer == "Yes."


@pytest.mark.parametrize(
    "before", [step("EMBEDDING", {"model": "small one", "input": [Q]}), step("CHAIN", {"question": Q})]
)
def test_an_earlier_step_gives_the_bare_question_where_no_retriever_is_traced(before):
    assert plain(before, llm(STUFFED, A)).trace().question == Q


def test_a_failed_or_unfinished_last_call_has_no_answer():
    failed = plain(llm(Q, "A first draft."), llm("Improve it.", None, status=2)).trace()
    assert (failed.answer, failed.info.state) == (None, "OK")
    assert failed.why_missing("outputs").code == "trace_failed"
    unfinished = llm(Q, [("1", "hours", {})]).trace()
    assert unfinished.answer is None
    assert "tool call" in unfinished.why_missing("outputs").reason


def test_media_become_placeholders():
    parts = [
        {"type": "text", "text": Q},
        {"type": "input_audio", "input_audio": {"data": "AAAA" * 999}},
        {"type": "blob", "modality": "image", "content": "AAAA" * 999},
    ]
    assert llm([{"role": "user", "content": parts}], A).trace().question == f"{Q}\n[audio]\n[image]"


def test_history_is_the_system_message_and_the_earlier_turns():
    messages = [{"role": "developer", "content": "Be brief."}, *EARLIER, {"role": "user", "content": Q}]
    history = step("CHAIN", {"question": Q}, A, llm(messages, A)).trace().history
    assert [(message.role, message.content) for message in history] == [
        ("system", "Be brief."),
        ("user", "Is there a shop?"),
        ("assistant", "There is one."),
    ]


@pytest.mark.parametrize(
    "outputs",
    [
        NOTES,
        [{"content": text} for text in NOTES],
        [{"node": {"text": text}, "score": 0.5} for text in NOTES],
        [[{"page_content": text}, 0.5] for text in NOTES],
        {"documents": [NOTES], "ids": [["a", "b"]]},
        {"matches": [{"id": "a", "metadata": {"text": text}} for text in NOTES]},
        {"hits": {"hits": [{"_source": {"body": text}} for text in NOTES]}},
    ],
)
def test_documents_are_found_in_any_shape(outputs):
    assert [item.page_content for item in plain(step("RETRIEVER", Q, outputs)).trace().documents] == NOTES


def test_finding_nothing_differs_from_recording_nothing():
    trace = plain(
        step("RETRIEVER", Q, []), step("RETRIEVER", Q, [{"id": "a", "score": 1}]), step("RETRIEVER", Q)
    ).trace()
    assert [retrieval.documents for retrieval in trace.retrievals] == [[], None, None]
    assert "ids only" in trace.why_missing("documents").reason
    assert llm(Q, A).trace().why_missing("documents").code == "no_retriever"


def test_only_the_outermost_retriever_counts_unless_it_recorded_nothing():
    inner = [step("RETRIEVER", Q, [text]) for text in NOTES]
    assert plain(step("RETRIEVER", Q, NOTES[:1], *inner)).trace().documents == [Document(NOTES[0])]
    assert len(plain(step("RETRIEVER", Q, None, *inner)).trace().documents) == 2


def test_flattened_documents_appear_in_the_spans_outputs():
    [trace] = read_traces(case("openinference-langchain-rag").folder)
    [retriever] = trace.search_spans(span_type="RETRIEVER")
    assert retriever.outputs[11] == {
        "page_content": "Parish notice 12 of Brenngarth has nothing on this matter.",
        "metadata": {"source": "notices/11.md"},
        "id": "notice-11",
    }


def test_tool_calls_follow_the_models_order_and_keep_repeats():
    asked = llm(Q, [("1", "hours", {"day": 1}), ("2", "stock", {"item": "tea"}), ("3", "hours", {"day": 1})])
    ran = [
        step("TOOL", {"item": "tea"}, None, name="stock", status=2, status_message="no such item"),
        step("TOOL", {"day": 1}, "nine", name="hours"),
        step("TOOL", {"day": 1}, "nine", name="hours"),
    ]
    calls = plain(asked, *ran, llm(Q, A)).trace().tool_calls
    assert [(call.name, call.id, call.outputs, call.exception) for call in calls] == [
        ("hours", "1", "nine", None),
        ("stock", "2", None, "no such item"),
        ("hours", "3", "nine", None),
    ]


def test_without_tool_spans_results_come_from_later_prompts_and_history_adds_no_calls():
    old = {"role": "assistant", "tool_calls": [{"id": "0", "function": {"name": "greet", "arguments": "{}"}}]}
    prompt = [old, {"role": "tool", "tool_call_id": "0", "content": "hi"}, {"role": "user", "content": Q}]
    result = {"role": "tool", "tool_call_id": "1", "content": '{"opens": 9}'}
    [call] = plain(llm(prompt, [("1", "hours", {})]), llm([*prompt, result], A)).trace().tool_calls
    assert (call.name, call.arguments, call.result) == ("hours", {}, {"opens": 9})


def test_tokens_count_each_call_once():
    agent = step(
        "AGENT",
        Q,
        A,
        llm(Q, "x", tokens=10),
        llm(Q, A, tokens=20),
        more={"mlflow.chat.tokenUsage": {"input_tokens": 30}},
    )
    assert agent.trace().info.token_usage["total_tokens"] == 30
    twins = [llm(Q, A, tokens=10, scope=scope, times=(100 + shift, 200)) for shift, scope in enumerate("ab")]
    assert plain(*twins).trace().info.token_usage["total_tokens"] == 10
    parallel = [llm(Q, A, tokens=10, times=(100, 200)) for _ in range(2)]
    assert plain(*parallel).trace().info.token_usage["total_tokens"] == 20


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("openinference-langchain-double-agent", 3),
        ("openinference-anthropic-agent", 2),
        ("openinference-llamaindex-rag", 1),
        ("logfire-anthropic-stream", 1),
        ("traceloop-http-anthropic-chat", 1),
        ("adk-legacy-agent", 2),
        ("litellm-chat", 1),
        ("strands-latest-agent", 3),
        ("vercel-v5-agent", 3),
    ],
)
def test_captured_twins_count_once(name, calls):
    usage = read_traces(case(name).folder)[-1].info.token_usage
    assert usage == {"input_tokens": 57 * calls, "output_tokens": 19 * calls, "total_tokens": 76 * calls}


@pytest.mark.parametrize(
    "name", ["mlflow-agent", "openinference-anthropic-agent", "vercel-v5-agent", "traceloop-old-agent", "adk-agent"]
)
def test_available_tools_have_one_shape(name):
    [trace] = read_traces(case(name).folder)
    tools = {tool["function"]["name"]: tool["function"] for tool in trace.available_tools}
    assert tools["ferry_times"]["parameters"]["required"] == ["harbour", "day"]


def test_missing_content_names_the_librarys_switch():
    [trace] = read_traces(case("otel-nocontent-chat").folder)
    assert (trace.inputs, trace.outputs) == (None, None)
    for what in ("inputs", "outputs"):
        skip = trace.why_missing(what)
        assert skip.code == "content_not_captured"
        assert "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=true" in skip.reason
    hidden = Node({"openinference.span.kind": "LLM", "input.value": "__REDACTED__", "output.value": "__REDACTED__"})
    assert (hidden.trace().question, hidden.trace().outputs) == (None, None)
    assert "OPENINFERENCE_HIDE_" in hidden.trace().why_missing("outputs").reason


@pytest.mark.parametrize(
    ("attributes", "switch"),
    [
        ({"gen_ai.event.start_time": "", "gen_ai.input.messages": "[REDACTED]"}, "gen_ai_unredacted_attributes"),
        ({"langsmith.span.kind": "llm", "gen_ai.prompt": "{}", "gen_ai.completion": "{}"}, "LANGSMITH_HIDE_INPUTS"),
        ({"gcp.vertex.agent.llm_request": "{}"}, "ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS"),
        ({"ai.operationId": "ai.generateText"}, "recordInputs"),
        ({"traceloop.span.kind": "workflow"}, "TRACELOOP_TRACE_CONTENT"),
        ({"gen_ai.input.messages": '[{"role": "user", "parts": [{"type": "text"}]}]'}, "CAPTURE_MESSAGE_CONTENT"),
    ],
)
def test_a_placeholder_is_not_content(attributes, switch):
    trace = Node(attributes).trace()
    assert (trace.inputs, trace.question, trace.why_missing("inputs").code) == (None, None, "content_not_captured")
    assert switch in trace.why_missing("inputs").reason


def test_a_long_conversation_is_read_from_the_request_when_its_flattened_copy_is_dropped():
    attributes = {
        "openinference.span.kind": "LLM",
        "input.value": json.dumps({"messages": [*EARLIER, {"role": "user", "content": Q}]}),
        "output.value": json.dumps({"choices": [{"message": {"content": A}}], "usage": {"total_tokens": 9}}),
        "llm.input_messages.0.message.role": "user",
        "llm.input_messages.0.message.content": EARLIER[0]["content"],
    }
    trace = Node(attributes, extra=b"\x50\x13").trace()
    assert (trace.question, trace.answer, trace.info.token_usage["total_tokens"]) == (Q, A, 9)


def test_lost_content_names_the_sdks_limit():
    dropped = step("CHAIN", Q, None, llm(Q, "A draft."), extra=b"\x50\x13").trace()
    assert dropped.answer is None
    assert "attribute limit dropped 19" in dropped.why_missing("outputs").reason
    cut = Node({"mlflow.spanType": '"CHAIN"', "mlflow.spanOutputs": json.dumps(A)[:12]}).trace()
    assert (cut.outputs, cut.answer) == (None, None)
    assert "LENGTH_LIMIT" in cut.why_missing("outputs").reason


def test_plain_values_follow_the_text_rules():
    history = [*EARLIER, {"role": "user", "content": Q}]
    assert request_text({"messages": history[-1:]}) == Q
    assert json.loads(request_text({"messages": history})) == history
    assert request_text({"city": "東京"}) == '{"city": "東京"}'
    assert response_text({"choices": [{"message": {"content": A}}, {"message": {"content": "No."}}]}) == A
    assert response_text({"messages": EARLIER}) == "There is one."
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": A}]}
    assert response_text({"output": [message, {"type": "function_call", "name": "log"}]}) == A
    assert [response_text(value) for value in (["a", "b"], 4, {"reply": "Grüße"})] == [
        '["a", "b"]',
        "4",
        '{"reply": "Grüße"}',
    ]


def test_a_row_reads_the_same_before_and_after_it_is_stored():
    row = Trace.from_values({"question": Q}, {"reply": A, "note": "ü"}, service="shop", session_id="7", tags={"a": "b"})
    for trace in (row, Trace.from_groups(row.groups()), Trace.from_json(row.to_json())):
        assert (trace.question, trace.answer) == (Q, A)
        assert (trace.trace_id, trace.session_id, trace.info.state) == (row.trace_id, "7", "OK")
        assert trace.info.tags == {"mlflow.traceName": "root_span", "service.name": "shop", "a": "b"}
        assert [(span.name, span.span_type) for span in trace.data.spans] == [("root_span", "CHAIN")]
