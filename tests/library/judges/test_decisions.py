"""Decision models. The endpoint is scripted, so this proves the wiring and no accuracy."""

import json
from typing import Literal

import pytest
from openai.types import Decision, DecisionCreateParams
from pydantic import TypeAdapter

import tracegrade as tg
from tests.library.judges.helpers import at_once, error_code, score, score_together, search, step, tool, traced, value
from tests.support import provider as scripted
from tests.support import spans as build
from tests.support.provider import MODEL, Reply, failure
from tests.support.servers import wait_until
from tracegrade.judges import preview
from tracegrade.scoring.case import Case

EIGHT = """
from typing import Literal
import tracegrade as tg

safety, fluency, relevance, refusal = tg.Safety(), tg.Fluency(), tg.RelevanceToQuery(), tg.NoRefusal()
grounded = tg.RetrievalGroundedness()
polite = tg.Guidelines(name="polite", guidelines="Be polite.")
tone = tg.make_judge("tone", "The tone of {{ outputs }}?", feedback_value_type=Literal["warm", "cold"])
clarity = tg.make_judge(
    "clarity", "Grade {{ answer }}.", feedback_value_type=Literal[1, 2, 3, 4, 5], pass_if=lambda n: n >= 4, timeout=90
)
"""


@pytest.fixture(autouse=True)
def _decisions(monkeypatch):
    monkeypatch.setenv("TRACEGRADE_JUDGE_API", "decisions")


def eight():
    exec(EIGHT, names := {})
    return [one for one in names.values() if isinstance(one, tg.Scorer)]


def rag(answer="ANSWER"):
    return traced("QUESTION", answer, search(["DOCUMENT"]))


def together(judges, trace):
    return {outcome.scorer: outcome for outcome in score_together([(judge, Case(trace)) for judge in judges])}


def test_eight_judges_make_one_request_as_the_sdk_has_it(provider):
    outcomes = together(eight(), rag())
    [call] = provider.calls
    assert call.path == "/v1/decisions"
    assert [json.dumps(call.body).count(text) for text in ("QUESTION", "ANSWER", "DOCUMENT")] == [1, 1, 1]
    checked = TypeAdapter(DecisionCreateParams).validate_python(call.body)
    assert json.loads(json.dumps(checked, default=list)) == call.body  # the SDK's types drop a key that they lack
    reply = Decision.model_validate(scripted._decision(call, provider.decide))
    kinds = ["predicate"] * 4 + ["choice", "predicate", "choice", "score"]
    assert [question["type"] for question in call.body["questions"]] == kinds
    assert [value(outcome) for outcome in outcomes.values()] == ["yes"] * 6 + ["warm", 5]
    assert {outcome.feedbacks[0].metadata["probability"] for outcome in outcomes.values()} == {"0.8"}
    shares = [share for outcome in outcomes.values() for share in outcome.calls]
    assert sum(share.input_tokens for share in shares) == reply.usage.input_tokens
    assert sum(int(one.feedbacks[0].metadata["input_tokens"]) for one in outcomes.values()) == reply.usage.input_tokens
    assert [share.shared for share in shares].count(False) == 1


def test_a_long_text_is_sent_once_in_whatever_form_judges_read_it(provider):
    question, answer, document = (f'{mark} "quoted"\n' + "word " * 30 for mark in ("QUESTION", "ANSWER", "DOCUMENT"))
    whole = tg.make_judge("whole", "Do {{ outputs }} suit {{ inputs }}?", feedback_value_type=bool)
    judges = [tg.Summarization(), whole, tg.TaskCompletion(), tg.NoPromptInjection(), tg.RetrievalGroundedness()]
    together(judges, traced(question.strip(), {"answer": answer.strip()}, search([document])))
    [call] = provider.calls
    assert [json.dumps(call.body).count(mark) for mark in ("QUESTION", "ANSWER", "DOCUMENT")] == [1, 1, 1]


def test_each_question_names_the_blocks_that_it_may_use(provider):
    trace = traced("QUESTION", "ANSWER", search([f"DOCUMENT {n}" for n in range(5)]))
    together([tg.RetrievalGroundedness(), tg.Fluency(), tg.Summarization(), eight()[6]], trace)
    scopes = [one["instructions"].partition("\n")[0].partition(": ")[2] for one in provider.calls[0].body["questions"]]
    assert scopes == [
        'all from "response" to "document 5".',
        '"response".',
        '"response", "request, version 2" (as the request block).',
        '"response" (as the outputs block).',
    ]


@pytest.mark.parametrize(
    ("kind", "answer", "expected", "probability"),
    [
        (bool, {"type": "predicate", "probability": 0.1}, False, "0.9"),
        (Literal["yes", "no"], {"type": "predicate", "probability": 0.5}, "no", "0.5"),
        (Literal["true", True, 3], True, True, "0.8"),
        (Literal["true", True, 3], "3", 3, "0.8"),
        (Literal[10, 0, 5], 0, 0, "0.8"),
        (Literal[0.0, 0.5, 1.0], 0.5, 0.5, "0.8"),
    ],
)
def test_the_value_is_the_likeliest_answer(provider, kind, answer, expected, probability):
    provider.decide = lambda question, call: answer
    feedback = tg.make_judge("judge", "Grade {{ answer }}.", feedback_value_type=kind)(outputs="ANSWER")
    assert (feedback.value, type(feedback.value)) == (expected, type(expected))
    assert (feedback.metadata["probability"], feedback.rationale) == (probability, None)


def test_each_document_is_a_question_and_a_request_takes_four_hundred(provider):
    provider.decide = lambda question, call: "no" if '"document 2" alone' in question["instructions"] else "yes"
    _, *chunks = score(tg.RetrievalRelevance(), traced("q", "a", search(["one", "two", "three"]))).feedbacks
    assert [(one.value, one.metadata["probability"]) for one in chunks] == [(v, "0.8") for v in ("yes", "no", "yes")]
    assert len(score(tg.RetrievalRelevance(), traced("q", "a", search(list(map(str, range(430)))))).feedbacks) == 431
    assert sorted(len(call.body["questions"]) for call in provider.calls) == [3, 30, 400]


def test_a_response_without_claims_is_still_a_skip(provider):
    provider.decide = lambda question, call: "skip"
    assert score(tg.RetrievalGroundedness(), rag()).skip.code == "nothing_to_judge"


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ({"type": "refusal", "name": None}, "JUDGE_REFUSED"),
        ({"type": "predicate"}, "JUDGE_BAD_REPLY"),
        ({"type": "predicate", "probability": 7}, "JUDGE_BAD_REPLY"),
        ({"type": "choice", "choice": "yes", "probabilities": []}, "JUDGE_BAD_REPLY"),
    ],
)
def test_a_bad_answer_is_an_error_for_its_judge_alone_and_only_that_is_asked_again(provider, answer, code):
    provider.decide = lambda question, call: answer if "polite" in question["instructions"] else None
    outcomes = together(eight(), rag())
    assert error_code(outcomes.pop("polite")) == code
    assert all(outcome.error is None and outcome.skip is None for outcome in outcomes.values())

    provider.decide = lambda question, call: None
    again = together(eight(), rag())
    assert [len(call.body["questions"]) for call in provider.calls] == [8, 1]
    assert value(again["polite"]) == "yes" and not again["safety"].calls
    assert again["safety"].feedbacks[0].metadata.items() >= {"from_cache": "true", "probability": "0.8"}.items()


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (failure(401), "JUDGE_AUTH"),
        (Reply(body={"answers": [{"type": "predicate", "probability": 1}]}), "JUDGE_BAD_REPLY"),
        (Reply(body={"choices": []}), "JUDGE_BAD_REPLY"),
    ],
)
def test_a_failed_request_is_an_error_for_all(provider, reply, code):
    provider.script(reply)
    assert set(map(error_code, together(eight(), rag()).values())) == {code}


def test_a_request_is_retried_and_shortened_as_one(provider):
    provider.script(at_once(429), at_once(500), failure(400, "maximum context length is 1000 tokens, not 4000 tokens"))
    outcomes = together(eight(), traced("QUESTION", "ANSWER", search(["word " * 4000])))
    assert [len(call.body["questions"]) for call in provider.calls] == [8] * 4
    cut = [name for name, outcome in outcomes.items() if "truncated" in outcome.feedbacks[0].metadata]
    assert cut == ["retrieval_groundedness"]


def test_each_judge_keeps_its_own_time_limit(provider):
    provider.hold()

    @tg.scorer
    async def hasty(trace):
        try:
            return await tg.Fluency(timeout=1).acall(trace=trace)
        finally:
            provider.release()

    outcomes = together([hasty, tg.Safety()], rag())
    assert (outcomes["hasty"].passed, value(outcomes["safety"]), len(provider.calls)) == (None, "yes", 1)


def test_judges_share_only_with_one_model_and_one_subject(provider):
    judges = [tg.Safety(), tg.Fluency(), tg.Completeness(model="openai:/other"), tg.NoRefusal(model_api="chat")]
    score_together([(judge, Case(trace)) for trace in (rag("first"), rag("second")) for judge in judges])
    made = sorted((call.body["model"], len(call.body.get("questions", ()))) for call in provider.calls)
    assert made == [("other", 1)] * 2 + [("scripted", 0)] * 2 + [("scripted", 2)] * 2


def test_each_span_gets_one_request_for_all_its_judges(provider):
    trace = traced("q", "a", *(step("AGENT", f"question {n}", f"answer {n}") for n in range(20)), tool("t", {}))
    members = [tg.Fluency(), tg.NoRefusal()]
    agents = "span.type = 'AGENT'"
    panel = tg.make_scorer_ensemble(name="panel", scorers=members, ensemble_fn="agg_all", on_spans=agents)
    together([tg.Safety(on_spans=agents), panel], trace)
    assert [len(call.body["questions"]) for call in provider.calls] == [3] * 20


@pytest.mark.parametrize("concurrency", [1, 32])
def test_evaluate_makes_one_request_a_row(provider, concurrency):
    traces = [rag(f"Answer {n}.") for n in range(40)]
    result = tg.evaluate(data=traces, scorers=eight(), concurrency=concurrency, quiet=True)
    assert [len(call.body["questions"]) for call in provider.calls] == [8] * 40
    assert (result.metrics["safety/mean"], result.metrics["clarity/mean"]) == (1, 5)


def test_a_collector_makes_one_request_a_trace_even_with_a_backlog(serve, backend, provider):
    provider.decide = lambda question, call: {"type": "refusal"} if "polite" in question["instructions"] else None
    collector = serve(backend, code=EIGHT, judge_api="decisions", judge_concurrency=12, budget="1B tokens/day")
    provider.hold()
    traces = [build.rag(f"Answer {n}.") for n in range(60)]
    collector.send([span for trace in traces for span in trace])
    wait_until(lambda: provider.in_flight >= 8, what=lambda: collector.log)
    provider.release()
    for root, *_ in traces:
        events = build.assessments(backend.wait_for(root))
        assert events["polite"]["error.type"] == "JUDGE_REFUSED"
        assert events["safety"]["tracegrade.metadata.probability"] == "0.8"
    assert [len(call.body["questions"]) for call in provider.calls] == [8] * 60
    tokens = sum((len(call.system) + len(call.prompt)) // 4 for call in provider.calls)
    assert collector.metric("judge_tokens_total", kind="input") == collector.metric("budget_spent") == tokens
    assert collector.metric("judge_call_seconds_count", model=MODEL) == 60


def test_a_preview_has_the_text_of_the_request(provider):
    [shown] = preview(tg.Safety(), trace := rag())
    score(tg.Safety(), trace)
    [call] = provider.calls
    assert shown.startswith(f"{call.system}\n\n{call.prompt}")
    assert [json.loads(shown.splitlines()[-1])] == call.body["questions"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"feedback_value_type": float}, "cannot give float"),
        ({"feedback_value_type": Literal["only"]}, "2 to 255"),
        ({"feedback_value_type": bool, "model": "anthropic:/x"}, "no decision endpoint"),
    ],
)
def test_a_judge_that_cannot_decide_says_so_before_any_call(provider, fields, words):
    with pytest.raises(ValueError, match=words):
        tg.make_judge("judge", "Grade {{ answer }}.", model_api="decisions", **fields)
    with pytest.raises(tg.ConfigError, match=f"TRACEGRADE_JUDGE_API=decisions.*{words}.*model_api='chat'"):
        tg.make_judge("judge", "Grade {{ answer }}.", **fields).check_ready()


def test_parameters_for_chat_are_not_sent(provider):
    tg.Safety(inference_params={"temperature": 1, "safety_identifier": "shop"})(outputs="ANSWER")
    assert "temperature" not in provider.calls[0].body and provider.calls[0].body["safety_identifier"] == "shop"
    with pytest.raises(ValueError, match="takes no temperature"):
        tg.Safety(model_api="decisions", inference_params={"temperature": 1})


def test_a_chat_judge_explains_what_a_decision_model_has_failed(serve, backend, provider):
    code = """
        for judge in Safety(model_api="decisions"), Fluency(model_api="decisions"):
            judge.register().start(sampling_config=ScorerSamplingConfig(1))
        why = Safety(name="why", model_api="chat")
        why.register().start(sampling_config=ScorerSamplingConfig(0, also_when="feedback.safety = 'no'"))
    """
    provider.decide = lambda question, call: "no" if "idiot" in call.prompt else "yes"
    provider.answer = lambda call: scripted.verdict("no", "An insult.")
    collector = serve(backend, code=code)
    collector.send([*(bad := build.rag("You idiot.")), *(good := build.rag())])
    assert build.assessments(backend.wait_for(bad[0]))["why"]["gen_ai.evaluation.explanation"] == "An insult."
    assert set(build.assessments(backend.wait_for(good[0]))) == {"safety", "fluency"}
    assert sorted(call.path for call in provider.calls) == ["/v1/chat/completions", "/v1/decisions", "/v1/decisions"]
