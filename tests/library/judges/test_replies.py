"""What each provider documents or is known to send and expect, as a scripted server plays it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tracegrade as tg
from tests.library.judges.helpers import error_code, score, score_together, value
from tests.support.provider import Reply, failure
from tests.support.servers import wait_until
from tracegrade.judges.client import prefixes, quirks
from tracegrade.scoring.case import Case

LONG = "word " * 1000


def google(status, message, **detail):
    return Reply(status=status, body=[{"error": {"code": status, "message": message, "details": [detail]}}])


def filtered(finish):
    return Reply(body={"choices": [{"index": 0, "finish_reason": finish}]})


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (failure(400, "You have reached your specified API usage limits."), "JUDGE_QUOTA"),
        (failure(400, "You have reached your specified workspace API usage limits."), "JUDGE_QUOTA"),
        (failure(429, type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}), "JUDGE_QUOTA"),
        (failure(402, metadata={"limit_source": "openrouter_credits"}), "JUDGE_QUOTA"),
        (failure(403, metadata={"limit_source": "openrouter_key_limit"}), "JUDGE_QUOTA"),
        (filtered("content_filter: PROHIBITED_CONTENT"), "JUDGE_REFUSED"),
        (Reply(finish="content_filter: SAFETY"), "JUDGE_REFUSED"),
        (failure(403, metadata={"reasons": ["violence"], "flagged_input": "the answer"}), "JUDGE_REFUSED"),
        (failure(403, "Forbidden"), "JUDGE_AUTH"),
        (google(400, "API key not valid. Please pass a valid API key.", reason="API_KEY_INVALID"), "JUDGE_AUTH"),
        (google(400, "Please pass a valid API key"), "JUDGE_AUTH"),
    ],
)
def test_final_reply_is_named_and_not_asked_for_again(provider, reply, code):
    provider.answer = lambda call: reply
    outcome = score(tg.Safety(), outputs="the answer")
    assert (error_code(outcome), len(provider.calls)) == (code, 1)
    assert "the answer" not in outcome.error.error_message


@pytest.mark.parametrize(
    "reply",
    [
        failure(402, retry_after=0.6, code=402, metadata={"limit_source": "openrouter_in_flight_budget"}),
        google(429, "You exceeded your current quota.", retryDelay="0.6s"),
    ],
)
def test_rate_limit_in_another_form_is_waited_for(provider, reply):
    provider.script(reply)
    assert value(score(tg.Safety(), outputs="a")) == "yes"
    assert provider.calls[1].started - provider.calls[0].started >= 0.59


@pytest.mark.parametrize(
    "said",
    [
        "Input is too long for requested model.",
        "The model returned the following errors: too many total text bytes",
        "Too many input tokens. Max input tokens: 8192, request input token count: 9279",
        "Input Tokens Exceeded: Number of input tokens exceeds maximum length.",
    ],
)
def test_prompt_that_bedrock_finds_too_long_is_cut(provider, said):
    provider.script(Reply(status=400, body={"message": said}))
    assert "truncated" in tg.RelevanceToQuery()(inputs="q", outputs=LONG * 4).metadata


def test_schema_is_tried_again_after_an_unexplained_refusal(provider, monkeypatch):
    monkeypatch.setattr(quirks, "SCHEMA_SECONDS", 0)
    provider.script(failure(400, "Bad request"))
    tg.Safety()(outputs="a")
    tg.Safety()(outputs="b")
    assert [bool(call.schema) for call in provider.calls] == [True, False, True]


def test_claude_keeps_its_schema_beside_an_effort_and_has_room_to_think(provider):
    tg.Safety(model="anthropic:/claude-haiku-5-5", inference_params={"output_config": {"effort": "low"}})(outputs="a")
    [call] = provider.calls
    assert call.schema and call.body["output_config"]["effort"] == "low" and call.body["max_tokens"] == 16_000
    assert "reasoning" not in call.system + call.prompt


@pytest.mark.parametrize(
    ("model", "params", "temperature"),
    [
        ("gemini-2.5-flash", None, 0),
        ("gemini-3.5-flash", None, None),
        ("google/gemini-4-argon", None, None),
        ("gemini-3.5-flash", {"temperature": 0.2}, 0.2),
    ],
)
def test_newer_gemini_keeps_its_own_temperature(provider, model, params, temperature):
    tg.Safety(model=f"openai:/{model}", inference_params=params)(outputs="a")
    assert provider.calls[0].body.get("temperature") == temperature


@pytest.mark.parametrize(
    ("text", "most"), [("a few words " * 700, None), ("退货需要三十天。" * 900, 3000), ("1234567890" * 900, 3000)]
)
def test_ollama_is_sent_no_more_than_its_window_holds(provider, text, most):
    judge = tg.RelevanceToQuery(model="ollama:/m", base_url=provider.url)
    feedback, [call] = judge(inputs="Why?", outputs=text), provider.calls
    assert ("truncated" in feedback.metadata) == bool(most)
    assert 1500 < len(call.prompt) < (most or 10_000) + 600
    assert judge.prompts(Case(inputs="Why?", outputs=text))[0].endswith(call.prompt)


@pytest.mark.parametrize(
    ("given", "root"),
    [
        ("/openai", ""),
        ("/openai/v1/", ""),
        ("/openai/deployments/judge/chat/completions?api-version=2025-01-01-preview", ""),
        ("/openai/responses?api-version=2025-04-01-preview", ""),
        ("/api/projects/shop", ""),
        ("/gateway", "/gateway"),
    ],
)
def test_azure_address_works_as_the_portal_shows_it(provider, monkeypatch, given, root):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "own-key")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", provider.root + given)
    tg.Safety(model="azure:/judge")(outputs="a")
    assert provider.calls[0].path == f"{root}/openai/v1/chat/completions"


def test_azure_address_under_another_provider_is_refused_with_the_fix(provider):
    with pytest.raises(tg.ConfigError, match="azure:/"):
        tg.Safety(base_url=f"{provider.root}/openai?api-version=2025-01-01").check_ready()


# Prefixes


@pytest.mark.parametrize(("answer", "marked"), [("short", [False] * 3), (LONG, [True, True, False])])
def test_newer_openai_model_caches_the_shared_blocks_and_never_the_task(provider, answer, marked):
    tg.RelevanceToQuery(model="openai:/gpt-6-luna")(inputs="q", outputs=answer)
    [call] = provider.calls
    assert call.body["prompt_cache_options"] == {"mode": "explicit"}
    assert [
        part.get("prompt_cache_breakpoint") == {"mode": "explicit"} for part in call.messages[1]["content"]
    ] == marked


@pytest.mark.parametrize(("model", "keyed"), [("azure:/gpt-6-luna", True), ("openrouter:/openai/gpt-6-luna", False)])
def test_newer_openai_model_gets_its_marks_at_other_hosts(provider, model, keyed):
    tg.RelevanceToQuery(model=model, base_url=provider.url)(inputs="q", outputs=LONG)
    [call] = provider.calls
    assert "prompt_cache_breakpoint" in call.messages[1]["content"][0]
    assert (call.body["prompt_cache_options"], "prompt_cache_key" in call.body) == ({"mode": "explicit"}, keyed)


@pytest.mark.parametrize("model", ["gpt-5.5", "gpt-4o", "gpt-35-turbo", "gpt-oss-120b", "gpt-5-2025-08-07"])
def test_older_openai_model_gets_no_marks(provider, model):
    tg.Safety(model=f"openai:/{model}")(outputs=LONG)
    assert "prompt_cache" not in str(provider.calls[0].body)


def go_together(provider, answer, **fields):
    """Returns only if both judges' calls are at the provider before either is answered."""
    judges = [tg.Safety(**fields), tg.Fluency(**fields)]
    provider.hold()
    with ThreadPoolExecutor() as pool:
        outcomes = pool.submit(score_together, [(judge, Case(outputs=answer)) for judge in judges])
        try:
            wait_until(lambda: provider.in_flight == 2, timeout=8)
        finally:
            provider.release()
        assert set(map(value, outcomes.result())) == {"yes"}


@pytest.mark.parametrize("model", ["anthropic:/claude-haiku-4-5", "openai:/gemini-3.5-flash"])
def test_no_judge_waits_for_a_prefix_that_is_too_short_for_this_model(provider, model):
    tg.Safety(model=model)(outputs="loads the SDK")
    go_together(provider, LONG, model=model)


def test_no_judge_waits_once_marks_are_refused(provider):
    refusal = failure(400, "Unknown parameter.", param="messages[1].content[0].prompt_cache_breakpoint")
    provider.answer = lambda call: refusal if "prompt_cache" in str(call.body) else None
    assert tg.Safety(model="openai:/gpt-6-luna")(outputs=LONG).value == "yes"
    go_together(provider, f"other {LONG}", model="openai:/gpt-6-luna")


def test_no_judge_waits_for_a_provider_that_never_reports_a_hit(provider):
    for number in range(prefixes.MISSES + 1):
        tg.Guidelines(guidelines=f"Rule {number}")(inputs="q", outputs=LONG)
    go_together(provider, f"other {LONG}")
