import pytest

from tests.library.evaluation.helpers import given, run_of, sheet
from tests.support.provider import verdict
from tracegrade import compare_evaluations, evaluate, load_labels, make_judge

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- {data}'


@pytest.fixture
def visit(open_page, tmp_path):
    return lambda result: open_page(result.save_report(tmp_path / "report.html"))


def listed(page):
    return page.locator(".preview").all_inner_texts()


def test_failing_rows_come_first_and_can_be_filtered(visit):
    page = visit(run_of(True, "raise", False, None, *[True] * 56))
    assert listed(page)[:4] == ["q2", "q1", "q3", "q0"] and len(listed(page)) == 50
    assert "it was False" in page.locator(".row").first.inner_text()
    assert page.locator(".stack i").count() == 4
    page.click("#more")
    assert len(listed(page)) == 60
    page.select_option("#state", "skipped")
    assert listed(page) == ["q3"]
    page.select_option("#state", "")
    page.fill("#search", "SCORER broke")
    assert listed(page) == ["q1"]


def test_categories_and_rows_without_an_answer_are_shown(visit):
    page = visit(run_of("", "billing", "billing", *"abcdefg"))
    summary = page.locator("#summary").inner_text()
    assert "billing: 2" in summary and "3 more" in summary
    assert "it returned nothing" in page.locator(".row").first.inner_text()


def test_users_text_stays_text(visit):
    page = visit(evaluate([{"inputs": {"q": HOSTILE}, "outputs": HOSTILE}], [given], name=HOSTILE))
    assert listed(page) == [HOSTILE] and HOSTILE in page.title() and not page.locator("img").count()


def test_a_comparison_shows_what_got_worse_beside_the_baseline(visit):
    page = visit(compare_evaluations(run_of(5, 5, 5, 5, 1, 9), run_of(5, 5, 5, 5, 4, 5)))
    assert listed(page)[:2] == ["q4", "q5"] and page.locator(".forest .point").count() == 1
    assert "Baseline: 4. it was 4" in page.locator(".row").first.inner_text()


def test_a_huge_run_keeps_its_failing_rows(visit, monkeypatch):
    monkeypatch.setattr("tracegrade.evaluation.report.page.MAX_ROWS", 2)
    page = visit(run_of(True, True, True, False))
    assert listed(page) == ["q3", "q0"] and "2 of 4 rows" in page.inner_text("header")


def test_labels_from_the_buttons_align_a_judge(visit, provider):
    provider.answer = lambda call: verdict("no") if "labelled example" in call.prompt else None
    judge = make_judge("warm", "Is {{ outputs }} warm?", feedback_value_type=str)
    page = visit(evaluate(sheet(*range(7)), [judge, given]))
    for number, row in enumerate(page.locator(".row").all()):
        if number:
            row.locator("summary").first.click()
        row.locator(".result", has_text="warm").get_by_role("button", name="Disagree").click()
    first = page.locator(".row").first
    first.locator(".result", has_text="warm").get_by_label("Why").fill("Too curt.")
    first.locator(".result", has_text="given").get_by_role("button", name="Disagree").click()
    first.locator(".result", has_text="given").get_by_label("The right value").fill("2.5")
    page.locator(".row").nth(1).locator(".result", has_text="given").get_by_role(
        "button", name="Agree", exact=True
    ).click()
    page.reload()
    with page.expect_download() as download:
        page.get_by_text("Download labels (9)").click()

    traces = load_labels(download.value.path())
    labels = [[(each.value, each.rationale) for each in trace.info.assessments[2:]] for trace in traces]
    assert labels[:2] == [[("no", "Too curt."), (2.5, None)], [("no", None), (1, None)]]
    report = judge.align(traces).alignment
    assert (report.before, report.after) == (0, 1)
