"""Finds the final text.

The app's own outputs win where their shape or names say which part it is. Otherwise the last model call decides:
the answer is its text if the outputs hold that or hold nothing readable, or else the whole value as JSON.
"""

from typing import Any

from tracegrade.traces.messages import Message, final_text, parse_messages
from tracegrade.traces.span_types import SpanType
from tracegrade.traces.text import has_data, is_conversation, is_prose, named_answer, texts_in
from tracegrade.traces.turn import Turn
from tracegrade.traces.values import Cut, as_dict, as_list, as_text, is_repr, maybe_json

_STATUS_KEYS = ("ok", "status", "success", "statusCode", "id", "output_type")
_RESPONSE_KEYS = ("role", "model", "usage", "choices", "content", "generations", "object")
_NEVER_ANSWER = (SpanType.RETRIEVER, SpanType.RERANKER, SpanType.EMBEDDING)


def find_answer(turn: Turn) -> str | None:
    span = turn.output_span
    if span is None or (value := span.recorded_outputs) is None:
        return None
    if span.is_model_call and span.output_messages:
        return final_text(span.output_messages)
    if span.span_type in _NEVER_ANSWER:
        return None
    answer = span.dialect.answer(span)
    if answer is not None and not answer.startswith("{"):
        return answer
    said = turn.last_call.text if turn.last_call and not span.failed else None
    if answer is not None:
        # Either the answer is JSON, or the library wrote a response or the app's state as text.
        inner = maybe_json(answer)
        if said is not None and isinstance(inner, dict) and _holds(inner, said.strip(), None):
            return said
        return final_text(parse_messages(inner, "assistant")) or answer
    if isinstance(value, Cut):
        return said if value.is_structure and not value.also_cut(said) else None
    if isinstance(value, str):
        return said if is_repr(value) else None
    if messages := span.output_messages or parse_messages(value, "assistant"):
        return final_text(messages) or _without_final_text(value, messages, said)
    if said is not None:
        structured = maybe_json(said.strip())
        if _holds(value, said.strip(), structured if isinstance(structured, dict | list) else None):
            return said
    if turn.last_call and isinstance(value, dict) and _is_receipt(value):
        return said
    if not (span.dialect.has_app_values and has_data(value)) or is_conversation(value):
        return said
    if span.is_model_call and not (isinstance(value, dict) and value.keys().isdisjoint(_RESPONSE_KEYS)):
        return said
    if _is_stream(chunks := as_dict(value).get("output", value)):
        return "".join(chunks)
    # LangSmith wraps whatever is not a dict, and a model's structured output too.
    return as_text(value["output"] if as_dict(value).keys() == {"output"} else value)


def _without_final_text(value: Any, messages: list[Message], said: str | None) -> str | None:
    """The answer of an agent whose messages end in a tool's result, or in something unreadable."""
    if (structured := as_dict(value).get("structured_response")) is not None:
        return named_answer(structured) or as_text(structured)
    return said if messages[-1].role == "unknown" else None


def _is_stream(value: Any) -> bool:
    """Whether a value is the pieces of one text, which break at spaces as the items of a list never do."""
    is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return is_texts and any(item != item.strip(" ") for item in value)


def _is_receipt(value: dict[str, Any]) -> bool:
    """Whether the app returned only a status or an id, having sent the text some other way."""
    is_status = all(key in _STATUS_KEYS or key.endswith(("_id", "Id")) for key in value)
    return is_status and not any(map(is_prose, texts_in(value)))


def _holds(value: Any, text: str, structured: Any, depth: int = 0) -> bool:
    """Whether the model's text is in a value: whole, parsed, or as the chunks of a stream."""
    if isinstance(value, str):
        return value.strip() == text
    if structured is not None and value == structured:
        return True
    items = list(value.values()) if isinstance(value, dict) else as_list(value)
    if depth > 8:
        return False
    if isinstance(value, list) and len(items) > 1 and "".join(map(_chunk_text, items)).strip() == text:
        return True
    return any(_holds(item, text, structured, depth + 1) for item in items)


def _chunk_text(chunk: Any) -> str:
    choice = as_dict(next(iter(as_list(as_dict(chunk).get("choices"))), None))
    text = as_dict(choice.get("delta")).get("content") or as_dict(chunk).get("delta") or named_answer(chunk)
    return text if isinstance(text, str) else ""
