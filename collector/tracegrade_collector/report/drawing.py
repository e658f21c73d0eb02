"""Draws live verdicts for a person to label, and keeps their traces as a run."""

import heapq
import math
import random
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from tracegrade.assessments import OTHER, Feedback, as_number
from tracegrade.errors import ConfigError
from tracegrade.evaluation.runs.records import BlindReview, Grade, Row, Run, StoredFeedback
from tracegrade.otlp.groups import join
from tracegrade.scoring.case import Case
from tracegrade.text import did_you_mean
from tracegrade.traces import Trace
from tracegrade_collector.report.reviews import answers
from tracegrade_collector.report.traces import Source
from tracegrade_collector.results import Draw, Verdict
from tracegrade_collector.results.table import Results, Scores

_TRIES = 40  # for each trace that is wanted, before the rest are taken to be gone too
_MOST_ANSWERS = 12
_SPELLINGS: tuple[tuple[Any, Any], ...] = (("no", "yes"), ("fail", "pass"), (False, True), (0, 1), (0.0, 1.0))


class _Stratum:
    """The passes or the failures, in the order of their draw."""

    def __init__(self, results: Results, order: Iterable[int], source: Source) -> None:
        self.found: dict[int, Trace] = {}
        self.missing = 0
        self._traces = self._fetched(results, order, source)

    def _fetched(self, results: Results, order: Iterable[int], source: Source) -> Iterator[tuple[int, Trace]]:
        seen = set()  # a trace with several roots has a row for each
        for row in order:
            if (trace_id := results.trace_id(row).hex()) not in seen:
                seen.add(trace_id)
                if (trace := source(trace_id)) and trace.data.spans:
                    yield row, trace
                else:
                    self.missing += 1

    def fill_to(self, count: int) -> None:
        self.found.update(islice(self._traces, count - len(self.found)))


def draw_review(
    results: Results, service: str, scorer: str, count: int, source: Source, chance: random.Random
) -> tuple[Draw, Run, list[Row]]:
    """Half passes and half failures, or as near to that as there are, in random order."""
    scores = _scores_of(results, service, scorer)
    sample = [
        row
        for row, (verdict, sampled) in enumerate(zip(scores.verdicts, scores.sampled, strict=True))
        if sampled and verdict in (Verdict.PASSED, Verdict.FAILED)
    ]
    if not sample:
        raise ConfigError(
            f"{scorer} passed or failed no trace of its random sample in that time. It needs a sample rate above 0, "
            "and a pass_if if it gives numbers or categories."
        )
    # Another version makes other mistakes.
    version = scores.versions.at(max(sample, key=results.times.__getitem__))
    sample = [row for row in sample if scores.versions.at(row) == version]
    # The person has seen those verdicts.
    known = {
        each for draw in results.draws if (draw.scorer, draw.version) == (scorer, version) for each in answers(draw)
    }
    pool = [row for row in sample if results.trace_id(row) not in known] if known else sample
    if not pool:
        raise ConfigError(f"Every verdict of {scorer} in that time has been reviewed. Give an earlier --since.")

    def stratum(verdict: Verdict) -> _Stratum:
        # A verdict stands for 1 / rate traces, and is drawn as if it were that many.
        rows = (row for row in pool if scores.verdicts[row] == verdict)
        order = heapq.nsmallest(_TRIES * count, rows, key=lambda row: chance.expovariate(1) * scores.rates[row])
        return _Stratum(results, order, source)

    passes, failures = stratum(Verdict.PASSED), stratum(Verdict.FAILED)
    failures.fill_to(count // 2)
    passes.fill_to(count - len(failures.found))
    failures.fill_to(count - len(passes.found))
    for kind, each in (("passed", passes), ("failed", failures)):
        if each.missing and not each.found:
            raise ConfigError(
                f"None of the {each.missing:,} {kind} traces that were drawn could be found, and a review without them "
                "would mislead. They may have expired (give a later --since), or TRACEGRADE_KEEP_RATE dropped them."
            )

    drawn = [*passes.found.items(), *failures.found.items()]
    chance.shuffle(drawn)
    passed, failed = ([results.trace_id(row) for row in each.found] for each in (passes, failures))
    missing = passes.missing + failures.missing
    draw = Draw(uuid.uuid4().hex, time.time(), service, scorer, passed, failed, version, missing)
    run = Run(draw.id, int(draw.time * 1000), [scorer], len(drawn), "finished", f"review-{scorer}")
    spelling = _spelling(each.value for _, trace in drawn for each in _recorded(trace, scorer))
    run.review = _question(scorer, scores, sample, spelling)
    rows = [
        _row(position, trace, _grade(scorer, scores, row, trace, spelling))
        for position, (row, trace) in enumerate(drawn)
    ]
    return draw, run, rows


def _scores_of(results: Results, service: str, scorer: str) -> Scores:
    if not results:
        raise ConfigError(
            f"There are no results of the service {service!r} in that time. Give the collector's TRACEGRADE_DATA_DIR "
            "or Kafka settings, or an earlier --since."
        )
    if scorer not in results.scorers:
        raise ConfigError(
            f"{service!r} has no results of {scorer!r} in that time.{did_you_mean(scorer, results.scorers)} Its "
            f"scorers: {', '.join(sorted(results.scorers))}."
        )
    return results.scorers[scorer]


def _recorded(trace: Trace, scorer: str) -> list[Feedback]:
    given = trace.search_assessments(scorer)
    return [each for each in given if isinstance(each, Feedback) and each.source.source_type != "HUMAN"]


def _spelling(values: Iterable[Any]) -> tuple[Any, Any]:
    """How the scorer writes 0 and 1, which the store of results does not keep."""
    pairs = (pair for value in values for pair in _SPELLINGS if type(value) is type(pair[0]) and value in pair)
    return next(pairs, _SPELLINGS[0])


def _value(scores: Scores, row: int) -> str | float | None:
    number = scores.numbers[row]
    return scores.categories.at(row) if math.isnan(number) else int(number) if number.is_integer() else number


def _question(scorer: str, scores: Scores, sample: Sequence[int], spelling: tuple[Any, Any]) -> BlindReview:
    """An answer is one of the scorer's own values, so that a judge can learn from it."""
    seen = {(_value(scores, row), scores.verdicts[row] == Verdict.PASSED) for row in sample}
    values = {value for value, _ in seen}
    if values <= {0, 1} and len(ways := {bool(value) == passed for value, passed in seen}) == 1:
        passing = int(ways.pop())
        return BlindReview(scorer, [(spelling[passing], True), (spelling[1 - passing], False)])
    has_both = len({passed for _, passed in seen}) == 2
    if has_both and len(values) == len(seen) <= _MOST_ANSWERS and not values & {None, OTHER}:
        return BlindReview(scorer, sorted(seen, key=lambda each: (as_number(each[0]) or 0, str(each[0]))))
    # Its values are too many to offer, or do not decide the verdict.
    return BlindReview(f"{scorer}/verdict", [("pass", True), ("fail", False)])


def _grade(scorer: str, scores: Scores, row: int, trace: Trace, spelling: tuple[Any, Any]) -> Grade:
    """The stored verdict counts. The trace may lack it, or have a later one too."""
    passed, value = scores.verdicts[row] == Verdict.PASSED, _value(scores, row)
    same = (each for each in _recorded(trace, scorer) if value in (each.value, as_number(each.value)))
    if (feedback := next(same, None)) is None:
        shown = spelling[int(value == 1)] if value in (0, 1) else value
        rationale = scores.rationales.get(row)
        feedback = Feedback(scorer, ("fail", "pass")[passed] if shown is None else shown, rationale=rationale)
    return Grade(scorer, [StoredFeedback.of(feedback, passed)], passed)


def _row(position: int, trace: Trace, grade: Grade) -> Row:
    row = Row(position, trace.trace_id, time.time_ns(), "trace", trace.inputs, trace.outputs, grades=[grade])
    row.expectations, row.tags = Case(trace).expectations or {}, dict(trace.info.tags)
    row.earlier = [assessment.to_dict() for assessment in trace.info.assessments]
    row.spans, row.logs = join(trace.groups()), join(trace.log_groups())
    return row
