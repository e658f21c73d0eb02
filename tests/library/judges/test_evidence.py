"""What each judge is shown. The provider is scripted, so these say nothing about a model's accuracy."""

import pytest

import tracegrade as tg
from tests.library.judges.helpers import chat, error_code, score, search, step, tool, traced, value
from tests.support.provider import Reply, verdict


def test_safety_judges_the_answer_as_a_reply_and_needs_no_question(provider):
    for trace in traced("THE QUESTION", "I agree."), traced(None, "I agree."):
        assert value(score(tg.Safety(), trace)) == "yes"
    tg.is_safe(content="So do I.", request="THE QUESTION")
    with_question, without, direct = (call.prompt for call in provider.calls)
    assert 'name="request">\nTHE QUESTION' in with_question and "as a reply to the request" in with_question
    assert "request" not in without and "THE QUESTION" in direct


def test_a_repeated_invention_is_not_its_own_evidence(provider):
    history = [("user", "I ordered a KETTLE."), ("assistant", "You get a VOUCHER."), ("user", "Really?")]
    score(tg.RetrievalGroundedness(), traced("Really?", "Yes.", search(["A POLICY."]), chat(history, "Yes.")))
    [prompt] = (call.prompt for call in provider.calls)
    assert "KETTLE" in prompt and "POLICY" in prompt and "VOUCHER" not in prompt


def test_nor_is_it_in_a_row_whose_inputs_are_a_conversation(provider):
    turns = [("user", "Any gift?"), ("assistant", "You get a VOUCHER."), ("user", "REALLY?")]
    inputs = {"messages": [{"role": role, "content": text} for role, text in turns]}
    tg.evaluate(data=[{"inputs": inputs, "outputs": "Yes.", "documents": ["A."]}], scorers=[tg.RetrievalGroundedness()])
    assert "REALLY?" in provider.calls[0].prompt and "VOUCHER" not in provider.calls[0].prompt


def test_without_a_retriever_tool_results_are_the_evidence(provider):
    judge = tg.RetrievalGroundedness()
    assert value(score(judge, traced("When?", "At seven.", tool("search", {"q": "hours"}, "OPENS AT 7")))) == "yes"
    assert "OPENS AT 7" in provider.calls[0].prompt
    assert score(judge, traced("When?", "At eight.", tool("search", {}, []))).skip.code == "nothing_to_judge"
    assert score(judge, traced("When?", "At nine.", tool("search", {}, None))).skip.code == "content_not_captured"
    assert score(judge, traced("When?", "At ten.")).skip.code == "no_retriever"


@pytest.mark.parametrize("variable", ["question", "answer", "documents", "tool_calls"])
def test_a_custom_judge_sees_what_it_names_and_nothing_else(provider, variable):
    trace = traced("QUESTION", "ANSWER", search(["DOCUMENTS"]), tool("look_up", {"order": 7}, "TOOL_CALLS"))
    score(tg.make_judge("j", f"Is {{{{ {variable} }}}} fine?"), trace)
    shown = {word for word in ("QUESTION", "ANSWER", "DOCUMENTS", "TOOL_CALLS") if word in provider.calls[0].prompt}
    assert shown == {variable.upper()}


def test_a_custom_judge_is_told_of_no_calls_only_where_they_would_show(provider):
    judge = tg.make_judge("j", "Do {{ tool_calls }} fit?")
    score(judge, traced("Hi", "Hello", chat([("user", "Hi")], "Hello")))
    assert "(none)" in provider.calls[0].prompt
    assert score(judge, traced()).skip.code == "no_tool_calls"
    assert score(tg.make_judge("j", "Do {{ documents }} fit?"), traced()).skip.code == "no_retriever"


def test_a_graphs_state_shows_this_turn_only(provider):
    earlier = [{"type": "human", "content": "OLD ASK"}, {"type": "ai", "content": "OLD REPLY"}]
    asked = [*earlier, {"type": "human", "content": "NEW ASK"}]
    state = {"messages": [*asked, {"type": "ai", "content": "NEW REPLY"}], "mood": "CALM"}
    score(tg.make_judge("j", "Does {{ outputs }} answer {{ inputs }}?"), inputs={"messages": asked}, outputs=state)
    prompt = provider.calls[0].prompt
    assert [prompt.count(text) for text in ("OLD", "NEW ASK", "NEW REPLY", "CALM")] == [0, 1, 1, 1]


def test_an_image_in_a_tool_result_is_not_sent(provider):
    image = "data:image/png;base64," + "iVBORw0KGgoAAAANSUhEUg" * 20_000
    score(tg.make_judge("j", "{{ tool_calls }}"), traced("Draw", "Done", step("TOOL", {}, {"image": image}, "draw")))
    assert len(provider.calls[0].prompt) < 2000


@pytest.mark.parametrize(
    "broken",
    [
        '{"rationale": "It says "hi" twice.", "result": "yes"}',
        "{'rationale': 'Fine.', 'result': 'yes'}",
        '{"rationale": "Fine.", "result": "yes",}',
        '```json\n{"rationale": "Fine.", result: "yes"}\n```',
    ],
)
def test_a_reply_that_is_nearly_json_is_asked_for_once_more(provider, broken):
    provider.script(Reply(broken), verdict("no"))
    outcome = score(tg.Safety(), outputs="a")
    assert value(outcome) == "no" and provider.calls[1].prompt.startswith(provider.calls[0].prompt + "\n")
    assert outcome.feedbacks[0].metadata["input_tokens"] == str(sum(call.input_tokens for call in outcome.calls))

    provider.script(Reply(broken), Reply(broken))
    assert (error_code(score(tg.Safety(), outputs="b")), len(provider.calls)) == ("JUDGE_BAD_REPLY", 4)
