"""Runs and labels that need no scorer."""

import pytest

import tracegrade as tg
from tests.library.evaluation.helpers import sheet


def test_a_run_without_scorers_is_recorded_and_can_be_scored_later():
    result = tg.evaluate(sheet(None, None), [], predict_fn=lambda question: question.upper())
    assert result.metrics == {} and not result.passed
    traces = tg.search_traces(run_id=result.run_id, return_type="list")
    assert sorted(trace.answer for trace in traces) == ["Q0", "Q1"]
    assert tg.evaluate(traces, [tg.RegexMatch(pattern="Q1")], quiet=True).metrics == {"regex_match/mean": 0.5}


def test_an_expectation_that_is_logged_inside_a_trace_reaches_its_scorers():
    @tg.trace(span_type="TOOL")
    def step(question):
        tg.log_expectation(trace_id=tg.get_active_trace_id(), name="expected_facts", value=[question])
        with pytest.raises(tg.ConfigError, match="while its trace is open"):
            tg.log_expectation(trace_id="ab" * 16, name="other", value=1)

    @tg.trace
    def app(question):
        step(question)
        return question

    @tg.scorer
    def labelled(outputs, expectations):
        return expectations == {"expected_facts": [outputs]}

    assert tg.evaluate(sheet(None, None), [labelled], predict_fn=app, quiet=True).metrics == {"labelled/mean": 1}
