"""Tunes a judge on human labels, and checks the result on labels that it did not see."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2s
from typing import Any, NamedTuple

from tracegrade.assessments import Feedback, as_number
from tracegrade.errors import ConfigError, Skip
from tracegrade.judges.base import Judge
from tracegrade.judges.failures import JudgeError
from tracegrade.judges.lessons import AlignmentReport, Example, Lessons, excerpt
from tracegrade.judges.prompts.layout import Question, bullets, numbered
from tracegrade.judges.prompts.results import result_type
from tracegrade.judges.providers import LOCAL, required_model
from tracegrade.scoring.case import Case
from tracegrade.scoring.foreign import converted
from tracegrade.scoring.outcome import Outcome
from tracegrade.scoring.parts import parts_of
from tracegrade.scoring.runner import Runner
from tracegrade.scoring.threads import on_own_loop
from tracegrade.text import compact
from tracegrade.traces import Trace

log = logging.getLogger("tracegrade.judges")

FEWEST_TRACES = 6
HOLD_OUT_EVERY = 3
MOST_RULES = 10
MOST_EXAMPLES = 500
MOST_MISTAKES_SHOWN = 30
IN_FLIGHT = 32
CLOSE_ENOUGH = 0.1  # of the labels' range, for a judge that gives floats


class AlignmentOptimizer(ABC):
    """Makes a better judge from labelled traces. `Judge.align` keeps some traces from it, to check its work."""

    @abstractmethod
    def align(self, judge: Judge, traces: list[Trace]) -> Judge: ...


class _LabelledTrace(NamedTuple):
    trace: Trace
    question: Question
    label: Any
    rationale: str | None


class RulesAndExamples(AlignmentOptimizer):
    """The default. It distils rules from the judge's mistakes, and shows it the nearest labelled examples."""

    def align(self, judge: Judge, traces: list[Trace]) -> Judge:
        rows, known = _rows(judge, traces), judge.lessons or Lessons()
        examples = [Example(excerpt(row.question), row.label, row.rationale and row.rationale[:500]) for row in rows]
        mistakes = [
            f"{example}\nYour result: {compact(given.value)}\nYour reason: {given.rationale}"
            for example, outcome, agreed in zip(examples, *_tried(judge, rows), strict=True)
            if agreed is False
            for given in outcome.feedbacks[:1]
        ]
        rules = known.rules
        if mistakes:
            task = (
                "Each block is a record on which your result differed from that of human reviewers. Work out what they "
                f"look for, and give at most {MOST_RULES} short, general rules that would have led you to their "
                f"results. Name no detail of a single record. You were asked:\n{rows[0].question.task}"
            )
            if rules:
                task += f"\n\nYour rules so far follow. Repeat the ones that still hold.\n{bullets(rules)}"
            blocks = numbered("disagreement", mistakes[:MOST_MISTAKES_SHOWN])
            untaught = judge.model_copy(update={"lessons": None})
            [distilled] = untaught.ask([Question(blocks, task, result_type(list[str]))])
            rules = tuple(rule[:500] for rule in distilled.value[:MOST_RULES])
        by_excerpt = {example.excerpt: example for example in (*known.examples, *examples)}
        return judge.model_copy(update={"lessons": Lessons(rules, tuple(by_excerpt.values())[-MOST_EXAMPLES:])})


def align(judge: Judge, traces: Any, optimizer: AlignmentOptimizer | None) -> Judge:
    if judge.is_session_level_scorer or not judge.can_align:
        raise ConfigError(f"The judge {judge.name!r} cannot be aligned: that takes a judge with one result a trace.")
    judge.check_ready()
    if required_model(judge.model, judge.name).provider == LOCAL:
        raise ConfigError(f"The judge {judge.name!r} has a local: model, which reads no prompt and cannot be aligned.")
    learning, held_out = _split(judge, _rows(judge, _subjects(judge, _as_traces(traces))))

    outcomes, before = _tried(judge, held_out)
    # A row on which the first judge broke would count as an improvement for nothing.
    compared = [row for row, agreed in zip(held_out, before, strict=True) if agreed is not None]
    if len(compared) * 2 < len(held_out):
        error = next(outcome.error for outcome in outcomes if outcome.error)
        raise JudgeError(f"The judge failed on most held-out traces: {error.error_message}", error.error_code)

    # The optimizer gets a copy, since it may change the judge in place.
    tuned = (optimizer or RulesAndExamples()).align(judge.model_copy(deep=True), [row.trace for row in learning])
    if not isinstance(tuned, Judge):
        raise ConfigError(f"An optimizer's align() must return a Judge, not {type(tuned).__name__}.")
    _, after = _tried(tuned, held_out)
    old = before.count(True) / len(compared)
    new = sum(was is not None and bool(now) for was, now in zip(before, after, strict=True)) / len(compared)
    report = AlignmentReport(old, max(old, new), new, len(compared), len(learning))
    log.log(logging.WARNING if report.kept_original else logging.INFO, "%s: %s", judge.name, report)
    aligned = (judge if report.kept_original else tuned).model_copy(update={"alignment": report})
    aligned._registration = None
    return aligned


def _as_traces(traces: Any) -> list[Trace]:
    if "trace" in getattr(traces, "columns", ()):  # what search_traces returns
        traces = [Trace.from_json(trace) if isinstance(trace, str) else trace for trace in traces["trace"]]
    traces = list(map(converted, traces))
    if not all(isinstance(trace, Trace) for trace in traces):
        raise ConfigError("align() takes a list of Traces, or what search_traces() returns.")
    return list({trace.trace_id: trace for trace in traces}.values())


def _subjects(judge: Judge, traces: list[Trace]) -> Iterator[Trace]:
    """What the judge would be shown: each trace, or under `on_spans` each part, with the labels that are about it."""
    for trace in traces:
        if (parts := parts_of(judge.on_spans, Case(trace))) is None:
            yield trace
            continue
        # A label on the trace says nothing of which span earned it, unless there is only one.
        is_alone = len(parts.cases) + parts.left_out == 1
        for span_id, case in parts.cases.items():
            part = case.need("trace")
            about = {span_id, None} if is_alone or case.span is trace.root else {span_id}
            labels = [each for each in trace.search_assessments(type="feedback") if each.span_id in about]
            part.info.assessments = [*part.search_assessments(type="expectation"), *labels]
            yield part


def _rows(judge: Judge, traces: Iterable[Trace]) -> list[_LabelledTrace]:
    rows, name = [], judge.name.strip().casefold()
    for trace in traces:
        labels = [
            label
            for label in trace.info.assessments
            if isinstance(label, Feedback) and label.source.source_type == "HUMAN"
            if label.valid and label.value is not None and label.name.strip().casefold() == name
        ]
        try:
            questions = judge.plan(Case(trace)).questions if labels and trace.is_complete else ()
        except Skip:
            continue
        if questions:
            rows.append(_LabelledTrace(trace, questions[0], *_consensus(labels, questions[0], trace)))
    return rows


def _consensus(labels: list[Feedback], question: Question, trace: Trace) -> tuple[Any, str | None]:
    """The majority's label, and on a tie the newest."""
    given = []
    for label in sorted(labels, key=lambda label: label.create_time_ms)[::-1]:
        try:
            given.append((question.result.read(label.value), label.rationale))
        except ValueError as expected:
            raise ConfigError(
                f"Trace {trace.trace_id} has the label {label.value!r} for {label.name!r}, where the judge gives "
                f"{expected}. Correct it with override_feedback()."
            ) from None
    votes = Counter(compact(value) for value, _ in given)
    winner, _ = max(given, key=lambda one: votes[compact(one[0])])
    return winner, next((reason for value, reason in given if value == winner and reason), None)


def _split(judge: Judge, rows: list[_LabelledTrace]) -> tuple[list[_LabelledTrace], list[_LabelledTrace]]:
    """Traces with the same content go to one side, or a held-out row would be among the examples."""
    alike: dict[bytes, list[_LabelledTrace]] = {}
    for row in rows:
        alike.setdefault(blake2s(repr(row.question.blocks).encode()).digest(), []).append(row)
    if len(alike) < FEWEST_TRACES:
        raise ConfigError(
            f"Aligning {judge.name!r} takes at least {FEWEST_TRACES} different traces that it can judge and that have "
            f"human Feedback of that name, and {len(alike)} do. Add labels with log_feedback(trace_id=..., "
            f"name={judge.name!r}, value=..., source=AssessmentSource('HUMAN'))."
            + (" Where on_spans matches several spans of a trace, add span_id=." if judge.on_spans else "")
        )
    # In order of label, so that both sides get their share of each.
    groups = [alike[key] for key in sorted(alike, key=lambda key: (compact(alike[key][0].label), key))]
    seen = {example.excerpt for example in judge.lessons.examples} if judge.lessons else set()
    unseen = [group for group in groups if excerpt(group[0].question) not in seen]
    held_out = [row for group in unseen[1::HOLD_OUT_EVERY] for row in group]
    if not held_out:
        raise ConfigError(f"The judge {judge.name!r} has already learned from these traces. Label some new ones.")
    kept_back = {row.trace for row in held_out}
    return [row for row in rows if row.trace not in kept_back], held_out


def _tried(judge: Judge, rows: Sequence[_LabelledTrace]) -> tuple[list[Outcome], list[bool | None]]:
    """Each row's outcome, and whether it agrees with the label: None where the judge broke."""

    async def score_all() -> list[Outcome]:
        runner, slots = Runner(judge), asyncio.Semaphore(IN_FLIGHT)

        async def score(row: _LabelledTrace) -> Outcome:
            async with slots:
                return await runner.ascore(Case(row.trace))

        return await asyncio.gather(*map(score, rows))

    outcomes = on_own_loop(score_all())
    floats = [row.label for row in rows if isinstance(row.label, float)]
    tolerance = (max(floats) - min(floats) or abs(floats[0])) * CLOSE_ENOUGH if floats else 0
    return outcomes, [_agrees(outcome, row.label, tolerance) for outcome, row in zip(outcomes, rows, strict=True)]


def _agrees(outcome: Outcome, label: Any, tolerance: float) -> bool | None:
    if outcome.error:
        return None
    value = outcome.feedbacks[0].value if outcome.feedbacks else None
    ours, theirs = (as_number({"true": "yes", "false": "no"}.get(compact(one).lower(), one)) for one in (value, label))
    if ours is not None and theirs is not None:
        return abs(ours - theirs) <= tolerance
    return compact(value).casefold() == compact(label).casefold()
