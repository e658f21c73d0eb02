"""What a scorer with `on_spans` sees of a sub-agent.

The expected values are what the scripted model was sent and replied in each capture, and the tools that it called.
"""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.library.traces.building import Node, llm, step
from tests.support.corpus import case, cases
from tracegrade import Skip, Trace, scorer
from tracegrade.traces import read_traces

AGENTS = "span.type = 'AGENT'"
POOL, OPENS = "When does the pool open?", "The pool opens at seven."
WHEELCHAIR, CAN = "Can a wheelchair reach the Grünhorn summit?", "Yes, a wheelchair can reach the summit by the lift."
NOTE = "Write a welcome note for the Lindqvist family."
DRAFT, EDITED = "Welcome, dear family, to our inn.", "Dear Lindqvists, a warm welcome to Marnmere!"
REFUND, REFUNDED = "I would like a refund for last night.", "Your refund of ninety crowns is on its way."
HEATING = "My room had no heating. Can I have my money back?"
HOURS = ("hours", {"place": "pool"})


def saw(question, answer, *calls, documents=()):
    return question, answer, list(calls), list(documents)


LIFT = saw("Is the summit lift step-free?", "The lift has no steps at all.")
DESK = saw(WHEELCHAIR, CAN, ("ask_expert", {"input": LIFT[0]}))
CHARGE = saw("Check the double charge.", "One charge is only a deposit.")
CLERK = saw("Look up the hours.", "From 07:00.")
CREW = [saw("Find the hours of the indoor pool.", "Pool: 07:00-21:00."), saw("Write a notice for the door.", OPENS)]
TO_EXPERT = [saw(POOL, None, ("transfer_to_expert", {})), saw(POOL, OPENS)]
POLICY = "A night is refunded in full if the room had no heating."
RESEARCHER = saw(HEATING, "The policy allows a full refund.", ("policy", {"topic": "heating"}), documents=[POLICY])
BILLING = saw(HEATING, "I have refunded ninety crowns.", ("refund", {"amount": 90}))
SUPERVISED = [
    saw(HEATING, None, ("transfer_to_researcher", {})),
    RESEARCHER,
    saw(HEATING, None, ("transfer_to_billing", {})),
    BILLING,
    saw(HEATING, "Yes, ninety crowns are on their way back to you."),
]
SAUNA = "When do the pool and the sauna open?", "The pool opens at seven and the sauna at noon."

# The capture, the trace's place in it, the spans to score, and what each but the root must show.
SUB_AGENTS = [
    ("adk", 3, AGENTS, [saw(WHEELCHAIR, None, ("transfer_to_agent", {"agent_name": "expert"})), saw(WHEELCHAIR, CAN)]),
    ("agent-framework", 5, AGENTS, [CHARGE]),
    ("agent-framework", 6, AGENTS, [saw(NOTE, DRAFT), saw(NOTE, EDITED)]),
    ("agent-framework", 7, AGENTS, [saw(REFUND, None, ("handoff_to_billing", {})), saw(REFUND, REFUNDED)]),
    ("agents-streamed", 1, AGENTS, TO_EXPERT),
    ("agents-streamed-traceloop", 2, AGENTS, TO_EXPERT),
    ("agno", 4, AGENTS, [saw(*CLERK[:2], HOURS)]),
    ("agno", 8, AGENTS, [saw(POOL, "Pool: 07:00-21:00."), saw("Pool: 07:00-21:00.", OPENS)]),
    ("agno-otel", 1, AGENTS, [CLERK]),
    ("any-agent", 5, AGENTS, [CHARGE]),
    ("beeai", 2, AGENTS, [CLERK]),
    (
        "claude-agent-session",
        0,
        AGENTS,
        [
            saw(*SAUNA, ("mcp__inn__hours", {"place": "pool"}), ("mcp__inn__hours", {"place": "sauna"})),
            saw("And on Sundays, is it any later?", "On Sundays it runs until eleven."),
        ],
    ),
    ("crewai-listener", 1, AGENTS, CREW),
    ("crewai-openinference", 2, AGENTS, CREW),
    ("crewai-openlit", 0, AGENTS, CREW),
    ("crewai-traceloop", 2, AGENTS, CREW),
    ("genkit", 5, "span.name = 'billing'", [saw(*CHARGE[:2], ("billing", {"task": CHARGE[0]}))]),
    ("langgraph-team", 0, "span.name = 'call_agent'", [RESEARCHER, BILLING]),
    ("langgraph-team", 0, "span.name = 'billing'", [BILLING, BILLING]),  # the node, and the graph in it
    ("langgraph-team", 1, "span.name IN ('research', 'pay')", [RESEARCHER, BILLING]),
    ("langgraph-team", 1, "span.name IN ('researcher', 'billing')", [RESEARCHER, BILLING]),
    ("langgraph-team-traceloop", 0, AGENTS, SUPERVISED),
    ("livekit-old", 0, AGENTS, [saw(*SAUNA, HOURS, ("hours", {"place": "sauna"})), saw(*SAUNA)]),
    ("livekit-old", 2, AGENTS, [saw(REFUND, None, ("billing", {})), saw(REFUND, REFUNDED)]),
    (
        "livekit",
        0,
        AGENTS,
        [
            saw(None, "Good evening, this is the Marnmere inn."),
            saw(
                "When does the observatory open?",
                "Sorry, I could not find the hours for that.",
                ("hours", {"place": "observatory"}),
            ),
            saw(
                "Can I swim early, and use the gym after that?",
                "Yes: swim from seven, and the gym is open by then.",
                HOURS,
                ("hours", {"place": "gym"}),
            ),
        ],
    ),
    ("mastra", 4, AGENTS, [saw(NOTE, DRAFT), saw(f"Request: {NOTE} Improve: {DRAFT}", EDITED)]),
    ("mlflow-frameworks", 0, AGENTS, [DESK, LIFT, LIFT]),  # the run, and its agent
    ("openinference-agents", 1, AGENTS, [DESK, LIFT]),
    ("openinference-agents", 2, AGENTS, [saw(WHEELCHAIR, None, ("transfer_to_expert", {})), saw(WHEELCHAIR, CAN)]),
    (
        "openinference-agents",
        3,
        AGENTS,
        [saw("Is there a café at the Grünhorn summit?", "Yes, the Grünhorn café is beside the upper station."), LIFT],
    ),
    ("openinference-langchain", 3, "span.name = 'LangGraph'", [LIFT]),
    ("otel-langchain", 2, AGENTS, [LIFT]),
    ("pydanticai", 4, AGENTS, [LIFT]),
    ("semantic-kernel", 6, AGENTS, [CHARGE]),
    ("semantic-kernel", 7, AGENTS, [saw(REFUND, None, ("Handoff-transfer_to_billing", {})), saw(REFUND, REFUNDED)]),
    ("smolagents", 2, AGENTS, [saw("Look up the pool's hours.", "From 07:00.", HOURS)]),
    ("smolagents-openlit", 0, AGENTS, []),  # its steps are no agents
    ("smolagents-openlit", 0, "span.name LIKE '%step%'", [saw(POOL, None, HOURS), saw(POOL, OPENS)]),
    ("strands", 3, AGENTS, [LIFT]),
    ("vercel-v5", 3, AGENTS, [LIFT]),
    ("vercel-v7", 3, AGENTS, [LIFT]),
]


def parts(trace, on_spans=AGENTS):
    """The `trace` that each call gets, but for that of the root."""
    shown = []
    try:
        results = scorer(lambda trace: shown.append(trace), on_spans=on_spans).run(trace=trace)
        assert results == []
    except Skip:
        pass
    return [part for part in shown if part.root is not trace.root]


def seen(part):
    calls = [(call.name, call.arguments) for call in part.tool_calls]
    texts = (text and text.strip() for text in (part.question, part.answer))
    return saw(*texts, *calls, documents=[document.page_content for document in part.documents])


def captured(name, index):
    return read_traces(case(f"{name}-scenarios").folder)[index]


@pytest.mark.parametrize(
    ("name", "index", "on_spans", "expected"), SUB_AGENTS, ids=[f"{name}-{index}" for name, index, *_ in SUB_AGENTS]
)
def test_a_sub_agent_shows_what_it_was_asked_and_did(name, index, on_spans, expected):
    assert list(map(seen, parts(captured(name, index), on_spans))) == expected


def test_a_coworker_without_a_span_is_read_from_the_tool_that_ran_it():
    [part] = parts(captured("crewai-openinference", 3), "span.type = 'TOOL'")
    assert (part.question, part.answer) == ("Look up the pool's hours.", "From 07:00.")


@pytest.mark.parametrize("capture", cases(), ids=str)
def test_every_tool_has_its_arguments_and_a_lone_agent_the_trace_s_answer(capture):
    for trace, stated in zip(read_traces(capture.folder), capture.stated, strict=True):
        tools = {part.root: part for part in parts(trace, "span.type = 'TOOL'")}
        for call, wanted in zip(trace.tool_calls, stated["tool_calls"], strict=True):
            if part := tools.get(call.span):
                assert part.inputs == wanted["arguments"]
                assert part.outputs == wanted.get("result", call.result)
        agents = parts(trace)
        if len(agents) == 1 and not trace.search_spans("AGENT", span_id=trace.root.span_id):
            _, answer, calls, _ = seen(agents[0])
            assert (answer, [name for name, _ in calls]) == (
                stated["answer"],
                [call["name"] for call in stated["tool_calls"]],
            )


@pytest.mark.parametrize(("name", "index"), [("adk", 3), ("agent-framework", 7), ("semantic-kernel", 7)])
def test_an_agent_that_hands_off_is_skipped_for_that_reason(name, index):
    assert parts(captured(name, index))[0].why_missing("outputs").code == "handed_off"


def test_a_last_call_that_only_sounds_like_a_hand_off_is_a_missing_answer():
    agent = step("AGENT", None, None, llm("Save ten crowns.", [("1", "transfer_to_savings", {"amount": 10})]))
    [part] = parts(step("CHAIN", "Save ten crowns.", None, agent).trace())
    assert part.why_missing("outputs").code == "no_answer"


@pytest.mark.parametrize("word", ["FINISH", '{"next": "FINISH"}'])
def test_a_supervisor_s_word_to_stop_is_not_its_team_s_answer(word):
    team = step("AGENT", None, None, llm(POOL, "clerk"), llm(POOL, OPENS), llm(POOL, word))
    trace = Node({}, team).trace()
    assert [each.answer for each in (trace, *parts(trace))] == [OPENS, OPENS]


def test_what_earlier_agents_found_is_in_a_later_one_s_history():
    [part] = parts(captured("langgraph-team", 1), "span.name = 'billing'")
    assert [message.content for message in part.history] == ["The policy allows a full refund."]


def test_each_task_of_a_crew_without_a_span_has_its_own_question():
    def task(asked, said):
        return Node({"gen_ai.agent.task.id": "1", "gen_ai.agent.task": asked, "gen_ai.agent.actual_output": said})

    trace = Node({}, *(task(asked, said) for asked, said, *_ in CREW)).trace()
    assert list(map(seen, parts(trace))) == CREW


def team(asked_beside):
    agent = step("AGENT", "Look up the hours.", "From 07:00.", times=(10**9, 9 * 10**9))
    beside = llm(asked_beside, [("1", "hours", {"place": "pool"})]), step("TOOL", HOURS[1], "07:00", name="hours")
    return step("CHAIN", POOL, OPENS, agent, *beside, times=(1, 10**10)).trace()


def test_steps_beside_an_agent_are_its_own_only_if_they_were_asked_its_question():
    assert list(map(seen, parts(team("Look up the hours.")))) == [saw(*CLERK[:2], HOURS)]
    assert list(map(seen, parts(team("Do something else meanwhile.")))) == [CLERK]


def test_an_agent_that_may_have_lost_steps_is_skipped():
    lost = step("CHAIN", None, None, llm("Look up the hours.", "From 07:00."))
    first = step("AGENT", None, None, llm("Look up the hours.", "Let me see."), lost, name="first")
    second = step("AGENT", None, None, llm(POOL, OPENS), name="second")
    spans = step("CHAIN", POOL, OPENS, first, second).groups()
    whole = Trace.from_groups(spans)
    trace = Trace.from_groups(
        [group for group in spans if group[1] != [whole.search_spans(span_id=lost.id.hex())[0].raw]]
    )
    assert [part.root.name for part in parts(trace)] == ["second"]


def test_a_part_has_the_trace_s_labels_and_can_be_stored():
    trace = step("CHAIN", POOL, OPENS, step("AGENT", *CLERK[:2]), more={"session.id": "visit-7"}).trace()
    [part] = parts(trace)
    assert (part.trace_id, part.session_id, part.root.trace) == (trace.trace_id, "visit-7", trace)
    assert seen(pickle.loads(pickle.dumps(part))) == seen(Trace.from_json(part.to_json())) == CLERK


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.recursive(st.just([]), lambda teams: st.lists(teams, max_size=3), max_leaves=10))
def test_in_any_tree_of_silent_agents_each_has_its_own_exchange(shape):
    expected = []

    def agent(team, path):
        asked, said = f"What is in box {path}?", f"Box {path} holds a key."
        expected.append((asked, said))
        calls = [step("TOOL", {}, "done", agent(member, f"{path}.{n}")) for n, member in enumerate(team)]
        asking = [llm(asked, [(str(n), "step", {}) for n in range(len(team))])] if team else []
        return step("AGENT", None, None, *asking, *calls, llm(asked, said))

    trace = step("CHAIN", POOL, OPENS, agent(shape, "1")).trace()
    assert [(part.question, part.answer) for part in parts(trace)] == expected
