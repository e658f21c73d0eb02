import time

import pytest

from tracegrade import (
    Assessment,
    AssessmentError,
    AssessmentSource,
    AssessmentSourceType,
    CategoricalRating,
    Expectation,
    Feedback,
)


def test_feedback_defaults():
    feedback = Feedback()
    assert (feedback.name, feedback.value, feedback.error, feedback.valid) == ("feedback", None, None, True)
    assert (feedback.assessment_id, feedback.run_id, feedback.expectation) == (None, None, None)
    assert feedback.source == AssessmentSource("CODE", "default")
    assert feedback.create_time_ms == feedback.last_update_time_ms == pytest.approx(time.time() * 1000, abs=60_000)


def test_arguments_come_in_mlflows_order_and_survive_a_dict():
    source = AssessmentSource("human", "reviewer")
    feedback = Feedback("tone", "warm", "late", source, "t", {"k": 1}, "s", 1001, 2002, "Because.", "old", False)
    assert feedback.to_dict() == {
        "assessment_name": "tone",
        "trace_id": "t",
        "span_id": "s",
        "source": {"source_type": "HUMAN", "source_id": "reviewer"},
        "create_time": "1970-01-01T00:00:01.001Z",
        "last_update_time": "1970-01-01T00:00:02.002Z",
        "feedback": {"value": "warm", "error": {"error_code": "ASSESSMENT_ERROR", "error_message": "late"}},
        "rationale": "Because.",
        "metadata": {"k": "1"},
        "overrides": "old",
        "valid": False,
    }
    assert Assessment.from_dict(feedback.to_dict()) == feedback


def test_fields_are_writable_and_an_error_reads_back_as_an_assessment_error():
    feedback = Feedback(value=1)
    feedback.value, feedback.error = 2, ValueError("bad")
    assert (feedback.feedback.value, feedback.error_code, feedback.error_message) == (2, "ValueError", "bad")
    assert isinstance(feedback.feedback.error, AssessmentError) and "ValueError: bad" in feedback.error.stack_trace
    assert AssessmentError("X", stack_trace="a" + "b" * 10_000).stack_trace == "b" * 10_000


def test_an_expectation_is_a_human_label_with_a_value():
    label = Expectation("facts", ["a"])
    assert (label.expectation.value, label.feedback, label.source.source_type) == (["a"], None, "HUMAN")
    assert isinstance(Assessment.from_dict(label.to_dict()), Expectation)
    with pytest.raises(ValueError, match="no value"):
        Expectation("facts", None)


def test_source_types_and_ratings_are_text():
    assert AssessmentSource("ai_judge").source_type == AssessmentSourceType.AI_JUDGE == "LLM_JUDGE"
    assert list(CategoricalRating) == ["yes", "no", "unknown"]
    with pytest.raises(ValueError, match="Unknown source type 'robot'"):
        AssessmentSource("robot")
