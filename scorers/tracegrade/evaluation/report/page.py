"""The HTML page of a run, a comparison or a review."""

import base64
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from tracegrade.assessments import Feedback, as_category, as_number
from tracegrade.evaluation.analysis.gates import Gate
from tracegrade.evaluation.analysis.metrics import Series, Tally
from tracegrade.evaluation.comparison import ComparisonResult, ScorerComparison
from tracegrade.evaluation.report.display import pairing_notes
from tracegrade.evaluation.report.listing import Listing
from tracegrade.evaluation.report.rows import content_of, fitted, results_of, text, turn_of
from tracegrade.evaluation.report.shell import assemble
from tracegrade.evaluation.result import EvaluationResult
from tracegrade.evaluation.runs.records import Run, encode
from tracegrade.traces import Trace

ROOM = 40_000_000  # characters, for all rows
_FIRST_ROWS = 100
_BINS = 16
_MAX_CHOICES = 30
_CAUSES = 3
_Values = Counter[tuple[Any, bool | None]]  # how often a metric had each value, and whether it passed


def render(result: EvaluationResult, comparison: ComparisonResult | None, gates: Sequence[Gate]) -> str:
    run = result.run
    data = {"runId": run.run_id, "label": run.label, "time": run.time_ms, "model": run.model_id}
    is_review = run.review and not comparison
    data |= _review(result) if is_review else _evaluation(result, comparison, gates or result.gates())
    return assemble(__package__, data, ("summary.js", "labels.js", "rows.js"))


def _review(result: EvaluationResult) -> dict[str, Any]:
    """No figure, order or facet depends on a verdict. Each is encoded, so that a look at the file does not show it."""
    room = ROOM // max(1, result.run.size)
    rows = [
        fitted(content_of(row, trace, room), room) | {"sealed": base64.b64encode(encode(results_of(row))).decode()}
        for row, trace in result.traces()
    ]
    return {"review": result.run.review, "scorer": result.run.scorers[0], "rows": rows}


def _evaluation(result: EvaluationResult, comparison: ComparisonResult | None, gates: Sequence[Gate]) -> dict[str, Any]:
    run, tally = result.run, result.tally
    listing = Listing(tally, comparison)
    values: defaultdict[str, _Values] = defaultdict(Counter)
    for row in result.rows(spans=True):
        listing.add(row)
        for score in (score for grade in row.grades for score in grade.scores):
            if isinstance(score.value, str | int | float):
                values[score.name][as_category(score.value) or score.value, score.passed] += 1
    tags, order = listing.by_tag(), listing.chosen()
    rows, sessions = _rows(result, comparison, listing, order)
    return {
        "total": tally.rows,
        "states": Counter(state for each in listing.states.values() for state in each),
        "gates": [(gate.status.name.lower(), gate.condition, gate.detail) for gate in gates],
        "metrics": [
            _metric(name, run, tally, scorer, values[name])
            for scorer in run.scorers
            for name in tally.names_of(scorer) or [scorer]
        ],
        "causes": _causes(tally),
        "tags": tags,
        "comparison": comparison and _comparison(comparison),
        "index": listing.index(order),
        "rows": [rows[position] for position in order],
        "sessions": sessions,
    }


def _rows(
    result: EvaluationResult, comparison: ComparisonResult | None, listing: Listing, order: list[int]
) -> tuple[dict[int, dict[str, Any]], dict[str, list[Any]]]:
    """The listed rows by position, and the turns of their sessions, oldest first."""
    # The first rows are the ones that get read, so half of the room is theirs alone.
    chosen = {position: ROOM // (2 * len(order)) for position in order}
    for position in order[:_FIRST_ROWS]:
        chosen[position] += ROOM // (2 * min(_FIRST_ROWS, len(order)))
    partners = {old: new for old, new in comparison.pairs if new in chosen} if comparison else {}
    baselines = {
        partners[row.position]: {"outputs": text(row.outputs), "results": results_of(row)}
        for row in (comparison.baseline.rows() if comparison else ())
        if row.position in partners
    }
    wanted = {row.session_id for row in result.rows() if row.position in chosen} - {None}
    rows, turns = {}, defaultdict(list)
    for row, trace in result.traces():
        session = f"{trace.service} {row.session_id}" if row.session_id in wanted else None
        if session:
            started = trace.root.start_time_ns if trace.root else row.time_ns
            turns[session].append((started, row.position + 1, list(turn_of(row, trace))))
        if room := chosen.get(row.position):
            shown = content_of(row, trace, room) | {"results": results_of(row, trace), "labels": _labels(trace)}
            rows[row.position] = fitted(shown | {"baseline": baselines.get(row.position)}, room) | {
                "states": listing.states[row.position],
                "changes": listing.changes.get(row.position, {}),
                "session": session,
            }
    sessions = {key: [[number, *said] for _, number, said in sorted(each)] for key, each in turns.items()}
    return rows, fitted(sessions, ROOM // 4)


def _labels(trace: Trace) -> list[list[Any]]:
    """Those that people have given already."""
    return [
        [label.name, text(label.value), label.source.source_id]
        for label in trace.info.assessments
        if isinstance(label, Feedback) and label.valid and label.source.source_type == "HUMAN" and not label.run_id
    ]


def _metric(name: str, run: Run, tally: Tally, scorer: str, values: _Values) -> dict[str, Any]:
    series, calls = tally.series.get(name) or Series(scorer), tally.calls[scorer]
    return {
        "name": name,
        "mean": series.aggregate("mean"),
        "interval": series.interval(),
        "histogram": None if series.is_share else _histogram(values),
        "categories": [(each, count, values[each, False]) for each, count in series.category_counts()],
        "choices": run.choices.get(name) or _choices_seen(values),
        "isClosed": name in run.choices,
        "passed": series.verdicts[True],
        "failed": series.verdicts[False],
        "neutral": series.verdicts[None],
        "skipped": calls.skips.total(),
        "error": calls.errors.total(),
    }


def _choices_seen(values: _Values) -> list[Any]:
    """The values of a scale or of a few categories, with the grades between that no row got."""
    seen = {value for value, _ in values}
    if seen and all(type(value) is int for value in seen):
        return list(range(min(seen), max(seen) + 1)) if max(seen) - min(seen) < _MAX_CHOICES else []
    return sorted(seen, key=lambda value: (as_number(value) or 0, str(value))) if len(seen) <= _MAX_CHOICES else []


def _histogram(values: _Values) -> list[dict[str, Any]]:
    """A bar for each value if there are few, and otherwise for each of some equal ranges."""
    numbers = [(number, passed, n) for (value, passed), n in values.items() if (number := as_number(value)) is not None]
    distinct = sorted({number for number, _, _ in numbers})
    low, high = distinct[0], distinct[-1]
    width = high / _BINS - low / _BINS or 1.0
    if is_few := len(distinct) <= _BINS // 2:
        bars = [{"low": number, "high": number, "count": 0, "failed": 0} for number in distinct]
    else:
        edges = [low * (1 - at / _BINS) + high * (at / _BINS) for at in range(_BINS + 1)]
        bars = [{"low": edges[at], "high": edges[at + 1], "count": 0, "failed": 0} for at in range(_BINS)]
    for number, passed, count in numbers:
        bar = bars[distinct.index(number) if is_few else min(int(number / width - low / width), _BINS - 1)]
        bar["count"] += count
        bar["failed"] += count * (passed is False)
    return bars


def _causes(tally: Tally) -> list[dict[str, Any]]:
    """Why rows have no result: the commonest few reasons of each kind."""
    kinds = [("predict_fn raised", "", "error", tally.predict_errors), ("No answer", "", "error", tally.no_answers)]
    for scorer, calls in tally.calls.items():
        metric = next(iter(tally.names_of(scorer)), scorer)
        kinds += [(scorer, metric, "error", calls.errors), (scorer, metric, "skipped", calls.skips)]
    return [
        {"who": who, "metric": metric, "state": state, "count": causes.total()}
        | {"commonest": [(fitted(cause, 300), count) for cause, count in causes.most_common(_CAUSES)]}
        for who, metric, state, causes in kinds
        if causes
    ]


def _comparison(comparison: ComparisonResult) -> dict[str, Any]:
    metrics = [
        {
            "name": name,
            "upward": metric.greater_is_better if metric.has_direction else None,
            "means": metric.means,
            "interval": None if metric.diff is None else (metric.ci_low, metric.ci_high),
            "p": metric.p_value,
            "pairs": metric.n_paired,
            "crashed": metric.crashed,
            "verdict": _verdict(metric, 1 - comparison.confidence_level),
        }
        for name, metric in comparison.scorers.items()
    ]
    return {
        "baseline": comparison.baseline.run.label,
        "level": comparison.confidence_level,
        "metrics": metrics,
        "notes": pairing_notes(comparison),
    }


def _verdict(metric: ScorerComparison, alpha: float) -> str:
    """Better or worse takes a known direction, and an interval on one side of zero. A crash needs neither."""
    verdict = metric.verdict(alpha)
    if metric.crashed or verdict not in ("better", "worse", "higher", "lower"):
        return verdict
    if metric.ci_low is None or metric.ci_high is None or metric.ci_low <= 0 <= metric.ci_high:
        return "not significant"
    return verdict if metric.has_direction else "higher" if metric.ci_low > 0 else "lower"
