"""Apps that do more than ask one model one question: reviews, guardrails, templates and several turns."""

import json

import pytest

from tests.library.traces.building import Node, llm, plain, step

ASKED, SAID = "When does the pool open?", "It opens at seven."


def genkit(kind, given, returned, *children, subtype=None):
    attributes = {"genkit:type": kind, "genkit:input": json.dumps(given), "genkit:output": json.dumps(returned)}
    return Node(attributes | ({"genkit:metadata:subtype": subtype} if subtype else {}), *children)


def test_a_genkit_prompt_that_was_only_rendered_asks_its_rendered_message():
    request = {"messages": [{"role": "user", "content": [{"text": ASKED}]}]}
    trace = genkit("action", {"place": "pool"}, request, genkit("promptTemplate", {"place": "pool"}, request)).trace()
    assert (trace.question, trace.answer) == (ASKED, None)


def test_an_evaluators_own_run_has_no_question_and_no_answer():
    cases, verdicts = {"dataset": [{"input": ASKED, "output": SAID}]}, [{"evaluation": {"score": 1}}]
    judge = llm(f"Is this kind? {SAID}", "It is kind.")
    trace = genkit("action", cases, verdicts, judge, subtype="evaluator").trace()
    assert (trace.question, trace.answer, trace.outputs) == (None, None, verdicts)
    assert all("run of an evaluator" in trace.why_missing(what).reason for what in ("inputs", "outputs"))


@pytest.mark.parametrize(
    "response", [{"created": 1, "data": [{"url": "https://pool.example/1.png"}]}, {"generated_images": [{"seed": 1}]}]
)
def test_the_response_of_an_image_model_is_not_an_answer(response):
    trace = step("LLM", {"prompt": "Draw the pool."}, response).trace()
    assert (trace.question, trace.answer) == ("Draw the pool.", None)
    assert step("LLM", {"prompt": "Book it."}, {"created": True}).trace().answer == '{"created": true}'


def test_a_tool_that_each_layer_of_a_framework_records_is_one_call():
    def hours(*children):
        return step("TOOL", {"place": "pool"}, "07:00", *children, name="hours")

    layered = plain(hours(plain(hours(plain(hours()))))).trace()
    assert [(call.name, call.result) for call in layered.tool_calls] == [("hours", "07:00")]
    assert len(plain(hours(step("AGENT", None, None, hours()))).trace().tool_calls) == 2


def test_prompt_flow_is_read_although_its_stream_could_not_be_serialised():
    def span(kind, inputs, output, *children, **more):
        attributes = {"framework": "promptflow", "span_type": kind, "inputs": json.dumps(inputs), "output": output}
        return Node(attributes | more, *children)

    found = {"retrieval.documents": json.dumps([{"document.id": "1", "document.content": "From seven."}])}
    reply = json.dumps({"choices": [{"message": {"role": "assistant", "content": SAID}}]})
    usage = {"llm.usage.prompt_tokens": 9, "llm.usage.completion_tokens": 4}
    search = span("Retrieval", {"query": ASKED}, "[]", **found)
    chat = span("LLM", {"messages": [{"role": "user", "content": f"From seven.\n{ASKED}"}]}, reply, **usage)
    trace = span("Flow", {"question": ASKED}, "Object of type generator is not JSON serializable", search, chat).trace()
    assert (trace.question, trace.answer, trace.info.token_usage["total_tokens"]) == (ASKED, SAID, 13)
    assert [document.page_content for document in trace.documents] == ["From seven."]
    assert not Node({"span_type": "LLM", "inputs": ASKED}).trace().is_genai


def test_a_request_that_a_guardrail_stopped_is_not_said_to_lack_captured_content():
    guardrail = step("GUARDRAIL", None, None, llm(ASKED, "Off topic."))
    skip = step("AGENT", None, None, guardrail).trace().why_missing("inputs")
    assert (skip.code, "no model call outside tools" in skip.reason) == ("no_answer", True)


def test_a_run_that_ends_with_a_tools_result_says_so():
    messages = [{"role": "user", "content": ASKED}, {"role": "tool", "tool_call_id": "1", "content": "07:00"}]
    run = step("AGENT", {"messages": messages[:1]}, {"messages": messages}, llm(ASKED, [("1", "hours", {})]))
    assert "ends with a tool's result" in run.trace().why_missing("outputs").reason


@pytest.mark.parametrize("inputs", [f"question={ASKED!r} level=1", {"request": f"Ask(question={ASKED!r}, level=1)"}])
def test_the_question_in_a_typed_requests_repr_is_read_if_the_prompt_has_it(inputs):
    assert step("AGENT", inputs, SAID, llm(f"Level 1.\n{ASKED}", SAID)).trace().question == ASKED
    assert step("AGENT", inputs, SAID, llm("Hello.\nOpen?", SAID)).trace().question == "Hello.\nOpen?"


def test_a_graph_that_ends_by_reviewing_its_draft_answers_with_the_draft():
    comment = "The reply is clear and needs no changes."
    review = llm(f"Review this: {SAID}", comment)
    state = {"request": ASKED, "draft": SAID, "critique": comment}
    assert step("CHAIN", {"request": ASKED}, state, llm(ASKED, SAID), review).trace().answer == SAID
    # The review of a draft that the user wrote is what was asked for.
    assert step("CHAIN", {"draft": SAID}, {"draft": SAID, "critique": comment}, review).trace().answer == comment


@pytest.mark.parametrize(
    ("prompt", "query"), [(f"Answer, or say no: {ASKED}", ASKED), (ASKED, "pool open")], ids=["quoted", "keywords"]
)
def test_haystacks_question_is_the_bare_one_among_its_components_inputs(prompt, query):
    inputs = {"llm": {"messages": [{"role": "user", "content": [{"text": prompt}]}]}, "router": {"query": query}}
    assert Node({"haystack.pipeline.input_data": json.dumps(inputs)}).trace().question == ASKED


def test_haystacks_question_is_not_the_keywords_that_an_earlier_component_searches_for():
    inputs = {"retriever": {"query": "pool"}, "prompt_builder": {"question": "Describe the pool."}}
    assert Node({"haystack.pipeline.input_data": json.dumps(inputs)}).trace().question == "Describe the pool."


@pytest.mark.parametrize(
    ("prompt", "question"),
    [
        (f"Context information is below.\n\nQuery: in a document\n\nQuery: {ASKED}\n\nAnswer:\n", ASKED),
        (f"Given a user query, rewrite it.\n\nOriginal query:\n{ASKED}\n\nRewritten query:\n", ASKED),
        (f"Given a user query, translate it.\n\nOriginal query: {ASKED}\n\nTranslated query:\n", ASKED),
        (f"Given the following conversation history …\nFollow-up query:\n{ASKED}\n\nStandalone query:\n", ASKED),
        ("The user query is outside your knowledge base.\nSay so.\n", None),
    ],
)
def test_the_prompts_of_spring_ais_retrieval_advisor_are_not_the_question(prompt, question):
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.prompt": f'["{prompt}"]', "gen_ai.completion": f'["{SAID}"]'}
    trace = Node({"spring.ai.kind": "chat_client"}, Node(attributes, scope="org.springframework.boot")).trace()
    assert (trace.question, trace.answer) == (question, SAID)


AGAIN, SAID_AGAIN = "And when does it close?", "It closes at nine."
HISTORY = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": SAID}]


@pytest.mark.parametrize("history", [HISTORY, []], ids=["a conversation", "separate questions"])
def test_of_several_questions_under_one_plain_span_the_last_is_paired_with_its_answer(history):
    def exchange(prompt, reply, place):
        return step("RETRIEVER", None, [place]), llm(prompt, [(place, "hours", {"place": place})]), llm(prompt, reply)

    prompt = [*history, {"role": "user", "content": AGAIN}]
    trace = plain(*exchange(ASKED, SAID, "pool"), *exchange(prompt, SAID_AGAIN, "sauna")).trace()
    assert (trace.question, trace.answer) == (AGAIN, SAID_AGAIN)
    assert [call.arguments for call in trace.tool_calls] == [{"place": "sauna"}]
    assert [document.page_content for document in trace.documents] == ["sauna"]


@pytest.mark.parametrize(
    ("reply", "then"),
    [
        (AGAIN, AGAIN),
        (SAID, f"Can you shorten this: {SAID} Please?"),
        (SAID, [*HISTORY, {"role": "user", "content": "Shorten that."}]),
    ],
    ids=["a rewritten question", "a quoted draft", "an instruction"],
)
def test_a_later_step_towards_the_same_answer_is_no_new_question(reply, then):
    assert plain(llm(ASKED, reply), llm(then, "At seven sharp.")).trace().question == ASKED


def test_the_apps_inputs_say_that_several_questions_are_one_request():
    request = step("CHAIN", {"question": ASKED}, None, llm(ASKED, SAID), llm(AGAIN, SAID_AGAIN))
    assert plain(request).trace().question == ASKED


def test_a_handoff_counts_although_the_next_prompt_has_no_result_of_it():
    handoff, lookup = llm(ASKED, [("1", "transfer_to_expert", {})]), llm(ASKED, [("2", "hours", {})])
    trace = plain(handoff, lookup, step("TOOL", {}, "07:00", name="hours"), llm(ASKED, SAID)).trace()
    assert [call.name for call in trace.tool_calls] == ["transfer_to_expert", "hours"]


def test_the_tool_that_hands_over_an_agents_structured_response_is_no_call():
    state = {"messages": [HISTORY[0]], "structured_response": {"hour": 7}}
    trace = step("CHAIN", {"messages": [HISTORY[0]]}, state, llm(ASKED, [("1", "Opening", {"hour": 7})])).trace()
    assert (trace.answer, trace.tool_calls) == ('{"hour": 7}', [])


def test_mastras_answer_is_the_text_that_its_output_processors_left():
    def processor(before, after):
        def messages(text):
            content = {"parts": [{"type": "text", "text": text}]}
            return json.dumps({"messages": [{"role": "assistant", "content": content}]})

        recorded = {"mastra.processor_run.input": messages(before), "mastra.processor_run.output": messages(after)}
        return Node({"mastra.span.type": "processor_run"} | recorded)

    said, masked = "Write to ada@pool.example.", "Write to [EMAIL]."
    run = {"mastra.span.type": "agent_run", "mastra.agent_run.output": json.dumps({"text": said})}
    assert Node(run, processor(said, masked), processor(masked, masked)).trace().answer == masked
    assert Node(run, processor(said, said)).trace().answer == said


def test_an_agent_that_a_guardrail_runs_under_openllmetry_does_not_answer():
    def span(kind, *children, **options):
        scope = "opentelemetry.instrumentation.openai_agents"
        return Node({"traceloop.span.kind": kind}, *children, scope=scope, **options)

    def agent(prompt, reply, start, end, open_until):
        return span("agent", llm(prompt, reply, times=(start, end)), times=(start, open_until))

    def answer(open_until):
        agents = agent(ASKED, SAID, 10, 20, open_until), agent(SAID, "The tone is friendly.", 30, 40, 40)
        return span("workflow", *agents, times=(1, 60)).trace().answer

    assert (answer(open_until=50), answer(open_until=20)) == (SAID, "The tone is friendly.")


def test_a_mastra_workflow_that_returns_an_agents_text_in_a_field_answers_with_that_text():
    def answer(output):
        run = {"mastra.span.type": "agent_run", "mastra.agent_run.output": json.dumps({"text": SAID})}
        workflow = {"mastra.span.type": "workflow_run", "mastra.workflow_run.output": json.dumps(output)}
        return Node(workflow, Node(run, Node({"mastra.span.type": "model_inference"}))).trace().answer

    assert (answer({"notice": SAID}), answer({"hour": 7})) == (SAID, '{"hour": 7}')


def test_the_chunks_of_a_prompt_flow_generator_are_joined():
    def answer(name, items):
        content = {"inputs": json.dumps({"question": ASKED}), "output": json.dumps(json.dumps(items, indent=2))}
        return Node({"framework": "promptflow", "span_type": "Function"} | content, name=name).trace().answer

    assert answer("Iterated(chat)", [SAID[:5], SAID[5:]]) == answer("Iterated(chat)", [SAID]) == SAID
    assert answer("Iterated(chat)", []) is None
    assert json.loads(answer("list_places", ["pool", "gym"])) == ["pool", "gym"]


def test_autogen_is_not_told_to_set_a_switch_that_it_lacks():
    skip = Node({"gen_ai.operation.name": "invoke_agent"}, scope="autogen-core").trace().why_missing("outputs")
    assert skip.code == "content_not_captured"
    assert "instrument the model's client" in str(skip)
