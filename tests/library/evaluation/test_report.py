import contextlib
import json
from typing import Literal

import pytest

import tracegrade
from tests.library.evaluation.helpers import given, run_of, sheet
from tests.support.provider import Provider, verdict
from tracegrade import Document, Feedback, compare_evaluations, evaluate, load_labels, make_judge, scorer
from tracegrade.builtin import RetrievalRelevance

HOSTILE = '</script><img src=x onerror="document.title=1"><!-- {data}'
PHONE = {"width": 390, "height": 800}

# The lowest contrast of any text against all the layers behind it, by WCAG's formula.
LOWEST_CONTRAST = """(selector) => {
  const pen = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const light = (colours) => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((x) => x / 255)
      .map((x) => (x <= 0.04045 ? x / 12.92 : ((x + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  return Math.min(...[...document.querySelectorAll(selector)].map((node) => {
    const ratio = light(behind(node)) / light([getComputedStyle(node).color]);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@scorer
def right(outputs):
    if "odd" in outputs:
        raise RuntimeError("cannot read it")
    return "wrong" not in outputs


@scorer
def words(outputs):
    return len(outputs.split())


@scorer
def cost(outputs):
    return 0.0012


@scorer
def tone(outputs):
    return "curt" if "wrong" in outputs else "warm" if "please" in outputs else "plain"


def orders(answer, count=120):
    topics = ("billing", "returns", "shipping")
    return [
        {"inputs": {"q": f"Where is Order {n}?"}, "outputs": answer(n), "tags": {"topic": topics[n % 3], "id": str(n)}}
        for n in range(1, count + 1)
    ]


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """A run with every kind of metric, and its comparison with a wordier and better baseline."""
    folder = tmp_path_factory.mktemp("pages")
    stars = make_judge(
        "stars", "Rate {{ outputs }}", feedback_value_type=Literal[1, 2, 3, 4, 5], pass_if=lambda value: value >= 3
    )

    def answer(n):
        return "wrong" if n > 60 and n % 3 == 1 else "odd" if n == 5 else "soon please" if n % 2 else "soon"

    with pytest.MonkeyPatch.context() as patch, Provider() as provider:
        patch.setenv("TRACEGRADE_DATA_DIR", str(folder))
        provider.use(patch).answer = lambda call: verdict(2 if "wrong" in call.prompt else 4)
        run = evaluate(orders(answer), [right, stars, words, cost, tone], quiet=True)
        baseline = evaluate(orders(lambda n: f"it comes on day d{n}x"), [right, words], quiet=True)
        run.save_report(folder / "run.html")
        compare_evaluations(run, baseline).save_report(folder / "comparison.html")
    return folder


@pytest.fixture
def page(open_page, pages):
    return open_page(pages / "run.html")


@pytest.fixture
def visit(open_page, tmp_path):
    return lambda result: open_page(result.save_report(tmp_path / "report.html"))


def listed(page):
    return page.locator(".preview").all_inner_texts()


def result(page, name, row=0):
    card = page.locator(".row").nth(row)
    if card.get_attribute("open") is None:
        card.locator("summary").first.click()
    return card.locator(".result", has=page.locator("b", has_text=name))


def click(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def line(page, name):
    return page.locator("tr", has=page.locator("td:first-child").get_by_role("button", name=name, exact=True)).first


def downloaded(page):
    with page.expect_download() as download:
        page.click("#download")
    return download.value.path()


def saved(page):
    labels = map(json.loads, downloaded(page).read_text().splitlines())
    return [(label["name"], label["value"], label.get("rationale")) for label in labels]


def focused(page):
    return page.evaluate("document.activeElement.innerText")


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
    row = {"inputs": {"q": HOSTILE}, "outputs": HOSTILE, "tags": {HOSTILE: "a"}, "documents": [HOSTILE]}
    row["tool_calls"] = [{"name": HOSTILE, "arguments": {"a": HOSTILE}}]
    page = visit(evaluate([row, row | {"tags": {}}], [given], name=HOSTILE))
    for fold in page.locator(".steps > summary").all():
        fold.click()
    page.fill("#search", HOSTILE)
    assert listed(page) == [HOSTILE] * 2 and HOSTILE in page.title() and not page.locator("img").count()


def test_the_summary_leads_to_the_rows(page):
    assert "0.0012" in line(page, "cost").inner_text()
    assert "1 × RuntimeError: cannot read it" in page.inner_text(".cause")
    bars = line(page, "stars").locator(".grades div")
    assert bars.all_inner_texts() == ["2", "4"]
    assert [bar.locator(".failed").count() for bar in bars.all()] == [1, 0]
    click(line(page, "right"), "1")
    assert listed(page) == ["Where is Order 5?"]
    click(line(page, "right"), "20")
    assert len(listed(page)) == 20


def test_the_tag_that_fails_most_is_first_and_filters(page):
    names = page.locator("#tags td:first-child").all_inner_texts()
    assert names[0] == "topic: returns" and len(names) == 3 and "50%" in line(page, "topic: returns").inner_text()
    click(line(page, "topic: returns"), "20")
    assert len(listed(page)) == 20 and page.input_value("#tag") == "topic: returns"
    page.select_option("#tag", "topic: billing")
    assert not listed(page) and page.inner_text("#notice") == "No row matches."


def test_a_search_puts_the_row_that_was_meant_first(open_page, pages):
    page = open_page(pages / "comparison.html")
    for query, number in (("Order 17", 17), ('"order 17"', 17), ("#17", 17), ("order 1", 1), ("d44x", 44)):
        page.fill("#search", query)
        assert listed(page) == [f"Where is Order {number}?"], query
    trace_id = page.inner_text(".body > .muted").split()[1]
    page.fill("#search", trace_id)
    assert listed(page) == ["Where is Order 44?"]


def test_filters_agree_with_the_list_after_going_back_or_scrolling(page, open_page, pages):
    page.select_option("#state", "error")
    open_page(pages / "comparison.html").go_back()
    assert page.input_value("#state") == "error" and listed(page) == ["Where is Order 5?"]
    page.select_option("#state", "")
    page.locator(".row").last.scroll_into_view_if_needed()
    page.select_option("#state", "passed")
    filters, first = (page.locator(each).first.bounding_box() for each in ("#filters", ".row"))
    assert filters["y"] + filters["height"] <= first["y"] < 300


def test_the_focus_follows_the_keyboard(page):
    page.locator(".tile.passed").press("Enter")
    assert focused(page) == page.locator(".row > summary").first.inner_text()
    page.locator("#more").press("Enter")
    assert focused(page) == page.locator(".row > summary").nth(50).inner_text()


def test_a_phone_shows_each_name_with_its_figures(open_page, pages):
    page = open_page(pages / "comparison.html")
    page.set_viewport_size(PHONE)
    name, chip = (line(page, "right").locator(each).first.bounding_box() for each in (".link", ".verdict"))
    assert abs(name["y"] - chip["y"]) < 10
    assert page.eval_on_selector_all(
        "td, .row", "all => all.every((each) => each.getBoundingClientRect().right <= 390)"
    )
    assert page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_chips_have_enough_contrast(page, scheme):
    page.emulate_media(color_scheme=scheme)
    page.evaluate("""() => ["passed", "failed", "error", "neutral", "plain"].forEach((tone) => {
        for (const place of ["head", "rows"]) (byId(place).firstChild).append(chip(tone, tone)); })""")
    assert page.evaluate(LOWEST_CONTRAST, ".chip, .muted, .toned") >= 4.5


def test_rows_that_began_to_fail_lead_and_a_plain_number_gets_no_verdict(open_page, pages):
    page = open_page(pages / "comparison.html")
    assert line(page, "right").locator(".verdict").inner_text() == "worse"
    assert line(page, "words").locator(".verdict").inner_text() == "lower"
    page.click(".tile.worse")
    assert listed(page) == [f"Where is Order {n}?" for n in range(61, 121, 3)]


def test_a_comparison_shows_what_got_worse_beside_the_baseline(visit):
    graded = given.model_copy(update={"pass_if": lambda value: value >= 3})
    new, old = (evaluate(sheet(*values), [graded]) for values in ((4, 5, 5, 5, 1, 9), (5, 5, 5, 5, 4, 5)))
    page = visit(compare_evaluations(new, old))
    assert listed(page)[:3] == ["q4", "q0", "q5"] and page.locator(".forest .point").count() == 1
    assert "Baseline: 4. it was 4" in page.locator(".row").first.inner_text()


def test_an_interval_across_zero_is_no_verdict(visit):
    comparison = compare_evaluations(run_of(*[6] * 19, -20), run_of(*[5] * 20), greater_is_better={"given": True})
    metric = comparison.scorers["given"]
    assert metric.p_value < 0.05 and metric.ci_low < 0 < metric.ci_high
    assert visit(comparison).inner_text(".verdict") == "not significant"


def test_crashes_are_regressions(visit):
    data = [{"inputs": {"n": n}} for n in range(40)]
    baseline = evaluate(data, [right, words], lambda n: "wrong" if n < 8 else "fine")
    candidate = evaluate(data, [right, words], lambda n: "fine" if n < 10 else 1 / 0)
    page = visit(compare_evaluations(candidate, baseline))
    assert page.locator(".verdict").all_inner_texts() == ["worse", "worse"]
    assert "10 of 40" in line(page, "right").inner_text() and page.inner_text(".tile.worse b") == "30"


def test_a_huge_run_lists_each_outcome_and_counts_the_rest(visit, monkeypatch):
    monkeypatch.setattr("tracegrade.evaluation.report.listing.MAX_ROWS", 30)
    rare = scorer(lambda outputs: outputs != "rare", name="rare")
    page = visit(evaluate(sheet(*["wrong"] * 100, *["odd"] * 40, "rare", "fine"), [right, rare]))
    assert "30 of 142 rows" in page.inner_text("header")
    page.select_option("#state", "error")
    assert listed(page) and f"{40 - len(listed(page))} more rows match" in page.inner_text("#notice")
    page.select_option("#state", "failed")
    page.select_option("#metric", "rare")
    assert listed(page) == ["q140"] and not page.inner_text("#notice")


def test_an_agents_row_has_all_that_a_judge_saw(visit, monkeypatch, provider):
    monkeypatch.setattr("tracegrade.evaluation.report.rows.MAX_STEPS", 10)
    monkeypatch.setattr("tracegrade.evaluation.report.page.ROOM", 30_000)

    @tracegrade.trace(span_type="RETRIEVER")
    def retrieve(query):
        return [Document(f"text {n}. " + "word " * (20_000 if n == 0 else 300)) for n in range(4)]

    @tracegrade.trace(span_type="TOOL")
    def refund(order):
        return f"refunded {order}" if order < 14 else 1 / 0

    @tracegrade.trace(span_type="AGENT")
    def agent(messages):
        retrieve("refunds")
        for order in range(15):
            with contextlib.suppress(ZeroDivisionError):
                refund(order)
        return "Done."

    turns = [("user", "I bought a tent"), ("assistant", "Nice"), ("user", "Refund it")]
    inputs = {"messages": [{"role": role, "content": said} for role, said in turns]}
    provider.answer = lambda call: verdict(["yes", "yes", "no", "yes"])
    page = visit(evaluate([{"inputs": inputs}], [RetrievalRelevance()], agent))

    def opened(title):
        fold = page.locator(".steps", has=page.locator("summary", has_text=title))
        if fold.get_attribute("open") is None:
            fold.locator("summary").click()
        fold.locator(".step").first.wait_for()
        return fold

    assert "I bought a tent" in opened("earlier turns").inner_text()
    calls = opened("Tool calls (15)").inner_text()
    assert all(
        each in calls for each in ('{"order": 3}', "refunded 3", "15. refund", "division by zero", "5 more are left")
    )
    documents = opened("Retrieved documents (4)").locator(".step")
    assert [each.locator(".chip").inner_text() for each in documents.all()] == ["yes", "yes", "no", "yes"]
    texts = documents.all_inner_texts()
    assert "Document 3" in texts[2] and "text 2." in texts[2]
    assert ["characters left out" in text for text in texts] == [True, False, False, False]
    page.fill("#search", "zero")
    assert len(listed(page)) == 1


def test_a_sessions_row_has_its_earlier_turns_and_tool_names_are_searched(visit):
    rows = [row | {"session_id": "s"} for row in sheet(True, False)]
    rows[0]["tool_calls"] = [{"name": "find_parcel", "arguments": {}}]
    page = visit(evaluate(rows, [given]))
    page.click("text=Earlier rows of this session (1)")
    assert "q0" in page.inner_text(".step")
    page.fill("#search", "find_parcel")
    assert listed(page) == ["q0"]


def test_two_tabs_keep_each_others_labels(page):
    other = page.context.new_page()
    other.goto(page.url)
    page.bring_to_front()
    for row in range(3):
        click(result(page, "right", row), "Agree")
    other.bring_to_front()
    other.get_by_text("Download labels (3)").wait_for()
    click(result(other, "right", 3), "Agree")
    page.get_by_text("Download labels (4)").wait_for()
    page.reload()
    assert len(saved(page)) == 4


def test_a_correction_needs_one_of_the_judges_values_and_keeps_its_reason(page):
    stars = result(page, "stars")
    click(stars, "Disagree")
    stars.get_by_label("Why").fill("Too harsh.")
    page.click("#download")
    assert page.evaluate("document.activeElement.ariaLabel") == "The right value"
    assert "Give the right value" in stars.inner_text() and "needs a value" in page.inner_text(".row > summary")
    assert stars.locator("option").all_inner_texts()[1:] == ["1", "3", "4", "5"]
    assert not stars.get_by_label("Another value").is_visible()
    stars.get_by_label("The right value").select_option("3")
    for name in ("Disagree", "Disagree", "Agree"):
        click(stars, name)
    assert saved(page) == [("stars", 2, None)]
    click(stars, "Disagree")
    category = result(page, "tone")
    click(category, "Disagree")
    assert category.locator("option").all_inner_texts()[1:] == ["plain", "warm", "Another value…"]
    category.get_by_label("The right value").select_option("warm")
    assert saved(page) == [("stars", 3, "Too harsh."), ("tone", "warm", None)]


def test_own_labels_are_marked_and_can_be_filtered(page):
    click(result(page, "right", 1), "Agree")
    click(result(page, "right", 2), "Disagree")
    assert page.locator(".yours").all_inner_texts()[:4] == ["", "labelled", "labelled", ""]
    for choice, count in (("Labelled", 2), ("You disagreed", 1), ("Not labelled", 118)):
        page.select_option("#labelled", label=choice)
        assert page.inner_text("#count") == f"{count} of 120"


def test_a_verdict_on_one_span_takes_a_label_of_its_own(visit):
    @scorer(on_spans="span.type = 'TOOL'")
    def careful(span):
        return Feedback(value=span.name != "delete")

    calls = [{"name": name, "arguments": {}, "result": "ok"} for name in ("read", "delete")]
    run = evaluate([{"inputs": {"q": "tidy up"}, "outputs": "Done", "tool_calls": calls}], [careful])
    page = visit(run)
    click(page.locator(".result", has_text="on delete"), "Disagree")
    click(page.locator(".result", has_text="on read"), "Agree")
    [trace] = load_labels(downloaded(page))
    labels = [each for each in trace.info.assessments if each.source.source_type == "HUMAN"]
    assert [(trace.search_spans(span_id=each.span_id)[0].name, each.value) for each in labels] == [
        ("delete", True),
        ("read", True),
    ]
    assert "Labelled" in visit(run).inner_text(".result")


def test_labels_from_the_buttons_align_a_judge(visit, provider):
    provider.answer = lambda call: verdict("no") if "labelled example" in call.prompt else None
    judge = make_judge("warm", "Is {{ outputs }} warm?", feedback_value_type=str)
    page = visit(evaluate(sheet(*range(7)), [judge, given]))
    for row in range(7):
        click(result(page, "warm", row), "Disagree")
    result(page, "warm").get_by_label("Why").fill("Too curt.")
    click(result(page, "given"), "Disagree")
    result(page, "given").get_by_label("The right value").select_option("Another value…")
    result(page, "given").get_by_label("Another value").press_sequentially("2.5")
    click(result(page, "given", 1), "Agree")
    page.reload()
    assert page.inner_text("#download") == "Download labels (9)"

    traces = load_labels(downloaded(page))
    labels = [[(each.value, each.rationale) for each in trace.info.assessments[2:]] for trace in traces]
    assert labels[:2] == [[("no", "Too curt."), (2.5, None)], [("no", None), (1, None)]]
    report = judge.align(traces).alignment
    assert (report.before, report.after) == (0, 1)
