"""The HTML report of a run."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tracegrade.assessments import as_number
from tracegrade.evaluation.analysis.gates import Gate
from tracegrade.evaluation.analysis.metrics import Series, Tally
from tracegrade.evaluation.comparison import ComparisonResult
from tracegrade.evaluation.report.display import pairing_notes
from tracegrade.evaluation.report.shell import assemble
from tracegrade.evaluation.result import EvaluationResult
from tracegrade.evaluation.runs.records import Row, text_of
from tracegrade.evaluation.runs.restore import restored

MAX_ROWS = 2_000
MAX_TEXT = 10_000
_MAX_STEPS = 40
_BINS = 16
_STATES = ("worse", "failed", "error", "better", "unscored", "passed")  # in the order shown


def render(result: EvaluationResult, comparison: ComparisonResult | None, gates: Sequence[Gate]) -> str:
    return assemble(__package__, _data(result, comparison, gates or result.gates()))


def _data(result: EvaluationResult, comparison: ComparisonResult | None, gates: Sequence[Gate]) -> dict[str, Any]:
    run, tally = result.run, result.tally
    changes: dict[int, dict[str, str]] = {}
    compared = comparison.scorers if comparison else {}
    for name, metric in compared.items():
        for way, moved in (("worse", metric.worse), ("better", metric.better)):
            for change in moved:
                changes.setdefault(change.row - 1, {})[name] = way
    states = {row.position: _states(row, changes.get(row.position, {})) for row in result.rows()}
    order = heapq.nsmallest(MAX_ROWS, states, key=lambda position: _STATES.index(states[position][0]))
    chosen = set(order)
    rows = {
        row.position: _row(row, run.run_id) | {"states": states[row.position], "changes": changes.get(row.position, {})}
        for row in result.rows(spans=True)
        if row.position in chosen
    }
    notes = []
    if len(order) < tally.rows:
        notes.append(f"The list holds {len(order):,} of {tally.rows:,} rows, failing ones first. Figures cover all.")
    data = {
        "runId": run.run_id,
        "label": run.label,
        "time": run.time_ms,
        "model": run.model_id,
        "total": tally.rows,
        "states": Counter(state for each in states.values() for state in each),
        "gates": [(gate.status.name.lower(), gate.condition, gate.detail) for gate in gates],
        "metrics": [
            _metric(name, tally, scorer) for scorer in run.scorers for name in tally.names_of(scorer) or [scorer]
        ],
        "notes": notes,
        "rows": [rows[position] for position in order],
    }
    if comparison:
        partners = {old: new for old, new in comparison.pairs if new in chosen}
        for row in comparison.baseline.rows():
            if row.position in partners:
                rows[partners[row.position]]["baseline"] = {"outputs": _text(row.outputs), "results": _results(row)}
        notes += pairing_notes(comparison)
        data["comparison"] = _comparison(comparison)
    return data


def _states(row: Row, changes: dict[str, str]) -> list[str]:
    verdicts = {grade.passed for grade in row.grades}
    has_error = row.failure is not None or any(grade.error for grade in row.grades)
    applies = (
        "worse" in changes.values(),
        False in verdicts,
        has_error,
        "better" in changes.values(),
        not any(grade.scores for grade in row.grades),
        any(grade.scores for grade in row.grades) and False not in verdicts and not has_error,
    )
    return [state for state, holds in zip(_STATES, applies, strict=True) if holds]


def _metric(name: str, tally: Tally, scorer: str) -> dict[str, Any]:
    series, calls = tally.series.get(name) or Series(scorer), tally.calls[scorer]
    return {
        "name": name,
        "scorer": scorer,
        "mean": series.aggregate("mean"),
        "interval": series.interval(),
        "histogram": None if series.is_share else _histogram(series.numbers),
        "categories": series.category_counts(),
        "passed": series.verdicts[True],
        "failed": series.verdicts[False],
        "neutral": series.verdicts[None],
        "skipped": calls.skips.total(),
        "error": calls.errors.total(),
    }


def _histogram(numbers: list[float]) -> dict[str, Any]:
    low, high = min(numbers), max(numbers)
    width = high / _BINS - low / _BINS or 1.0
    counts = Counter(min(int(number / width - low / width), _BINS - 1) for number in numbers)
    return {"low": low, "high": high, "counts": [counts[index] for index in range(_BINS)]}


def _comparison(comparison: ComparisonResult) -> dict[str, Any]:
    metrics = [
        {
            "name": name,
            "upward": metric.greater_is_better,
            "means": metric.means,
            "interval": None if metric.diff is None else (metric.ci_low, metric.ci_high),
            "p": metric.p_value,
            "pairs": metric.n_paired,
            "worse": len(metric.worse),
            "better": len(metric.better),
            "verdict": metric.verdict(1 - comparison.confidence_level),
        }
        for name, metric in comparison.scorers.items()
    ]
    return {"baseline": comparison.baseline.run.label, "level": comparison.confidence_level, "metrics": metrics}


def _row(row: Row, run_id: str) -> dict[str, Any]:
    shown: dict[str, Any] = {
        "number": row.position + 1,
        "traceId": row.trace_id,
        "inputs": _text(row.inputs),
        "outputs": _text(row.outputs),
        "expectations": _text(row.expectations or None),
        "tags": row.tags,
        "predictError": row.predict_error,
        "noAnswer": row.no_answer,
        "results": _results(row),
    }
    if row.spans:
        trace = restored([(run_id, row)], ())
        if row.origin == "trace" and (row.inputs, row.outputs) == (trace.inputs, trace.outputs):
            shown |= {"inputs": _text(trace.question), "outputs": _text(trace.answer)}
        shown["tags"] = trace.info.tags if row.origin == "predicted" else row.tags
        shown["documents"] = [_text(document.page_content, 1000) for document in trace.documents or ()][:_MAX_STEPS]
        shown["steps"] = [
            (span.span_type, span.name, (span.end_time_ns - span.start_time_ns) / 1e6, span.status.status_code)
            for span in trace.data.spans[:_MAX_STEPS]
        ]
    return shown


def _results(row: Row) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = []
    for grade in row.grades:
        if grade.skip is not None:
            results.append({"name": grade.scorer, "scorer": grade.scorer, "state": "skipped", "text": grade.skip})
        names = Counter(score.name for score in grade.scores)
        for score in grade.scores:
            state = "error" if score.error else {True: "passed", False: "failed", None: "neutral"}[score.passed]
            text = (score.error.error_message or score.error.error_code) if score.error else score.rationale
            is_plain = isinstance(score.value, str) or as_number(score.value) is not None
            results.append(
                {
                    "name": score.name,
                    "scorer": grade.scorer,
                    "state": state,
                    "value": score.value if is_plain else _text(score.value),
                    "text": _text(text),
                    # A label is about the trace, so one of several values of a name cannot take one.
                    "takesLabel": is_plain and names[score.name] == 1,
                }
            )
    return results


def _text(value: Any, limit: int = MAX_TEXT) -> str | None:
    text = text_of(value)
    if len(text) > limit:
        return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[-limit // 2 :]}"
    return None if value is None else text
