"""Where a framework records too little, a text is right or absent, and the reason says what is lacking."""

import json

import pytest

from tests.library.traces.building import Node, llm, plain, step

ASKED, SAID = "When does the pool open?", "It opens at seven."


def any_agent_run(reply, *ran):
    def span(operation, more):
        return Node({"gen_ai.operation.name": operation} | more, scope="any_agent")

    if not isinstance(reply, str):
        reply = json.dumps([{"tool.name": "hours", "tool.args": json.dumps({"place": place})} for place in reply])
    tools = [
        {"gen_ai.tool.name": "hours", "gen_ai.tool.args": json.dumps({"place": place}), "gen_ai.output": result}
        for place, result in ran
    ]
    prompt = json.dumps([{"role": "user", "content": ASKED}])
    first = span("call_llm", {"gen_ai.input.messages": prompt, "gen_ai.output": reply})
    last = span("call_llm", {"gen_ai.output": SAID})
    trace = plain(first, *(span("execute_tool", tool) for tool in tools), last).trace()
    return [(call.arguments["place"], call.result) for call in trace.tool_calls]


@pytest.mark.parametrize(
    ("reply", "places"),
    [(["pool", "sauna"], ["pool", "sauna"]), (["pool"], ["sauna"]), ("Let me look.", ["sauna"])],
    ids=["all requests recorded", "only the first", "only the text"],
)
def test_any_agents_parallel_tool_is_not_given_anothers_result(reply, places):
    assert any_agent_run(reply, ("sauna", "The pool: at seven")) == [(place, None) for place in places]


@pytest.mark.parametrize("reply", [["pool", "sauna"], ["pool"], "Let me look."])
def test_any_agents_tools_that_ran_in_turn_keep_their_results(reply):
    ran = [("pool", "at seven"), ("sauna", "at noon")]
    assert any_agent_run(reply, *ran) == ran


def kernel(operation, more, *children, **options):
    return Node({"gen_ai.operation.name": operation} | more, *children, scope="semantic_kernel", **options)


def kernel_tool_loop():
    call, tool = {"gen_ai.request.model": "small"}, {"gen_ai.tool.name": "hours", "gen_ai.tool.call.id": "1"}
    steps = kernel("chat", call), kernel("execute_tool", tool), kernel("chat", call)
    return Node({}, *steps, name="AutoFunctionInvocationLoop", scope="semantic_kernel")


def test_a_template_that_semantic_kernel_filled_from_a_function_is_not_the_question():
    events = [
        (0, "gen_ai.user.message", {"content": f"Rules:\nNo diving.\nGuest: {ASKED}"}),
        (0, "gen_ai.choice", {"content": SAID}),
    ]
    chat = kernel("chat.completions", {"gen_ai.request.model": "small"}, events=events)
    search = kernel("execute_tool", {"gen_ai.tool.name": "rules-search"})
    trace = kernel("execute_tool", {"gen_ai.tool.name": "desk-answer"}, search, chat).trace()
    assert (trace.question, trace.answer) == (None, SAID)
    assert "filled template" in trace.why_missing("inputs").reason


@pytest.mark.parametrize(
    ("prompt", "question"),
    [(f"Be kind.\n{ASKED}", None), (f"Answer the guest: {ASKED}", None), ("Is it open at 07:00?\n",) * 2],
)
def test_a_semantic_kernel_prompt_without_arguments_is_the_question_only_if_it_shows_no_template(prompt, question):
    events = [(0, "gen_ai.user.message", {"content": prompt}), (0, "gen_ai.choice", {"content": SAID})]
    chat = kernel("chat.completions", {"gen_ai.request.model": "small"}, events=events)
    trace = kernel("execute_tool", {"gen_ai.tool.name": "desk-answer"}, chat).trace()
    assert (trace.question, trace.answer) == (question, SAID)
    assert question or "filled template" in trace.why_missing("inputs").reason


def kernel_agent(text):
    output = {"gen_ai.output.messages": json.dumps([{"role": "assistant", "content": text}])}
    return kernel("invoke_agent", output, kernel_tool_loop()).trace()


@pytest.mark.parametrize(
    "text",
    [
        f"Let me look.{SAID}",
        f"Let me look that up for you. {SAID}",
        f"Sure! I'll quickly check the hours.\n\n{SAID}",
        f"One moment, please... {SAID}",
        "Let me check the weather in Paris.Sunny all day.",
        f"Asking the desk in Bergen.{SAID}",
        "Ich frage nach dem Bad.Es öffnet um sieben.",
    ],
)
def test_a_semantic_kernel_agents_joined_stream_is_not_the_answer(text):
    joined = kernel_agent(text)
    assert joined.answer is None
    assert "said before its tools" in joined.why_missing("outputs").reason


@pytest.mark.parametrize(
    "text",
    [
        f"**Pool:** {SAID} See pool.example.",
        "The encoder is in System.Text, beside System.Text.Json.",
        "Call `fmt.Println` or reader.ReadLine, then os.Exit(0).",
        "Try this:\n```\nvar name = user.Name\n```",
        "See https://pool.example/docs.Html for the hours.",
        f"Let me know if you need more. {SAID}",
        f"I can confirm that. {SAID}",
    ],
)
def test_a_semantic_kernel_agents_answer_with_code_or_an_offer_is_no_joined_stream(text):
    assert kernel_agent(text).answer == text


def test_a_streamed_semantic_kernel_prompt_answers_with_its_last_round():
    chunks = ", ".join(
        f"[StreamingChatMessageContent(items=[StreamingTextContent(content_type='text', text={text!r})], "
        f"function_invoke_attempt={attempt})]"
        for attempt, text in [(0, "Let me look."), (1, "It opens "), (1, "at seven.")]
    )
    function = {"gen_ai.tool.name": "ask", "gen_ai.tool.call.result": json.dumps([f"[{chunks}]"])}
    assert kernel("execute_tool", function, kernel_tool_loop()).trace().answer == SAID


def test_smolagents_final_answer_is_known_from_its_clients_spans_alone():
    def final(system, answer):
        prompt = [{"role": "system", "content": system}, {"role": "user", "content": f"New task:\n{ASKED}"}]
        return llm(prompt, [("1", "final_answer", {"answer": answer})])

    described = "- final_answer: Provides a final answer to the given problem."
    trace = plain(final(described, "From 07:00."), final(described, SAID)).trace()
    assert (trace.question, trace.answer, trace.tool_calls) == (ASKED, SAID, [])
    assert [call.name for call in final("Mark the quiz.", SAID).trace().tool_calls] == ["final_answer"]


def test_the_tasks_of_a_crew_without_a_span_are_one_question():
    def task(description, output):
        attributes = {"gen_ai.agent.task": description, "gen_ai.agent.actual_output": output}
        return Node(attributes, llm(f"Current Task: {description}", output), scope="openlit.otel.tracing")

    trace = plain(task("Find the hours.", "07:00"), task("Write a notice.", SAID)).trace()
    assert (trace.question, trace.answer) == ("Find the hours.\n\nWrite a notice.", SAID)


def openlit_flow(*prompts):
    attributes = {"gen_ai.operation.name": "invoke_workflow", "gen_ai.workflow.name": "Desk"}
    return Node(attributes, *(llm(prompt, SAID) for prompt in prompts), scope="openlit.instrumentation.crewai")


def test_the_first_prompt_of_a_flow_under_openlit_is_not_its_question():
    flow = openlit_flow(f"Name the topic of: {ASKED}", f"Answer this question about hours: {ASKED}")
    trace = flow.trace()
    assert (trace.question, trace.answer) == (None, SAID)
    assert "flow's inputs" in trace.why_missing("inputs").reason
    assert step("CHAIN", {"question": ASKED}, None, flow).trace().question == ASKED
    assert Node({"app.question": ASKED}, flow).trace().question == ASKED


@pytest.mark.parametrize("prompts", [[ASKED], [f"Name the topic of: {ASKED}", ASKED]])
def test_a_flow_under_openlit_has_the_question_that_all_its_steps_quote(prompts):
    assert openlit_flow(*prompts).trace().question == ASKED


@pytest.mark.parametrize("first_input", [None, ASKED])
def test_a_later_step_of_a_mastra_workflow_does_not_give_its_question(first_input):
    def workflow_step(text, call):
        given = {"mastra.workflow_step.input": text} if text else {}
        return Node({"mastra.span.type": "workflow_step"} | given, call)

    draft = workflow_step(first_input, Node({"mastra.span.type": "model_inference"}))
    edit = workflow_step("At seven, I think.", llm("Improve: At seven, I think.", SAID))
    trace = Node({"mastra.span.type": "workflow_run"}, draft, edit).trace()
    assert (trace.question, trace.answer) == (first_input, SAID)
    assert first_input or "only later steps" in trace.why_missing("inputs").reason


POOL = {"place": "pool"}


def hours(arguments, result):
    return step("TOOL", arguments, result, name="hours")


@pytest.mark.parametrize(
    ("requests", "first_result", "results"),
    [(1, None, ["at seven"]), (2, None, [None, "at seven"]), (1, "busy", ["busy", "at seven"])],
    ids=["approved", "asked for twice", "ran twice"],
)
def test_a_tool_that_waited_for_approval_is_one_call(requests, first_result, results):
    asking = llm(ASKED, [(f"c{number}", "hours", POOL) for number in range(requests)])
    trace = plain(asking, hours(POOL, first_result), hours(POOL, "at seven"), llm(ASKED, SAID)).trace()
    assert [call.result for call in trace.tool_calls] == results


@pytest.mark.parametrize(("recorded", "arguments"), [("pool", POOL), ("sauna", "sauna")])
def test_a_resumed_tool_has_its_arguments_name_from_the_request_of_the_earlier_trace(recorded, arguments):
    request = {"id": "c1", "function": {"name": "hours", "arguments": json.dumps(POOL)}}
    prompt = [
        {"role": "user", "content": ASKED},
        {"role": "assistant", "tool_calls": [request]},
        {"role": "tool", "tool_call_id": "c1", "content": "at seven"},
    ]
    [call] = plain(hours(recorded, "at seven"), llm(prompt, SAID)).trace().tool_calls
    assert call.arguments == arguments
