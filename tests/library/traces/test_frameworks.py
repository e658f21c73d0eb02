"""CrewAI, smolagents, Agno, BeeAI and Haystack, in the cases that their captures do not show."""

import json

import pytest

from tests.library.traces.building import Node, llm, plain
from tests.support.corpus import case, observed
from tracegrade.traces import Trace, read_traces
from tracegrade.traces.formats.encoding import encode_origin

CREWAI = "openinference.instrumentation.crewai"


def crew(tasks, inputs, *children, **more):
    attributes = {
        "openinference.span.kind": "CHAIN",
        "crew_tasks": json.dumps([{"description": task} for task in tasks]),
        "crew_inputs": json.dumps(inputs) if inputs else "",
    }
    return Node(attributes | more, *children, name="Crew.kickoff", scope=CREWAI)


@pytest.mark.parametrize(
    "name",
    ["crewai-openinference", "crewai-old", "smolagents", "agno-old", "beeai-old", "haystack-openinference"],
)
def test_a_framework_is_known_without_its_scope(name):
    captured = case(f"{name}-scenarios")
    origin = encode_origin({}, "backend")
    for trace, expected in zip(read_traces(captured.folder), captured.expected, strict=True):
        exported = Trace.from_groups([(origin, spans) for _, spans in trace.groups()])
        assert observed(exported) == expected


@pytest.mark.parametrize(
    ("tasks", "inputs", "question"),
    [
        (["Answer {query}"], {"query": "pool hours"}, "pool hours"),
        (["Help {name}: {text}"], {"name": "Ada King", "text": "Is it open?"}, "Is it open?"),
        (["Sum up: {text}"], {"text": "The pool is open."}, "Sum up: The pool is open."),
        (["Study {topic}.", "Write it up."], {"topic": "pool care"}, "Study pool care.\n\nWrite it up."),
        (["Study saunas."], {"topic": "pool care"}, None),  # as an earlier run filled it
    ],
)
def test_a_crew_is_asked_its_question_or_else_its_tasks(tasks, inputs, question):
    assert crew(tasks, inputs).trace().question == question


def test_a_crews_structured_result_is_its_answer():
    result = {"place": "pool", "hour": 7}
    trace = crew(["Find the hours."], None, **{"output.value": json.dumps(result)}).trace()
    assert json.loads(trace.answer) == result


def test_a_crew_without_model_spans_has_its_own_token_counts():
    result = {"raw": "At seven.", "pydantic": None, "token_usage": {"prompt_tokens": 40, "completion_tokens": 9}}
    trace = crew(["When?"], None, **{"output.value": json.dumps(result)}).trace()
    assert trace.info.token_usage == {"input_tokens": 40, "output_tokens": 9, "total_tokens": 49}


def test_steps_in_text_are_tool_calls_and_only_the_final_answer_answers():
    asked = {"role": "user", "content": "\nCurrent Task: When?\n\nBegin! This is VERY important to you"}
    step = 'Thought: I look.\nAction: hours\nAction Input: {"place": "pool"}'
    observed_step = {"role": "assistant", "content": step + "\nObservation: 07:00"}
    trace = plain(llm([asked], step), llm([asked, observed_step], "Thought: Done.\nFinal Answer: At seven.")).trace()
    assert (trace.question, trace.answer) == ("When?", "At seven.")
    assert [(call.name, call.arguments, call.result) for call in trace.tool_calls] == [
        ("hours", {"place": "pool"}, "07:00")
    ]
    assert llm([asked], step).trace().why_missing("outputs").code == "no_answer"


@pytest.mark.parametrize("answer", ["At seven.", "Run:\n```\nhours pool\n```"])
def test_steps_in_a_code_block_are_read_like_the_others(answer):
    asked = {"role": "user", "content": "When?"}
    step = '```\nThought: I look.\nAction: hours\nAction Input: {"place": "pool"}\n```'
    observed_step = {"role": "assistant", "content": step + "\nObservation: 07:00"}
    last = llm([asked, observed_step], f"```\nThought: Done.\nFinal Answer: {answer}\n```")
    trace = plain(llm([asked], step), last).trace()
    assert trace.answer == answer
    assert [(call.arguments, call.result) for call in trace.tool_calls] == [({"place": "pool"}, "07:00")]


@pytest.mark.parametrize("text", ["Thought: pools are fun.", "Action: swim daily.", "Write Final Answer: on the form."])
def test_an_answer_that_only_looks_like_a_step_is_kept(text):
    assert llm("Any advice?", text).trace().answer == text


def test_haystack_without_content_names_its_switch():
    generator = Node({"haystack.component.type": "OpenAIChatGenerator"}, name="haystack.component.run")
    trace = Node({"haystack.pipeline.max_runs_per_component": 100}, generator, name="haystack.pipeline.run").trace()
    assert "HAYSTACK_CONTENT_TRACING_ENABLED=true" in trace.why_missing("outputs").reason


def test_an_agent_that_writes_code_is_read_from_its_clients_spans_alone():
    plan = (
        "You are a world expert at analyzing a situation.\nHere is your task:\n```\nWhen?\n```\nFirst in part 1, look."
    )
    step = "Thought: I look.\n<code>\nprint(hours())\n</code>"
    final = 'Thought: Done.\nCode:\n```python\nfinal_answer("""At\nseven.""")\n```<end_code>'
    trace = plain(llm(plan, "1. Look."), llm("New task:\nWhen?", step), llm("Observation:\n07:00", final)).trace()
    assert (trace.question, trace.answer) == ("When?", "At\nseven.")
    assert [(call.name, call.result) for call in trace.tool_calls] == [("python_interpreter", "07:00")]
    assert llm("When?", "Thought: Done.\n<code>\nfinal_answer(hour)\n</code>").trace().answer is None
