"""`on_spans` in a running collector."""

from tests.support.provider import Provider, verdict
from tests.support.servers import wait_until
from tests.support.spans import assessments, attributes, rag
from tests.support.team import BILLING, CHECKS, REFUNDS, team


def test_a_sub_agent_s_verdict_is_found_in_jaeger(serve, jaeger):
    code = f"{CHECKS}\nbilling_safety = Safety(name='billing_safety', on_spans={BILLING!r})"
    good, bad, other = team(5, 6, 7), team(5, 500, 0, "ten", said="Pay up, fool."), rag()
    with Provider(answer=lambda call: verdict("no") if "fool" in call.prompt else None) as provider:
        environment = provider.env() | {"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.http_url}
        collector = serve(code=code, environment=environment, hold_seconds=60)
        collector.send(good + bad + other, "teams")
        collector.wait_until_settled()
    assert len(provider.calls) == 2

    failing = {bad[0].trace_id.hex()}
    wait_until(lambda: len(jaeger.find("teams", {})) == 3)
    assert jaeger.find("teams", {"eval.billing_safety": "no"}) == failing
    assert jaeger.find("teams", {"tracegrade.verdict": "fail"}) == failing
    assert jaeger.find("teams", {"tracegrade.verdict": "pass"}) == {good[0].trace_id.hex()}
    stored = {one["spanId"]: one for one in jaeger.spans(bad[0].trace_id.hex())}
    assert [len(stored[one.span_id.hex()].get("events", ())) for one in bad] == [0, 2, 0, 1, 1, 0, 1]

    def count(metric, **labels):
        return collector.metric(metric, scorer="refund_is_small", **labels)

    assert [count("results_total", verdict=each) for each in ("pass", "fail", "skip", "error")] == [4, 1, 1, 1]
    assert [count("scorer_traces_total", stage=each) for each in ("seen", "filtered", "scored")] == [3, 1, 2]


def test_a_result_follows_a_span_that_has_left_and_a_call_that_hangs_costs_only_its_span(serve, backend):
    code = f"""
        import time

        @scorer(on_spans={REFUNDS!r}, timeout=3)
        def small(inputs):
            time.sleep(600 if inputs["amount"] == 2 else 0)
            return inputs["amount"] <= 100
    """
    collector = serve(backend, code=code, hold_seconds=0.5)
    root, *below = team(1, 2, 300)
    collector.send(below)
    backend.wait_for_all(below)
    collector.send([root])
    collector.wait_until_settled()

    passed, hung, failed = (assessments(*backend.evaluations(one))["small"] for one in below[2:])
    assert [each["gen_ai.evaluation.score.label"] for each in (passed, failed)] == ["true", "false"]
    assert "timed out after 3 s" in hung["tracegrade.error_message"]
    [rolled_up] = map(attributes, backend.evaluations(root))
    assert (rolled_up["eval.small"], rolled_up["tracegrade.verdict"]) == (False, "fail")
    assert backend.repeats() == 0


def test_decision_judges_make_one_request_a_span_and_the_budget_counts_each(serve, backend):
    code = f"""
        options = dict(feedback_value_type=bool, model_api="decisions", on_spans={REFUNDS!r})
        judges = [make_judge(name, "Is {{{{ inputs }}}} " + name + "?", **options) for name in ("fair", "usual")]
    """
    with Provider() as provider:
        collector = serve(backend, code=code, environment=provider.env(), budget="1000000 tokens/day")
        collector.send(team(1, 2, 3))
        collector.wait_until_settled()
    tokens = sum(collector.metric("judge_tokens_total", kind=kind) for kind in ("input", "output"))
    assert len(provider.calls) == collector.metric("judge_call_seconds_count") == 3
    assert collector.metric("budget_spent") == tokens > 0
