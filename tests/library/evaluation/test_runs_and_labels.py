import json
import sqlite3

import pytest

from tests.library.evaluation.helpers import given, run_of
from tracegrade import (
    ConfigError,
    evaluate,
    get_trace,
    list_runs,
    load_labels,
    load_run,
    log_expectation,
    log_feedback,
    override_feedback,
    search_traces,
    set_experiment,
)


def test_a_run_is_found_by_its_id_its_start_its_name_or_as_the_latest():
    first, second = run_of(1, name="v1"), run_of(2)
    assert [load_run(ref).run_id for ref in (first.run_id[:6], "v1", "latest")] == [first.run_id] * 2 + [second.run_id]
    with pytest.raises(ConfigError, match="tracegrade runs list"):
        load_run("v2")


def test_a_saved_run_holds_everything(cli, tmp_path, monkeypatch):
    result = run_of(True, "raise", None, name="v1")
    trace_id = result.result_df["trace_id"][0]
    log_feedback(trace_id=trace_id, name="useful", value=False)
    before = search_traces(run_id=result.run_id).to_dict("records")
    assert cli("runs", "save", "v1", "v1.jsonl").exit_code == 0
    assert cli("runs", "delete", "v1").exit_code == 0 and get_trace(trace_id) is None
    assert load_run("v1.jsonl").metrics == result.metrics
    assert search_traces(run_id="v1.jsonl").to_dict("records") == before
    cli("runs", "import", "v1.jsonl")
    assert search_traces(run_id="v1").to_dict("records") == before
    assert result.run_id[:8] in cli("runs", "list").output and "scorer broke" in cli("runs", "show", "v1").output


def test_a_cut_or_newer_file_and_a_newer_store_are_refused(tmp_path):
    file = run_of(1, 2).save(tmp_path / "run.jsonl")
    text = file.read_text()
    for content, message in [
        (text[: text.rindex('{"position')], "1 of its 2 rows"),
        (text.replace('"version":1', '"version":2'), "Upgrade"),
        ("question\n", "not a saved run"),
    ]:
        file.write_text(content)
        with pytest.raises(ConfigError, match=message):
            load_run(file)
    sqlite3.connect(tmp_path / "data/runs.db").execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(ConfigError, match="format version 2"):
        list_runs()


def test_saving_follows_a_link_and_replaces_only_a_file(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    result = run_of(1)
    assert result.save(tmp_path / "link").is_symlink() and load_run(tmp_path / "real").run_id == result.run_id
    with pytest.raises(ConfigError, match="not a regular file"):
        result.save(tmp_path)


def test_stored_traces_can_be_filtered_ordered_and_limited():
    run_of(9)
    result = evaluate([{"inputs": {}, "outputs": n, "tags": {"n": n}} for n in (2, 3, 1)], [given])
    search = lambda **options: list(search_traces(**options)["response"])  # noqa: E731
    assert search() == [2, 3, 1, 9]
    assert search(run_id=result.run_id, filter_string="feedback.given >= 2") == [2, 3]
    assert search(filter_string=f"run_id = '{result.run_id}'", order_by=["tags.n DESC"], max_results=2) == [3, 2]


def test_an_experiment_groups_runs(monkeypatch):
    monkeypatch.setattr("tracegrade.evaluation.experiments._current", None)
    run_of(1)
    set_experiment("shop")
    result = run_of(2)
    assert [run.run_id for run in list_runs("shop")] == [result.run_id]
    assert [trace.service for trace in search_traces(return_type="list")] == ["shop"]


def test_labels_are_kept_on_the_trace_through_later_runs():
    result = run_of("yes")
    [trace] = search_traces(run_id=result.run_id, return_type="list")
    judged = trace.info.assessments[0]
    label = override_feedback(trace_id=trace.trace_id, assessment_id=judged.assessment_id, value="no")
    log_expectation(trace_id=f"tr-{trace.trace_id}", name="want", value=["a"])
    stored = get_trace(trace.trace_id)
    assert [(each.value, each.source.source_type) for each in stored.search_assessments("given")] == [("no", "HUMAN")]
    assert len(stored.search_assessments("given", all=True)) == 2
    evaluate([stored], [given])
    found = get_trace(trace.trace_id).search_assessments()
    assert sorted(str(each.value) for each in found) == ["['a']", "no", "yes"] and label in found


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"trace_id": "0" * 32}, "No stored run"), ({"span_id": "ab"}, "no span"), ({"value": float("nan")}, "NaN")],
)
def test_a_label_that_cannot_be_kept_is_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        log_feedback(**{"trace_id": run_of(1).result_df["trace_id"][0], "value": 1} | changes)


def test_a_labels_file_counts_once_and_loads_whole_or_not_at_all(cli, tmp_path):
    one, two = run_of("yes", "yes").result_df["trace_id"]
    file = tmp_path / "labels.jsonl"
    for value in ("yes", "no"):
        file.write_text(json.dumps({"trace_id": one, "name": "given", "value": value}))
        assert cli("runs", "label", file).exit_code == 0
    assert [each.value for each in get_trace(one).info.assessments] == ["yes", "no"]
    file.write_text(json.dumps([{"trace_id": two, "name": "given", "value": "no"}, {"trace_id": one}]))
    with pytest.raises(ConfigError, match="row 2"):
        load_labels(file)
    assert len(get_trace(two).info.assessments) == 1


def test_a_saved_run_opens_after_windows_rewrote_it(tmp_path):
    file = run_of(1, 0, "a\u2028é").save(tmp_path / "run.jsonl")
    file.write_bytes(file.read_bytes().decode().replace("\n", "\r\n").encode("utf-16"))
    assert [row.outputs for row in load_run(file).rows()] == [1, 0, "a\u2028é"]
