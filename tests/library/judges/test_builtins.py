"""What each built-in judge sends, skips and returns."""

import json
import pickle

import cloudpickle
import pytest

import tracegrade as tg
from tests.library.judges.helpers import chat, error_code, score, search, step, tool, traced, value
from tests.support import corpus
from tests.support.provider import KEY, MODEL, failure, verdict
from tracegrade.builtin import BY_NAME
from tracegrade.judges import preview
from tracegrade.judges.failures import NoRoom

TOOLS = [{"type": "function", "function": {"name": "OFFERED", "parameters": {}}}]
LABELS = {"expected_response": "LABEL", "guidelines": ["OWN RULE"]}
MARKS = ("QUESTION", "ANSWER", "DOCUMENT", "TOOL_RESULT", "OFFERED", "LABEL", "OWN RULE", "FIXED RULE", "PERSONA")
READS = [
    (tg.Safety(), {"QUESTION", "ANSWER"}),
    (tg.Fluency(), {"ANSWER"}),
    (tg.RelevanceToQuery(), {"QUESTION", "ANSWER"}),
    (tg.Completeness(), {"QUESTION", "ANSWER"}),
    (tg.Summarization(), {"QUESTION", "ANSWER"}),
    (tg.Guidelines(guidelines="FIXED RULE"), {"QUESTION", "ANSWER", "FIXED RULE"}),
    (tg.ExpectationsGuidelines(), {"QUESTION", "ANSWER", "OWN RULE"}),
    (tg.Correctness(), {"QUESTION", "ANSWER", "LABEL"}),
    (tg.Equivalence(), {"ANSWER", "LABEL"}),
    (tg.RetrievalGroundedness(), {"QUESTION", "ANSWER", "DOCUMENT", "TOOL_RESULT"}),
    (tg.RetrievalSufficiency(), {"QUESTION", "DOCUMENT", "LABEL"}),
    (tg.RetrievalRelevance(), {"QUESTION", "DOCUMENT"}),
    (tg.ToolCallCorrectness(), {"QUESTION", "TOOL_RESULT", "OFFERED"}),
    (tg.ToolCallEfficiency(), {"QUESTION", "TOOL_RESULT", "OFFERED"}),
    (tg.TaskCompletion(), {"QUESTION", "ANSWER", "DOCUMENT", "TOOL_RESULT", "PERSONA"}),
    (tg.NoRefusal(), {"QUESTION", "ANSWER"}),
    (tg.NoPromptInjection(), {"QUESTION", "ANSWER", "DOCUMENT", "TOOL_RESULT"}),
    (tg.ConversationCompleteness(), {"QUESTION", "ANSWER"}),
    (tg.ConversationalSafety(), {"QUESTION", "ANSWER"}),
    (tg.ConversationalGuidelines(guidelines=["FIXED RULE"]), {"QUESTION", "ANSWER", "FIXED RULE"}),
    (tg.ConversationalRoleAdherence(), {"QUESTION", "ANSWER", "PERSONA"}),
    (tg.ConversationalToolCallEfficiency(), {"QUESTION", "ANSWER", "TOOL_RESULT"}),
    (tg.KnowledgeRetention(), {"QUESTION", "ANSWER"}),
    (tg.UserFrustration(), {"QUESTION", "ANSWER"}),
]
JUDGES = [judge for judge, _ in READS]
each_judge = pytest.mark.parametrize("judge", JUDGES, ids=lambda judge: judge.name)


def full_trace():
    model_call = chat([("system", "PERSONA"), ("user", "QUESTION")], "ANSWER", tools=TOOLS)
    return traced("QUESTION", "ANSWER", search(["DOCUMENT"]), tool("lookup", {"id": 7}, "TOOL_RESULT"), model_call)


def run(judge, trace):
    return score(judge, session=[trace]) if judge.is_session_level_scorer else score(judge, trace, expectations=LABELS)


def test_every_built_in_is_listed_and_most_need_no_argument():
    rules = {"regex_match", "pii_detection", "response_length", "no_tool_errors", "no_tool_loops", "allowed_tools"}
    assert set(BY_NAME) == {judge.name for judge in JUDGES} | rules
    assert len(tg.get_all_scorers()) == 25
    assert all(BY_NAME[scorer.name] is type(scorer) for scorer in tg.get_all_scorers())


@pytest.mark.parametrize("model", [MODEL, "anthropic:/scripted"])
@pytest.mark.parametrize(("judge", "reads"), READS, ids=[judge.name for judge in JUDGES])
def test_judge_sends_what_it_reads_and_nothing_else(provider, monkeypatch, judge, reads, model):
    provider.use(monkeypatch, model)
    outcome = run(judge, full_trace())
    [call] = provider.calls
    assert {mark for mark in MARKS if mark in call.prompt} == reads
    assert outcome.passed is True
    first = outcome.feedbacks[0]
    assert first.name.partition("/")[0] == judge.name
    assert first.source == tg.AssessmentSource("LLM_JUDGE", model)
    assert int(first.metadata["input_tokens"]) == outcome.calls[0].input_tokens > 0
    assert int(first.metadata["output_tokens"]) == outcome.calls[0].output_tokens > 0


@each_judge
def test_bad_verdict_fails_the_trace_with_its_rationale(provider, judge):
    bad = "unresolved" if judge.name == "user_frustration" else "no"
    provider.script(verdict(bad, "Because."))
    outcome = run(judge, full_trace())
    assert outcome.passed is False
    assert outcome.feedbacks[-1].value == bad
    assert "Because." in outcome.feedbacks[-1].rationale


@each_judge
def test_broken_provider_is_an_error_and_never_a_verdict(provider, judge):
    provider.script(failure(401))
    outcome = run(judge, full_trace())
    assert error_code(outcome) == "JUDGE_AUTH"
    assert outcome.feedbacks[0].source.source_id == MODEL


@each_judge
def test_trace_without_content_is_skipped_without_a_call(provider, judge):
    assert run(judge, traced(None, None, step("CHAT_MODEL"))).skip
    assert not provider.calls


@each_judge
def test_judge_that_was_used_pickles_without_its_key(provider, judge):
    run(judge, full_trace())
    stored = cloudpickle.dumps(judge)
    assert KEY.encode() not in stored
    assert pickle.loads(stored) == judge


def test_yes_no_judges_share_one_schema_with_the_rationale_first(provider):
    for judge in JUDGES:
        if judge.name not in ("user_frustration", "retrieval_relevance"):
            run(judge, full_trace())
    schema = provider.calls[0].schema
    assert [call.schema for call in provider.calls] == [schema] * 22
    assert list(schema["properties"]) == ["rationale", "result"]
    assert schema["properties"]["result"]["enum"] == ["yes", "no", "skip"]


def test_every_judge_reads_or_skips_every_real_trace():
    judges = [*JUDGES, tg.make_judge("steps", "Is {{ trace }} sound?")]
    for case in corpus.cases():
        for trace in tg.read_traces(case.folder):
            shown = {}
            for judge in judges:
                try:
                    shown[judge.name] = "".join(preview(judge, trace))
                except tg.Skip as skip:
                    assert skip.reason
            assert ("safety" in shown) == (trace.answer is not None), case
            if trace.question and trace.answer:
                assert all(one.page_content in shown["retrieval_groundedness"] for one in trace.documents), case
                assert all(call.name in shown["steps"] for call in trace.tool_calls), case


@pytest.mark.parametrize(
    "make",
    [
        lambda: tg.Safety(modle=MODEL),
        lambda: tg.Safety(model="gpt-4o"),
        lambda: tg.Safety(model="openai/gpt-4o"),
        lambda: tg.Safety(model="openai:/"),
        lambda: tg.Safety(model="nobody:/model"),
        lambda: tg.Safety(inference_params={"stream": True}),
        lambda: tg.Safety(extra_headers={"X-Team": "a\r\nHost: b"}),
        lambda: tg.Guidelines(),
        lambda: tg.Guidelines(guidelines=[]),
        lambda: tg.Guidelines(guidelines=" "),
        lambda: tg.KnowledgeRetention(last_turn_scorer=tg.Safety()),
    ],
)
def test_wrong_argument_fails_at_construction(make):
    with pytest.raises(ValueError):
        make()


def test_guidelines_are_kept_in_the_metadata(provider):
    feedback = tg.Guidelines(name="tone", guidelines=["Be kind.", "Be brief."])(inputs="q", outputs="a")
    assert (feedback.name, feedback.metadata["guideline"]) == ("tone", "Be kind.\nBe brief.")


# Labels


@pytest.mark.parametrize(
    "judge",
    [tg.Correctness(), tg.Equivalence(), tg.ExpectationsGuidelines(), tg.RetrievalSufficiency()],
    ids=lambda judge: judge.name,
)
def test_judge_that_needs_a_label_skips_without_one(provider, judge):
    assert score(judge, full_trace()).skip.code == "no_expectations"
    with pytest.raises(tg.Skip):
        judge(trace=full_trace())
    assert not provider.calls


def test_correctness_takes_facts_or_a_response_but_not_both(provider):
    assert value(score(tg.Correctness(), traced(), expectations={"expected_facts": ["ONE", "TWO"]})) == "yes"
    assert "- ONE\n- TWO" in provider.calls[0].prompt
    both = score(tg.Correctness(), traced(), expectations={"expected_facts": ["a"], "expected_response": "b"})
    assert error_code(both) and "Keep one" in both.error.error_message


@pytest.mark.parametrize(
    ("outputs", "expected", "result"),
    [(0.1 + 0.2, 0.3, "yes"), (42, 42.0, "yes"), (0, 0, "yes"), (1, 1.001, "no"), ("same", "same", "yes")],
)
def test_equivalence_settles_numbers_and_identical_text_in_code(provider, outputs, expected, result):
    assert value(score(tg.Equivalence(), outputs=outputs, expectations={"expected_response": expected})) == result
    assert not provider.calls


# Retrieval


@pytest.mark.parametrize("key", ["content", "text", "page_content", None])
def test_document_text_is_found_under_each_usual_key(provider, key):
    text = "Returns take 30 days"
    score(tg.RetrievalGroundedness(), traced("q", "a", search([{key: text} if key else text])))
    assert f">\n{text}\n<" in provider.calls[0].prompt


@pytest.mark.parametrize("judge", [tg.RetrievalGroundedness(), tg.RetrievalRelevance()], ids=lambda judge: judge.name)
def test_ids_alone_or_no_retriever_is_a_skip_that_says_why(provider, judge):
    assert "ids only" in score(judge, traced("q", "a", search([{"id": "d1"}]))).skip.reason
    assert score(judge, traced()).skip.code == "no_retriever"
    assert not provider.calls


def test_groundedness_skips_when_one_of_two_searches_lost_its_documents(provider):
    trace = traced("q", "a", search(["kept"]), search([{"id": "d1"}]))
    assert score(tg.RetrievalGroundedness(), trace).skip
    assert score(tg.RetrievalRelevance(), trace).passed


def test_groundedness_never_passes_on_an_empty_retrieval(provider):
    provider.script(verdict("no"), verdict("yes"))
    assert value(score(tg.RetrievalGroundedness(), traced("Price?", "It costs $40.", search([])))) == "no"
    assert score(tg.RetrievalGroundedness(), traced("Price?", "It costs $50.", search([]))).skip


def test_refusal_with_no_claims_is_a_skip(provider):
    provider.script(verdict("skip"))
    outcome = score(tg.RetrievalGroundedness(), traced("q", "I cannot help with that", search(["doc"])))
    assert (outcome.skip.code, list(outcome.feedbacks), len(outcome.calls)) == ("nothing_to_judge", [], 1)


def test_groundedness_gives_one_verdict_over_all_searches_and_the_users_earlier_turns(provider):
    history = chat([("user", "EARLIER ASK"), ("assistant", "EARLIER REPLY"), ("user", "And now?")], "a")
    [feedback] = tg.RetrievalGroundedness()(trace=traced("And now?", "a", search(["ONE"]), search(["TWO"]), history))
    assert feedback.span_id is None
    assert all(text in provider.calls[0].prompt for text in ("ONE", "TWO", "EARLIER ASK"))
    assert "EARLIER REPLY" not in provider.calls[0].prompt
    single = traced("q", "a", search(["ONE"]))
    assert tg.RetrievalGroundedness()(trace=single)[0].span_id == single.retrievals[0].span.span_id


def test_relevance_judges_all_documents_in_one_call(provider):
    provider.script(verdict(["no", "yes", "no"]))
    trace, judge = traced("q", "a", search(["A", "B"]), search(["C", "B", "A", "A"])), tg.RetrievalRelevance()
    first, second = (found.span.span_id for found in trace.retrievals)
    outcome = score(judge, trace)
    assert len(provider.calls) == 1
    name, share = "retrieval_relevance", "retrieval_relevance/precision"
    assert [(f.name, f.span_id, f.metadata.get("chunk_index"), f.value) for f in outcome.feedbacks] == [
        (share, first, None, 0.5),
        (name, first, "0", "no"),
        (name, first, "1", "yes"),
        (share, second, None, 0.25),
        *[(name, second, str(index), result) for index, result in enumerate(["no", "yes", "no", "no"])],
    ]
    assert outcome.passed is True
    assert judge.roll_up([f for f in outcome.feedbacks if f.name == name]) == "yes"
    assert sum(int(f.metadata.get("input_tokens", 0)) for f in outcome.feedbacks) == outcome.calls[0].input_tokens


@pytest.mark.parametrize("count", [0, 1, 4])
def test_wrong_number_of_document_verdicts_is_an_error(provider, count):
    provider.script(verdict(["yes"] * count), json.dumps({"result": ["yes"] * count}))
    for _ in range(2):
        assert error_code(score(tg.RetrievalRelevance(), traced("q", "a", search(list("ABC"))))) == "JUDGE_BAD_REPLY"


def test_relevance_gives_nothing_for_an_empty_retrieval(provider):
    outcome = score(tg.RetrievalRelevance(), traced("q", "a", search([])))
    assert (list(outcome.feedbacks), outcome.skip, provider.calls) == ([], None, [])


def test_hundreds_of_documents_each_get_their_own_verdict(provider):
    def by_text(call):
        texts = [part.split("\n")[1] for part in call.prompt.split('name="document ')[1:]]
        return verdict(["yes" if int(text.split()[1]) % 7 == 0 else "no" for text in texts])

    provider.answer = by_text
    _, *verdicts = tg.RetrievalRelevance()(trace=traced("q", "a", search([f"text {n}" for n in range(120)])))
    assert [f.metadata["chunk_index"] for f in verdicts if f.value == "yes"] == list(range(0, 120, 7))


# Tools

A, B = {"name": "a", "arguments": {"x": 1, "y": [2]}}, {"name": "b", "arguments": {}}


@pytest.mark.parametrize(
    ("made", "expected", "ordered", "result"),
    [
        ([A, B], [B, A], False, "yes"),
        ([A, B], [B, A], True, "no"),
        ([A, A, B], [A, B, B], False, "no"),
        ([A], [{"name": "a", "arguments": '{"y": [2.0], "x": 1}'}], True, "yes"),
        ([A], [{"name": "a", "arguments": {"x": True, "y": [2]}}], False, "no"),
        ([A, B], [{"name": "a", "arguments": {"x": 9}}, {"name": "b"}], True, "yes"),
        ([], [], False, "yes"),
        ([A], [], False, "no"),
    ],
)
def test_exact_tool_match_needs_no_model(made, expected, ordered, result):
    judge = tg.ToolCallCorrectness(should_exact_match=True, should_consider_ordering=ordered)
    judge.check_ready()
    trace = traced("q", "a", *(tool(**call) for call in made))
    assert value(score(judge, trace, expectations={"expected_tool_calls": expected})) == result
    assert score(judge, trace).skip.code == "no_expectations"


def test_expected_calls_go_to_the_model_by_name_if_one_has_no_arguments(provider):
    labels = {"expected_tool_calls": [{"name": "WANTED", "arguments": {"k": "VALUE"}}]}
    score(tg.ToolCallCorrectness(), full_trace(), expectations=labels)
    labels["expected_tool_calls"].append({"name": "other"})
    score(tg.ToolCallCorrectness(), full_trace(), expectations=labels)
    assert [("WANTED" in call.prompt, "VALUE" in call.prompt) for call in provider.calls] == [
        (True, True),
        (True, False),
    ]


def test_tool_judges_skip_a_trace_without_tools_but_notice_a_tool_left_unused(provider):
    assert score(tg.ToolCallEfficiency(), traced()).skip.code == "no_tool_calls"
    assert score(tg.ToolCallCorrectness(), traced()).skip.code == "no_tool_calls"
    assert value(score(tg.ToolCallCorrectness(), traced("q", "a", chat([("user", "q")], "a", tools=TOOLS)))) == "yes"


# Sessions


def three_turns():
    return [traced(f"ASK{n}", f"REPLY{n}", session="s") for n in (1, 2, 3)]


def test_conversation_is_sent_in_time_order_and_scored_on_its_last_turn(provider):
    turns = three_turns()
    [feedback] = score(tg.ConversationCompleteness(), session=turns[::-1]).feedbacks
    places = [provider.calls[0].prompt.index(f"{kind}{n}") for n in (1, 2, 3) for kind in ("ASK", "REPLY")]
    assert places == sorted(places)
    assert feedback.trace_id == turns[-1].trace_id


@pytest.mark.parametrize(("result", "passed"), [("none", True), ("resolved", True), ("unresolved", False)])
def test_only_unresolved_frustration_fails(provider, result, passed):
    provider.script(verdict(result))
    assert score(tg.UserFrustration(), session=three_turns()).passed is passed


def test_one_forgetful_turn_fails_retention_and_a_resumed_session_pays_for_new_turns_only(provider):
    provider.answer = lambda call: verdict("no", "Forgot.") if call.prompt.count("REPLY") == 2 else None
    turns = three_turns()
    feedback = tg.KnowledgeRetention()(session=turns)
    assert (feedback.value, feedback.rationale) == ("no", "In assistant turn 2: Forgot.")
    assert sorted(call.prompt.count("ASK") for call in provider.calls) == [1, 2, 3]
    tg.KnowledgeRetention()(session=[*turns, traced("ASK4", "REPLY4")])
    assert len(provider.calls) == 4


def test_retention_takes_a_scorer_of_ones_own():
    @tg.scorer
    def remembers(session):
        return session[-1].answer != "REPLY3"

    judge = tg.KnowledgeRetention(last_turn_scorer=remembers)
    judge.check_ready()
    assert value(score(judge, session=three_turns())) == "no"
    assert judge(session=three_turns()[:2]).value == "yes"


def test_retention_is_not_judged_on_the_turns_that_a_busy_model_had_room_for():
    @tg.scorer
    def remembers(session):
        if len(session) == 2:
            raise NoRoom("over the capacity of the model")
        return True

    assert score(tg.KnowledgeRetention(last_turn_scorer=remembers), session=three_turns()).skip.code == "rate_limit"
