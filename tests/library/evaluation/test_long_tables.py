"""Past a number of rows, a table builds its large cells when they are read."""

import pickle
import tracemalloc

import pandas
import pytest

from tests.library.evaluation.helpers import given, run_of
from tests.support.corpus import case
from tracegrade import evaluate, load_run, log_feedback, search_traces
from tracegrade.evaluation.runs import table, trace_tables


@pytest.fixture
def tables(monkeypatch):
    """One run's table as it is when short, and when long."""
    result = run_of(1, "raise", None, "é", 0)
    log_feedback(trace_id=result.result_df["trace_id"][3], value=True)

    def both():
        short = load_run(result.run_id).result_df
        monkeypatch.setattr(trace_tables, "PLAIN_ROWS", 2)
        return short, load_run(result.run_id).result_df

    return both


@pytest.mark.parametrize(
    "use",
    [
        lambda frame: frame,
        lambda frame: frame[frame["given/value"] == 0],
        lambda frame: frame.sort_values("trace_id").head(4).copy(),
        lambda frame: frame.explode("assessments"),
        lambda frame: frame.reindex([4, 9]).dropna(subset="spans"),
        lambda frame: pandas.concat([frame, frame]),
        lambda frame: frame.merge(frame[["trace_id"]]),
        lambda frame: frame.assign(n=frame["spans"].apply(len), size=frame["trace"].astype(object).str.len()),
        lambda frame: pandas.DataFrame([row for _, row in frame.iterrows()]),
        lambda frame: frame.iloc[4].to_frame(),
        lambda frame: pickle.loads(pickle.dumps(frame)),
    ],
)
def test_a_long_dataframe_works_like_a_short_one(tables, use):
    short, long = map(use, tables())
    assert long.to_csv() == short.to_csv() and long.to_json(orient="records") == short.to_json(orient="records")


def test_a_long_table_needs_no_pandas(tables, monkeypatch):
    short, _ = tables()
    monkeypatch.setattr(table, "find_spec", lambda name: None)
    _, long = tables()
    assert list(long["assessments"]) == list(short["assessments"])
    assert long.to_dict("records")[4]["trace"] == long["trace"][-1] == short["trace"][4]
    assert "5 rows" in repr(long[["spans"]])
    assert evaluate(long, [given], quiet=True).metrics["given/mean"] == 0.5


def test_a_long_table_keeps_whole_traces(monkeypatch):
    result = evaluate(case("otel-logs-agent").folder, [given], quiet=True)
    short = search_traces(run_id=result.run_id).to_json()
    monkeypatch.setattr(trace_tables, "PLAIN_ROWS", 0)
    assert search_traces(run_id=result.run_id).to_json() == short


def test_a_long_table_takes_far_less_memory_a_row(monkeypatch):
    run_id = run_of(*range(200)).run_id

    def size(plain_rows):
        monkeypatch.setattr(trace_tables, "PLAIN_ROWS", plain_rows)
        tracemalloc.start()
        try:
            kept = load_run(run_id).result_df
            return tracemalloc.get_traced_memory()[0] / len(kept)
        finally:
            tracemalloc.stop()

    size(0)  # imports
    assert size(0) < size(200) / 2
