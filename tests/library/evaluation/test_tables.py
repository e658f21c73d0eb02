"""The tables of `result_df` and `search_traces`."""

import pytest

from tests.library.evaluation.helpers import given, run_of
from tests.support.corpus import case
from tracegrade import Trace, evaluate, load_run, log_feedback, search_traces
from tracegrade.evaluation.runs import table


@pytest.fixture
def run_id():
    result = run_of(1, "raise", None, "é", 0)
    log_feedback(trace_id=result.result_df["trace_id"][3], value=True)
    return result.run_id


def test_cells_are_plain_values_that_pandas_can_work_on(run_id):
    frame = load_run(run_id).result_df
    assert frame["trace"].str.contains("é").tolist() == [False, False, False, True, False]
    assert frame["spans"].apply(len).tolist() == [1] * 5
    assert frame.explode("assessments")["trace_id"].value_counts().max() == 2


def test_a_table_needs_no_pandas(run_id, monkeypatch):
    frame = load_run(run_id).result_df
    monkeypatch.setattr(table, "find_spec", lambda name: None)
    stand_in = load_run(run_id).result_df
    assert stand_in["assessments"] == list(frame["assessments"])
    assert stand_in.to_dict("records")[4]["trace"] == stand_in["trace"][-1] == frame["trace"][4]
    assert "5 rows" in repr(stand_in[["spans"]])
    assert evaluate(stand_in, [given], quiet=True).metrics["given/mean"] == 0.5


def test_a_table_keeps_whole_traces():
    result = evaluate(case("otel-logs-agent").folder, [given], quiet=True)
    kept = map(Trace.from_json, search_traces(run_id=result.run_id)["trace"])
    assert [(trace.question, trace.answer) for trace in kept] == [
        (trace.question, trace.answer) for _, trace in result.traces()
    ]
