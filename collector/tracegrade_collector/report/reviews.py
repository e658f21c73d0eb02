"""People's answers on the verdicts that `tracegrade review` drew. They are labels on the run that has the draw's id."""

from collections import Counter
from typing import Any

from tracegrade.assessments import Assessment, as_number
from tracegrade.evaluation.runs.store import RunStore
from tracegrade.traces.values import from_json
from tracegrade_collector.results import Draw


def answers(draw: Draw) -> dict[bytes, bool]:
    """Whether each answered trace should have passed: by the majority, and on a tie by the newest label."""
    store = RunStore()
    review = next((run.review for run in store.runs() if run.run_id == draw.id), None)
    if review is None:
        return {}
    passes = {_meaning(value): passed for value, passed in review.answers}
    labels, found = store.labels(), {}
    for trace_id in (*draw.passed, *draw.failed):
        given = [
            _meaning(_first_value(label))
            for label in map(Assessment.from_dict, reversed(labels.get(trace_id.hex(), [])))
            if label.feedback and label.name == review.label and label.source.source_type == "HUMAN"
            if label.create_time_ms >= int(draw.time * 1000)
        ]
        for passed, _ in Counter(passes[each] for each in given if each in passes).most_common(1):
            found[trace_id] = passed
    return found


def _first_value(label: Assessment) -> Any:
    """The page shows the verdict after the first answer, so a later one may have been swayed."""
    first = (label.metadata or {}).get("first_value")
    return label.value if first is None else from_json(first)


def _meaning(value: Any) -> float | str:
    number = as_number(value)
    return str(value).strip().casefold() if number is None else number
