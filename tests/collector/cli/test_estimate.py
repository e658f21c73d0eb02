"""`tracegrade estimate`, held against the requests that are really made."""

import json
import math
import textwrap

import pytest
from click.testing import CliRunner

import tracegrade as tg
from tests.support import corpus
from tests.support import spans as build
from tests.support.provider import MODEL
from tracegrade.loading import load_scorers
from tracegrade_collector.cli import main

CAPTURE = corpus.case("agent-framework-scenarios").folder
PRELUDE = """
import tracegrade as tg

def start(scorer, *rate, **choices):
    scorer.register().start(sampling_config=tg.ScorerSamplingConfig(*rate, **choices))
"""


@pytest.fixture
def ten(tmp_path):
    """Ten traces of one size in two sessions. Each has two tool calls, and in three of them one fails."""
    spans = []
    for n in range(10):
        root, *rest = build.rag(f"Answer {n}.", session=f"s{n % 2}")
        good = build.span("good", root, build.typed("TOOL", {"n": n}, "ok"))
        bad = build.span("bad", root, build.typed("TOOL", {"n": n}, "Error: no" if n < 3 else "Fine: yes"))
        spans += [root, *rest, good, bad]
    (file := tmp_path / "traces.pb").write_bytes(build.request(spans).SerializeToString())
    return file


@pytest.fixture
def scorers(tmp_path):
    def write(code):
        (file := tmp_path / "setup.py").write_text(PRELUDE + textwrap.dedent(code))
        return str(file)

    return write


def run(file, *arguments):
    return CliRunner().invoke(main, ["estimate", str(file), *arguments])


def estimate(file, spec, *arguments):
    result = run(file, "--scorers", spec, "--json", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.output)


def calls(found):
    return {name: row["calls"] for name, row in found["scorers"].items()}


@pytest.mark.parametrize("api", ["chat", "decisions"])
def test_it_counts_the_requests_that_are_then_made(provider, monkeypatch, scorers, api):
    provider.use(monkeypatch)
    monkeypatch.setenv("TRACEGRADE_JUDGE_API", api)
    monkeypatch.setenv("TRACEGRADE_JUDGE_CACHE_DAYS", "0")
    spec = "task_completion,retrieval_groundedness,no_tool_loops," + scorers("""
        panel = tg.make_scorer_ensemble(name="panel", scorers=[tg.Safety(), tg.NoRefusal()], ensemble_fn="agg_all")
        each = tg.make_judge("each", "Is {{ trace }} sound?", feedback_value_type=bool, on_spans="span.type = 'TOOL'")
    """)
    found = estimate(CAPTURE, spec)
    assert provider.calls == []

    tg.evaluate(data=tg.read_traces(CAPTURE), scorers=load_scorers(spec), concurrency=1, quiet=True)
    scale = 1000 / found["traces"]
    assert found["total"]["calls"] == pytest.approx([len(provider.calls) * scale] * 2)
    asked = ["\n".join(json.dumps(q, separators=",:") for q in one.body.get("questions", ())) for one in provider.calls]
    texts = [
        f"{call.system}\n\n{call.prompt}{questions}" for call, questions in zip(provider.calls, asked, strict=True)
    ]
    tokens = sum(math.ceil(len(text.encode()) / 4) for text in texts)
    assert found["total"]["input_tokens"] == pytest.approx([tokens * scale] * 2, rel=0.002)


def test_rates_filters_spans_sessions_and_suspects(ten, scorers):
    spec = "safety@0.2,fluency@0.02+0.08,correctness,user_frustration@0.5," + scorers("""
        start(tg.Safety(name="filtered"), 0.5, filter_string="trace.text LIKE '%Answer 1.%'")
        start(tg.make_judge("each", "{{ outputs }}?", on_spans="span.type = 'TOOL'"), 1)
    """)
    found = estimate(ten, spec)
    expected = {"safety": 200, "fluency": 100, "correctness": 0, "user_frustration": 100, "filtered": 50, "each": 2000}
    assert calls(found) == {name: [count, count] for name, count in expected.items()}
    assert "correctness: of the file's traces, these cost nothing: 10 skipped as no_expectations." in found["notes"]


def test_a_rule_is_decided_where_that_is_free_and_is_a_range_elsewhere(ten, scorers, tmp_path):
    ran = tmp_path / "ran"
    spec = scorers(f"""
        @tg.scorer
        def own(outputs):
            open({str(ran)!r}, "w")

        start(own, 1)
        start(tg.NoToolErrors(), 0.5)
        start(tg.Safety(), 0.1, also_when="feedback.no_tool_errors = 'false'")
        start(tg.Fluency(), 0, also_when="feedback.safety = 'no'")
        start(tg.NoRefusal(), 0.1, also_when="feedback.own = 'false'")
        start(tg.Completeness(), 0, also_when="human.thumbs = 'false'")
    """)
    found = estimate(ten, spec)
    # Safety has its tenth, and the three traces in ten with an error among the further four tenths that are checked.
    expected = {"safety": [220, 220], "fluency": [0, 220], "no_refusal": [100, 1000], "completeness": [0, 1000]}
    assert calls(found) == {"own": [0, 0], "no_tool_errors": [0, 0], **expected}
    assert not ran.exists() and any(note.endswith("not counted: own.") for note in found["notes"])


def test_decision_judges_share_a_request_where_their_samples_overlap(ten, monkeypatch):
    monkeypatch.setenv("TRACEGRADE_JUDGE_API", "decisions")
    found = estimate(ten, "safety@0.5,fluency@0.2")
    assert (found["total"]["calls"], calls(found)) == ([500, 500], {"safety": [400, 400], "fluency": [100, 100]})


def test_money_needs_every_price(ten, scorers, monkeypatch):
    monkeypatch.setenv("TRACEGRADE_JUDGE_MODEL", MODEL)
    monkeypatch.setenv("TRACEGRADE_PRICES", f"{MODEL}=2/10")
    found = estimate(ten, "safety", "--reply-tokens", "50")["total"]
    assert found["output_tokens"] == [50_000] * 2
    assert found["money"] == pytest.approx([found["input_tokens"][0] * 2 / 1e6 + 0.5] * 2)

    printed = run(ten, "--scorers", "safety," + scorers("other = tg.Fluency(model='openai:/other')")).output
    rows = {line.split()[0]: line for line in printed.splitlines() if line}
    assert "1,000" in rows["safety"] and "no price" not in rows["safety"]
    assert rows["fluency"].endswith("no price") and rows["total"].endswith("no price")
    assert "--prices openai:/other=INPUT/OUTPUT" in printed


def test_without_scorers_it_takes_those_that_a_collector_would_run(ten, monkeypatch):
    monkeypatch.setenv("TRACEGRADE_SCORERS", "safety@0.1")
    tg.Fluency().register().start(sampling_config=tg.ScorerSamplingConfig(0.3))
    assert calls(json.loads(run(ten, "--json").output)) == {"safety": [100, 100], "fluency": [300, 300]}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "No scorer would run"),
        (["--scorers", "safty"], "Did you mean 'safety'"),
        (["--scorers", "safety", "--prices", "2/10"], "per million input and output"),
    ],
)
def test_a_mistake_gets_one_message(ten, arguments, words):
    result = run(ten, *arguments)
    assert result.exit_code == 2 and words in result.output


def test_a_rule_sees_the_roll_up_of_a_check_on_spans_as_in_the_collector(ten, scorers):
    spec = scorers("""
        start(tg.NoToolErrors(on_spans="span.type = 'TOOL'"), 1)
        start(tg.Safety(), also_when="feedback.no_tool_errors = 'true'")
    """)
    assert calls(estimate(ten, spec))["safety"] == [700, 700]
