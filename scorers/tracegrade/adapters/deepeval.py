"""DeepEval's metrics. Each keeps its score on itself, so every call gets a copy. Conversational ones score sessions."""

import asyncio
from enum import Enum
from typing import Any

from deepeval import test_case as theirs
from deepeval.errors import MissingTestCaseParamsError
from deepeval.metrics import BaseConversationalMetric, BaseMetric

from tracegrade.adapters.metric import (
    Metric,
    arguments_of,
    expected_calls,
    field,
    if_present,
    label,
    own_copy,
    snake_case,
    texts,
    tool_calls,
)
from tracegrade.assessments import Feedback
from tracegrade.errors import ConfigError, Skip
from tracegrade.introspection import signature_of
from tracegrade.scoring.base import EXTREMES
from tracegrade.scoring.case import Case
from tracegrade.scoring.foreign import is_foreign_scorer
from tracegrade.text import as_text
from tracegrade.traces import Span

_TURN = ("retrieval_context", "tools_called")
_SINGLE = ("input", "actual_output", "expected_output", "context", "expected_tools", *_TURN)
_CONVERSATION = ("scenario", "expected_outcome", "chatbot_role", "user_description")


class DeepEvalMetric(Metric):
    """A DeepEval metric as a scorer."""

    @property
    def is_session_level_scorer(self) -> bool:
        return isinstance(self.metric, BaseConversationalMetric)

    def score_case(self, case: Case) -> Feedback:
        test_case = self._conversation(case) if self.is_session_level_scorer else self._exchange(case)
        metric = own_copy(self.metric, _has_state)
        metric.score = metric.reason = metric.error = metric.success = None
        metric.async_mode = metric.skipped = False  # it has a thread to itself
        is_sync = type(metric).measure not in (BaseMetric.measure, BaseConversationalMetric.measure)
        measure = metric.measure if is_sync else metric.a_measure
        quiet = {"_show_indicator": False} if "_show_indicator" in signature_of(measure).parameters else {}
        try:
            returned = measure(test_case, **quiet) if is_sync else asyncio.run(measure(test_case, **quiet))
        except MissingTestCaseParamsError as error:
            raise Skip(str(error)) from None
        if metric.skipped:
            raise Skip(metric.error or "the metric skipped this case")
        if metric.score is None:
            metric.score = returned
        passed = None if metric.error or metric.score is None else metric.is_successful()
        return self.feedback(metric.score, metric.reason, passed, metric.error)

    def _greater_is_better(self) -> bool | None:
        """A threshold is a minimum or a maximum, depending on the metric and on DeepEval's version."""
        if self.pass_if:
            return super()._greater_is_better()
        metric = own_copy(self.metric, _has_state)
        metric.error, verdicts = None, []
        for score in EXTREMES:
            metric.score = score
            verdicts.append(metric.is_successful())
        return {(False, True): True, (True, False): False}.get((verdicts[0], verdicts[1]))

    def _required(self) -> set[str]:
        lists = (getattr(self.metric, name, None) for name in ("_required_params", "evaluation_params"))
        return {each.value for listed in lists if isinstance(listed, list) for each in listed}

    def _exchange(self, case: Case) -> Any:
        required = self._required() or {"actual_output"}
        values = {name: _field(case, name) if name in required else if_present(_field, case, name) for name in _SINGLE}
        test_case = theirs.LLMTestCase(**values | {"input": values["input"] or ""})
        if self.metric.requires_trace:
            root = case.need("trace").root
            if root.children:
                test_case._trace_dict = _steps(root)
            elif type(self.metric).__name__ != "TaskCompletionMetric":  # the one that can do without
                raise Skip("the trace records none of the application's steps")
        return test_case

    def _conversation(self, case: Case) -> Any:
        turns = []
        for turn in map(Case, case.need("session")):
            steps = {name: if_present(_field, turn, name) for name in _TURN}
            turns.append(theirs.Turn(role="user", content=turn.need("question")))
            turns.append(theirs.Turn(role="assistant", content=turn.need("answer"), **steps))
        labels = {name: if_present(label, case, name) for name in _CONVERSATION}
        return theirs.ConversationalTestCase(turns=turns, **labels)


def adapt(metric: Any) -> DeepEvalMetric:
    if not isinstance(metric, BaseMetric | BaseConversationalMetric):
        raise ConfigError("It compares several answers, and a trace has one. Use GEval, and compare two runs.")
    if any(kind.__name__ == "BaseVoiceMetric" for kind in type(metric).__mro__):
        raise ConfigError("It judges a call's audio and timing, which a trace does not hold. Remove it.")
    name = getattr(metric, "name", None) or metric.__name__
    name = type(metric).__name__ if name.startswith("Base ") else name
    return DeepEvalMetric(name=snake_case(name), metric=metric, model=metric.evaluation_model)


def _has_state(value: Any) -> bool:
    """A metric, or a part of one such as the nodes of a DAG."""
    is_part = type(value).__module__.startswith("deepeval.metrics.") and not isinstance(value, Enum)
    return is_foreign_scorer(type(value)) or (is_part and hasattr(value, "__dict__"))


def _field(case: Case, name: str) -> Any:
    if name in ("tools_called", "expected_tools"):
        calls = tool_calls(case) if name == "tools_called" else expected_calls(field(case, name))
        return [theirs.ToolCall(name=one.name, input_parameters=arguments_of(one), output=one.result) for one in calls]
    if name == "context":  # what is known to be true. Without such a label, that is what was retrieved
        known = if_present(label, case, name) or if_present(label, case, "reference_contexts")
        return texts(known) if known else field(case, name)
    value = field(case, name)
    return as_text(value) if name == "expected_output" else value


def _steps(span: Span) -> dict[str, Any]:
    step = {"name": span.name, "type": span.span_type.lower(), "input": span.inputs, "output": span.outputs}
    return step | {"error": span.status.description or None, "children": list(map(_steps, span.children))}
