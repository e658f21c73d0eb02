"""The budget in a real collector, with a scripted model."""

import itertools
import sqlite3
from contextlib import closing

import pytest

from tests.support import spans as build
from tests.support.provider import MODEL, Reply
from tests.support.servers import wait_until

NUMBERS = itertools.count()  # answers differ, so that no verdict comes from the cache


def roots_after(collector, backend, count):
    traces = [build.rag(f"Returns take {next(NUMBERS)} days.") for _ in range(count)]
    collector.send([span for trace in traces for span in trace])
    return [backend.wait_for(trace[0]) for trace in traces]


def test_a_spent_budget_stays_spent_across_a_restart_and_free_scorers_carry_on(serve, backend, provider):
    # A token costs 1, so the first call spends it all.
    terms = {"budget": "$100/month", "prices": f"{MODEL}=1000000/1000000"}
    collector = serve(backend, environment=provider.env(), scorers="safety,pii_detection", **terms)
    roots = roots_after(collector, backend, 20)
    assert sum("safety" in build.assessments(root) for root in roots) == len(provider.calls) == 1
    spent = collector.metric("budget_spent", scorer="safety")
    assert spent >= 100
    assert collector.stop() == 0

    collector.start()
    assert collector.metric("budget_spent", scorer="safety") == spent
    for root in roots_after(collector, backend, 5):
        assert build.attributes(root)["tracegrade.skipped.safety"].startswith("over budget")
        assert build.assessments(root).keys() == {"pii_detection"}
    assert len(provider.calls) == 1


def test_a_provider_that_reports_no_tokens_spends_the_budget_too(serve, backend, provider):
    provider.answer = lambda call: Reply(body={"choices": [{"message": {"content": '{"result": "yes"}'}}]})
    collector = serve(backend, environment=provider.env(), scorers="safety", budget="100 tokens/month")
    roots_after(collector, backend, 1)
    [root] = roots_after(collector, backend, 1)
    assert build.attributes(root)["tracegrade.skipped.safety"].startswith("over budget")
    assert len(provider.calls) == 1


def test_an_ensemble_of_paid_judges_is_held_to_the_budget_although_the_default_model_is_local(serve, backend, provider):
    code = f"""
        members = [Safety(model="{MODEL}"), Fluency(model="{MODEL}")]
        panel = make_scorer_ensemble(name="panel", scorers=members, ensemble_fn="agg_all")
        exact = ToolCallCorrectness(model="{MODEL}", should_exact_match=True)
    """
    environment = provider.env("local:/Xenova/all-MiniLM-L6-v2")
    collector = serve(
        backend,
        environment=environment,
        code=code,
        scorers="checks.py:panel,checks.py:exact",
        budget="100 tokens/month",
    )
    roots = roots_after(collector, backend, 10)
    assert sum("panel" in build.assessments(root) for root in roots) == 1
    assert len(provider.calls) == 2
    assert all("expectations" in build.attributes(root)["tracegrade.skipped.tool_call_correctness"] for root in roots)


def test_judges_on_a_scorers_own_threads_are_charged_and_stay_stopped_after_a_restart(serve, backend, provider):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(2)

        @scorer
        def both(outputs):
            return all(pool.map(lambda judge: judge(outputs=outputs).value == "yes", [Safety(), Fluency()]))
    """
    collector = serve(backend, environment=provider.env(), code=code, budget="100 tokens/month")
    roots_after(collector, backend, 1)
    assert collector.metric("budget_spent", scorer="both") > 100
    assert collector.stop() == 0
    [root] = roots_after(collector.start(), backend, 1)
    assert build.attributes(root)["tracegrade.skipped.both"].startswith("over budget")
    assert len(provider.calls) == 2


@pytest.mark.parametrize(("kind", "most"), [("async def", 1), ("def", 2)])
def test_a_burst_does_not_pass_the_budget_before_code_is_seen_to_call_a_judge(serve, backend, provider, kind, most):
    code = f"""
        import time

        @scorer
        {kind} wrapped(outputs):
            time.sleep({0.7 * (most - 1)})  # so that it leaves the quick scorers' worker, where its first call runs on
            return Safety()(outputs=outputs)
    """
    collector = serve(backend, environment=provider.env(), code=code, budget="100 tokens/month", workers=1)
    skips = [build.attributes(root).get("tracegrade.skipped.wrapped") for root in roots_after(collector, backend, 30)]
    assert 1 <= len(provider.calls) == skips.count(None) <= most
    assert all(skip.startswith("over budget") for skip in filter(None, skips))


def test_a_damaged_record_of_spending_does_not_stop_start_up(serve, backend, tmp_path):
    collector = serve(backend, budget="100 tokens/month")
    assert collector.stop() == 0
    with closing(sqlite3.connect(tmp_path / "data" / "journal.db")) as db, db:
        db.execute("REPLACE INTO state VALUES ('budget', x'c1c1')")
    assert collector.start().metric("damaged_total") == 1


def test_heavy_traffic_lowers_the_rate_and_assessments_record_it(serve, backend, provider):
    collector = serve(backend, environment=provider.env(), scorers="safety,pii_detection", budget="60000 tokens/month")
    recorded = []

    def lowered():
        for root in roots_after(collector, backend, 10):
            found = build.assessments(root)
            assert found["pii_detection"]["tracegrade.sample_rate"] == 1
            recorded.extend([found["safety"]["tracegrade.sample_rate"]] if "safety" in found else [])
        return collector.metric("budget_rate_factor") < 1

    wait_until(lowered, 60)
    assert recorded[0] == 1
    assert collector.metric("budget_spent") < 60_000
    roots = roots_after(collector, backend, 200)
    rates = [found["tracegrade.sample_rate"] for root in roots if (found := build.assessments(root).get("safety"))]
    assert len(rates) < 200 and all(rate < 1 for rate in rates)


def test_a_budget_in_money_needs_the_models_price(serve, backend, provider):
    collector = serve(backend, start=False, environment=provider.env(), scorers="safety", budget="$50/month")
    done = collector.run("serve")
    assert done.returncode == 2
    assert f"{MODEL} has no price" in done.stderr
