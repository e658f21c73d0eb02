"""`judge.align`. The scripted model shows how labels are used, not what a real model gains from them."""

import pickle
from typing import Literal

import pytest

import tracegrade as tg
from tests.library.judges.helpers import traced
from tests.support.provider import failure, verdict

RULE = "An apology for a delay is required."
HUMAN = tg.AssessmentSource("HUMAN", "reviewer")


def judge():
    return tg.make_judge("Tone", "Is the tone of {{ outputs }} right?", feedback_value_type=Literal["yes", "no"])


def labelled(answer, *values, name=" tone ", source=HUMAN):
    trace = traced("Where is my order?", answer)
    for number, value in enumerate(values):
        trace.info.assessments.append(tg.Feedback(name, value, source=source, create_time_ms=number, rationale="Why."))
    return trace


def traces(count=18):
    return [labelled(f"Order #{n}# is late.{' Sorry!' * (n % 2)}", bool(n % 2)) for n in range(count)]


def record(call):
    return call.prompt.partition("</trace_data>")[0]


def teachable(call):
    """Passes everything, until its prompt has the rule."""
    if "disagreement 1" in call.prompt:
        return verdict([RULE])
    return verdict("no" if RULE in call.prompt and "Sorry" not in record(call) else "yes")


class Using(tg.AlignmentOptimizer):
    def __init__(self, change):
        self.change, self.saw = change, None

    def align(self, judge, traces):
        self.saw = traces
        return self.change(judge)


def test_aligned_judge_reports_agreement_on_rows_that_it_never_saw(provider):
    provider.answer = teachable
    original = judge()
    aligned = original.align(traces())
    report = aligned.alignment
    assert (report.before, report.after, report.held_out, report.learned_from) == (0.5, 1.0, 6, 12)
    assert (aligned.lessons.rules, original.lessons, original.alignment) == ((RULE,), None, None)
    checks = [call for call in provider.calls if RULE in call.prompt]
    [distilling] = [call for call in provider.calls if "disagreement 1" in call.prompt]
    assert len(checks) == 6
    for call in checks:
        order = f"#{record(call).split('#')[1]}#"
        assert call.prompt.count("labelled example ") == 5
        assert order not in distilling.prompt + str(aligned.lessons)


def test_aligned_judge_can_be_pickled_and_registered(provider):
    provider.answer = teachable
    aligned = judge().align(traces())
    aligned.register()
    for copy in (pickle.loads(pickle.dumps(aligned)), tg.get_scorer(name="Tone")):
        assert copy(outputs="It is late again.").value == "no"
        assert copy.alignment == aligned.alignment


def test_judge_that_did_worse_is_never_returned_even_if_changed_in_place(provider):
    def spoil(given):
        given.instructions = "SPOILED {{ outputs }}"
        return given

    provider.answer = lambda call: verdict("yes" if "Sorry" in record(call) or "SPOILED" in call.prompt else "no")
    optimizer = Using(spoil)
    aligned = judge().align(traces(), optimizer)
    assert aligned.instructions == judge().instructions
    assert (aligned.alignment.after, aligned.alignment.candidate, aligned.alignment.kept_original) == (1, 0.5, True)
    assert len(optimizer.saw) == 12


def test_tuned_judge_that_breaks_counts_as_worse(provider):
    provider.answer = lambda call: failure(400) if call.body["model"] == "broken" else None
    aligned = judge().align(traces(), Using(lambda given: given.model_copy(update={"model": "openai:/broken"})))
    assert (aligned.model, aligned.alignment.candidate) == (None, 0)


def test_broken_provider_gives_an_error_and_no_report(provider):
    provider.answer = lambda call: failure(401)
    with pytest.raises(tg.JudgeError, match="failed on most"):
        judge().align(traces())


@pytest.mark.parametrize(
    ("labels", "winner"), [(["no", "no", "yes"], "no"), (["no", "yes"], "yes"), (["yes", False], "no")]
)
def test_conflicting_labels_go_to_the_majority_and_then_to_the_newest(provider, labels, winner):
    provider.answer = teachable
    aligned = judge().align([labelled(f"Answer {n}", *labels) for n in range(6)])
    assert {example.label for example in aligned.lessons.examples} == {winner}


def test_built_in_judge_aligns_and_aligns_again_on_new_traces_only(provider):
    provider.answer = teachable
    once = tg.Fluency(name="tone").align(traces(9))
    twice = once.align(traces(18))
    assert isinstance(twice, tg.Fluency)
    assert (twice.alignment.held_out, twice.alignment.before) == (4, 1.0)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (traces(5), "at least 6"),
        ([labelled("The same answer", "yes") for _ in range(9)], "at least 6"),
        ([labelled(str(n), "yes", name="other") for n in range(9)], "and 0 do"),
        ([labelled(str(n), "yes", source=tg.AssessmentSource("LLM_JUDGE")) for n in range(9)], "and 0 do"),
        ([*traces(), labelled("a", "great")], "has the label 'great'"),
        (["text"], "list of Traces"),
    ],
)
def test_too_few_usable_labels_are_refused_before_any_call(provider, given, message):
    with pytest.raises(tg.ConfigError, match=message):
        judge().align(given)
    assert not provider.calls


def test_session_judge_refuses(provider):
    with pytest.raises(tg.ConfigError, match="cannot be aligned"):
        tg.make_judge("tone", "{{ conversation }}").align(traces())
