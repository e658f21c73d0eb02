"""Monocle, which puts a span's content in the events `data.input` and `data.output`, and its tokens in `metadata`."""

from typing import Any

from tracegrade.traces import Dialect, Document, Span, SpanType, ToolCall
from tracegrade.traces.dialects.base import token_usage, unflatten
from tracegrade.traces.documents import parse_documents
from tracegrade.traces.values import Cut, as_dict, as_list, as_str, first_of, from_json, maybe_structure, tool_value

_ROLES = frozenset(("system", "developer", "user", "human", "assistant", "ai", "model", "tool"))
_KNOWLEDGE_BASE = "botocore.client.BedrockAgentRuntime"
_PREVIEW = "Monocle keeps only their first 100 characters. Record them on a retriever span of your own"


class Monocle(Dialect):
    """Any span that Monocle makes."""

    name = "Monocle"
    markers = ("monocle_apptrace.version",)
    type_key = "span.type"
    types = {
        **dict.fromkeys(("inference", "inference.framework"), SpanType.LLM),
        **dict.fromkeys(("agentic.turn", "agentic.request", "agentic.invocation"), SpanType.AGENT),
        **dict.fromkeys(("agentic.tool.invocation", "agentic.mcp.invocation"), SpanType.TOOL),
        "retrieval": SpanType.RETRIEVER,
        "embedding": SpanType.EMBEDDING,
        "workflow": SpanType.CHAIN,
    }
    session_keys = ("scope.agentic.session",)
    namespaces = ("monocle_apptrace.",)
    harmless_keys = ("entity.*.name", "entity.*.type", "span.subtype", "workflow.name")
    loses_tool_spans = True  # hand-offs have none
    capture_switch = "leave the events data.input and data.output on the spans that the app exports"

    def inputs(self, span: Span) -> Any:
        value = _content(span, "data.input")
        if span.is_model_call:
            items = maybe_structure(value)
            return [_message(item, "user") for item in as_list(items) or [items]] if value else None
        # A crew without inputs is asked its tasks.
        if not value and span.get("entity.0.type", "entity.1.type") == "agent.crewai":
            agents = (child for child in span.children if child.span_type == SpanType.AGENT)
            tasks = (as_str(_content(agent, "data.input")) for agent in agents)
            return "\n\n".join(filter(None, tasks)) or None
        if span.span_type == SpanType.TOOL and isinstance(value, str):
            return tool_value(value.removeprefix("input: "))
        return maybe_structure(value) or None

    def outputs(self, span: Span) -> Any:
        value = _content(span, "data.output")
        if not value or self.also_answers(span):  # its references would stand in the way of the answer below it
            return None
        if span.span_type == SpanType.RETRIEVER and isinstance(value, str) and value.endswith("..."):
            return Cut(value, _PREVIEW)
        return [_message(value, "assistant")] if span.is_model_call else maybe_structure(value)

    def also_answers(self, span: Span) -> bool:
        return _searches_and_answers(span)

    def documents(self, span: Span) -> list[Document] | None:
        if not self.also_answers(span):
            return super().documents(span)
        return parse_documents(as_dict(maybe_structure(_content(span, "data.output"))).get("retrieved_references"))

    def tool_call(self, span: Span) -> ToolCall | None:
        # A tool that an MCP server runs has a span for the tool, and one inside it for the request.
        is_request = span.get(self.type_key) == "agentic.mcp.invocation"
        is_inner = is_request and span.parent is not None and span.parent.span_type == SpanType.TOOL
        return None if is_inner else super().tool_call(span)

    def correct_call(self, call: ToolCall, span: Span) -> None:
        call.name = _entity(span, "tool.") or call.name
        # Only the model's request has the names of positional arguments. CrewAI adds its `security_context`.
        named = {key: value for key, value in as_dict(call.arguments).items() if key != "security_context"}
        positional = as_list(_event(span, "data.input").get("input")) or None
        call.arguments = named if isinstance(call.arguments, dict) else positional

    def model(self, span: Span) -> str | None:
        return _entity(span, "model.")

    def usage(self, span: Span) -> dict[str, int] | None:
        return token_usage(_event(span, "metadata"))


def _entity(span: Span, kind: str) -> str | None:
    """The name of the tool or the model, among the numbered things that a span is about."""
    entities = unflatten(span.under("entity."))
    return next((as_str(one.get("name")) for one in entities if str(one.get("type")).startswith(kind)), None)


def _event(span: Span, name: str) -> dict[str, Any]:
    return next((event.attributes for event in span.events if event.name == name), {})


def _content(span: Span, name: str) -> Any:
    value = first_of(_event(span, name), "input", "query", "response", "output")
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, str) and value.startswith('"') and span.name == _KNOWLEDGE_BASE:
        return as_str(from_json(value)) or value  # only this client's text is written as JSON
    return value


def _searches_and_answers(span: Span) -> bool:
    """Bedrock's `retrieve_and_generate` is one call, recorded as a retrieval with an inference inside it."""
    if span.name != _KNOWLEDGE_BASE or span.get("span.type") != "retrieval":
        return False
    return any(child.name == _KNOWLEDGE_BASE and child.get("span.type") == "inference" for child in span.children)


def _message(recorded: Any, role: str) -> dict[str, Any]:
    """A message is written as `{role: content}`. One that cannot be read keeps its place, without content."""
    value = maybe_structure(recorded)
    if isinstance(value, str):
        return {"role": role, "content": None if value.startswith(("{", "[{")) else value}
    fields = as_dict(value)
    if isinstance(fields.get("tools"), list):
        return {"role": role, "content": None, "tool_calls": list(map(_request, fields["tools"]))}
    if len(fields) != 1 or not fields.keys() <= _ROLES:
        return {"role": role, "content": None}
    [(role, content)] = fields.items()
    inner = maybe_structure(content)
    calls = [item for item in as_list(inner) or [inner] if as_dict(item).get("type") in ("tool_call", "tool_use")]
    if calls:
        return {"role": role, "content": None, "tool_calls": list(map(_request, calls))}
    return {"role": role, "content": content}


def _request(recorded: Any) -> dict[str, Any]:
    fields = as_dict(recorded)
    arguments = first_of(fields, "args", "input", "tool_arguments")
    return {"name": first_of(fields, "name", "tool_name"), "arguments": arguments}
