"""What the metrics of Ragas, DeepEval and autoevals share: where their data comes from, and how a result is read."""

import copy
import math
import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from pydantic import Field

from tracegrade.assessments import AssessmentSource, Feedback
from tracegrade.errors import Skip
from tracegrade.judges.prompts import evidence
from tracegrade.scoring.base import BuiltInScorer
from tracegrade.scoring.case import Case
from tracegrade.scoring.foreign import MEETS_THRESHOLD
from tracegrade.text import as_text
from tracegrade.traces.messages import ToolCall
from tracegrade.traces.values import maybe_structure

_QUESTION = ("user_input", "input", "question", "query")
_ANSWER = ("response", "actual_output", "output", "answer", "prediction")
_DOCUMENTS = ("retrieved_contexts", "retrieval_context", "context")
# Our names for the labels, which are tried after the metric's own.
_LABELS = {
    **dict.fromkeys(("reference", "expected", "expected_output", "ground_truth"), "expected_response"),
    **dict.fromkeys(("reference_tool_calls", "expected_tools"), "expected_tool_calls"),
    "reference_contexts": "expected_retrieved_context",
}


class Metric(BuiltInScorer):
    """Another library's metric object, as a scorer."""

    metric: Any = Field(repr=False)  # it may hold a key
    model: str | None = None  # the one that it asks, in its library's spelling

    def runs_user_code(self) -> bool:
        return True

    def passes(self, feedback: Feedback) -> bool | None:
        verdict = (feedback.metadata or {}).get(MEETS_THRESHOLD)
        return super().passes(feedback) if self.pass_if or not verdict or feedback.error else verdict == "true"

    def feedback(self, value: Any, rationale: Any = None, passed: bool | None = None, error: Any = None) -> Feedback:
        source = AssessmentSource("LLM_JUDGE", self.model) if self.model else AssessmentSource("CODE", self.name)
        if not error and (value is None or (isinstance(value, Real) and not math.isfinite(value))):
            error = f"the metric gave {value}, which is no score. {rationale or ''}".strip()
        if error:
            return Feedback(self.name, error=error if isinstance(error, Exception) else str(error), source=source)
        metadata = None if passed is None else {MEETS_THRESHOLD: str(bool(passed)).lower()}
        return Feedback(self.name, value, source=source, rationale=rationale or None, metadata=metadata)


def snake_case(name: str) -> str:
    return re.sub(r"\W+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)).strip("_").lower()


def field(case: Case, name: str) -> Any:
    """What these libraries mean by `name`. Raises `Skip` if the case does not have it."""
    if name in _QUESTION or name in _ANSWER:
        return case.need("question" if name in _QUESTION else "answer")
    if name in _DOCUMENTS:
        return evidence.all_texts(evidence.retrievals(case.need("trace"), whole=True))
    return label(case, name)


def label(case: Case, name: str) -> Any:
    """An expectation, or else an input or a tag, which is what a data set's other columns become."""
    labels = evidence.expectations(case)
    for value in (labels.get(name), labels.get(_LABELS.get(name, name))):
        if value is not None:
            return value
    if isinstance(case.inputs, Mapping) and case.inputs.get(name) is not None:
        return case.inputs[name]
    if case.subject is not None and name in case.subject.info.tags:
        return maybe_structure(case.subject.info.tags[name])
    raise Skip(f"no expectations: give {_LABELS.get(name, name)}", "no_expectations")


def if_present(read: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return read(*arguments)
    except Skip:
        return None


def texts(value: Any) -> list[str]:
    """A label that lists documents, each as text or as a dict."""
    items = value if isinstance(value, list | tuple) else [value]
    return [
        as_text(item.get("page_content") or item.get("content") or item if isinstance(item, dict) else item)
        for item in items
    ]


def tool_calls(case: Case) -> list[ToolCall]:
    evidence.tool_calls(trace := case.need("trace"))  # it skips where calls would not have been recorded
    return list(trace.tool_calls)


def expected_calls(value: Any) -> list[ToolCall]:
    """A label that lists tool calls, in our spelling or in the library's."""
    calls = [{"name": call} if isinstance(call, str) else dict(call) for call in value]
    return [
        ToolCall(call["name"], call.get("arguments") or call.get("args") or call.get("input_parameters"))
        for call in calls
    ]


def arguments_of(call: ToolCall) -> dict[str, Any]:
    if call.arguments is None or isinstance(call.arguments, dict):
        return call.arguments or {}
    return {"input": call.arguments}


def own_copy(value: Any, has_state: Callable[[Any], bool], seen: dict[int, Any] | None = None) -> Any:
    """A metric for one call to write on. Unlike in a deep copy, its models, clients and locks stay shared."""
    seen = {} if seen is None else seen
    if id(value) in seen:
        return seen[id(value)]
    if type(value) in (list, tuple, set):
        return type(value)(own_copy(item, has_state, seen) for item in value)
    if type(value) is dict:
        return {own_copy(key, has_state, seen): own_copy(item, has_state, seen) for key, item in value.items()}
    if not has_state(value):
        return value
    twin = seen[id(value)] = copy.copy(value)
    vars(twin).update(own_copy(vars(value), has_state, seen))
    return twin
