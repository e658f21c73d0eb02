import asyncio
import functools
import threading
from typing import Optional

import numpy as np
import pytest
from pydantic import PrivateAttr

import tracegrade
from tracegrade import ConfigError, Expectation, Feedback, Scorer, Skip, Trace, scorer
from tracegrade.scoring.case import Case
from tracegrade.scoring.outcome import NameOwners
from tracegrade.scoring.runner import Runner
from tracegrade.scoring.sampling import sample_point

COMPLETION = {"choices": [{"message": {"role": "assistant", "content": "Thirty days."}}]}
TRACE = Trace.from_values({"messages": [{"role": "user", "content": "How long?"}]}, COMPLETION)


@pytest.fixture(params=["score", "ascore"])
def outcome_of(request):
    """Both ways into the runner must give the same outcome."""

    def run(function, case=None, **options):
        runner = Runner(scorer(function, name="check", **options))
        case = case or Case(TRACE)
        return runner.score(case) if request.param == "score" else asyncio.run(runner.ascore(case))

    return run


def test_each_form_of_the_decorator_gives_a_scorer():
    def length(outputs):
        return len(outputs)

    forms = [scorer(length), scorer()(length), scorer(name="size", timeout=3)(length), scorer(length, name="size")]
    assert all(isinstance(form, Scorer) for form in forms)
    assert [(form.name, form("abc")) for form in forms] == [("length", 3), ("length", 3), ("size", 3), ("size", 3)]


def test_a_subclass_has_fields_and_private_attributes():
    class Longer(Scorer):
        than: int
        _calls: int = PrivateAttr(default=0)

        def __call__(self, *, outputs):
            self._calls += 1
            return len(outputs) > self.than

    longer = Longer(name="longer", than="2")
    assert (longer.run(outputs="abc", inputs="unused"), longer._calls) == (True, 1)
    assert (longer.description, longer.aggregations, longer.timeout) == (None, None, None)
    with pytest.raises(ValueError, match="name"):
        Longer(than=2)


def test_a_direct_call_gives_what_the_body_gives():
    assert scorer(lambda outputs: {"any": outputs})(outputs=1) == {"any": 1}
    with pytest.raises(ZeroDivisionError):
        scorer(lambda: 1 / 0)()


def test_run_passes_only_what_is_declared_and_names_the_feedback():
    @scorer
    def seen(outputs, *, expectations, threshold=2, **others):
        return Feedback(value=[outputs, expectations, threshold, others])

    feedback = seen.run(inputs="q", outputs="a", trace=TRACE)
    assert (feedback.name, feedback.value) == ("seen", ["a", {}, 2, {}])
    with pytest.raises(TypeError, match="cannot return a dict"):
        scorer(lambda: {"a": 1}).run()


def test_values_come_from_the_row_and_otherwise_from_the_trace():
    trace = Trace.from_values("q", "a")
    trace.info.assessments += [Expectation("topic", "returns"), Expectation("old", "x", valid=False)]
    seen = scorer(lambda inputs, outputs, expectations: Feedback(value=[inputs, outputs, expectations]))
    assert seen.run(trace=trace).value == ["q", "a", {"topic": "returns"}]
    assert seen.run(trace=trace, inputs={}, outputs="", expectations={"k": 1}).value == [{}, "", {"k": 1}]


@pytest.mark.parametrize("hint", [str, "str", str | None, "str | None", Optional[str]])  # noqa: UP045
def test_a_parameter_annotated_as_text_gets_text(hint):
    def both(inputs, outputs):
        return f"{inputs} {outputs}"

    both.__annotations__ = {"inputs": hint, "outputs": hint}
    assert scorer(both).run(trace=TRACE) == "How long? Thirty days."


def test_missing_data_is_a_skip_unless_the_parameter_is_optional(outcome_of):
    def hinted(outputs: dict | None):
        return outputs is None

    case = Case(Trace.from_values("q", None))
    skipped = outcome_of(lambda outputs: 1, case)
    assert (list(skipped.feedbacks), skipped.passed, skipped.error) == ([], None, None)
    assert "outputs" in skipped.skip.reason
    assert outcome_of(lambda outputs="default": outputs, case).feedbacks[0].value == "default"
    assert outcome_of(hinted, case).feedbacks[0].value is True
    with pytest.raises(Skip):
        scorer(lambda outputs: 1).run(inputs="q")


def test_a_session_comes_oldest_first_and_its_result_goes_on_the_last_turn(outcome_of):
    turns = [Trace.from_values("q", str(at), session_id="s1", start_time_ns=at) for at in (2, 3, 1)]

    def order(session, expectations):
        return f"{''.join(turn.answer for turn in session)} {expectations}"

    [feedback] = outcome_of(order, Case(session=turns)).feedbacks
    assert (feedback.value, feedback.trace_id) == ("123 None", turns[1].trace_id)
    assert feedback.metadata == {"mlflow.trace.session": "s1"}
    assert scorer(order).is_session_level_scorer and not scorer(lambda trace: 1).is_session_level_scorer


@pytest.mark.parametrize(
    ("define", "cause"),
    [
        (lambda: scorer(lambda answer: 1), "'answer'.*inputs, outputs, expectations, trace, session"),
        (lambda: type("Bad", (Scorer,), {"__module__": __name__, "__call__": lambda self, answer: 1}), "'answer'"),
        (lambda: scorer(lambda session, outputs: 1), "combines only with `expectations`"),
        (lambda: scorer(lambda: 1, aggregations=["p95"]), "unknown aggregation 'p95'"),
        (lambda: scorer("name"), r"@scorer\(name="),
    ],
)
def test_a_scorer_that_could_never_run_fails_at_definition(define, cause):
    with pytest.raises(ValueError, match=cause):
        define()


@pytest.mark.parametrize(
    ("returned", "value", "passed"),
    [
        *[
            (True, True, True),
            (False, False, False),
            ("YES", "YES", True),
            ("no", "no", False),
            ("pass", "pass", True),
            ("FAIL", "FAIL", False),
            ("billing", "billing", None),
        ],
        *[(0, 0, None), (0.5, 0.5, None), ("", "", None)],
        *[(np.True_, True, True), (np.int64(3), 3, None), (np.float32(0.5), 0.5, None), (np.float64(2), 2.0, None)],
        (np.str_("no"), "no", False),
    ],
)
def test_a_plain_value_is_one_feedback_under_the_scorers_name(outcome_of, returned, value, passed):
    outcome = outcome_of(lambda: returned)
    [feedback] = outcome.feedbacks
    assert (feedback.name, feedback.value, type(feedback.value)) == ("check", value, type(value))
    assert (feedback.source.source_type, feedback.source.source_id, outcome.passed) == ("CODE", "check", passed)


def test_feedback_keeps_its_name_span_and_structured_value(outcome_of):
    returned = [Feedback(value=1, metadata={"n": 2}), Feedback("parts", {"a": [1, "b"]}, span_id="ab" * 8)]
    first, second = outcome_of(lambda: returned).feedbacks
    assert (first.name, first.metadata, first.trace_id) == ("check", {"n": "2"}, TRACE.trace_id)
    assert (second.name, second.value, second.span_id) == ("parts", {"a": [1, "b"]}, "ab" * 8)
    assert (returned[0].name, returned[0].trace_id) == ("feedback", None)


@pytest.mark.parametrize("returned", [None, []])
def test_nothing_is_neither_a_value_nor_an_error(outcome_of, returned):
    outcome = outcome_of(lambda: returned)
    assert (list(outcome.feedbacks), outcome.skip, outcome.passed) == ([], None, None)


@pytest.mark.parametrize(
    ("returned", "code", "cause"),
    [
        (float("nan"), "INVALID_SCORER_VALUE", "NaN or infinite"),
        (np.float32("inf"), "INVALID_SCORER_VALUE", "NaN or infinite"),
        (Feedback(value={"a": [float("-inf")]}), "INVALID_SCORER_VALUE", "NaN or infinite"),
        (Feedback(value=True, error="no reply"), "ASSESSMENT_ERROR", "no reply"),
        ({"a": 1}, "SCORER_ERROR", "Feedback(value={...})"),
        ((1, 2), "SCORER_ERROR", "tuple"),
        ([1, 2], "SCORER_ERROR", "list of plain values"),
        (Expectation("a", 1), "SCORER_ERROR", "Expectation"),
        (Feedback(value=object()), "SCORER_ERROR", "not a object"),
        ([Feedback(value=1), Feedback("check", 2)], "SCORER_ERROR", "two Feedbacks are named 'check'"),
    ],
)
def test_a_bad_result_is_an_error_without_a_value(outcome_of, returned, code, cause):
    outcome = outcome_of(lambda: returned)
    [feedback] = outcome.feedbacks
    assert (feedback.name, feedback.value, feedback.error_code, outcome.passed) == ("check", None, code, None)
    assert cause in feedback.error_message


def test_a_name_repeats_only_on_distinct_spans_or_chunks_of_one_scorer(outcome_of):
    places = [{"span_id": "a" * 16}, {"span_id": "b" * 16}, {"metadata": {"chunk_index": 0}}, {}]
    assert outcome_of(lambda: [Feedback(value=1, **place) for place in places]).error is None
    owners = NameOwners(["first", "second"])
    assert owners.claim("first", ["first", "shared"]) is None
    assert "'shared' is also used by 'first'" in owners.claim("second", ["shared"]).error.error_message


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(3), asyncio.CancelledError(), Unprintable()], ids=repr)
def test_an_exception_is_an_error_with_its_stack_trace(outcome_of, error):
    def raises():
        raise error

    found = outcome_of(raises).error
    assert found.error_code == "SCORER_ERROR"
    assert type(error).__name__ in found.error_message and "in raises" in found.stack_trace


def test_pass_if_decides_and_may_fail(outcome_of):
    assert [outcome_of(lambda v=value: v, pass_if=lambda value: value > 3).passed for value in (3, 4)] == [False, True]
    assert outcome_of(lambda: "text", pass_if=lambda value: value > 3).error.error_code == "SCORER_ERROR"


def test_async_scorers_are_awaited_however_they_are_wrapped(outcome_of):
    async def later(outputs: str, extra=0):
        await asyncio.sleep(0)
        return len(outputs) + extra

    class Later(Scorer):
        async def __call__(self, *, outputs: str):
            return await later(outputs)

    for function in (later, functools.partial(later, extra=0), lambda trace: later(trace.answer)):
        assert outcome_of(function).feedbacks[0].value == 12
    assert Later(name="later").run(trace=TRACE) == 12


def test_the_time_limit_is_the_scorers_own_or_the_variables(monkeypatch):
    released = threading.Event()
    monkeypatch.setenv("TRACEGRADE_SCORER_TIMEOUT_SECONDS", "0.01")
    with pytest.raises(TimeoutError, match=r"0\.01 s"):
        scorer(lambda: released.wait(30)).run()
    outcome = asyncio.run(Runner(scorer(lambda: released.wait(30), timeout=0.02)).ascore(Case(TRACE)))
    released.set()
    assert "timed out after 0.02 s" in outcome.error.error_message
    assert Runner(scorer(lambda: 1, timeout=0)).timeout is None
    monkeypatch.setenv("TRACEGRADE_SCORER_TIMEOUT_SECONDS", "soon")
    with pytest.raises(ConfigError, match="Give seconds"):
        scorer(lambda: 1).run()


def test_sampling_is_even_on_ids_that_head_sampling_skewed():
    points = [sample_point(number.to_bytes(8) + bytes(8)) for number in range(10_000)]
    assert sum(point < 0.2 for point in points) == pytest.approx(2000, abs=160)


def test_infinite_timeout_is_refused_at_definition():
    with pytest.raises(ValueError, match="finite"):
        scorer(lambda outputs: 1, timeout=float("inf"))


def test_only_names_for_users_are_listed():
    internal = {"is_genai_log", "is_judge_call", "traces_from_groups", "parse_rate_limits", "set_rate_share"}
    assert "Safety" in tracegrade.__all__ and internal.isdisjoint(tracegrade.__all__)
