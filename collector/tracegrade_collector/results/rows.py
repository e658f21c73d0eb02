"""Makes a row of a trace's results."""

import time
from collections.abc import Iterator, Sequence

import msgspec

from tracegrade import keys
from tracegrade.annotation import Result
from tracegrade.traces.values import decode
from tracegrade.traces.views_pb2 import EventView, SpanView
from tracegrade_collector.results import SERVICE, Root, Row, Score, Verdict
from tracegrade_collector.workers.protocol import TraceSummary
from tracegrade_collector.workers.traits import resource_traits

_MAX_NAMES = 20  # of one scorer's assessments
_MAX_NAME = 200
_EXPLANATION, _VALUE = keys.EXPLANATION.encode(), keys.VALUE.encode()
_VERDICTS = {True: Verdict.PASSED, False: Verdict.FAILED, None: Verdict.NEUTRAL}
_decode_traits = msgspec.msgpack.Decoder(dict[str, str]).decode


class Scored(msgspec.Struct, gc=False):
    """What a row is made of. Rows are made in batches, since that is cheaper than making each as it comes."""

    root: Root
    results: Sequence[Result]
    summary: TraceSummary


def row_of(scored: Scored, labels: Sequence[str], seconds: float) -> Row:
    """`labels` names those of the summary, and `seconds` is how long rows are kept."""
    root, summary, now = scored.root, scored.summary, time.time()
    attributes = resource_traits(root.resource) | _decode_traits(summary.traits)
    if labels:
        attributes.update(pair for pair in zip(labels, summary.labels, strict=False) if 0 < len(pair[1]) <= _MAX_NAME)
    attributes[SERVICE] = summary.service[:_MAX_NAME]
    scores = []
    for result in scored.results:
        verdict = _unscored(result) if result.skip or result.error else _VERDICTS[result.passed]
        score = Score(result.scorer, verdict, result.selected_by == "sample", result.sample_rate or 1, result.version)
        scores.append(score)
        if result.passed is False:
            score.rationale = _rationale(result)
        if len(result.values) == 1 and result.values[0][0] == score.name and not result.categories:
            score.number = result.values[0][1]
        elif result.values:
            scores += _by_name(result, score)
    ended = root.end / 1e9
    # The app's clock may be wrong by any amount.
    return Row(root.trace_id, ended if now - seconds < ended < now else now, attributes, scores, root.span_id)


def _unscored(result: Result) -> Verdict:
    """A part of the trace that failed fails it, though the scorer broke on another."""
    return Verdict.FAILED if result.passed is False else Verdict.SKIPPED if result.skip else Verdict.ERROR


def _by_name(result: Result, own: Score) -> Iterator[Score]:
    """Fill in the scorer's own score, and give those of other names. Several of one name count as their mean."""
    numbers: dict[str, list[float]] = {}
    for name, number in result.values:
        numbers.setdefault(name, []).extend(() if number is None else (number,))
    categories = dict(reversed(result.categories))
    for name, its_numbers in list(numbers.items())[:_MAX_NAMES]:
        score = own if name == own.name else Score(name, Verdict.NEUTRAL, own.sampled, own.rate, own.version)
        score.number = sum(its_numbers) / len(its_numbers) if its_numbers else None
        score.category = categories.get(name)
        if score is not own and len(name) <= _MAX_NAME and (its_numbers or score.category):
            yield score


def _rationale(result: Result) -> str | None:
    """Of the assessment with the lowest value, where a scorer gave several."""
    notes = (note for note in result.additions.values() if _EXPLANATION in note)
    views = (EventView.FromString(raw) for note in notes for raw in SpanView.FromString(note).events)
    events = ({pair.key: pair.value for pair in view.attributes} for view in views)
    explained = [event for event in events if _EXPLANATION in event]
    worst = min(explained, key=lambda event: decode(event[_VALUE]) if _VALUE in event else 0.5, default=None)
    return str(decode(worst[_EXPLANATION])) if worst else None
