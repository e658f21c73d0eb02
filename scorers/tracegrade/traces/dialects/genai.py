"""The OpenTelemetry GenAI conventions, whose messages are in span attributes, span events or log records."""

from collections.abc import Iterable, Iterator
from typing import Any

from tracegrade.traces.dialects.base import Dialect, template_question, unflatten
from tracegrade.traces.documents import Document, parse_documents
from tracegrade.traces.messages import Message, from_parts, parse_messages, parse_prompt
from tracegrade.traces.span import Span
from tracegrade.traces.span_types import SpanType
from tracegrade.traces.values import (
    Cut,
    as_dict,
    as_list,
    from_json,
    is_placeholder,
    maybe_structure,
    tool_value,
    whole,
)

INPUT, OUTPUT, SYSTEM = "gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.system_instructions"
CHOICE = "gen_ai.choice"
_EVENT_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
TRACELOOP_SWITCH = "set TRACELOOP_TRACE_CONTENT=true"
# By the start of the scope's name. The first match counts.
_SWITCHES = {
    "opentelemetry.instrumentation.openai_v2": f"set {CAPTURE}=true and export the app's logs here as well",
    "opentelemetry.instrumentation.genai": f"set {CAPTURE}=span_only",
    "opentelemetry.instrumentation.": f"{TRACELOOP_SWITCH} (OpenLLMetry) or {CAPTURE}=span_only (OpenTelemetry)",
}


class GenAi(Dialect):
    """Any span in the conventions, and the base of the libraries that add to them."""

    name = "OpenTelemetry GenAI"
    precedence = 10
    namespaces: tuple[str, ...] = ("gen_ai.",)
    markers: tuple[str, ...] = (
        *("gen_ai.operation.name", INPUT, OUTPUT, "gen_ai.request.model"),
        *("gen_ai.retrieval.documents", "gen_ai.tool.name", "gen_ai.prompt", "gen_ai.completion"),
    )
    type_key = "gen_ai.operation.name"
    types = {
        **dict.fromkeys(("chat", "generate_content", "text_completion", "completion", "responses"), SpanType.LLM),
        **dict.fromkeys(("retrieval", "retrieve", "vector_db_retrieve"), SpanType.RETRIEVER),
        **dict.fromkeys(("invoke_agent", "create_agent"), SpanType.AGENT),
        **dict.fromkeys(("invoke_workflow", "agent_step", "execute_task", "execute_event_loop_cycle"), SpanType.CHAIN),
        **dict.fromkeys(("embeddings", "embedding"), SpanType.EMBEDDING),
        "execute_tool": SpanType.TOOL,
        "rerank": SpanType.RERANKER,
        "guardrail": SpanType.GUARDRAIL,
        "apply_guardrail": SpanType.GUARDRAIL,
    }
    has_app_values = False
    tools_keys = ("gen_ai.agent.tools",)
    session_keys: tuple[str, ...] = ("gen_ai.conversation.id",)
    user_keys: tuple[str, ...] = ("enduser.id", "llm.user", "gen_ai.request.user")
    capture_switch = f"set {CAPTURE}=span_only"

    def span_type(self, span: Span) -> str:
        operation = span.get(self.type_key)
        if known := self.types.get(str(operation)):
            return known
        if isinstance(operation, str) and operation.isupper():  # a type that MLflow could not translate
            return operation
        attributes = span.view.attributes
        if "gen_ai.retrieval.documents" in attributes:
            return SpanType.RETRIEVER
        if "gen_ai.agent.name" in attributes and "gen_ai.request.model" not in attributes:
            return SpanType.TOOL if "gen_ai.tool.name" in attributes else SpanType.AGENT
        if operation is None or OUTPUT in attributes:
            if "gen_ai.request.model" in attributes or span.logs:
                return SpanType.LLM
            if "gen_ai.tool.name" in attributes:
                return SpanType.TOOL
        return SpanType.UNKNOWN

    def inputs(self, span: Span) -> Any:
        if span.span_type == SpanType.TOOL:
            if (arguments := span.get("gen_ai.tool.call.arguments", "gen_ai.tool.args")) is not None:
                return tool_value(arguments)
        elif (query := span.get("gen_ai.retrieval.query.text", "gen_ai.retrieval.query")) is not None:
            return query
        if (messages := self.structured(span, INPUT)) is not None:
            return messages
        events = self.message_events(span)
        sent = [self.event_message(_EVENT_ROLES[name], body) for name, body in events if name in _EVENT_ROLES]
        return if_any_content(sent) or maybe_structure(loose_text(span, "gen_ai.prompt", "input.value"))

    def outputs(self, span: Span) -> Any:
        if (result := span.get("gen_ai.tool.call.result")) is not None:
            return tool_value(result)
        if (documents := span.get("gen_ai.retrieval.documents")) is not None:
            return from_json(documents)
        if (messages := self.structured(span, OUTPUT)) is not None:
            return messages
        choices = [body for name, body in self.message_events(span) if name == CHOICE and not body.get("index")]
        said = [self.event_message("assistant", choice) for choice in choices[-1:]]
        return if_any_content(said) or maybe_structure(loose_text(span, "gen_ai.completion", "output.value"))

    def structured(self, span: Span, key: str) -> Any:
        """The value of a span-mode key, from wherever it was sent. None if it has no content."""
        value = span.get(key)
        if value is None and (span.logs or span.view.events):
            carriers = [event.attributes for event in span.events] + [log.attributes for log in span.logs]
            value = next((attributes[key] for attributes in carriers if key in attributes), None)
        value = None if is_placeholder(value) else from_json(value)
        if isinstance(value, Cut) and value.text.startswith("[{'"):
            value = maybe_structure(value.text)
        return if_any_content(value) if key in (INPUT, OUTPUT) and isinstance(value, list) else value

    def message_events(self, span: Span) -> Iterator[tuple[str, dict[str, Any]]]:
        """The name and body of each per-message event. A library that sends them both ways is read once."""
        if span.view.events and (events := [e for e in span.events if e.name in _EVENT_ROLES or e.name == CHOICE]):
            for event in events:
                yield event.name, as_dict(from_json(event.attributes.get("gen_ai.event.content"))) or event.attributes
        else:
            for log in span.logs:
                yield log.name, as_dict(from_json(log.body))

    def event_message(self, role: str, body: dict[str, Any]) -> dict[str, Any]:
        """The message in the body of a per-message event."""
        message = as_dict(body.get("message")) or body
        content = message.get("content")
        if isinstance(content, dict) and "parts" in content:  # Gemini's whole message
            return {"role": role} | content
        fields: dict[str, Any] = {key: message[key] for key in ("tool_calls", "tool_call_id", "id") if key in message}
        return {"role": role, "content": content, **fields}

    def input_messages(self, span: Span) -> list[Message]:
        messages = parse_prompt(span.inputs) if span.is_model_call else parse_messages(span.inputs)
        if messages and messages[0].role != "system" and (system := whole(self.structured(span, SYSTEM))):
            return from_parts("system", system) + messages
        return messages

    def output_messages(self, span: Span) -> list[Message]:
        value = span.recorded_outputs
        if isinstance(value, list) and len(value) > 1 and span.get("gen_ai.request.choice.count") not in (None, 1):
            return parse_messages(value[:1])
        return super().output_messages(span)

    def question_hints(self, span: Span) -> Iterable[str | None]:
        yield template_question(span.under("gen_ai.prompt.variable."))
        yield from super().question_hints(span)

    def documents(self, span: Span) -> list[Document] | None:
        found = super().documents(span)
        return parse_documents(whole(self.structured(span, "gen_ai.retrieval.documents"))) if found is None else found

    def tools(self, span: Span) -> Any:
        described = self.structured(span, "gen_ai.tool.definitions") or unflatten(span.under("llm.request.functions."))
        return described or from_json(span.get(*self.tools_keys))

    def switch(self, span: Span) -> str:
        by_scope = _SWITCHES if self.capture_switch == GenAi.capture_switch else {}  # a library's own switch wins
        return next((how for scope, how in by_scope.items() if span.scope.startswith(scope)), self.capture_switch)


def loose_text(span: Span, key: str, *other_keys: str) -> Any:
    """The earliest conventions had one text for each direction, on the span or on an event."""
    value = span.get(key, *other_keys)
    if value is None and span.view.events:
        return next((event.attributes[key] for event in span.events if key in event.attributes), None)
    return value


def if_any_content(messages: list[Any]) -> Any:
    """With capture off, libraries still send the roles and the outline of the parts."""
    for message in reversed(messages):
        fields = as_dict(message)
        if isinstance(fields.get("content"), Cut):
            return fields["content"]
        parts = as_list(fields.get("parts"))
        text = as_dict(parts[-1]).get("content") if parts else None
        if isinstance(text, str) and len(text) > 30:  # the usual case, and too long for a placeholder
            return messages
        for parsed in parse_messages([message]) or from_parts("user", message):
            if parsed.content is not None or any(call.arguments is not None for call in parsed.tool_calls):
                return messages
    return None
