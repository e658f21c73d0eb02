"""What `assert_passed()` says of a run that did not pass."""

import heapq
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tracegrade.assessments import as_number
from tracegrade.evaluation.analysis.gates import Criterion, parse_criteria
from tracegrade.evaluation.report.display import counted, plain
from tracegrade.evaluation.result import EvaluationResult
from tracegrade.evaluation.runs.records import Row, StoredFeedback, text_of

_ROWS_SHOWN, _FAULTS_SHOWN = 5, 6


class _Fault(NamedTuple):
    text: str
    weight: float = 1  # above 1 for a number, by how far it is from its threshold


def explained(result: EvaluationResult) -> str:
    run, tally = result.run, result.tally
    criteria = parse_criteria(run.criteria, run.scorers)
    unmet = {gate.condition for gate in result.gates() if gate.status}
    # A metric whose criterion holds is not why the run failed, whatever its rows are.
    ruling = {each.feedback_name(tally): each if each.text in unmet else None for each in criteria if each.is_on_values}
    faulty = [(faults, row) for row in result.rows() if (faults := list(_faults(row, ruling)))]
    lines = [f"Run {run.label} did not pass.", *(_line(reason, 600) for reason in result.reason.splitlines())]
    if faulty:
        lines += ["", f"The worst of {counted(len(faulty), 'row')} with faults:"]
    for faults, row in heapq.nlargest(_ROWS_SHOWN, faulty, lambda each: sum(fault.weight for fault in each[0])):
        lines.append(_line(f"row {row.position + 1}: {text_of(row.inputs)}"))
        shown = [f"answer: {text_of(row.outputs)}"] if row.outputs is not None else []
        shown += [f"expected: {text_of(row.expectations)}"] if row.expectations else []
        lines += ["  " + _line(text) for text in (*shown, *(fault.text for fault in faults[:_FAULTS_SHOWN]))]
    return "\n".join([*lines, "", f"Every row: tracegrade runs show {run.run_id[:8]} --html report.html"])


def _faults(row: Row, ruling: Mapping[str, Criterion | None]) -> Iterator[_Fault]:
    if row.failure:
        yield _Fault(f"the application failed: {row.failure}", 1000)
    for grade in row.grades:
        if grade.why_skipped == "unseen":
            yield _Fault(f"{grade.scorer} could not score it: {grade.skip}", 0.5)
        for score in grade.scores:
            if score.error:
                yield _Fault(f"{score.name} raised an error: {score.error.error_message}", 0.5)
            elif weight := _weight(score, ruling):
                rationale = f". {score.rationale}" if score.rationale else ""
                yield _Fault(f"{score.name}: {score.value!r}{rationale}", weight)


def _weight(score: StoredFeedback, ruling: Mapping[str, Criterion | None]) -> float:
    if score.name not in ruling:
        return score.passed is False
    criterion, number = ruling[score.name], as_number(score.value)
    if criterion is None or number is None or criterion.category is not None:
        return criterion is not None and score.passed is False
    shortfall = (criterion.threshold - number) * (1 if criterion.at_least else -1)
    return 1 + shortfall / (1 + shortfall) if shortfall > 0 else 0


def _line(text: str, limit: int = 300) -> str:
    return f"  {plain(text, limit=limit)}"
