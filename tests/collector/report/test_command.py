import json
import random

import pytest

import tracegrade as tg
from benchmarks.answers.intervals import weighted
from tests.collector.report.rows import judged, labelled, row
from tests.support.results import CHECKS, turn, wait_for_rows
from tests.support.servers import wait_until
from tests.support.spans import request
from tracegrade_collector.results import Score, Verdict

HOSTILE = '</script><img src=x onerror="document.title=1">[bold]\x1b[2J'
NEW, OLD = {"service.version": "2"}, {"service.version": "1"}


def scorers(result):
    return json.loads(result.stdout)["scorers"]


def test_a_rate_is_weighted_and_leaves_out_targeted_verdicts(report):
    rows = judged(90, 10, OLD, hours_ago=30) + judged(50, 50, OLD, rate=0.25, rationale="Too long.")
    rows += judged(0, 80, NEW, sampled=False, rationale="A rude tone.")
    good = scorers(report("--json", "--by", "service.version", rows=rows))["good"]
    assert (good["passed"], good["failed"], good["targeted"]["failed"]) == (140, 60, 80)
    assert good["pass_rate"] == pytest.approx((90 + 200) / 500)
    assert [each["pass_rate"] for each in good["over_time"]] == [0.9, 0.5]
    assert [each["value"] for each in good["by"]["service.version"]] == ["1"]
    assert good["slices"] == []
    assert [(each["summary"], each["count"]) for each in good["causes"]] == [("A rude tone.", 80), ("Too long.", 50)]
    assert len(set(good["causes"][0]["trace_ids"])) == 20 and good["without_rationale"] == 10
    assert scorers(report("--json", "--until", "1d"))["good"]["pass_rate"] == 0.9


def test_weighted_intervals_cover_the_truth():
    rng = random.Random(0)
    runs = [weighted(rng, [(500, 1, 0.02), (5000, 0.02, 0.3)]) for _ in range(200)]
    assert sum(low <= truth <= high for (low, high), truth in runs) >= 184


def test_categories_and_numbers_get_weighted_distributions(report):
    def scored(category, number, **fields):
        values = {"topic": {"category": category}, "words": {"number": number}}
        return row(*(Score(name, Verdict.NEUTRAL, **value, **fields) for name, value in values.items()))

    rows = [scored("billing", n, rate=0.25) for n in range(50)] + [scored("other", 1000) for _ in range(50)]
    found = scorers(report("--json", rows=[*rows, scored("other", 9e9, sampled=False)]))
    assert [(each["value"], each["share"]) for each in found["topic"]["categories"]] == [
        ("billing", 0.8),
        ("other", 0.2),
    ]
    numbers = found["words"]["numbers"]
    assert (numbers["mean"], numbers["median"], numbers["p95"]) == (pytest.approx(0.8 * 24.5 + 200), 31, 1000)
    assert sum(bar["count"] for bar in numbers["bars"]) == 100 and found["words"]["pass_rate"] is None


@pytest.mark.parametrize("sampled", [True, False])
def test_another_scorers_category_is_a_key_only_in_its_random_sample(report, sampled):
    topic = Score("topic", Verdict.NEUTRAL, sampled=sampled, category="billing")
    rows = judged(300, 6, category="fine") + judged(10, 20, also=[topic], category="bad")
    found = [(each["where"], each["failed"]) for each in scorers(report("--json", rows=rows))["good"]["slices"]]
    assert found == [({"eval.topic": "billing"}, 20)] * sampled


def skipped(count):
    return [row(Score("good", Verdict.SKIPPED), where=NEW) for _ in range(count)]


CANARIES = {
    "worse": (lambda: judged(160, 40, NEW), 1),
    "the same": (lambda: judged(475, 25, NEW), 0),
    "better": (lambda: judged(100, 0, NEW), 0),
    "too few": (lambda: judged(9, 1, NEW), 3),
    "not there yet": (list, 3),
    "worse only where targeted": (lambda: judged(475, 25, NEW) + judged(0, 90, NEW, sampled=False), 0),
    "worse once weighted": (lambda: judged(900, 0, NEW) + judged(60, 40, NEW, rate=0.01), 1),
    "judged by another version": (lambda: judged(160, 40, NEW, version="b"), 3),
    "often skipped": (lambda: judged(475, 25, NEW) + skipped(200), 3),
    "worse on one, unseen on another": (lambda: judged(160, 40, NEW) + judged(9, 0, OLD, name="other"), 1),
    "with a scorer that only broke": (
        lambda: [*judged(475, 25, NEW), row(Score("other", Verdict.ERROR), where=NEW)],
        3,
    ),
}


@pytest.mark.parametrize("case", CANARIES)
def test_a_comparison_exits_by_its_verdict(report, case):
    candidate, status = CANARIES[case]
    rows = judged(950, 50, OLD, version="a") + candidate()
    for score in (score for each in rows for score in each.scores):
        score.version = score.version or "a"
    said = report("--compare", "service.version=2,1", rows=rows, status=status).stdout.splitlines()[-1]
    assert {0: "2 is not worse than 1", 1: "2 is worse than 1", 3: "Too little to tell"}[status] in said


def test_no_results_is_said_and_passes_no_comparison(report, tmp_path):
    assert "TRACEGRADE_DATA_DIR" in report("--html", tmp_path / "empty.html").stderr
    assert scorers(report("--json", "--by", "tier", "--compare", "v=2,1", status=3)) == {}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--by service.verison", "Did you mean 'service.version'?"),
        ("--scorer god", "Did you mean 'good'?"),
        ("--since soon", "Cannot read the time 'soon'"),
        ("--since 1h --until 2h", "Give an earlier --since"),
        ("--compare service.version=2", "two different values"),
        ("--slice 1", "Add --save"),
        ("--save rows.jsonl", "Give --jaeger URL"),
    ],
)
def test_a_mistake_names_its_fix(report, arguments, message):
    assert message in report(*arguments.split(), rows=judged(9, 1, NEW), status=2).stderr


def hostile_rows():
    rows = judged(150, 3, hours_ago=9, name=HOSTILE, number=4) + judged(150, 3, name=HOSTILE, number=5)
    kind = [Score("kind", Verdict.NEUTRAL, category=HOSTILE[:20])]
    return rows + judged(5, 30, {HOSTILE: HOSTILE}, name=HOSTILE, rationale=HOSTILE, number=1, also=kind)


def test_users_text_stays_text_in_the_terminal(report):
    rows = hostile_rows()
    arguments = "--by", HOSTILE, "--compare", f"{HOSTILE}={HOSTILE},x"
    shown = report(*arguments, rows=rows, labels=labelled(rows, f"{HOSTILE}!", True), status=3).stdout
    assert "\x1b" not in shown and shown.count("[bold]\\x1b[2J") >= 8


def test_the_page_draws_the_findings_as_text_with_links(report, open_page, tmp_path):
    rows, file = hostile_rows(), tmp_path / "report.html"
    arguments = "--html", file, "--jaeger", "https://me:secret@jaeger.example/ui", "--by", HOSTILE
    report(*arguments, "--compare", f"{HOSTILE}=a,b", rows=rows, labels=labelled(rows, "thumbs", True), status=3)
    page = open_page(file)
    page.wait_for_selector(".plot .band", state="attached")
    assert page.title() == "shop · tracegrade" and not page.locator("img").count()
    assert "secret" not in file.read_text(encoding="utf-8") and "NaN" not in page.inner_html("main")
    page.locator("details.finding summary").nth(1).click()
    link = page.locator(".examples a").first.get_attribute("href")
    assert link in {f"https://jaeger.example/ui/trace/{each.trace_id.hex()}" for each in rows[-30:]}
    assert HOSTILE[:40] in page.inner_text(".examples") and "30 of 35 failed" in page.inner_text("#scorer-0")
    page.set_viewport_size({"width": 390, "height": 800})
    wait_until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 390, what="the page to fit a phone")


def test_a_cause_is_saved_from_files_as_data_for_evaluate(report, tmp_path):
    traces = [turn(f"answer {n}") for n in range(9)]
    rows = judged(0, 6, rationale="The refund is invented.") + judged(0, 3, rationale="A rude tone.")
    for each, spans in zip(rows, traces, strict=True):
        each.trace_id = spans[0].trace_id
    source, saved = tmp_path / "traces.pb", tmp_path / "rows.jsonl"
    source.write_bytes(request([span for spans in traces[:-1] for span in spans]).SerializeToString())
    arguments = "--save", saved, "--traces", source, "--cause"
    assert "Saved 2 of 3 failures" in (said := report(*arguments, 2, rows=rows).stderr) and "1 trace could not" in said
    assert "has 2 causes" in report(*arguments, 3, status=2).stderr

    @tg.scorer
    def answer(trace):
        return trace.answer

    def answers(**options):
        return sorted(tg.evaluate(data=saved, scorers=[answer], **options).result_df["answer/value"])

    assert answers() == ["answer 6", "answer 7"]
    assert answers(predict_fn=lambda question: "fixed") == ["fixed", "fixed"]


def test_a_live_slice_is_named_and_saved_from_jaeger(report, serve, jaeger, monkeypatch, tmp_path):
    collector = serve(code=CHECKS, environment={"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.http_url})
    bad = [turn("bad", {"tier": "gold"}) for _ in range(12)]
    fine = [turn("fine", {"tier": "free"}) for _ in range(40)]
    collector.send([span for trace in (*bad, *fine, turn("bad", {"tier": "free"})) for span in trace])
    wait_for_rows(collector, 53)
    wanted = {trace[0].trace_id.hex() for trace in bad}
    wait_until(lambda: all(map(jaeger.spans, wanted)), 60, "the failures in Jaeger")
    monkeypatch.setenv("TRACEGRADE_DATA_DIR", str(collector.settings["data_dir"]))
    saved = tmp_path / "rows.jsonl"
    result = report("--json", "--save", saved, "--slice", 1, "--count", 10, "--jaeger", jaeger.query_url)
    assert scorers(result)["helpful"]["slices"][0]["where"] == {"tier": "gold"}
    ids = {each["trace"].trace_id for each in tg.read_dataset(saved)}
    assert len(ids) == 10 and ids < wanted


def test_the_sizes_of_causes_are_estimated_where_thousands_of_rationales_differ(report):
    def failures(count, tier, text):
        return [judged(0, 1, {"tier": tier}, rationale=text.format(n))[0] for n in range(count)]

    rows = failures(4500, "gold", "Order {} got the wrong refund window.") + judged(4000, 0, {"tier": "free"})
    rows += failures(1500, "free", "Citation {} names an invented source.")
    scorer = json.loads(report("--json", rows=rows).stdout)["scorers"]["good"]
    assert [cause["count"] for cause in scorer["causes"]] == pytest.approx([4500, 1500], abs=150)
    assert scorer["slices"][0]["cause"] == {"number": 1, "share": 1}


def test_thumbs_down_alone_give_no_kappa(report):
    rows = judged(2, 8)
    printed = report("--json", rows=rows, labels=labelled(rows, "thumbs", False)).stdout
    [agreement] = json.loads(printed)["scorers"]["good"]["agreement"]
    assert (agreement["caught"], agreement["kappa"]) == (0.8, None)


def test_a_report_on_one_of_several_services_names_it(report):
    rows = judged(9, 1) + judged(5, 5, {"service.name": "search"})
    document = json.loads(report("--json", "--service", "search", rows=rows).stdout)
    assert (document["service"], document["traces"]) == ("search", 10)


def test_numbers_near_the_largest_float_have_a_mean(report):
    rows = [row(Score("distance", Verdict.NEUTRAL, number=1e308), hours_ago=hours) for hours in (1, 1, 9, 9)]
    assert "mean 1e+308" in report(rows=rows).stdout
