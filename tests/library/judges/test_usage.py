"""Every token that a scorer spends is counted, once."""

import asyncio
import threading

import pytest

import tracegrade as tg
from tests.support.provider import Reply
from tests.support.servers import wait_until
from tracegrade.scoring.case import Case
from tracegrade.scoring.runner import Runner

CASE = Case(None, inputs="Hi?", outputs="Hello.")
CLAUDE = {"input_tokens": 5, "output_tokens": 7, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}


def chat(prompt, completion, **more):
    return {"prompt_tokens": prompt, "completion_tokens": completion, **more}


@pytest.mark.parametrize(
    ("usage", "counted"),
    [
        (chat(50, 74, total_tokens=124, completion_tokens_details={"reasoning_tokens": 62}), (50, 74, 0, 0)),
        (chat(50, 12, total_tokens=124), (50, 74, 0, 0)),
        (chat(50, 6, completion_tokens_details={"reasoning_tokens": 89}), (50, 95, 0, 0)),
        (chat(50, 6, total_tokens=None, prompt_tokens_details=None), (50, 6, 0, 0)),
        (chat(50, 6, prompt_tokens_details={"cached_tokens": 10, "cache_write_tokens": 30}), (50, 6, 10, 30)),
        (chat(5, 6, total_tokens=41, cache_creation_input_tokens=30), (35, 6, 0, 30)),
        (chat(50, 6, cache_read_input_tokens=30, cache_creation_input_tokens=10), (50, 6, 30, 10)),
        (CLAUDE, (125, 7, 100, 20)),
    ],
)
def test_thinking_and_cache_writes_are_counted(provider, usage, counted):
    text = '{"result": "yes"}'
    provider.script(Reply(body={"choices": [{"message": {"content": text}}], "content": text, "usage": usage}))
    [call] = Runner(tg.Safety(model="anthropic:/claude" if usage is CLAUDE else None)).score(CASE).calls
    assert (call.input_tokens, call.output_tokens, call.cached_tokens, call.cache_write_tokens) == counted


def test_calls_inside_nested_ensembles_count_once(provider):
    wrapping = tg.scorer(lambda outputs: tg.Fluency()(outputs=outputs), name="wrapping")
    inner = tg.make_scorer_ensemble(name="inner", scorers=[tg.Safety(), wrapping], ensemble_fn="agg_all")
    outer = tg.make_scorer_ensemble(name="outer", scorers=[inner, tg.RelevanceToQuery()], ensemble_fn="agg_all")
    assert len(Runner(outer).score(CASE).calls) == len(provider.calls) == 3


def test_calls_before_and_after_a_timeout_are_counted(provider):
    released, finished = threading.Event(), threading.Event()

    @tg.scorer
    def stalls(outputs):
        if not released.is_set():
            tg.Safety()(outputs=outputs)
            released.wait(30)
            tg.Fluency()(outputs=outputs)
            finished.set()
        return True

    tg.Safety()(outputs="Loads the client.")
    runner = Runner(tg.make_scorer_ensemble(name="panel", scorers=[stalls], ensemble_fn="agg_all"), 1)
    first = asyncio.run(runner.ascore(CASE))
    assert "timed out" in first.error.error_message
    released.set()
    wait_until(finished.is_set)
    assert len(first.calls) + len(runner.score(CASE).calls) == 2
