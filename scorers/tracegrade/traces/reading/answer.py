"""Finds the final text.

The app's own outputs win where their shape or names say which part it is. Otherwise the last model call decides:
the answer is its text if the outputs hold that or hold nothing readable, or else the whole value as JSON. A repr, a
stream's events and a framework's state are not readable.
"""

import re
from typing import Any

from tracegrade.text import as_text
from tracegrade.traces.messages import Message, final_text, parse_messages
from tracegrade.traces.parsing.repr_signs import Repr, is_dump, repr_degree
from tracegrade.traces.parsing.streams import stream_events, streamed_text
from tracegrade.traces.reading.calls import TWIN_WINDOW
from tracegrade.traces.reading.main_path import MainPath
from tracegrade.traces.reading.state import STRUCTURED_KEY, is_state, repeats_question
from tracegrade.traces.span_types import SpanType
from tracegrade.traces.text import has_data, is_asking, is_conversation, is_prose, is_words, named_answer, texts_in
from tracegrade.traces.values import Cut, as_dict, as_list, is_placeholder, maybe_structure, to_plain, unwrapped

_STRUCTURE = re.compile(r"\{|\[[\[{\"']")
_CONVERSATION = re.compile(r"""\[?\{\s*["'](messages|role)["']:""")
_STATUS_KEYS = ("ok", "status", "success", "statusCode", "id", "output_type")
_RESPONSE_KEYS = ("role", "model", "usage", "choices", "content", "generations", "object")
# The keys of a response that holds generated images or videos: OpenAI's, then Google's.
_MEDIA_RESPONSES = ({"created", "data"}, {"generated_images"}, {"generatedImages"}, {"generated_videos"})
_REVIEW_KEY = re.compile(r"(\w+_)?(critique|review|feedback|reflection|evaluation|assessment)(_notes|_comments)?")
_DRAFT_KEY = re.compile(r"(\w+_)?(draft|essay|report|post|article|story|code|solution|content|text|result|output)")
_NEVER_ANSWER = (SpanType.RETRIEVER, SpanType.RERANKER, SpanType.EMBEDDING)


def find_answer(main: MainPath) -> str | None:
    span = main.output_span
    if span is None or (value := span.recorded_outputs) is None or main.is_evaluation:
        return None
    if span.is_model_call and span.output_messages:
        return final_text(span.output_messages)
    if span.span_type in _NEVER_ANSWER:
        return None
    answer = span.dialect.answer(span)
    if answer is not None and _is_plain(answer):
        return answer
    call = None if span.failed else main.last_call
    said = call.text if call else None
    if answer is not None:
        return _from_text(answer, said)
    if isinstance(value, Cut):
        return said if value.is_structure and not value.also_cut(said) else None
    if main.last_call and isinstance(value, dict) and _is_receipt(value) and not span.output_messages:
        return said
    if said is not None and isinstance(value, dict) and (draft := _reviewed_draft(main, value, said)):
        return draft
    is_apps = span.dialect.has_app_values and not (span.is_model_call and _is_response(value))
    answer = _from_value(value, span.output_messages, said, is_apps=is_apps)
    return _handed_back(main, span.output_messages) if answer is None and call else answer


def _reviewed_draft(main: MainPath, state: dict[str, Any], said: str) -> str | None:
    """The text that a model wrote, where the state's names show that the last call only commented on it."""
    texts = {key: text.strip() for key, text in state.items() if isinstance(text, str)}
    if not any(text == said.strip() and _REVIEW_KEY.fullmatch(key) for key, text in texts.items()):
        return None
    written = {(call.text or "").strip() for call in main.calls[-TWIN_WINDOW:]}
    drafts = {text for key, text in texts.items() if text in written and _DRAFT_KEY.fullmatch(key)}
    return drafts.pop() if len(drafts) == 1 else None


def _is_response(value: Any) -> bool:
    """Whether a model's output is its provider's response, as opposed to a structured answer."""
    if not isinstance(value, dict) or not value.keys().isdisjoint(_RESPONSE_KEYS):
        return True
    return any(value.keys() >= keys for keys in _MEDIA_RESPONSES)


def _handed_back(main: MainPath, messages: list[Message]) -> str | None:
    """A worker often gives its reply to a supervisor as a user's message, and the supervisor then only ends the run."""
    text = messages[-1].content if len(messages) > 1 and messages[-1].role == "user" else None
    if not text or is_asking(text):  # a rewritten question
        return None
    return text if any((call.text or "").strip() == text.strip() for call in main.calls[-TWIN_WINDOW:]) else None


def row_answer(outputs: Any) -> str | None:
    """The answer in outputs that were given and not traced, by the rules for a trace that has no model call."""
    value = outputs if isinstance(outputs, str) else to_plain(outputs)
    if (answer := named_answer(value)) is None:
        return _from_value(value, [], None, is_apps=True)
    return answer if _is_plain(answer) else _from_text(answer, None)


def _is_plain(text: str) -> bool:
    return not _STRUCTURE.match(text) and is_words(text, Repr.POSSIBLE)


def _from_text(text: str, said: str | None) -> str | None:
    """Either the answer looks like code or JSON, or a library wrote an object, a stream or the app's state as text."""
    if said is not None and (text.strip() == said.strip() or (not text.isalpha() and text.strip() in said)):
        return text
    if (events := stream_events(text)) is not None:
        return _from_stream(events, said)
    if degree := repr_degree(text):
        return text if said is None and degree is Repr.POSSIBLE else said
    inner = maybe_structure(text)
    if isinstance(inner, Cut) and _CONVERSATION.match(text):
        return None if inner.also_cut(said) else said
    if not isinstance(inner, dict | list):
        return text
    if said is not None and _holds(inner, said.strip(), None):
        return said
    if is_state(inner):
        return named_answer(inner) or _from_value(inner, [], said, is_apps=False)
    # The app's own JSON is its answer as a whole. Of a response or of a dict's repr, the answer is a part.
    is_wrapper = parse_messages(inner) or text.lstrip("[{").startswith("'")
    return (is_wrapper and named_answer(inner)) or text


def _from_value(value: Any, messages: list[Message], said: str | None, *, is_apps: bool) -> str | None:
    """The answer in a value in which no name or shape points to it."""
    if isinstance(value, str):
        return None if is_words(value) or is_placeholder(value) else _from_text(value, said)
    structured = None if said is None else maybe_structure(said.strip())
    if value == structured and not messages:
        return said
    inner = unwrapped(value, "output")  # some libraries wrap all but a dict
    if (events := stream_events(inner)) is not None:
        return _from_stream(events, said)
    if messages := messages or parse_messages(value, "assistant"):
        return final_text(messages) or _without_final_text(value, messages, said)
    if said is not None and _holds(value, said.strip(), structured if isinstance(structured, dict | list) else None):
        return said
    if not (is_apps and has_data(value)) or is_conversation(value):
        return said
    if said is not None and (repeats_question(value) or is_state(value, Repr.POSSIBLE)):
        return _made_from(said, value) or said
    if is_state(value) or as_dict(value).get("answer", "") is None:
        return said
    return "".join(inner) if _is_pieces(inner) else as_text(inner)


def _made_from(said: str, state: Any) -> str | None:
    """The one field of a state in which the app has added a little to the model's text, or cut a little from it."""
    said = said.strip()
    texts = [text for text in as_dict(state).values() if isinstance(text, str) and is_words(text, Repr.POSSIBLE)]
    close = [text for text in texts if _is_most_of(said, text) or _is_most_of(text.strip(), said)]
    return close[0] if len(close) == 1 and not _STRUCTURE.match(said) else None


def _is_most_of(part: str, text: str) -> bool:
    return 2 * len(part) > len(text) and part in text


def _from_stream(events: list[Any], said: str | None) -> str | None:
    """What the app sent wins, but a stream also carries the text of earlier model calls, or only a part."""
    sent = streamed_text(events)
    if not sent or not said:
        return sent or said
    is_same = sent.strip().endswith(said.strip()) or _is_most_of(said.strip(), sent) or sent.strip() in said
    return said if is_same else sent


def _without_final_text(value: Any, messages: list[Message], said: str | None) -> str | None:
    """The answer of an agent whose messages end in a tool's result, or in something unreadable."""
    if (structured := as_dict(value).get(STRUCTURED_KEY)) is not None:
        return named_answer(structured) or as_text(structured)
    last = messages[-1]
    return said if last.role == "unknown" or is_dump(last.content or "") else None


def _is_pieces(value: Any) -> bool:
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
    if isinstance(value, list) and len(items) > 1 and _joined(items).strip() == text:
        return True
    return depth <= 8 and any(_holds(item, text, structured, depth + 1) for item in items)


def _joined(chunks: list[Any]) -> str:
    return "".join(chunks) if all(isinstance(chunk, str) for chunk in chunks) else streamed_text(chunks) or ""
