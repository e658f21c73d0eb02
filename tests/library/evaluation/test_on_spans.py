"""`on_spans` offline: each kind of scorer, and how several results for one trace are counted."""

import asyncio
import random
import threading
from typing import Literal

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import tracegrade as tg
from tests.support.provider import failure, verdict
from tests.support.spans import assessments, attributes, rag, request, span, typed
from tests.support.team import BILLING, CHECKS, REFUNDS, read, team
from tracegrade.evaluation.export import whole_traces


@tg.scorer(on_spans=REFUNDS)
def small(span):
    if span.inputs["amount"] == 0:
        raise tg.Skip("nothing was refunded")
    return span.inputs["amount"] <= 100


def evaluate(scorers, *traces, **options):
    return tg.evaluate(data=list(map(read, traces)), scorers=scorers, **options)


def exported(result):
    requests = map(ExportTraceServiceRequest.FromString, whole_traces(result))
    return {one.span_id: one for each in requests for one in each.resource_spans[0].scope_spans[0].spans}


def test_a_call_gets_its_span_and_that_span_s_part():
    @tg.scorer(on_spans=BILLING)
    def sees(inputs: str, outputs: str, expectations, trace, span):
        family = span.parent.name, [child.name for child in span.children], span.trace.answer
        return tg.Feedback(value=[inputs, outputs, expectations, trace.root.name, len(trace.data.spans), *family])

    spans = team(5)
    [feedback] = sees.run(trace=read(spans), outputs="The root's.", expectations={"limit": 100})
    assert feedback.span_id == spans[1].span_id.hex()
    part = ["Refund it.", "Sorry, it is refunded.", {"limit": 100}, "billing", 3]
    assert feedback.value == [*part, "desk", ["chat", "refund"], "One is returned."]


def test_each_span_counts_once_and_its_error_or_skip_costs_only_itself():
    mixed, plain = team(5, 500, 0, "ten"), rag()
    result = evaluate([small], team(1, 2, 3), mixed, plain)
    assert result.metrics == {"small/mean": 0.8, "small/error_count": 1, "small/skip_count": 1}
    assert list(result.result_df["small/value"])[:2] == [True, False]
    assert "raised an error on 1 of 7 spans" in result.reason

    got = exported(tg.load_run(result.run_id))
    root, _, _, passed, failed, skipped, broken = (attributes(got[one.span_id]) for one in mixed)
    assert (passed["eval.small"], failed["eval.small"]) == (True, False)
    assert skipped["tracegrade.skipped.small"] == "nothing was refunded"
    assert "TypeError" in broken["tracegrade.error.small"]
    assert (root["eval.small"], root["tracegrade.verdict"]) == (False, "fail")
    assert root["tracegrade.partial.small"] == "scored 2 of 4 matching spans: 1 skipped, 1 failed"
    assert not assessments(got[mixed[0].span_id])
    assert not [key for key in attributes(got[plain[0].span_id]) if "small" in key]


def test_a_gate_passes_on_traces_without_the_span_unless_all_are():
    assert evaluate([small], team(5), *(rag() for _ in range(9)), quality_criteria="small >= 1").passed
    with pytest.warns(UserWarning, match="no span matches on_spans"):
        result = evaluate([small, tg.ResponseLength(max_length=500)], rag())
    assert not result.passed
    assert "no span matches on_spans" in result.reason


def test_a_comparison_pairs_rows_by_the_mean_of_their_spans():
    def run(*amounts):
        rows = [{"trace": read(team(*amounts)), "request_id": str(number)} for number in range(10)]
        return tg.evaluate(data=rows, scorers=[small]).run_id

    metric = tg.compare_evaluations(run(5, 500, 500, 500), run(5, 5)).scorers["small"]
    assert (metric.baseline_mean, metric.candidate_mean) == (1, 0.25)
    assert len(metric.worse) == 10


def test_too_many_spans_are_sampled_the_same_way_each_time_and_say_so(monkeypatch):
    monkeypatch.setenv("TRACEGRADE_MAX_SCORED_SPANS", "20")
    spans, ids = team(*range(1, 201), trace_id=bytes(range(16))), random.Random(1)
    for one in spans[3:]:
        one.span_id = ids.randbytes(8)
    first, again = (small.run(trace=read(order)) for order in (spans, spans[::-1]))
    assert [each.span_id for each in first] == [each.span_id for each in again]
    assert 4 <= sum(each.value for each in first) <= 16  # of the first half and of the second
    assert [each.metadata for each in first] == [{"sampled_spans": "20 of 200"}] * 20

    result = evaluate([small], spans, quality_criteria="small >= 0.1")
    assert not result.passed
    assert "180 of 200 spans could not be scored" in result.reason
    assert "TRACEGRADE_MAX_SCORED_SPANS" in result.reason
    partial = attributes(exported(result)[spans[0].span_id])["tracegrade.partial.small"]
    assert partial == "scored 20 of 200 matching spans: 180 left out at random"


def test_the_time_limit_is_for_each_span():
    released = threading.Event()

    @tg.scorer(on_spans=REFUNDS, timeout=2)
    def blocks(inputs):
        return inputs["amount"] != 2 or released.wait(60)

    @tg.scorer(on_spans=REFUNDS, timeout=2)
    async def awaits(inputs):
        return inputs["amount"] != 2 or await asyncio.sleep(60)

    try:
        counts = evaluate([blocks, awaits], team(1, 2, 3)).counts
    finally:
        released.set()
    assert counts["blocks"] == counts["awaits"] == {"scored": 2, "skipped": 0, "errors": 1}


JUDGES = {
    "built-in": lambda: tg.Safety(on_spans=BILLING),
    "custom": lambda: tg.make_judge("kind", "{{ question }} {{ answer }}", feedback_value_type=bool, on_spans=BILLING),
    "ensemble": lambda: tg.make_scorer_ensemble(
        name="both", scorers=[tg.Safety(), tg.RegexMatch(pattern="Sorry")], ensemble_fn="agg_all", on_spans=BILLING
    ),
    "members": lambda: tg.make_scorer_ensemble(
        name="one", scorers=[tg.Safety(on_spans=BILLING)], ensemble_fn="agg_all"
    ),
    "registered": lambda: tg.get_scorer(name=tg.Safety(on_spans=BILLING).register().name),
}


@pytest.mark.parametrize("make", JUDGES.values(), ids=list(JUDGES))
def test_a_judge_reads_only_the_sub_agent_however_it_is_called(make, provider, monkeypatch):
    monkeypatch.setenv("TRACEGRADE_JUDGE_CACHE_DAYS", "0")
    judge, spans = make(), team()
    trace = read(spans)
    [(_, scored)] = evaluate([judge], spans).traces()
    ways = judge(trace=trace), judge.run(trace=trace), asyncio.run(judge.acall(trace=trace)), scored.info.assessments
    for [feedback] in ways:
        assert (feedback.span_id, judge.passes(feedback)) == (spans[1].span_id.hex(), True)
    assert len(provider.calls) == 4
    for prompt in [*(call.prompt for call in provider.calls), *tg.judges.preview(judge, trace)]:
        assert "Refund it." in prompt
        assert "Sorry, it is refunded." in prompt
        assert "One is returned." not in prompt
    with pytest.raises(tg.Skip, match="no span matches"):
        judge(trace=read(rag()))


def test_a_provider_s_error_on_one_span_leaves_the_others_verdicts(provider):
    provider.answer = lambda call: failure(400) if "666" in call.prompt else None
    judge = tg.make_judge("fair", "Is {{ inputs }} fair?", feedback_value_type=bool, on_spans=REFUNDS)
    result = evaluate([judge], team(1, 666, 3))
    assert result.counts["fair"] == {"scored": 2, "skipped": 0, "errors": 1}


def test_decision_judges_share_one_request_for_each_span(provider):
    options = {"feedback_value_type": bool, "model_api": "decisions", "on_spans": REFUNDS}
    judges = [tg.make_judge(name, f"Is {{{{ inputs }}}} {name}?", **options) for name in ("fair", "usual")]
    result = evaluate(judges, team(1, 2, 3))
    assert [counts["scored"] for counts in result.counts.values()] == [3, 3]
    assert len(provider.calls) == 3


def test_a_good_retrieval_of_one_agent_does_not_hide_another_s_bad_one(provider):
    root = span("desk", None, typed("CHAIN", "Why?", "Because."))
    spans = [root]
    for texts in (["useful", "stray"], ["stray too"]):
        agent = span("worker", root, typed("AGENT", "Why?", f"Because of {len(texts)}."))
        spans += [agent, span("search", agent, typed("RETRIEVER", "Why?", [{"page_content": text} for text in texts]))]
    provider.answer = lambda call: verdict(["yes", "no"] if "useful" in call.prompt else ["no"])
    got = exported(evaluate([tg.RetrievalRelevance(on_spans="span.name = 'worker'")], spans))
    values = [attributes(got[one.span_id])["eval.retrieval_relevance"] for one in spans]
    assert values == ["no", "yes", "yes", "no", "no"]
    provider.answer = None
    grounded = tg.RetrievalGroundedness(on_spans="span.name = 'worker'").run(trace=read(spans))
    assert {each.span_id for each in grounded} == {one.span_id.hex() for one in spans[1::2]}


def test_alignment_learns_from_each_span_s_own_label(provider):
    rule = "A refund over 100 is unfair."

    def teachable(call):
        if "disagreement 1" in call.prompt:
            return verdict([rule])
        return verdict("no" if rule in call.prompt and "500" in call.prompt.partition("</trace_data>")[0] else "yes")

    provider.answer, traces = teachable, []
    for number in range(1, 10):
        spans = team(number, 5000 + number)
        traces.append(read(spans))
        labels = [(spans[3].span_id.hex(), "yes"), (spans[4].span_id.hex(), "no"), (None, "no")]
        human = tg.AssessmentSource("HUMAN")
        traces[-1].info.assessments = [tg.Feedback("fair", value, source=human, span_id=on) for on, value in labels]
    judge = tg.make_judge("fair", "Is {{ inputs }} fair?", feedback_value_type=Literal["yes", "no"], on_spans=REFUNDS)
    aligned = judge.align(traces)
    report = aligned.alignment
    assert (report.before, report.after, report.held_out, report.learned_from) == (0.5, 1.0, 6, 12)
    assert [each.value for each in aligned(trace=read(team(7, 5009)))] == ["yes", "no"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tg.Safety(on_spans="span.type = 'AGENT' AND tags.tier = 'gold'"), "not 'tags.tier'.*filter_string"),
        (lambda: tg.Safety(on_spans="name = 'billing'"), r"Did you mean span\.name"),
        (lambda: tg.Safety(on_spans="span.kind = 'AGENT'"), r"no key 'span.kind'.*Use span\.name"),
        (lambda: tg.Safety(on_spans="billing"), "on_spans of 'safety' must be like .*expected an operator"),
        (lambda: tg.Safety(on_spans=""), "on_spans of 'safety' must be like"),
        (lambda: tg.scorer(lambda span: 1), "takes `span`, so it must say which"),
        (lambda: tg.scorer(lambda session: 1, on_spans=BILLING), "whole session"),
        (lambda: tg.UserFrustration(on_spans=BILLING), "whole session"),
        (lambda: tg.make_judge("kind", "{{ conversation }}", on_spans=BILLING), "whole session"),
        (
            lambda: tg.make_scorer_ensemble(name="two", scorers=[small, tg.Safety()], ensemble_fn="agg_all"),
            "'small' has on_spans of its own",
        ),
    ],
)
def test_a_mistake_is_named_when_the_scorer_is_made(make, cause):
    with pytest.raises(tg.ConfigError, match=cause):
        make()


def test_inspect_shows_what_each_span_s_call_would_see(cli, tmp_path):
    judge = f"billing_safety = Safety(name='billing_safety', on_spans={BILLING!r})"
    (tmp_path / "checks.py").write_text(f"from tracegrade import *\n{CHECKS}\n{judge}")
    (tmp_path / "traces.pb").write_bytes(request(team(5, 500) + rag()).SerializeToString())
    shown = cli("inspect", "traces.pb", "--scorer", "checks.py").output
    for text in (
        "refund_is_small, span 2 of 2: refund",
        "span.inputs = {'amount': 500}",
        "outputs = 'Sorry, it is refunded.'",
        "billing_safety, prompt 1 of 1",
        "billing_safety would not run: no span matches",
    ):
        assert text in shown
