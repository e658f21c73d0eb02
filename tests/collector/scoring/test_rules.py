"""`also_when` in a running collector."""

import pytest

from tests.support.provider import MODEL
from tests.support.servers import wait_until
from tests.support.spans import assessments, attributes, rag

CASCADE = """
import asyncio

def start(check, rate=0, **more):
    check.register().start(sampling_config=ScorerSamplingConfig(rate, **more))

@scorer
def polite(outputs: str):
    return "rude" not in outputs

@scorer
async def sizes(outputs: str):
    await asyncio.sleep(0.01)
    return [Feedback("words", len(outputs.split())), Feedback("letters", len(outputs))]

def named(name):
    return scorer(lambda outputs: Feedback(value="no", rationale=name), name=name)

start(polite, 1)
start(sizes, 1)
start(named("why"), also_when="feedback.polite = 'false'")
start(named("second_opinion"), also_when="feedback.why = 'no' AND text LIKE '%very%'")
start(named("long"), also_when="feedback.words > 5")
start(named("limited"), also_when="feedback.polite = 'no'", filter_string="service = 'bank'")
start(named("both"), 1, also_when="feedback.polite = 'false'")
start(named("hen"), 1, also_when="feedback.egg = 'no'")
start(named("egg"), also_when="feedback.hen = 'no'")
start(named("blind"), 1, filter_string="feedback.polite = 'false'")
"""


def ways(span):
    return {name: event["tracegrade.selected_by"] for name, event in assessments(span).items()}


def test_one_scorers_result_starts_another_and_only_the_sample_is_in_the_rates(serve, backend):
    collector = serve(backend, code=CASCADE)
    fine, rude, very, long, bank = map(rag, ["Fine.", "A rude one.", "So very rude.", "a b c d e f", "rude"])
    collector.send(fine + rude + very + long)
    collector.send(bank, service="bank")

    sampled = dict.fromkeys(["polite", "words", "letters", "both"], "sample")
    assert ways(backend.wait_for(fine[0])) == sampled
    assert ways(backend.wait_for(rude[0])) == sampled | {"why": "rule"}
    assert ways(backend.wait_for(very[0])) == sampled | {"why": "rule", "second_opinion": "rule"}
    assert ways(backend.wait_for(long[0])) == sampled | {"long": "rule"}
    assert ways(backend.wait_for(bank[0])) == sampled | {"why": "rule", "limited": "rule"}
    root = backend.wait_for(rude[0])
    assert attributes(root)["eval.why"] == "no"
    assert "tracegrade.sample_rate" not in assessments(root)["why"]

    assert collector.metric("targeted_results_total", scorer="why", verdict="fail", selected_by="rule") == 3
    assert collector.metric("failures_per_call", scorer="why", selected_by="rule") == 1
    assert collector.metric("failures_per_call", scorer="polite", selected_by="sample") == 3 / 5
    assert collector.metric("results_total", scorer="why") == collector.metric("score_count", name="why") == 0
    assert collector.metric("results_total", scorer="both") == 5
    assert collector.metric("targeted_results_total", scorer="both") == 0

    assert collector.log.count("make a cycle") == 2
    assert "'hen' waits for 'egg', which waits for 'hen'" in collector.log
    assert ", hen (" not in collector.log
    assert "why (0% + when feedback.polite = 'false')" in collector.log
    [warning] = [line for line in collector.log.splitlines() if "The filter of" in line]
    assert "'blind'" in warning
    assert "also_when" in warning


RENAMED = """
def gives(name, result):
    return scorer(lambda outputs: Feedback(result, "bad"), name=name)

gives("first", "tone").register().start(sampling_config=ScorerSamplingConfig(1))
for name, result, follows in ("third", "fix", "cause"), ("second", "cause", "tone"), ("fourth", "cost", "fix"):
    gives(name, result).register().start(sampling_config=ScorerSamplingConfig(also_when=f"feedback.{follows} = 'bad'"))
"""


def test_a_chain_holds_where_results_are_not_named_after_their_scorers(serve, backend):
    collector, trace = serve(backend, code=RENAMED), rag()
    collector.send(trace)
    assert ways(backend.wait_for(trace[0])) == {"tone": "sample", "cause": "rule", "fix": "rule", "cost": "rule"}


def test_a_first_burst_of_long_matches_leaves_the_budget_to_the_sample(serve, backend, provider):
    code = """
        Safety().register().start(sampling_config=ScorerSamplingConfig(1, filter_string="service = 'bank'"))
        NoRefusal().register().start(sampling_config=ScorerSamplingConfig(also_when="service = 'shop'"))
    """
    settings = {"budget": "500000 tokens/month", "judge_model": MODEL}
    collector, sampled = serve(backend, code=code, environment=provider.env(), **settings), rag()
    collector.send([span for number in range(40) for span in rag(f"{number} " + "word " * 12_000)])
    collector.wait_until_settled()
    collector.send(sampled, service="bank")
    assert assessments(backend.wait_for(sampled[0]))["safety"]["tracegrade.sample_rate"] == 1
    assert collector.metric("targeted_results_total", verdict="pass") > 0


@pytest.mark.slow
def test_a_sample_that_waits_for_its_model_goes_before_another_judges_rule(serve, backend, provider):
    code = """
        Safety().register().start(sampling_config=ScorerSamplingConfig(1))
        brief = Guidelines(guidelines="No waffle.")
        brief.register().start(sampling_config=ScorerSamplingConfig(also_when="service = 'shop'"))
    """
    provider.delay = 0.15
    collector = serve(backend, code=code, environment=provider.env(), judge_concurrency=1, hold_seconds=600)
    collector.send([span for number in range(25) for span in rag(f"Answer {number}.")])
    collector.wait_until_settled(120)
    is_rule = ["No waffle." in call.system + call.prompt for call in provider.calls]
    assert (len(is_rule), sum(is_rule)) == (50, 25)
    assert all(is_rule[-12:])


GATED = """
import asyncio, pathlib

@scorer
async def first(outputs: str):
    with open("calls", "a") as calls:
        calls.write(".")
    return False

@scorer
async def second(outputs: str):
    pathlib.Path("asked").touch()
    while not pathlib.Path("open").exists():
        await asyncio.sleep(0.02)
    return "no"

first.register().start(sampling_config=ScorerSamplingConfig(1))
second.register().start(sampling_config=ScorerSamplingConfig(0, also_when="feedback.first = 'false'"))
"""


def test_a_cascade_that_a_restart_cuts_short_goes_on_from_its_saved_result(serve, backend, tmp_path):
    collector = serve(backend, code=GATED, hold_seconds=0.5)
    trace = rag()
    collector.send(trace)
    wait_until((tmp_path / "asked").exists)
    root = backend.wait_for(trace[0])
    assert attributes(root)["tracegrade.verdict"] in ("fail", "pending")
    collector.send(rag()[1:2])  # the journal writes in order, so the first result is on disk once this is
    collector.kill()

    (tmp_path / "open").touch()
    collector.start()
    late = lambda: [ways(span)["second"] for span in backend.evaluations(root) if "second" in ways(span)]  # noqa: E731
    assert wait_until(late) == ["rule"]
    assert (tmp_path / "calls").read_text() == "."


def test_a_trace_keeps_its_rule_when_the_scorers_change_while_it_waits(serve, backend, tmp_path):
    third = """
@scorer
def third(outputs):
    return True

third.register().start(sampling_config=ScorerSamplingConfig(also_when="feedback.second = 'no'"))
"""
    collector, traces = serve(backend, code=GATED + third, hold_seconds=600), [rag() for _ in range(20)]
    collector.send([span for trace in traces for span in trace])
    wait_until(lambda: collector.metric("results_total", scorer="first") == 20)
    (tmp_path / "checks.py").write_text("from tracegrade import *\nleaks = PIIDetection()")
    collector.wait_for_log("Scorers changed")
    (tmp_path / "open").touch()
    for trace in traces:
        assert ways(backend.wait_for(trace[0])) == {"first": "sample", "second": "rule", "third": "rule"}


def test_a_rule_from_the_command_line_is_followed_and_its_result_is_found_in_jaeger(serve, jaeger, tmp_path):
    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.http_url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    code = "@scorer\ndef diagnosis(outputs):\n    return 'leak'"
    collector = serve(code=code, scorers="pii_detection", environment=environment)
    typo = collector.run("scorers", "start", "checks.py:diagnosis", "--also-when", "feedback.pii_detecton = 'no'")
    assert "Did you mean 'pii_detection'?" in typo.stderr
    started = collector.run("scorers", "start", "diagnosis", "--also-when", "feedback.pii_detection = 'no'")
    assert "on 0% of traces, and also when feedback.pii_detection = 'no'" in started.stdout
    assert not started.stderr

    clean, leaky = rag(), rag("Write to ann@example.com.")
    collector.send(clean + leaky, service="rules")
    wait_until(lambda: len(jaeger.find("rules", {})) == 2)
    for tags in {"eval.diagnosis": "leak"}, {"tracegrade.selected_by": "rule"}:
        assert wait_until(lambda tags=tags: jaeger.find("rules", tags)) == {leaky[0].trace_id.hex()}
