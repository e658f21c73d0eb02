"""What reaches the backend for a scored trace."""

import json
import random
from pathlib import Path

import pytest

from tests.collector.scorer_files import GATED
from tests.support import corpus
from tests.support.servers import wait_until
from tests.support.spans import assessments, attributes, pairs, rag, span, typed
from tracegrade import read_traces

CHECKS = """
@scorer
def mentions_days(outputs: str):
    return Feedback(value="days" in outputs, rationale="Looked for days.", metadata={"looked_for": "days"})

@scorer
def word_count(outputs: str):
    return len(outputs.split())

@scorer
async def tone(inputs: str, outputs: str):
    return Feedback(value="yes", source=AssessmentSource("llm_judge", "fake:/model"))
"""


@pytest.mark.parametrize("backend", ["http", "grpc"], indirect=True)
def test_results_are_events_and_attributes_on_the_root(serve, backend):
    collector = serve(backend, code=CHECKS)
    root, *children = trace = rag()
    collector.send(trace)

    got = backend.wait_for(root)
    events = assessments(got)
    assert events["mentions_days"].pop("tracegrade.scorer_version")
    assert events["mentions_days"] == {
        "gen_ai.evaluation.name": "mentions_days",
        "gen_ai.evaluation.score.value": 1.0,
        "gen_ai.evaluation.score.label": "true",
        "gen_ai.evaluation.explanation": "Looked for days.",
        "tracegrade.source": "CODE",
        "tracegrade.source_id": "default",
        "tracegrade.sample_rate": 1.0,
        "tracegrade.selected_by": "sample",
        "tracegrade.metadata.looked_for": "days",
    }
    assert events["word_count"]["gen_ai.evaluation.score.value"] == 4.0
    assert "gen_ai.evaluation.score.label" not in events["word_count"]
    assert (events["tone"]["tracegrade.source"], events["tone"]["tracegrade.source_id"]) == ("LLM_JUDGE", "fake:/model")
    added = {key: value for key, value in attributes(got).items() if key not in attributes(root)}
    assert added == {"eval.mentions_days": True, "eval.word_count": 4, "eval.tone": "yes", "tracegrade.verdict": "pass"}
    assert [backend.wait_for(child) for child in children] == children
    collector.wait_until_settled()
    assert len(backend.spans) == 3


@pytest.mark.parametrize(
    ("returns", "verdict"),
    [
        (["True", "'no'"], "fail"),
        (["False", "1 / 0"], "fail"),
        (["'yes'", "1 / 0"], "error"),
        (["'YES'", "0.2"], "pass"),
        (["0.2", "'blue'"], None),
        (["None", "[]"], None),
    ],
)
def test_the_verdict_is_the_first_that_applies(serve, backend, returns, verdict):
    collector = serve(
        backend, code="".join(f"@scorer\ndef s{n}(): return {value}\n" for n, value in enumerate(returns))
    )
    collector.send(trace := rag())
    assert attributes(backend.wait_for(trace[0])).get("tracegrade.verdict") == verdict


def test_span_level_results_go_on_their_span_and_roll_up_on_the_root(serve, backend):
    code = """
    @scorer
    def per_span(trace):
        retriever, llm = trace.data.spans[1:]
        return [
            Feedback(name="quick", value="yes", span_id=retriever.span_id),
            Feedback(name="quick", value="no", span_id=llm.span_id),
            Feedback(name="cost", value=1.0, span_id=retriever.span_id),
            Feedback(name="cost", value=2.0, span_id=llm.span_id),
        ]
    """
    root, retriever, llm = trace = rag()
    llm.start_time_unix_nano += 1
    serve(backend, code=code).send(trace)
    on_root, on_retriever, on_llm = (attributes(backend.wait_for(each)) for each in trace)
    assert (on_retriever["eval.quick"], on_llm["eval.quick"], on_root["eval.quick"]) == ("yes", "no", "no")
    assert (on_root["eval.cost"], on_root["tracegrade.verdict"]) == (1.5, "fail")
    assert assessments(backend.wait_for(retriever)).keys() == {"quick", "cost"}
    assert not backend.wait_for(root).events


def test_missing_data_is_a_skip_with_its_reason(serve, backend):
    root = span("chat", None, typed("CHAIN", "Hello?"), dropped_attributes_count=19)
    collector = serve(backend, code="@scorer\ndef length(outputs): return len(outputs)")
    collector.send([root])
    got = attributes(backend.wait_for(root))
    assert "limit" in got["tracegrade.skipped.length"]
    assert not {"eval.length", "tracegrade.verdict"} & got.keys()
    assert collector.metric("scorer_traces_total", scorer="length", stage="skipped") == 1


def test_a_trace_with_no_genai_span_passes_untouched(serve, backend):
    root = span("GET /health", None, {"http.route": "/health"})
    collector = serve(backend, code="@scorer\ndef always(): return True")
    collector.send([root])
    assert backend.wait_for(root) == root
    assert collector.metric("scorer_traces_total", scorer="always", stage="filtered") == 1


def test_samples_nest_and_unsampled_traces_are_not_held(serve, backend):
    code = "@scorer\ndef rare(): return 1\n@scorer\ndef common(): return 1"
    collector = serve(backend, code=code, scorers="checks.py:rare@0.1,checks.py:common@0.4", settle_seconds=600)
    roots = [rag(trace_id=random.Random(n).randbytes(16))[0] for n in range(1000)]
    collector.send(roots)
    unsampled = wait_until(lambda: len(backend.spans))
    assert collector.metric("open_traces") == 1000 - unsampled
    wait_until(lambda: collector.metric("scorer_traces_total", scorer="rare", stage="sampled_out") == unsampled)
    assert collector.stop() == 0

    rare, common = ({got.trace_id for got in backend.spans if name in assessments(got)} for name in ("rare", "common"))
    assert rare < common
    assert 70 < len(rare) < 130 and 350 < len(common) < 450
    assert len(common) == 1000 - unsampled and len(backend.spans) == 1000


def test_a_slow_result_follows_on_an_evaluation_span(serve, backend, tmp_path):
    collector = serve(backend, code=GATED, hold_seconds=2.5)
    collector.send(trace := rag())
    root = backend.wait_for(trace[0])
    assert (assessments(root).keys(), attributes(root)["tracegrade.verdict"]) == ({"quick"}, "pending")

    (tmp_path / "go").touch()
    [late] = wait_until(lambda: backend.evaluations(root))
    assert assessments(late).keys() == {"judge"}
    assert (attributes(late)["eval.judge"], attributes(late)["tracegrade.verdict"]) == ("no", "fail")
    assert root.start_time_unix_nano <= late.start_time_unix_nano < late.end_time_unix_nano <= root.end_time_unix_nano
    collector.wait_until_settled()
    assert (len(backend.spans), backend.repeats()) == (4, 0)


def test_our_own_spans_are_not_scored_when_they_come_back(serve, backend, tmp_path):
    code = "@scorer\ndef check(): return True"
    first = serve(backend, code=code, hold_seconds=0)
    first.send(late := rag())
    first.wait_until_settled()
    first.stop()
    first.start(hold_seconds=60).send(inline := rag())
    first.wait_until_settled()
    assert len(backend.evaluations(late[0])) == len(backend.wait_for(inline[0]).events) == 1
    graded, backend.spans = backend.spans, []

    second = serve(backend, code=code, data_dir=tmp_path / "second")
    second.send(graded)
    second.wait_until_settled()
    by_id = lambda one: one.span_id  # noqa: E731
    assert sorted(backend.spans, key=by_id) == sorted(graded, key=by_id)


def test_a_second_collector_adds_its_results_without_repeating_a_key(serve, backend):
    root, *children = rag()
    root.attributes.extend(pairs({"tracegrade.verdict": "fail", "eval.check": "stale", "eval.other": "no"}))
    serve(backend, code="@scorer\ndef check(): return True").send([root, *children])
    got = attributes(backend.wait_for(root))
    assert (got["eval.check"], got["eval.other"], got["tracegrade.verdict"]) == (True, "no", "fail")


def test_odd_text_is_cleaned_and_capped(serve, backend):
    code = r"""
    @scorer
    def odd():
        return [
            Feedback(name="text", value="a\0b\ud800", rationale="\0\ud83d" + "x" * 2**20, metadata={"k\ud800": "\0"}),
            Feedback(name="nested", value={"scores": [1, 2.5, "\udfff"], "ok": True}),
            Feedback(name="huge", value=2**70),
        ]
    """
    serve(backend, code=code).send(trace := rag())
    got = backend.wait_for(trace[0])
    rationale = assessments(got)["text"]["gen_ai.evaluation.explanation"]
    assert len(rationale) < 10_000 and "cut from" in rationale and "\0" not in rationale
    assert attributes(got)["eval.text"] == "a\ufffdb?"
    assert attributes(got)["eval.nested"] == {"scores": [1, 2.5, "?"], "ok": True}
    assert assessments(got)["huge"]["gen_ai.evaluation.score.value"] == 2.0**70


def test_two_scorers_cannot_share_a_feedback_name(serve, backend):
    code = "@scorer\ndef thief(): return Feedback(name='owner', value=0)\n@scorer\ndef owner(): return 1"
    serve(backend, code=code).send(trace := rag())
    got = attributes(backend.wait_for(trace[0]))
    assert got["eval.owner"] == 1 and "'owner'" in got["tracegrade.error.thief"]


def test_with_no_backend_scored_traces_are_printed(serve):
    collector = serve(code="@scorer\ndef kind(): return Feedback(value='no', rationale='[bold]Rude\\x1b[2J.')")
    collector.send(trace := rag("Go [/away]."))
    collector.wait_for_log("[bold]Rude.")
    assert f"FAIL {trace[0].trace_id.hex()}" in collector.log and "Go [/away]." in collector.log
    assert "\x1b" not in collector.log


def test_every_corpus_case_reads_the_same_through_a_collector(serve, backend):
    code = """
    import json
    from tests.support.corpus import observed

    @scorer
    def seen(trace):
        return json.dumps(observed(trace))
    """
    environment = {"PYTHONPATH": str(Path(__file__).parents[3])}
    collector = serve(backend, code=code, settle_seconds=3, trace_timeout_seconds=3, environment=environment)
    for case in corpus.cases():
        for sent in case.requests:
            assert collector.post(sent.body, f"/v1/{sent.signal}", sent.content_type).status == 200
    collector.wait_until_settled()
    for case in corpus.cases():
        scorable = {trace.trace_id for trace in read_traces(case.folder) if trace.is_genai and trace.is_complete}
        for expected in case.expected:
            results = [attributes(got).get("eval.seen") for got in backend.trace(expected["trace_id"])]
            seen = [json.loads(result) for result in results if result]
            assert seen == ([expected] if expected["trace_id"] in scorable else []), case.name
    assert backend.repeats() == 0


@pytest.mark.parametrize("protocol", ["http/protobuf", "http/json"])
def test_a_deeply_nested_value_is_written_as_json(serve, backend, protocol):
    nested = '{"a": ' * 60 + "1" + "}" * 60
    code = f"@scorer\ndef deep(): return Feedback(value={nested})"
    collector = serve(backend, code=code, environment={"OTEL_EXPORTER_OTLP_PROTOCOL": protocol})
    collector.send(trace := rag(question="What about retrieval.documents?"))
    assert attributes(backend.wait_for(trace[0]))["eval.deep"] == nested


def test_pending_is_always_followed_by_an_evaluation_span(serve, backend, tmp_path):
    collector = serve(backend, code=GATED.replace('"no"', "None"), scorers="checks.py:judge", hold_seconds=1)
    collector.send(trace := rag())
    assert attributes(backend.wait_for(trace[0]))["tracegrade.verdict"] == "pending"
    (tmp_path / "go").touch()
    [late] = wait_until(lambda: backend.evaluations(trace[0]))
    assert attributes(late).keys() == {"tracegrade.scored_at"}


def test_a_graded_trace_keeps_its_verdict_and_a_failed_one_is_made_up_for(serve, backend, tmp_path):
    first = serve(backend, code="@scorer\ndef check(outputs): return 1 / len(outputs) > 0")
    good, broken = rag()[0], rag("")[0]
    first.send([good, broken])
    graded = [backend.wait_for(good), backend.wait_for(broken)]
    assert [attributes(root)["tracegrade.verdict"] for root in graded] == ["pass", "error"]
    first.stop()

    second = serve(backend, code="@scorer\ndef check(): return True", data_dir=tmp_path / "second", hold_seconds=0)
    second.send(graded[:1])
    second.wait_until_settled()
    second.stop()
    second.start(hold_seconds=60).send(graded[1:])
    second.wait_until_settled()
    assert backend.spans[2] == graded[0] and len(backend.spans) == 4
    mended = attributes(backend.spans[3])
    assert (mended["tracegrade.verdict"], mended["eval.check"]) == (
        "pass",
        True,
    ) and "tracegrade.error.check" not in mended
