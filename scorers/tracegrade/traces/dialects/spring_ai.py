"""Spring AI. A model's span has content only if the app adds it, as a list of texts without their roles."""

import re
from collections.abc import Iterable
from typing import Any

from tracegrade.traces import Dialect, Message, Span, SpanType
from tracegrade.traces.dialects.base import token_usage
from tracegrade.traces.dialects.genai import GenAi, loose_text
from tracegrade.traces.messages import parse_messages
from tracegrade.traces.values import Cut, as_str, tool_value

_DOCUMENTS = "db.vector.query.response.documents"
# What the converter for structured output and the question-answer advisor append to the user's text.
_APPENDED = r"\s*\n\s*(Your response should be (in JSON format|a list of)|Context information is below, surrounded by)"
# The prompts of the retrieval advisor, which answer a query or rewrite, translate or expand it.
_RETRIEVAL_PROMPTS = (
    r"Context information is below\.\n(?>.*\nQuery: )(.*?)\n{1,2}Answer:\s*\Z",
    r"(?:Given a user query, |You are an expert at information retrieval)(?>.*?\nOriginal query:\s)(.*)"
    r"\n\n(?:Rewritten query|Translated query|Query variants):\s*\Z",
    r"Given the following conversation history (?>.*\nFollow-up query:\n)(.*)\n\nStandalone query:\s*\Z",
)
# What that advisor sends in place of the user's text when it has found no documents.
_NO_CONTEXT = "The user query is outside your knowledge base."


class SpringAi(Dialect):
    """The chat client, its advisors, tools and vector stores."""

    name = "Spring AI"
    markers = ("spring.ai.kind",)
    type_key = "spring.ai.kind"
    types = {"chat_client": SpanType.AGENT, "advisor": SpanType.CHAIN, "tool_call": SpanType.TOOL}
    input_keys = ("spring.ai.tool.call.arguments", "db.vector.query.content")
    output_keys = ("spring.ai.tool.call.result", _DOCUMENTS)
    tool_name_keys = ("spring.ai.tool.definition.name",)
    tool_id_keys = ("spring.ai.tool.call.id",)
    session_keys = ("spring.ai.chat.client.conversation.id",)
    has_app_values = False
    prompt_frames = _RETRIEVAL_PROMPTS
    namespaces = ("spring.ai.",)
    harmless_keys = (*tool_name_keys, "spring.ai.advisor.name", "spring.ai.*.tool.names")
    capture_switch = "add an ObservationFilter that sets gen_ai.prompt and gen_ai.completion on the model's span"

    def span_type(self, span: Span) -> str:
        if span.get(self.type_key) == "vector_store":
            return SpanType.RETRIEVER if span.get("db.operation.name") == "query" else SpanType.MEMORY
        return super().span_type(span)

    def outputs(self, span: Span) -> Any:
        if span.span_type == SpanType.TOOL:
            return tool_value(span.get(*self.output_keys))
        return _texts(loose_text(span, _DOCUMENTS))

    # In a stream a tool's span may lose its parent, and is then a trace that answers no request.
    def question(self, span: Span) -> str | None:
        return None if span.span_type == SpanType.TOOL else super().question(span)

    def answer(self, span: Span) -> None:
        return None

    def question_hints(self, span: Span) -> Iterable[str | None]:
        yield as_str(span.get("spring.ai.chat.client.user.text"))

    def switch(self, span: Span) -> str:
        if span.span_type == SpanType.RETRIEVER:
            return f"add an ObservationFilter that sets {_DOCUMENTS} on the vector store's span"
        return self.capture_switch


class SpringAiModel(GenAi):
    """A model call, whose content is what the app's ObservationFilter added."""

    name = "Spring AI model"
    scopes = ("org.springframework", "io.micrometer")
    tools_keys = ("spring.ai.model.request.tool.names",)
    capture_switch = SpringAi.capture_switch

    def inputs(self, span: Span) -> Any:
        texts = _texts(loose_text(span, "gen_ai.prompt"))
        return super().inputs(span) if texts is None else texts

    def outputs(self, span: Span) -> Any:
        # In a stream, the call that follows the tools is a child, and the parent has the text of both.
        if any(child.is_model_call for child in span.children):
            return None
        completion = loose_text(span, "gen_ai.completion")
        if isinstance(completion, str) and completion.startswith('["') and completion.endswith('"]'):
            return completion[2:-2]
        if isinstance(completion, list):
            return next(iter(completion), None)
        return "" if completion == "[]" else super().outputs(span)

    def input_messages(self, span: Span) -> list[Message]:
        texts = [span.inputs] if isinstance(span.inputs, str) else span.inputs
        if not isinstance(texts, list) or not texts or not isinstance(texts[-1], str) or parse_messages(texts):
            return super().input_messages(span)
        # Only the last text's role is sure: it is the user's, or it is empty and stands for a tool's result.
        asked = re.split(_APPENDED, texts[-1], maxsplit=1)[0]
        return [Message("user", asked) if asked and not asked.startswith(_NO_CONTEXT) else Message("unknown")]

    def output_messages(self, span: Span) -> list[Message]:
        if not isinstance(span.outputs, str):
            return super().output_messages(span)
        return [Message("assistant", None if _asks_for_tools(span) else span.outputs or None)]

    def usage(self, span: Span) -> dict[str, int] | None:
        """Version 1 adds the counts of the calls before it in a tool loop to each call's own."""
        counts = super().usage(span)
        previous = _previous_in_loop(span)
        before = previous and super().usage(previous)
        if not counts or not before or previous is None:
            return counts
        read, written = (counts[key] - before[key] for key in ("input_tokens", "output_tokens"))
        # The second prompt holds the first, so a sum of the two is at least twice the first call's input.
        least = 1 if _previous_in_loop(previous) else before["input_tokens"]
        return token_usage({"input": read, "output": written}) if read >= least and written > 0 else counts


def _previous_in_loop(span: Span) -> Span | None:
    previous = next((sibling for sibling in span.preceding if sibling.is_model_call), None)
    return previous if previous and _asks_for_tools(previous) else None


def _asks_for_tools(span: Span) -> bool:
    reasons = str(span.get("gen_ai.response.finish_reasons")).lower()
    return "tool" in reasons and "stop" not in reasons and "end_turn" not in reasons


def _texts(value: Any) -> list[Any] | Cut | None:
    """The texts in `["a", "b"]`, which looks like JSON but has nothing escaped. None for anything else."""
    if not isinstance(value, str) or not value.startswith('["'):
        return value if isinstance(value, list) else [] if value == "[]" else None
    if not value.endswith('"]'):
        return Cut(value)
    texts: list[str] = []
    pieces: list[str] = []
    quotes = 0
    # A text may hold the separator itself, and then has unpaired quotes on both sides of it.
    for piece in reversed(value[2:-2].split('", "')):
        pieces.append(piece)
        quotes += piece.count('"')
        if quotes % 2 == 0:
            texts.append('", "'.join(reversed(pieces)))
            pieces.clear()
    return (texts + pieces)[::-1]
