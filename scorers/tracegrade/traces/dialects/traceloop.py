"""OpenLLMetry (Traceloop). Its current model spans follow the GenAI conventions; older ones index their messages."""

from typing import Any

from tracegrade.traces import Dialect, Message, Span, SpanType, ToolCall
from tracegrade.traces.dialects.base import USUAL_TYPES, nested, unflatten
from tracegrade.traces.dialects.genai import TRACELOOP_SWITCH, GenAi
from tracegrade.traces.messages import parse_messages
from tracegrade.traces.values import Cut, as_dict, as_list, from_json, maybe_json, tool_value, whole

_PROPERTIES = "traceloop.association.properties."
_INPUT, _OUTPUT = "traceloop.entity.input", "traceloop.entity.output"
_ARGUMENTS, _RESULT = "gen_ai.tool.call.arguments", "gen_ai.tool.call.result"


class Traceloop(Dialect):
    """The spans of decorators and of framework steps."""

    name = "OpenLLMetry"
    precedence = 50
    namespaces: tuple[str, ...] = ("traceloop.",)
    harmless_keys = ("traceloop.entity.name", "traceloop.workflow.name", "llm.request.type", "llm.usage.*")
    markers: tuple[str, ...] = ("traceloop.span.kind",)
    type_key = "traceloop.span.kind"
    types = USUAL_TYPES | {"workflow": SpanType.CHAIN, "task": SpanType.CHAIN}
    tool_name_keys = ("gen_ai.tool.name", "traceloop.entity.name")
    session_keys = tuple(_PROPERTIES + name for name in ("session_id", "thread_id", "conversation_id", "chat_id"))
    user_keys = (_PROPERTIES + "user_id",)
    metadata_prefixes: tuple[str, ...] = (_PROPERTIES,)
    capture_switch = TRACELOOP_SWITCH

    def matches(self, span: Span) -> bool:
        attributes = span.view.attributes
        if _INPUT in attributes or not any(key in attributes for key in _MODEL_MARKERS):
            return True
        # Some versions put LangChain's record of a tool run under the conventions' keys, as if it were the arguments.
        return _ARGUMENTS in attributes and b'{"input_str": ' in span.raw

    def span_type(self, span: Span) -> str:
        if span.get("gen_ai.operation.name") in ("vector_db_retrieve", "retrieval"):
            return SpanType.RETRIEVER
        if span.view.name.endswith(b"Retriever.task"):  # LlamaIndex
            return SpanType.RETRIEVER
        return super().span_type(span)

    def inputs(self, span: Span) -> Any:
        value = from_json(span.get(_INPUT, _ARGUMENTS))
        # LangChain's callbacks add their tags and metadata around the value.
        if not isinstance(value, dict) or "tags" not in value or value.get("inputs") is None:
            return value
        if value["inputs"] == {"input": ""}:  # a streamed chain learns its input only at the end
            end = from_json(span.get(_OUTPUT))
            return end if isinstance(end, Cut) else as_dict(as_dict(end).get("kwargs")).get("inputs")
        return value["inputs"]

    def outputs(self, span: Span) -> Any:
        value = from_json(span.get(_OUTPUT, _RESULT))
        if isinstance(value, dict) and "kwargs" in value and len(value) == 2:
            return value.get("outputs", value.get("output", value))
        return value

    def correct_call(self, call: ToolCall, span: Span) -> None:
        if "input_str" in as_dict(call.arguments):
            call.arguments = whole(tool_value(call.arguments["input_str"]))


class TraceloopByHand(Traceloop):
    """A span on which the app set OpenLLMetry's input and output itself, and no kind."""

    precedence = 5
    markers = (_INPUT, _OUTPUT)
    default_type = SpanType.CHAIN


# These are written last, so they survive when a long conversation overruns the SDK's attribute limit.
_COMPLETION = ("gen_ai.completion.0.role", "gen_ai.completion.0.content")
_MODEL_MARKERS = ("gen_ai.input.messages", "gen_ai.prompt.0.role", _ARGUMENTS)


class IndexedMessages(GenAi):
    """Model spans with one attribute for each field of each message, as OpenLLMetry 0.40 writes them."""

    name = "OpenLLMetry 0.40"
    precedence = 40
    markers = ("llm.request.type", "gen_ai.prompt.0.role", "gen_ai.prompt.0.content", *_COMPLETION)
    type_key = "llm.request.type"
    types = {"embedding": SpanType.EMBEDDING, "rerank": SpanType.RERANKER}

    def matches(self, span: Span) -> bool:
        return "gen_ai.input.messages" not in span.view.attributes

    def span_type(self, span: Span) -> str:
        return self.types.get(str(span.get(self.type_key)), SpanType.LLM)

    def inputs(self, span: Span) -> Any:
        return _messages(span, "gen_ai.prompt.", "user") or super().inputs(span)

    def outputs(self, span: Span) -> Any:
        return _messages(span, "gen_ai.completion.", "assistant") or super().outputs(span)

    def output_messages(self, span: Span) -> list[Message]:
        # The entries are a chat completion's choices, or the blocks of one Anthropic message.
        messages = [message for message in parse_messages(span.outputs) if message.content or message.tool_calls]
        return [message for message in messages if message.tool_calls][:1] or messages[:1]


def _messages(span: Span, prefix: str, role: str) -> list[dict[str, Any]] | None:
    rows = unflatten(span.under(prefix))
    messages = []
    for row in rows:
        content = row.get("content", row.get("user"))
        # A list of parts is written as JSON, and so is an answer that happens to be JSON.
        if isinstance(content, str) and content.startswith("[{"):
            parts = maybe_json(content)
            if isinstance(parts, Cut) or all("type" in as_dict(part) for part in as_list(parts) or [None]):
                content = whole(parts)
        message = {"role": row.get("role", role if len(rows) == 1 or role != "user" else "unknown"), "content": content}
        if len(row) > 2 or content is None:
            extras = {"tool_calls": nested(row, "tool_calls."), "tool_call_id": row.get("tool_call_id")}
            message |= {key: value for key, value in extras.items() if value}
        messages.append(message)
    return messages if any(message["content"] or "tool_calls" in message for message in messages) else None


class Agntcy(Dialect):
    """The decorators of AGNTCY's Observe SDK, a fork of OpenLLMetry, whose instrumentation writes the spans below."""

    name = "AGNTCY Observe"
    markers = ("ioa_observe.span.kind",)
    type_key = "ioa_observe.span.kind"
    types = Traceloop.types
    input_keys = ("ioa_observe.entity.input",)
    output_keys = ("ioa_observe.entity.output",)
    tool_name_keys = ("ioa_observe.entity.name",)
    namespaces = ("ioa_observe.",)
    harmless_keys = ("ioa_observe.entity.name", "ioa_observe.workflow.name")
    capture_switch = "set OBSERVE_TRACE_CONTENT=true"
    # It writes every object as a dict of its fields, which cannot be told from a structured answer.
    has_app_values = False

    def matches(self, span: Span) -> bool:
        return str(span.get(self.type_key)) != "graph"  # the function that builds the app, and answers nobody

    def outputs(self, span: Span) -> Any:
        value = span.get(*self.output_keys)
        # Text is written as JSON too, with quotes and escapes.
        return from_json(value) if isinstance(value, str) and value.startswith('"') else super().outputs(span)
