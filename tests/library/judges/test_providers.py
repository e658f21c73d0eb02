"""Addresses, keys, retries, limits and the cache, seen from the provider's side."""

import asyncio
import logging
import sqlite3
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import tracegrade as tg
from tests.library.judges.helpers import at_once, error_code, score, score_many, score_together, value
from tests.support.provider import KEY, Provider, Reply, failure, verdict
from tests.support.servers import free_port, wait_until
from tracegrade.judges.client import cache, health
from tracegrade.judges.rate import set_rate_share
from tracegrade.judges.settings import parse_rate_limits
from tracegrade.paths import data_dir
from tracegrade.scoring.case import Case

ELSEWHERE = [
    ("azure", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT", "/openai/v1"),
    ("bedrock", "AWS_BEARER_TOKEN_BEDROCK", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "/openai/v1"),
    ("databricks", "DATABRICKS_TOKEN", "DATABRICKS_HOST", "/serving-endpoints"),
    ("deepseek", "DEEPSEEK_API_KEY", "DEEPSEEK_API_BASE", "/v1"),
    ("gemini", "GEMINI_API_KEY", "GEMINI_BASE_URL", "/v1beta/openai"),
    ("groq", "GROQ_API_KEY", "GROQ_BASE_URL", "/openai/v1"),
    ("mistral", "MISTRAL_API_KEY", "MISTRAL_BASE_URL", "/v1"),
    ("openrouter", "OPENROUTER_API_KEY", "OPENROUTER_BASE_URL", "/api/v1"),
    ("togetherai", "TOGETHER_API_KEY", "TOGETHERAI_BASE_URL", "/v1"),
    ("xai", "XAI_API_KEY", "XAI_BASE_URL", "/v1"),
    ("ollama", None, "OLLAMA_HOST", "/v1"),
    ("vllm", None, "VLLM_BASE_URL", "/v1"),
    ("llamacpp", None, "LLAMACPP_BASE_URL", "/v1"),
]


def python(code):
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize(("name", "key", "address", "path"), ELSEWHERE)
def test_provider_gets_its_own_key_and_nothing_of_openai(provider, monkeypatch, name, key, address, path):
    for variable in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(variable, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nauthorization: Bearer {KEY}")
    monkeypatch.setenv(address, f"{provider.root}/")
    judge = tg.Safety(model=f"{name}:/vendor/model:8b")
    if key:
        with pytest.raises(tg.ConfigError, match=key[:8]):
            judge.check_ready()
        monkeypatch.setenv(key, "own-key\n")
    assert judge(outputs="a").value == "yes"
    [call] = provider.calls
    assert (call.path, call.body["model"]) == (f"{path}/chat/completions", "vendor/model:8b")
    assert call.headers["authorization"] == f"Bearer {'own-key' if key else 'no-key'}"
    assert KEY not in str(call.headers)
    assert set(call.body) == {"model", "messages", "temperature", "response_format"}


def test_judge_takes_its_own_address_headers_and_parameters(provider, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    with Provider() as other:
        options = {"extra_headers": {"X-Team": "ml"}, "inference_params": {"temperature": 0.3, "seed": 1}}
        tg.make_judge("j", "{{ outputs }}", base_url=f"{other.url}/chat/completions", **options)(outputs="a")
    [call] = other.calls
    assert (call.path, call.headers["x-team"]) == ("/v1/chat/completions", "ml")
    assert (call.body["temperature"], call.body["seed"], provider.calls) == (0.3, 1, [])


def test_anthropic_gets_its_own_request_and_its_cache_reads_are_counted(provider):
    blocks = [{"type": "thinking", "thinking": '{"result": "yes"}'}, {"type": "text", "text": '{"result": "no"}'}]
    usage = {"input_tokens": 5, "output_tokens": 7, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
    provider.script(Reply(body={"content": blocks, "stop_reason": "end_turn", "usage": usage}))
    outcome = score(tg.RelevanceToQuery(model="anthropic:/claude"), inputs="q" * 5000, outputs="a")
    [call], [spent] = provider.calls, outcome.calls
    assert (call.path, call.headers["x-api-key"], value(outcome)) == ("/v1/messages", KEY, "no")
    assert call.body["max_tokens"] and call.body["output_config"]["format"]["type"] == "json_schema"
    assert ["cache_control" in block for block in call.body["messages"][0]["content"]] == [False, True, False]
    assert (spent.input_tokens, spent.output_tokens, spent.cached_tokens) == (125, 7, 100)


@pytest.mark.parametrize(
    ("variables", "fix"),
    [
        ({}, "TRACEGRADE_JUDGE_MODEL.*openai, anthropic"),
        ({"TRACEGRADE_JUDGE_MODEL": "gpt-4o"}, "<provider>:/<model>"),
        ({"TRACEGRADE_JUDGE_MODEL": "openai:/m"}, "OPENAI_API_KEY"),
        ({"TRACEGRADE_JUDGE_MODEL": "anthropic:/m", "OPENAI_API_KEY": KEY}, "ANTHROPIC_API_KEY"),
        ({"TRACEGRADE_JUDGE_MODEL": "openai:/m", "OPENAI_API_KEY": f"{KEY}\n{KEY}"}, "Copy the key again"),
        ({"TRACEGRADE_JUDGE_MODEL": "azure:/m", "AZURE_API_KEY": KEY}, "AZURE_OPENAI_ENDPOINT"),
        ({"TRACEGRADE_JUDGE_MODEL": "bedrock:/m", "AWS_BEARER_TOKEN_BEDROCK": KEY}, "AWS_REGION"),
        ({"TRACEGRADE_JUDGE_MODEL": "vllm:/m", "VLLM_BASE_URL": KEY}, "VLLM_BASE_URL is not an address"),
        ({"TRACEGRADE_JUDGE_MODEL": "vllm:/m", "VLLM_BASE_URL": f"http://me:{KEY}@127.0.0.1"}, "has credentials"),
        ({"TRACEGRADE_JUDGE_MODEL": "vllm:/m", "TRACEGRADE_JUDGE_CONCURRENCY": "0"}, "CONCURRENCY"),
        ({"TRACEGRADE_JUDGE_MODEL": "vllm:/m", "TRACEGRADE_JUDGE_RATE_LIMITS": "500"}, "openai=500"),
        ({"TRACEGRADE_JUDGE_MODEL": "local:/Xenova/all-MiniLM-L6-v2"}, "0.53"),
    ],
)
def test_missing_setting_stops_start_up_with_the_fix(monkeypatch, variables, fix):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    with pytest.raises(tg.ConfigError, match=fix) as raised:
        tg.Safety().check_ready()
    assert KEY not in str(raised.value)


def test_missing_extra_is_named_and_no_sdk_loads_before_a_call(provider):
    out, err = python(
        "import sys\n"
        "sys.modules['anthropic'] = sys.modules['onnxruntime'] = None\n"
        "import tracegrade as tg\n"
        "tg.Safety().check_ready()\n"
        "print({'openai', 'numpy', 'aiohttp', 'pandas', 'rich'} & set(sys.modules))\n"
        "for model in ('anthropic:/m', 'local:/a/b'):\n"
        "    try: tg.RelevanceToQuery(model=model).check_ready()\n"
        "    except tg.ConfigError as error: print(error)\n"
    ).communicate()
    assert out.startswith("set()") and "tracegrade[anthropic]" in out and "tracegrade[local]" in out, err


@pytest.mark.parametrize("model", ["openai:/m", "anthropic:/m"])
def test_key_that_the_provider_echoes_reaches_no_result_log_or_file(provider, caplog, model):
    caplog.set_level(logging.DEBUG)
    token = "gateway-0123456789"
    judge = tg.Safety(model=model, extra_headers={"X-Gateway": f"Bearer {token}"})
    echo = f"You sent {KEY} and {token}"
    provider.script(
        failure(401, echo), verdict("yes", echo), Reply(echo), Reply(body=echo.encode()), failure(403, echo)
    )
    seen = [str(f.to_dict()) for n in range(4) for f in score(judge, outputs=str(n)).feedbacks]
    with pytest.raises(tg.JudgeError) as raised:
        judge(outputs="direct")
    seen += [*traceback.format_exception(raised.value), caplog.text, repr(judge)]
    seen += [file.read_bytes().decode("latin-1") for file in data_dir().iterdir()]
    assert "You sent" in seen[0]
    assert not [text for text in seen if KEY in text or token in text]


def test_redirect_is_not_followed(provider):
    with Provider() as other:
        provider.script(Reply(status=307, body={}, headers={"Location": f"{other.url}/chat/completions"}))
        assert error_code(score(tg.Safety(), outputs="a")) == "JUDGE_BAD_REQUEST"
    assert not other.calls


# Doing without


@pytest.mark.parametrize(
    ("model", "parameter", "refusal"),
    [
        ("openai:/m", "temperature", failure(400, "Unsupported value.", param="temperature")),
        ("openai:/m", "temperature", failure(400, "This model does not support `temperature`.")),
        ("openai:/m", "response_format", failure(400, "json_schema is not supported by this model")),
        ("openai:/m", "response_format", Reply(status=422, body={"detail": [{"loc": ["body", "response_format"]}]})),
        ("openai:/m", "response_format", failure(400, "Bad request")),
        ("openai:/m", "temperature", failure(400, "Provider returned error", metadata={"raw": "No temperature here"})),
        ("anthropic:/m", "temperature", failure(400, "temperature is deprecated for this model.")),
        ("anthropic:/m", "output_config", failure(400, "This model does not support structured outputs.")),
    ],
)
def test_refused_parameter_is_left_out_from_then_on(provider, model, parameter, refusal):
    provider.answer = lambda call: refusal if parameter in call.body else None
    assert value(score(tg.Safety(model=model), outputs="a")) == "yes"
    assert value(score(tg.Fluency(model=model), outputs="b")) == "yes"
    assert [parameter in call.body for call in provider.calls] == [True, False, False]
    assert '"result"' in provider.calls[-1].prompt


def test_unexplained_refusal_is_not_retried_once_a_schema_has_worked(provider):
    tg.Safety()(outputs="a")
    provider.script(failure(400, "Bad request"))
    assert (error_code(score(tg.Safety(), outputs="b")), len(provider.calls)) == ("JUDGE_BAD_REQUEST", 2)


def test_tokens_are_estimated_where_a_server_reports_none(provider):
    provider.script(Reply(body={"choices": [{"message": {"content": '{"result": "yes"}'}}]}))
    outcome = score(tg.Safety(), outputs="word " * 800)
    [spent], [feedback] = outcome.calls, outcome.feedbacks
    assert 1000 < spent.input_tokens < 1400 and spent.output_tokens == 5
    assert (feedback.metadata["input_tokens"], feedback.metadata["estimated_tokens"]) == (
        str(spent.input_tokens),
        "true",
    )
    assert "estimated_tokens" not in tg.Safety()(outputs="a").metadata


def test_refused_max_tokens_is_sent_under_its_newer_name(provider):
    provider.script(failure(400, "Use max_completion_tokens instead.", param="max_tokens"))
    tg.Safety(inference_params={"max_tokens": 300})(outputs="a")
    assert provider.calls[1].body["max_completion_tokens"] == 300
    assert "max_tokens" not in provider.calls[1].body


def test_one_bad_request_does_not_take_structure_from_other_judges(provider):
    provider.script(failure(400, "Invalid schema for response_format"), Reply())
    tg.make_judge("j", "{{ outputs }}")(outputs="a")
    provider.script(*[failure(400, "Blocked: 'the temperature today'")] * 2)
    assert error_code(score(tg.Safety(), outputs="b")) == "JUDGE_BAD_REQUEST"
    tg.Safety()(outputs="c")
    assert {"temperature", "response_format"} <= set(provider.calls[-1].body)


# Failing


@pytest.mark.parametrize("problem", [*map(at_once, (408, 429, 500, 503, 529)), Reply(disconnect=True)], ids=repr)
def test_passing_failure_is_retried(provider, problem):
    provider.script(problem, verdict("no"))
    outcome = score(tg.Safety(), outputs="a")
    assert (value(outcome), [call.ok for call in outcome.calls]) == ("no", [False, True])


@pytest.mark.parametrize(
    ("problem", "code", "attempts"),
    [
        (at_once(500), "JUDGE_UNAVAILABLE", 5),
        (at_once(429), "JUDGE_RATE_LIMITED", 5),
        (failure(429, retry_after=3000), "JUDGE_RATE_LIMITED", 1),
        (failure(429, type="insufficient_quota", code="credit_balance_exhausted"), "JUDGE_QUOTA", 1),
        (failure(404, "no such model"), "JUDGE_BAD_REQUEST", 1),
        (Reply(status=500, body={}, headers={"x-should-retry": "false"}), "JUDGE_UNAVAILABLE", 1),
        (Reply(body={"error": {"code": 402, "message": "no credit"}}), "JUDGE_QUOTA", 1),
    ],
)
def test_attempts_are_bounded(provider, problem, code, attempts):
    provider.answer = lambda call: problem
    assert error_code(score(tg.Safety(), outputs="a")) == code
    assert len(provider.calls) == attempts


def test_request_that_is_larger_than_a_minutes_tokens_is_cut(provider):
    provider.script(failure(429, "Request too large for m on tokens per min (TPM): Limit 3000, Requested 5000."))
    assert tg.Safety()(outputs="word " * 4000).metadata["truncated"] == "true"


def test_closed_port_is_an_error_that_names_the_address(provider):
    url = f"http://127.0.0.1:{free_port()}/v1"
    outcome = score(tg.Safety(base_url=url, timeout=0.5), outputs="a")
    assert error_code(outcome) and f"cannot be reached at {url}" in outcome.error.error_message


@pytest.mark.parametrize("headers", [{"Retry-After": "0.6"}, {"retry-after-ms": "600", "Retry-After": "500"}])
def test_retry_after_is_honoured(provider, headers):
    provider.script(Reply(status=429, body={}, headers=headers))
    assert value(score(tg.Safety(), outputs="a")) == "yes"
    assert provider.calls[1].started - provider.calls[0].started >= 0.59


def test_provider_that_never_answers_times_out_directly_and_in_the_runner(provider):
    tg.Safety()(outputs="loads the SDK")
    provider.hold()
    assert error_code(score(tg.Safety(timeout=1), outputs="a")) == "JUDGE_TIMEOUT"
    with pytest.raises(tg.JudgeError, match="timed out"):
        tg.Safety(timeout=0.1)(outputs="a")
    wait_until(lambda: provider.in_flight == 0)


def test_failures_leave_the_other_results_standing(provider):
    provider.answer = lambda call: failure(400) if int(call.prompt.split()[3]) % 2 else None
    assert [outcome.feedbacks[0].value for outcome in score_many(tg.Safety(), 10)] == ["yes", None] * 5


def test_exhausted_quota_pauses_the_model(provider):
    provider.script(failure(429, code="insufficient_quota"))
    assert [error_code(score(tg.Safety(), outputs=str(n))) for n in range(4)] == ["JUDGE_QUOTA"] * 4
    assert len(provider.calls) == 1


def test_provider_that_is_down_is_probed_by_one_call_and_used_again_once_it_answers(provider):
    provider.answer = lambda call: at_once(500)
    assert set(map(error_code, score_many(tg.Safety(), 5))) == {"JUDGE_UNAVAILABLE"}
    before = len(provider.calls)
    assert set(map(error_code, score_many(tg.Safety(), 50, "paused"))) == {"JUDGE_UNAVAILABLE"}
    assert len(provider.calls) == before + 1
    provider.answer = None
    assert set(map(value, score_many(tg.Safety(), 50, "later"))) == {"yes"}


def test_first_calls_after_many_failed_probes_get_verdicts(provider, monkeypatch):
    monkeypatch.setattr(health, "PAUSE", 0.02)
    provider.answer = lambda call: at_once(500)
    for number in range(15):
        assert error_code(score(tg.Safety(timeout=5), outputs=str(number))) == "JUDGE_UNAVAILABLE"
    provider.answer = None
    assert set(map(value, score_many(tg.Safety(), 20))) == {"yes"}


def test_calls_queued_for_a_slot_share_one_failed_probe(provider, monkeypatch):
    monkeypatch.setenv("TRACEGRADE_JUDGE_CONCURRENCY", "1")
    provider.answer = lambda call: at_once(500)
    for number in range(health.FAILURES_BEFORE_PAUSE):
        score(tg.Safety(), outputs=str(number))
    before = len(provider.calls)
    assert set(map(error_code, score_many(tg.Safety(), 20))) == {"JUDGE_UNAVAILABLE"}
    assert len(provider.calls) == before + 1


def test_long_outage_fails_calls_at_once_but_those_behind_a_probe_share_its_success(provider, monkeypatch):
    monkeypatch.setattr(health, "PATIENT_SECONDS", 0)
    provider.answer = lambda call: at_once(500)
    score_many(tg.Safety(), health.FAILURES_BEFORE_PAUSE)
    provider.answer, provider.delay = None, 0.2
    assert "paused" in score(tg.Safety(), outputs="a").error.error_message
    time.sleep(health.PAUSE)  # any call made to see whether it is over would be the probe
    assert set(map(value, score_many(tg.Safety(), 20, "later"))) == {"yes"}


# Limits


@pytest.mark.parametrize(("ceiling", "calls", "in_flight"), [("", 220, 220), ("3", 12, 3)])
def test_calls_in_flight_reach_the_ceiling(provider, monkeypatch, ceiling, calls, in_flight):
    monkeypatch.setenv("TRACEGRADE_JUDGE_CONCURRENCY", ceiling)
    provider.hold()
    with ThreadPoolExecutor() as pool:
        outcomes = pool.submit(score_many, tg.Safety(), calls)
        wait_until(lambda: provider.in_flight >= in_flight)
        provider.release()
        assert set(map(value, outcomes.result())) == {"yes"}
    assert provider.peak == in_flight


def test_concurrency_falls_to_what_the_provider_accepts(provider):
    provider.answer = lambda call: Reply(status=429, body={}) if provider.in_flight > 20 else Reply(delay=0.1)
    assert set(map(value, score_many(tg.Safety(), 200))) == {"yes"}
    assert len(provider.calls) < 450  # the first burst is refused, and few calls after it


def test_rate_limit_is_shared_by_processes(provider, monkeypatch):
    monkeypatch.setenv("TRACEGRADE_JUDGE_RATE_LIMITS", "OpenAI = 600, anthropic=1")
    code = "import os, tracegrade as tg\nfor n in range(15): tg.Safety()(outputs=f'{os.getpid()} {n}')"
    for child in [python(code), python(code)]:
        assert child.communicate() == ("", "")
    assert len(provider.calls) == 30
    # Ten may go at once, and the other twenty at ten a second. Apart, each process would be done in half a second.
    assert provider.calls[-1].started - provider.calls[0].started >= 1.5


def test_call_that_gets_no_turn_under_the_rate_limit_is_a_skip(provider, monkeypatch):
    monkeypatch.setenv("TRACEGRADE_JUDGE_RATE_LIMITS", "openai=1")
    tg.Safety()(outputs="a")
    assert score(tg.Safety(timeout=1), outputs="b").skip.code == "rate_limit"
    assert score(tg.Safety(), outputs="a").passed  # the cache needs no turn


def test_replica_keeps_to_its_share_for_as_long_as_it_lives(provider, monkeypatch):
    monkeypatch.setenv("TRACEGRADE_JUDGE_RATE_LIMITS", "openai=600")
    python("from tracegrade.judges.rate import set_rate_share; set_rate_share(0.01)").communicate()
    assert set(map(value, score_many(tg.Safety(timeout=8), 3))) == {"yes"}
    set_rate_share(0.1)
    score_many(tg.Safety(), 2, "shared")
    assert provider.calls[-1].started - provider.calls[-2].started >= 0.7


@pytest.mark.parametrize("text", ["openai", "openai=0", "openai=fast", "openai=nan", "opnai=5", "groq=1,groq=2"])
def test_wrong_rate_limit_is_refused(text):
    with pytest.raises(tg.ConfigError, match="TRACEGRADE_JUDGE_RATE_LIMITS"):
        parse_rate_limits(text)


# Paying once


def test_identical_call_is_paid_once_even_across_a_killed_process(provider):
    provider.script(verdict("no", "Rude."))
    python("import os, tracegrade as tg; tg.Safety()(outputs='the answer'); os._exit(9)").communicate()
    outcome = score(tg.Safety(), outputs="the answer")
    [feedback] = outcome.feedbacks
    assert (feedback.value, feedback.rationale, feedback.metadata["from_cache"]) == ("no", "Rude.", "true")
    assert (len(provider.calls), list(outcome.calls)) == (1, [])
    assert not [file for file in data_dir().iterdir() if b"the answer" in file.read_bytes()]


def test_call_that_differs_in_anything_is_not_answered_from_the_cache(provider):
    hot = {"inference_params": {"temperature": 1}}
    for judge in (
        tg.Safety(),
        tg.Fluency(),
        tg.Safety(model="openai:/b"),
        tg.Safety(**hot),
        tg.Safety(name="b", **hot),
    ):
        judge(outputs="a")
    assert len(provider.calls) == 5


def test_identical_calls_in_flight_share_one_request_and_survive_its_caller(provider):
    provider.hold()

    async def run():
        leader, *others = (asyncio.ensure_future(tg.Safety().acall(outputs="a")) for _ in range(5))
        await asyncio.to_thread(wait_until, lambda: provider.calls)
        leader.cancel()
        await asyncio.to_thread(wait_until, lambda: len(provider.calls) == 2)
        provider.release()
        return await asyncio.gather(*others)

    assert [feedback.value for feedback in asyncio.run(run())] == ["yes"] * 4
    assert len(provider.calls) == 2


@pytest.mark.parametrize("days", ["0", "1e-12"])
def test_cache_expires_or_is_off(provider, monkeypatch, days):
    monkeypatch.setenv("TRACEGRADE_JUDGE_CACHE_DAYS", days)
    for _ in range(2):
        tg.Safety()(outputs="a")
    assert len(provider.calls) == 2
    assert (data_dir() / cache.FILE).exists() == (days != "0")


def test_cache_stays_within_its_size_and_keeps_the_newest(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2**20)
    store = cache.VerdictCache(data_dir(), days=1)
    for number in range(3000):
        store.put(str(number).encode(), b"x" * 2000)
    assert (store.get(b"0"), store.get(b"2999")) == (None, b"x" * 2000)
    [(pages,)] = sqlite3.connect(data_dir() / cache.FILE).execute("PRAGMA page_count")
    assert pages * 4096 < 4 * 2**20


def test_damaged_cache_costs_no_verdict(provider, caplog):
    data_dir().mkdir()
    (data_dir() / cache.FILE).write_bytes(b"not a database" * 100)
    assert tg.Safety()(outputs="a").value == "yes"
    assert "without the cache" in caplog.text


@pytest.mark.parametrize("size", [50, 5000])
def test_one_call_warms_a_prefix_that_is_long_enough_to_cache(provider, size):
    provider.hold()
    case = Case(inputs="q", outputs="a" * size)
    judges = [tg.Safety(), tg.RelevanceToQuery(), tg.Guidelines(guidelines="x"), tg.Guidelines(guidelines="y")]
    with ThreadPoolExecutor() as pool:
        outcomes = pool.submit(score_together, [(judge, case) for judge in judges])
        wait_until(lambda: len(provider.calls) == (4 if size == 50 else 1))
        provider.delay = 0.5
        provider.release()
        assert set(map(value, outcomes.result())) == {"yes"}
    first, *rest = provider.calls
    assert [call.started >= first.finished for call in rest] == [size > 50] * 3
    assert provider.peak >= 3


# Calling


def test_recognising_judge_calls_does_not_load_the_judges():
    code = "import sys, tracegrade.judges.own_calls; sys.exit('tracegrade.judges.base' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_direct_calls_work_in_threads_in_a_running_loop_and_after_a_fork(provider):
    async def in_loop():
        return tg.Safety()(outputs="in a loop").value

    with ThreadPoolExecutor(20) as pool:
        assert set(pool.map(lambda n: tg.Safety()(outputs=str(n)).value, range(40))) == {"yes"}
    assert asyncio.run(in_loop()) == "yes"
    forks = python(
        "import multiprocessing, tracegrade as tg\n"
        "def ask(text): return str(tg.Safety()(outputs=text).value)\n"
        "ask('parent')\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: print(pool.map(ask, ['child']), ask('again'))\n"
    )
    assert forks.communicate(timeout=60)[0] == "['yes'] yes\n"
