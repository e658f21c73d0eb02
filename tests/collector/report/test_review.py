"""`tracegrade review`: the draw, the page, and what its labels give."""

import json
import random
import time
from collections import Counter

import pytest
from click.testing import CliRunner

from tests.support import spans
from tests.support.provider import Provider, verdict
from tests.support.results import results_of
from tests.support.servers import wait_until
from tracegrade import list_runs, load_labels, make_judge
from tracegrade.traces import Trace
from tracegrade_collector.cli import main
from tracegrade_collector.report.drawing import draw_review
from tracegrade_collector.results import Row, Score, Verdict
from tracegrade_collector.results.access import write_results
from tracegrade_collector.settings import load_settings

REVIEW = "review", "--service", "shop", "--scorer", "polite"
HOSTILE = '</script><img src=x onerror="document.title=1">'


def score(passed, **fields):
    return Score("polite", Verdict.PASSED if passed else Verdict.FAILED, **({"number": float(passed)} | fields))


def rows_of(scores):
    now = time.time() - len(scores)
    return [Row((n + 1).to_bytes(16), now + n, {"service.name": "shop"}, [each]) for n, each in enumerate(scores)]


def any_trace(trace_id):
    return Trace.from_values({"question": f"q{int(trace_id, 16) - 1}"}, "An answer", trace_id=trace_id)


def drawn(scores, count, source=any_trace, seed=0):
    draw, run, rows = draw_review(results_of(rows_of(scores)), "shop", "polite", count, source, random.Random(seed))
    return draw, run, [int(row.trace_id, 16) - 1 for row in rows]


def command(*arguments):
    return CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)


@pytest.fixture
def stored(tmp_path):
    """Stores results, and gives the options of a review whose file has the traces that `kept` wants."""

    def store(scores, kept=lambda number: True):
        rows = rows_of(scores)
        write_results(load_settings(), rows=rows)
        traces = [any_trace(row.trace_id.hex()).to_json() for number, row in enumerate(rows) if kept(number)]
        (tmp_path / "traces.jsonl").write_text("\n".join(traces))
        return *REVIEW, "--traces", tmp_path / "traces.jsonl", "--html", tmp_path / "review.html"

    return store


def load(tmp_path, labels):
    (tmp_path / "labels.jsonl").write_text("\n".join(map(json.dumps, labels)))
    assert command("runs", "label", tmp_path / "labels.jsonl").exit_code == 0


def reported():
    return json.loads(command("report", "--json").stdout)["scorers"]["polite"]


def test_it_draws_from_the_random_sample_of_the_newest_version_and_shuffles():
    others = [score(False, version="1"), score(False, version="2", sampled=False)] * 50
    unscored = [Score("polite", Verdict.ERROR, version="2")] * 50
    draw, _, order = drawn(others + unscored + [score(n >= 30, version="2") for n in range(300)], 40)
    assert (len(draw.passed), len(draw.failed), len(set(order)), draw.version) == (20, 20, 40, "2")
    assert min(order) >= 150 and 4 < sum(number < 180 for number in order[:20]) < 16


@pytest.mark.parametrize(("passes", "failures", "split"), [(100, 3, (17, 3)), (2, 100, (2, 18)), (4, 0, (4, 0))])
def test_one_kind_makes_up_for_too_few_of_the_other(passes, failures, split):
    draw, _, _ = drawn([score(True)] * passes + [score(False)] * failures, 20)
    assert (len(draw.passed), len(draw.failed)) == split


def test_a_verdict_is_drawn_as_often_as_the_traces_that_it_stands_for():
    scores = [score(True, rate=0.1)] * 200 + [score(True, rate=0.9)] * 200
    rare = Counter(number < 200 for seed in range(40) for number in drawn(scores, 10, seed=seed)[2])
    assert rare[True] / rare.total() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize(
    ("scores", "label", "answers"),
    [
        ([score(True)], "polite", [("yes", True), ("no", False)]),
        ([score(False, number=1.0)], "polite", [("no", True), ("yes", False)]),
        ([score(n > 1, number=n) for n in (3.0, 1.0, 2.0)], "polite", [(1, False), (2, True), (3, True)]),
        (
            [score(name == "warm", number=None, category=name) for name in ("warm", "curt")],
            "polite",
            [("curt", False), ("warm", True)],
        ),
        ([score(n > 9, number=n / 20) for n in range(20)], "polite/verdict", [("pass", True), ("fail", False)]),
    ],
)
def test_the_answers_are_the_scorers_own_values(scores, label, answers):
    review = drawn(scores * 10, 4)[1].review
    assert (review.label, review.answers) == (label, answers)


def test_missing_traces_are_replaced_and_reported(stored, tmp_path):
    done = command(*stored([score(n % 4 != 0) for n in range(200)], lambda number: number >= 100), "--count", 30)
    assert done.exit_code == 0 and "Wrote 30 traces" in done.stderr and "could not be found" in done.stderr
    [run] = list_runs()
    load(tmp_path, [{"trace_id": row.trace_id, "name": "polite", "value": "yes"} for row in run.rows()])
    assert reported()["review"]["missing"] > 0 and "were gone" in command("report").stdout


def test_a_review_that_lacks_every_pass_is_refused(stored, tmp_path):
    done = command(*stored([score(n >= 20) for n in range(60)], lambda number: number < 20))
    assert done.exit_code == 2 and "None of the 40 passed traces" in done.stderr and "KEEP_RATE" in done.stderr
    assert not list_runs() and not (tmp_path / "review.html").exists()


def test_mistakes_are_named(stored, tmp_path):
    options = stored([score(True)] * 10)
    for wrong, message in [
        (("--scorer", "polit"), "Did you mean 'polite'?"),
        (("--service", "shops"), "no results of the service 'shops'"),
        (("--html", tmp_path / "traces.jsonl" / "page.html"), "Cannot write"),
    ]:
        done = command(*options, *wrong)
        assert done.exit_code == 2 and message in done.stderr
    assert "--jaeger URL" in command(*REVIEW, "--html", tmp_path / "page.html").stderr
    assert not list_runs()


def test_only_drawn_verdicts_correct_the_rate_and_none_is_drawn_twice(stored, tmp_path):
    options = stored([score(n % 10 != 0) for n in range(300)])
    command(*options, "--count", 40)
    first = {row.trace_id for row in list_runs()[0].rows()}
    assert reported()["corrected"] is None
    load(tmp_path, [{"trace_id": each, "name": "polite", "value": True} for each in first])
    assert (reported()["corrected"]["pass_rate"], reported()["corrected"]["labels"]) == (1, 40)
    command(*options, "--count", 40)
    second = {row.trace_id for row in list_runs()[0].rows()}
    assert len(second) == 40 and not first & second


def test_from_live_verdicts_to_a_corrected_rate_and_an_aligned_judge(serve, jaeger, open_page, tmp_path, monkeypatch):
    """The judge fails curt answers, but misses sarcasm."""
    kinds = ["Gladly"] * 8 + ["Oh, brilliant"] * 4 + ["Go away"] * 6
    instructions = "Is {{ outputs }} polite?"
    with Provider() as provider:
        provider.answer = lambda call: verdict("Go away" not in call.prompt, "Its reasoning.")
        environment = provider.env() | {"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.http_url}
        code = f"polite = make_judge('polite', {instructions!r}, feedback_value_type=bool)"
        collector = serve(code=code, environment=environment, jaeger_url=jaeger.query_url)
        traces = [spans.rag(f"{kind}, {n}.", f"{HOSTILE} {n}") for n, kind in enumerate(kinds)]
        collector.send([span for trace in traces for span in trace])
        wait_until(lambda: all(jaeger.spans(trace[0].trace_id.hex()) for trace in traces))
        wait_until(lambda: json.loads(command("report", "--json").stdout)["traces"] == len(kinds))
        calls, file = len(provider.calls), tmp_path / "review.html"
        done = collector.run(*REVIEW, "--html", file)
        assert done.returncode == 0 and "Wrote 18 traces" in done.stderr and len(provider.calls) == calls
    assert not any(sign in file.read_text() for sign in ("Its reasoning", "eval.polite", "tracegrade.verdict"))

    page = open_page(file)
    assert page.locator("#filters select:visible").count() == 1 and not page.locator(".chip, .tile, img").count()
    assert len({row.get_attribute("class") for row in page.locator(".row").all()}) == 1
    page.fill("#search", "reasoning")
    assert not page.locator(".row").count()
    page.fill("#search", "")
    for row in page.locator(".row").all():
        text = row.inner_text()
        assert "Returns take 30 days." in text and "Its reasoning" not in text
        row.get_by_role("button", name="Pass" if "Gladly" in text else "Fail").click()
        assert "Its reasoning" in row.inner_text()
        if "Oh, brilliant, 8." in text:  # swayed by the verdict
            row.get_by_role("button", name="Pass").click()
        row.get_by_role("button", name="Next").click()
    with page.expect_download() as download:
        page.keyboard.press("Enter")

    labelled = load_labels(download.value.path())
    polite = reported()
    assert polite["pass_rate"] == pytest.approx(12 / 18) and polite["corrected"]["pass_rate"] == pytest.approx(8 / 18)
    with Provider() as provider:
        provider.use(monkeypatch)
        judge = make_judge("polite", instructions, feedback_value_type=bool)
        aligned = judge.align(labelled)
    assert Counter(trace.info.assessments[-1].value for trace in labelled) == {True: 9, False: 9}
    assert len(aligned.lessons.examples) == 12
