"""CrewAI, as OpenInference, OpenLLMetry, Langtrace, OpenLIT and MLflow record it.

A crew takes no message. It has tasks, whose descriptions are templates, and inputs that fill them. Its question is
the input that is one, or else the descriptions of its tasks. Its answer is the `raw` text of its result.
"""

import re
from collections.abc import Iterable
from typing import Any

from tracegrade.traces import Dialect, Message, Span, SpanType, ToolCall
from tracegrade.traces.dialects.base import outermost_below, token_usage
from tracegrade.traces.dialects.genai import TRACELOOP_SWITCH
from tracegrade.traces.dialects.mlflow import TYPE, MLflow
from tracegrade.traces.dialects.openinference import _Framework
from tracegrade.traces.dialects.openlit import OpenLit
from tracegrade.traces.messages import parse_tool_calls, user_text
from tracegrade.traces.parsing.repr_fields import read_repr
from tracegrade.traces.parsing.repr_signs import repr_degree
from tracegrade.traces.text import is_asking, named_answer, named_question
from tracegrade.traces.values import Cut, as_dict, as_list, as_str, from_json, maybe_structure, unwrapped, whole

# CrewAI runs each agent as a flow of its own, whose result is a status.
_AGENT_FLOW = "AgentExecutor"
_VARIABLE = r"\{([A-Za-z_][\w-]*)\}"
_CRITERIA = r"\n\nThis is the expect(?:ed)? criteria for your final answer"
_TASK_PROMPT = rf"\s*Current Task: (.*?)(?:{_CRITERIA}|\n\nBegin! This is VERY|\n\nProvide your complete response:|\Z)"


class _Crew(Dialect):
    """What holds for a crew's span, whoever recorded it."""

    def is_crew(self, span: Span) -> bool:
        raise NotImplementedError

    def has_several_requests(self, span: Span) -> bool:
        return self.is_crew(span) and len(_tasks_below(span)) > 1

    def answer(self, span: Span) -> str | None:
        return named_answer(span.outputs["raw"]) if _is_result(span.outputs) else super().answer(span)

    def usage(self, span: Span) -> dict[str, int] | None:
        result = {} if span.is_model_call else as_dict(span.outputs)
        return token_usage(result.get("token_usage") or result.get("usage_metrics")) or super().usage(span)


class CrewAi(_Crew, _Framework):
    """The crews, flows, tasks and tools that OpenInference records."""

    package = "crewai"
    fingerprints = (
        b"crew_key",
        b"crew_tasks",
        b"task_key",
        b"task_description",
        b"._execute_core",
        b'"tool_string"',
        b"tool.result_as_answer",
    )
    namespaces = ("crew_",)
    content_keys = ("crew_inputs", "crew_tasks", "flow_inputs", "task_description", "task_expected_output")
    harmless_keys = ("crew_key", "task_key", "flow.node.name", "flow.node.type")
    has_app_values = False
    prompt_frames = (_TASK_PROMPT,)

    def is_crew(self, span: Span) -> bool:
        if "crew_tasks" in span.view.attributes:
            return True
        is_run = span.span_type == SpanType.CHAIN and span.name.endswith(".kickoff") and b"flow_" not in span.raw
        return is_run and any(child.span_type == SpanType.AGENT for child in span.children)

    def inputs(self, span: Span) -> Any:
        value = super().inputs(span)
        if self.is_crew(span):
            given = value or maybe_structure(span.get("crew_inputs"))
            return given or self._tasks(span, {} if given == "" else None) or _unknown_inputs(span)
        if span.view.name.endswith(b"._execute_core"):  # the recorded input is the agent's settings
            return as_dict(span.outputs).get("description")
        is_prompt = span.span_type == SpanType.AGENT and isinstance(value, str)
        return span.get("task_description") or (re.split(_CRITERIA, value)[0] if is_prompt else value)

    def outputs(self, span: Span) -> Any:
        value = super().outputs(span)
        return None if value == "None" and span.span_type == SpanType.CHAIN else value  # a flow that returns nothing

    def question(self, span: Span) -> str | None:
        if span.span_type == SpanType.TOOL:
            return None
        if not self.is_crew(span) or isinstance(span.inputs, str):
            return super().question(span) or _question_among(span.inputs)
        return _question_among(span.inputs) or self._tasks(span, span.inputs)

    def _tasks(self, span: Span, inputs: Any) -> str | None:
        planned = from_json(span.get("crew_tasks"))
        done = _descriptions(as_dict(span.outputs).get("tasks_output")) or _asked_below(span, planned)
        return _joined(done or _filled(_descriptions(planned), inputs))

    def answer(self, span: Span) -> str | None:
        if span.span_type == SpanType.TOOL:
            return None
        # Older versions record a structured result without the object around it.
        is_structured = self.is_crew(span) and isinstance(span.outputs, dict) and not _is_result(span.outputs)
        return super().answer(span) or (as_str(span.get("output.value")) if is_structured else None)

    def arguments(self, span: Span) -> Any:
        # Before native tool calls, the span is that of the method which runs a tool, and has its arguments.
        calling = as_dict(span.inputs).get("calling") if "tool_string" in as_dict(span.inputs) else None
        return read_repr(calling).get("arguments") if isinstance(calling, str) else super().arguments(span)

    def output_messages(self, span: Span) -> list[Message]:
        # The event listener records a request for tools without the message around it.
        if span.is_model_call and (calls := parse_tool_calls(as_list(span.outputs))):
            return [Message("assistant", None, calls)]
        return super().output_messages(span)

    def correct_call(self, call: ToolCall, span: Span) -> None:
        # Versions that rename their tools for the model say so in the description.
        if f"Tool Name: {_name_for_models(call.name)}\n" in str(span.get("tool.description")):
            call.name = _name_for_models(call.name)

    def harmless_name(self, span: Span) -> str | None:
        return "task.execute" if "task_description" in span.view.attributes else None


class TraceloopCrewAi(_Crew):
    """OpenLLMetry's and Langtrace's spans of a crew and its tasks. They have `str()` of each field, and no inputs."""

    name = "OpenLLMetry for CrewAI"
    precedence = 55
    markers = ("crewai.crew.tasks", "crewai.crew.process", "crewai.task.description", "crewai.task.async_execution")
    namespaces = ("crewai.",)
    harmless_keys = ("crewai.crew.process", "crewai.task.async_execution")
    output_keys = ("crewai.crew.result", "crewai.task.result", "traceloop.entity.output")
    capture_switch = TRACELOOP_SWITCH
    default_type = SpanType.CHAIN

    def is_crew(self, span: Span) -> bool:
        return not span.name.endswith((".task", "Task.execute"))

    def inputs(self, span: Span) -> Any:
        if not self.is_crew(span):
            return span.get("crewai.task.description")
        planned = from_json(span.get("crewai.crew.tasks"))
        is_cut = isinstance(planned, Cut) and not planned.text.endswith("]")
        return _joined(self._done(span)) or (planned if is_cut else _unknown_inputs(span))

    def outputs(self, span: Span) -> Any:
        # A structured result is written as Python prints it, and only the tasks' outputs have its JSON.
        last = as_dict(next(reversed(_listed(span.get("crewai.crew.tasks_output"))), None))
        printed = as_str(span.get(*self.output_keys))
        return last.get("raw") or (None if printed is None or repr_degree(printed) else printed)

    def question(self, span: Span) -> str | None:
        inputs: dict[str, str] = {}
        templates = _descriptions(_listed(span.get("crewai.crew.tasks")))
        for template, text in zip(templates, self._done(span), strict=False):
            inputs |= _variables(template, text)
        return _question_among(inputs) or super().question(span)

    def _done(self, span: Span) -> list[str]:
        done = _descriptions(_listed(span.get("crewai.crew.tasks_output")))
        return done or _asked_below(span, from_json(span.get("crewai.crew.tasks")))

    def usage(self, span: Span) -> dict[str, int] | None:
        return token_usage(read_repr(as_str(span.get("crewai.crew.token_usage")) or ""))

    def harmless_name(self, span: Span) -> str | None:
        return "crewai.task" if span.name.endswith(".task") else None


class OpenLitCrewAi(_Crew, OpenLit):
    """OpenLIT's spans, which lack the inputs of crews and of flows."""

    scopes = ("openlit.instrumentation.crewai",)

    def span_type(self, span: Span) -> str:
        # Each method of the flow that runs an agent is recorded as an agent too.
        is_method = span.parent is not None and span.parent.get("gen_ai.workflow.name") == _AGENT_FLOW
        kind = super().span_type(span)
        return SpanType.CHAIN if is_method and kind == SpanType.AGENT else kind

    lost_inputs = (
        "OpenLIT does not record a flow's inputs, or a crew's, and its steps were asked different things. "
        "Record the question on a span around it, or use OpenInference"
    )

    def is_crew(self, span: Span) -> bool:
        return "gen_ai.crewai.crew.task_count" in span.view.attributes

    def inputs(self, span: Span) -> Any:
        if self.is_crew(span):
            return _joined(_asked_below(span, None)) or _unknown_inputs(span)
        # The empty inputs keep the first of a flow's prompts from standing in for them.
        return {} if self._is_unclear_flow(span) else super().inputs(span)

    def _is_unclear_flow(self, span: Span) -> bool:
        """Whether this is a flow without inputs, whose steps were asked different things."""
        is_flow = span.get("gen_ai.workflow.name") not in (None, _AGENT_FLOW) and not self.is_crew(span)
        return is_flow and super().inputs(span) is None and len(_requests_below(span)) > 1

    def has_several_requests(self, span: Span) -> bool:
        return super().has_several_requests(span) or self._is_unclear_flow(span)

    def question(self, span: Span) -> str | None:
        if not self._is_unclear_flow(span):
            return super().question(span)
        requests = _requests_below(span)
        hints = [] if span.parent is None else span.parent.dialect.question_hints(span.parent)
        # The bare question is a text that all the steps quote.
        texts = filter(None, [*hints, min(requests, key=len)])
        return next((text for text in texts if all(text in request for request in requests)), None)

    def outputs(self, span: Span) -> Any:
        return None if span.get("gen_ai.workflow.name") == _AGENT_FLOW else super().outputs(span)

    def correct_call(self, call: ToolCall, span: Span) -> None:
        call.name = _name_for_models(call.name)


class OpenLitCrewAiTask(Dialect):
    """Older OpenLIT has a span for each task, and none for the crew."""

    name = "OpenLIT for CrewAI's tasks"
    markers = ("gen_ai.agent.task.id", "gen_ai.agent.actual_output")
    input_keys = ("gen_ai.agent.task",)
    output_keys = ("gen_ai.agent.actual_output",)
    capture_switch = OpenLit.capture_switch
    default_type = SpanType.AGENT

    def question(self, span: Span) -> str | None:
        """The tasks below one span of the app's are a crew, whose answer is that of the last."""
        siblings = span.parent.children if span.parent else [span]
        texts = [as_str(task.inputs) for task in siblings if task.dialect is self]
        return _joined(filter(None, texts)) if len(texts) > 1 else super().question(span)

    def own_question(self, span: Span) -> str | None:
        return super().question(span)


class MLflowCrewAi(_Crew, MLflow):
    """MLflow's spans of a crew and of its tools."""

    scopes = ("mlflow",)
    markers = (TYPE,)

    def matches(self, span: Span) -> bool:
        return self.is_crew(span) or (b'"tool_args"' in span.raw and _is_tool_run(self.inputs(span)))

    def is_crew(self, span: Span) -> bool:
        return span.view.name == b"Crew.kickoff"

    def question(self, span: Span) -> str | None:
        inputs = None if span.inputs is None else as_dict(as_dict(span.inputs).get("inputs"))
        done = _descriptions(as_dict(span.outputs).get("tasks_output"))
        planned = _descriptions(_listed(span.get_attribute("tasks")))
        return _question_among(inputs) or _joined(done or _filled(planned, inputs))

    def arguments(self, span: Span) -> Any:
        return span.inputs["tool_args"] if _is_tool_run(span.inputs) else super().arguments(span)

    def correct_call(self, call: ToolCall, span: Span) -> None:
        super().correct_call(call, span)
        call.result = unwrapped(call.result, "result")


def _question_among(inputs: Any) -> str | None:
    """A topic or a document to work on is no question: only the task says what is wanted of it."""
    texts = (value for value in as_dict(inputs).values() if isinstance(value, str))
    asking = [text for text in texts if is_asking(text)]
    return named_question(as_dict(inputs)) or (asking[0] if len(asking) == 1 else None)


def _descriptions(tasks: Any) -> list[str]:
    return [text for task in as_list(tasks) if (text := as_str(as_dict(task).get("description")))]


def _joined(descriptions: Iterable[str]) -> str | None:
    # A task that is tried again has a span for each attempt.
    return "\n\n".join(dict.fromkeys(text.strip() for text in descriptions)) or None


def _tasks_below(crew: Span) -> list[Span]:
    return [child for child in crew.children if child.span_type in (SpanType.AGENT, SpanType.CHAIN)]


def _asked_below(crew: Span, planned: Any) -> list[str]:
    """The descriptions on the spans of a crew's tasks: all of them whole, or none."""
    tasks = _tasks_below(crew)
    texts = [text for task in tasks if (text := named_question(task.inputs))]
    is_cut = isinstance(planned, Cut) and any(map(planned.also_cut, texts))
    return texts if len(texts) == len(tasks) and not is_cut else []


def _requests_below(flow: Span) -> list[str]:
    """The different things that a flow's crews, agents and model calls were asked."""
    steps = outermost_below(flow, lambda step: bool(step.inputs))
    texts = (user_text(step.input_messages) or named_question(step.inputs) for step in steps)
    return list(dict.fromkeys(filter(None, texts)))


def _unknown_inputs(crew: Span) -> dict[str, Any] | None:
    """Empty inputs for a crew of several tasks, so that the first task is not taken for the whole question."""
    return {} if len(_tasks_below(crew)) > 1 else None


def _filled(templates: list[str], inputs: Any) -> list[str]:
    """The descriptions of tasks that never finished, if the inputs that fill them are known."""
    names = {name for template in templates for name in re.findall(_VARIABLE, template)}
    # A crew that has run before shows its tasks as that run filled them, with no variables left.
    if not isinstance(inputs, dict) or not names <= inputs.keys() or (inputs and not names):
        return []
    return [re.sub(_VARIABLE, lambda found: str(inputs[found[1]]), template) for template in templates]


def _variables(template: str, text: str) -> dict[str, str]:
    """The inputs that made `text` out of `template`, if only one choice of them does."""
    head, *parts = re.split(_VARIABLE, template)
    if not parts or not text.startswith(head) or not text.endswith(parts[-1]):
        return {}
    rest = text[len(head) : len(text) - len(parts[-1])]
    variables = {}
    for name, separator in zip(parts[:-2:2], parts[1:-2:2], strict=True):
        if not separator or rest.count(separator) != 1:
            return {}
        variables[name], _, rest = rest.partition(separator)
    return variables | {parts[-2]: rest}


def _listed(value: Any) -> list[Any]:
    """A list that is written as JSON or as its repr."""
    return as_list(whole(from_json(value))) or as_list(read_repr(f"items={value}").get("items"))


def _is_result(value: Any) -> bool:
    return {"raw", "pydantic"} <= as_dict(value).keys()


def _is_tool_run(inputs: Any) -> bool:
    return as_dict(inputs).keys() == {"tool_name", "tool_args"}


def _name_for_models(name: str) -> str:
    """A model knows the tool "Read file" as read_file, and its request would count as a second call."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
    return "_".join(re.findall(r"[a-z0-9]+", re.sub("['\"]", "", words))) or name
