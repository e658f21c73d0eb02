"""Ragas's metrics: those of `ragas.metrics.collections`, the older ones that take a sample, and decorated functions."""

import asyncio
import inspect
from collections.abc import Callable
from string import Formatter
from typing import Any

from ragas import messages
from ragas.dataset_schema import MultiTurnSample, SingleTurnSample
from ragas.metrics import base
from ragas.run_config import RunConfig

from tracegrade.adapters.metric import (
    Metric,
    arguments_of,
    expected_calls,
    field,
    if_present,
    own_copy,
    texts,
    tool_calls,
)
from tracegrade.assessments import Feedback
from tracegrade.errors import ConfigError, Skip
from tracegrade.introspection import signature_of
from tracegrade.scoring.case import Case
from tracegrade.scoring.foreign import is_foreign_scorer
from tracegrade.text import as_text
from tracegrade.traces.messages import ToolCall


class RagasMetric(Metric):
    """A Ragas metric as a scorer."""

    reads: dict[str, bool]  # each field, and whether it is required
    takes_messages: bool

    def _entry_point(self) -> tuple[Callable[[Case], Any], bool]:
        # An async client belongs to one event loop, so it gets the runner's. Any other metric would block that.
        clients = (getattr(self.metric, name, None) for name in ("llm", "embeddings"))
        waits = any(client is not None and getattr(client, "is_async", True) for client in clients)
        if _is_similarity(self.metric) and not isinstance(self.metric, base.Metric):
            waits = False  # it embeds with blocking calls, whatever its client
        if waits or inspect.iscoroutinefunction(getattr(self.metric, "_func", None)):
            return self._score, True
        return self.score_case, False

    def _greater_is_better(self) -> bool | None:
        is_noise = type(self.metric).__name__ == "NoiseSensitivity"  # the one of theirs that counts faults
        return False if is_noise else super()._greater_is_better()

    def score_case(self, case: Case) -> Feedback:
        return asyncio.run(self._score(case))

    async def _score(self, case: Case) -> Feedback:
        values = {
            name: self._field(case, name) if required else if_present(self._field, case, name)
            for name, required in self.reads.items()
        }
        values = {name: value for name, value in values.items() if value is not None}
        if self.reads and not values:
            raise Skip(f"nothing to score: the metric reads {', '.join(self.reads)}")
        metric = own_copy(self.metric, lambda value: is_foreign_scorer(type(value)))
        if isinstance(metric, base.SingleTurnMetric):
            result = await metric.single_turn_ascore(SingleTurnSample(**values))
        elif isinstance(metric, base.MultiTurnMetric):
            result = await metric.multi_turn_ascore(MultiTurnSample(**values))
        elif not isinstance(metric, base.SimpleLLMMetric):
            result = await metric.ascore(**values)
        elif getattr(metric.llm, "is_async", True):
            result = await metric.ascore(llm=metric.llm, **values)
        else:
            result = metric.score(llm=metric.llm, **values)
        value = getattr(result, "value", result)
        return self.feedback(value, getattr(result, "reason", None), value == 1 if _is_binary(metric) else None)

    def _field(self, case: Case, name: str) -> Any:
        if name == "user_input" and self.takes_messages:
            return _messages(case, needs_calls="reference_tool_calls" in self.reads)
        if name == "retrieved_context_ids":
            field(case, "retrieved_contexts")
            ids = [one.id or one.metadata.get("doc_uri") for one in case.need("trace").documents]
            if None in ids:
                raise Skip("a retrieved document has no id", "content_not_captured")
            return ids
        value = field(case, name)
        if name == "retrieved_contexts" and not value:
            raise Skip("nothing was retrieved", "nothing_to_judge")
        if name == "reference_tool_calls":
            return list(map(_call, expected_calls(value)))
        return texts(value) if name == "reference_contexts" else as_text(value) if name == "reference" else value


def adapt(metric: Any) -> RagasMetric:
    if isinstance(metric, base.Metric):
        metric.init(getattr(getattr(metric, "llm", None), "run_config", None) or RunConfig())
        takes_messages = not isinstance(metric, base.SingleTurnMetric)
        kind = "MULTI_TURN" if takes_messages else "SINGLE_TURN"
        required = metric.required_columns.get(kind, ())
        named = sorted(metric.get_required_columns(with_optional=True).get(kind, ()))
        reads = {name: name in required for name in named or ("user_input", "response", "reference")}
    elif isinstance(metric, base.SimpleLLMMetric):
        if getattr(metric, "llm", None) is None:
            raise ConfigError("Ragas gives it a model only at each call. Set one: `metric.llm = llm_factory(...)`.")
        template = getattr(metric.prompt, "instruction", metric.prompt) or ""
        reads, takes_messages = {name: True for _, name, _, _ in Formatter().parse(template) if name}, False
    else:
        parameters = signature_of(getattr(metric, "_func", None) or metric.ascore).parameters
        takes_messages = "user_input" in parameters and "Message" in str(parameters["user_input"].annotation)
        reads = {
            name: each.default is each.empty
            for name, each in parameters.items()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }
    if "response" in reads:
        reads["response"] = True  # rubrics would grade an answer that was never recorded
    llm = getattr(metric, "llm", None)
    model = None if llm is None else str(getattr(llm, "model", None) or type(llm).__name__)
    return RagasMetric(name=metric.name, metric=metric, model=model, reads=reads, takes_messages=takes_messages)


def _is_binary(metric: Any) -> bool:
    """SemanticSimilarity applies its threshold itself. Other metrics' thresholds are no pass marks."""
    if getattr(metric, "output_type", None) is base.MetricOutputType.BINARY:
        return True
    return _is_similarity(metric) and bool(metric.threshold)


def _is_similarity(metric: Any) -> bool:
    return any(kind.__name__ == "SemanticSimilarity" for kind in type(metric).__mro__)


def _call(call: ToolCall) -> Any:
    return messages.ToolCall(name=call.name, args=arguments_of(call))


def _messages(case: Case, *, needs_calls: bool) -> list[Any]:
    """The earlier turns that the trace carries, and then this one with its tool calls."""
    kinds = {"user": messages.HumanMessage, "assistant": messages.AIMessage}
    history = case.need("trace").history
    found = [kinds[each.role](content=each.content) for each in history if each.role in kinds and each.content]
    found.append(messages.HumanMessage(content=case.need("question")))
    for call in tool_calls(case) if needs_calls else if_present(tool_calls, case) or ():
        found.append(messages.AIMessage(content="", tool_calls=[_call(call)]))
        if (result := call.exception or call.result) is not None:
            found.append(messages.ToolMessage(content=as_text(result)))
    return [*found, messages.AIMessage(content=case.need("answer"))]
