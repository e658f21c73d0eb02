"""Haystack, as its own tracer, OpenInference, OpenLLMetry and OpenLIT record it.

A pipeline's inputs and outputs are grouped by component. Messages are in Haystack's own shape, as JSON or as reprs,
and become those of OpenAI's chat API here.
"""

from collections import Counter
from typing import Any

from tracegrade.traces import Dialect, Message, Span, SpanType, ToolCall
from tracegrade.traces.dialects.base import token_usage
from tracegrade.traces.dialects.openinference import _Framework
from tracegrade.traces.dialects.openlit import OpenLit
from tracegrade.traces.dialects.traceloop import IndexedMessages, Traceloop
from tracegrade.traces.messages import parse_reply
from tracegrade.traces.parsing.repr_fields import read_repr
from tracegrade.traces.text import is_asking, is_prose, named_answer, named_question, texts_in
from tracegrade.traces.values import as_dict, as_list, as_str, first_of, from_json, maybe_json

_COMPONENT = "haystack.component.type"
_MODEL_STEP, _TOOL_STEP = "haystack.agent.step.llm", "haystack.agent.step.tool"
_STEPS = ("haystack.component", "haystack.agent", _MODEL_STEP, _TOOL_STEP)
# By the end of a component's class name.
_TYPES = {
    "ImageGenerator": SpanType.CHAIN,
    "Generator": SpanType.LLM,
    "Retriever": SpanType.RETRIEVER,
    "Embedder": SpanType.EMBEDDING,
    "Ranker": SpanType.RERANKER,
    "ToolInvoker": SpanType.TOOL,
    "Agent": SpanType.AGENT,
}
_TRACELOOP_SCOPE = "opentelemetry.instrumentation.haystack"
_MAX_DEPTH = 6


class _Values(Dialect):
    """How Haystack's values are read, whoever recorded them."""

    has_app_values = False

    def inputs(self, span: Span) -> Any:
        return _readable(super().inputs(span))

    def outputs(self, span: Span) -> Any:
        value = _readable(super().outputs(span))
        # Haystack 2 records a pipeline's output before there is any.
        return None if value == {} and span.span_type == SpanType.CHAIN else value

    def question(self, span: Span) -> str | None:
        return _question(self.arguments(span))

    def answer(self, span: Span) -> str | None:
        outputs = as_dict(span.outputs)
        # A pipeline lists its components in the order in which they ran.
        return next(filter(None, map(_answer, [outputs, *reversed(outputs.values())])), None)

    def output_messages(self, span: Span) -> list[Message]:
        replies = as_list(as_dict(span.outputs).get("replies"))
        return (parse_reply(replies[0]) if replies else []) or super().output_messages(span)

    def usage(self, span: Span) -> dict[str, int] | None:
        return super().usage(span) or token_usage(_reply_meta(span).get("usage"))

    def model(self, span: Span) -> str | None:
        return super().model(span) or as_str(_reply_meta(span).get("model"))


class Haystack(_Values):
    """The pipelines, components and agents that Haystack's own tracer records."""

    name = "Haystack"
    markers: tuple[str, ...] = (
        *(_COMPONENT, "haystack.pipeline.max_runs_per_component", "haystack.pipeline.input_data"),
        *("haystack.agent.max_steps", "haystack.tool.name"),
    )
    input_keys = ("haystack.pipeline.input_data", *(f"{step}.input" for step in _STEPS))
    output_keys = ("haystack.pipeline.output_data", *(f"{step}.output" for step in _STEPS))
    tool_name_keys = ("haystack.tool.name",)
    metadata_keys = ("haystack.pipeline.metadata",)
    namespaces = ("haystack.",)
    harmless_keys = (_COMPONENT, "haystack.component.name", "haystack.tool.name")
    capture_switch = "set HAYSTACK_CONTENT_TRACING_ENABLED=true before Haystack is imported"

    def span_type(self, span: Span) -> str:
        if component := as_str(span.get(_COMPONENT)):
            return next((kind for end, kind in _TYPES.items() if component.endswith(end)), SpanType.CHAIN)
        if "haystack.tool.name" in span.view.attributes:
            return SpanType.TOOL
        if span.name == _MODEL_STEP:
            return SpanType.LLM
        return SpanType.AGENT if "haystack.agent.max_steps" in span.view.attributes else SpanType.CHAIN

    def tool_call(self, span: Span) -> ToolCall | None:
        # A `ToolInvoker` runs all the calls of a reply. The next prompt has their results.
        return None if _COMPONENT in span.view.attributes else super().tool_call(span)

    def tools(self, span: Span) -> Any:
        offered = as_dict(span.inputs).get("tools") or from_json(span.get("haystack.agent.tools"))
        return [as_dict(tool).get("data", tool) for tool in as_list(offered)]


class HaystackModelStep(Haystack):
    """An agent's call of its model. Without content the span has only its name, so it is looked for last."""

    markers = ()
    precedence = 0

    def matches(self, span: Span) -> bool:
        return span.view.name == b"haystack.agent.step.llm"


class OpenInferenceHaystack(_Values, _Framework):
    """OpenInference's spans, in which messages and tools are reprs."""

    package = "haystack"
    fingerprints = (b"ChatMessage(_role=", b"GeneratedAnswer(", b"Pipeline.run")

    def tools(self, span: Span) -> Any:
        offered = as_list(super().tools(span))
        return [read_repr(tool) if isinstance(tool, str) and tool.endswith(")") else tool for tool in offered]


class TraceloopHaystack(_Values, Traceloop):
    """OpenLLMetry's span of a pipeline."""

    scopes = (_TRACELOOP_SCOPE,)


class TraceloopHaystackModel(IndexedMessages):
    """OpenLLMetry's span of a generator, whose recorded output is not the reply."""

    scopes = (_TRACELOOP_SCOPE,)
    capture_switch = "use Haystack's own tracer, or add OpenLLMetry's instrumentation of the model's client"

    def outputs(self, span: Span) -> None:
        return None  # It records the keys of the generator's result as if they were the replies.


class OpenLitHaystack(OpenLit):
    """OpenLIT's spans, which have a pipeline's input under a key of their own."""

    scopes = ("openlit.instrumentation.haystack",)

    def inputs(self, span: Span) -> Any:
        return maybe_json(span.get("gen_ai.framework.pipeline.input_data")) or super().inputs(span)

    def question(self, span: Span) -> str | None:
        return _question(span.inputs)


def _question(inputs: Any) -> str | None:
    inputs = _without_templates(inputs)
    if (question := named_question(inputs)) is not None:
        return _best_of_components(inputs) or question
    # Under a name of the app's choosing, it is the text that asks, or that several components are given.
    counts = Counter(filter(is_prose, texts_in(inputs)))
    likely = [text for text, count in counts.items() if count > 1 or is_asking(text)]
    return likely[0] if len(likely) == 1 else None


def _best_of_components(inputs: Any) -> str | None:
    """Beside the question, one component may be given keywords to search for, and another a prompt that quotes it."""
    inputs = as_dict(inputs).get("data") or inputs  # OpenInference records the argument of `run` by its name
    components = [given for given in as_dict(inputs).values() if isinstance(given, dict)]
    if len(components) < 2 or len(components) < len(inputs):
        return None
    if named := next(filter(None, (named_question(given.get("question")) for given in components)), None):
        return named
    asking = [text for text in map(named_question, components) if text and is_asking(text)]
    return min((text for text in asking if text in asking[0]), key=len, default=None)


def _without_templates(value: Any, depth: int = 0) -> Any:
    if not isinstance(value, dict) or depth > _MAX_DEPTH:
        return value
    return {key: _without_templates(item, depth + 1) for key, item in value.items() if key != "template"}


def _answer(outputs: Any) -> str | None:
    """The answer among the outputs of one component."""
    fields = as_dict(outputs)
    if answers := as_list(fields.get("answers")):
        return named_answer(as_str(as_dict(answers[0]).get("data")))
    if replies := as_list(fields.get("replies")):
        return named_answer(replies[0])
    return named_answer({key: fields[key] for key in ("answer", "reply", "response", "messages") if key in fields})


def _reply_meta(span: Span) -> dict[str, Any]:
    """A chat generator puts it on each reply, and a text generator beside them."""
    outputs = as_dict(span.outputs) if span.is_model_call else {}
    metas = as_list(outputs.get("meta")) or [as_dict(reply).get("meta") for reply in as_list(outputs.get("replies"))]
    return as_dict(metas[0]) if metas else {}


def _readable(value: Any, depth: int = 0) -> Any:
    """The same value, with its messages in OpenAI's shape and its answers as dicts."""
    if isinstance(value, str):
        if value.startswith(("GeneratedAnswer(", "ExtractedAnswer(")):
            return {key: item for key, item in read_repr(value).items() if key in ("data", "query")}
        return _message(read_repr(value)) if value.startswith("ChatMessage(") else value
    if depth > _MAX_DEPTH:
        return value
    if isinstance(value, dict):
        if isinstance(first_of(value, "content", "_content"), list) and first_of(value, "role", "_role"):
            return _message(value)
        return {key: _readable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], float):
        return [_readable(item, depth + 1) for item in value]
    return value


def _message(recorded: dict[str, Any]) -> dict[str, Any]:
    fields = {key.removeprefix("_"): value for key, value in recorded.items()}
    message = {"role": fields.get("role"), "content": fields.get("content"), "meta": fields.get("meta")}
    if not isinstance(message["content"], list):
        return message
    parts, calls = [], []
    for part in map(as_dict, message["content"]):
        part = as_dict(first_of(part, "tool_call", "tool_call_result", "image", "file")) or part
        if "origin" in part:
            return message | {"content": part.get("result"), "tool_call_id": as_dict(part["origin"]).get("id")}
        if "tool_name" in part:
            function = {"name": part["tool_name"], "arguments": part.get("arguments")}
            calls.append({"id": part.get("id"), "type": "function", "function": function})
        elif "text" in part:
            parts.append({"type": "text", "text": part["text"]})
        elif "mime_type" in part:
            parts.append({"type": "image" if "base64_image" in part else "file"})
    return message | {"content": parts} | ({"tool_calls": calls} if calls else {})
