"""The text in a value that an app took or returned."""

import re
from collections.abc import Iterator
from typing import Any

from tracegrade.text import as_text
from tracegrade.traces.messages import final_text, from_parts, parse_messages, user_text, without_reasoning
from tracegrade.traces.parsing.repr_signs import Repr, repr_degree
from tracegrade.traces.parsing.streams import stream_events
from tracegrade.traces.values import as_dict, as_list, is_placeholder, maybe_json, to_plain

# Names that say what a field is, the clearest first.
QUESTION_KEYS = (
    *("question", "user_question", "user_message", "user_msg", "user_input", "user_query", "user_prompt"),
    *("userMessage", "userInput", "query", "query_str", "message", "new_message", "input", "q", "prompt"),
)
_ANSWER_KEYS = (
    *("answer", "final_answer", "finalAnswer", "final_output", "final_response"),
    *("reply", "response", "generation", "generated_text"),
)
# These name the answer only where no other text stands beside them.
_VAGUE_ANSWER_KEYS = ("output", "outputs", "output_text", "result", "text", "content", "message", "completion")
# What HTTP handlers put around their payload, as an object or as JSON text.
_ENVELOPE_KEYS = ("body", "data")
_BACKGROUND = re.compile("context|doc|system|history|notes|template|config|self|model")
_MACHINERY = frozenset(("agent", "agents", "tools", "llm", "memory", "settings", "deps", "callbacks", "headers"))
_TWO_WORDS = re.compile(r"\w++,? \w")  # how nearly every sentence begins, and nothing that a library writes
_MAX_DEPTH = 4


def request_text(value: Any) -> str:
    """A string as it is, the content of a lone message, a longer history as JSON, or else the value as JSON."""
    if isinstance(value, str):
        return value
    value = to_plain(value)
    if messages := as_list(as_dict(value).get("messages")):
        parsed = parse_messages(messages) if len(messages) == 1 else []
        return parsed[0].content if len(parsed) == 1 and parsed[0].content is not None else as_text(messages)
    return as_text(value)


def response_text(value: Any) -> str:
    """A string as it is, the text of a model's response or of the last message, or else the value as JSON."""
    if isinstance(value, str):
        return value
    value = to_plain(value)
    if isinstance(value, dict):
        messages = parse_messages(value, "assistant")
        if "messages" not in value:
            messages = [message for message in messages if message.role == "assistant" and message.content is not None]
        if messages and messages[-1].content is not None:
            return messages[-1].content
    return as_text(value)


def is_words(text: str, reprs: Repr = Repr.LIKELY) -> bool:
    """Whether a text is none of what libraries write in place of words: a placeholder, a repr or a stream's frames."""
    if _TWO_WORDS.match(text):
        return True
    return not is_placeholder(text) and repr_degree(text) < reprs and stream_events(text) is None


def is_asking(text: str) -> bool:
    return text.rstrip().endswith(("?", "？"))


def is_prose(text: str) -> bool:
    """Whether this could be something a person said, as opposed to an id, a code or a setting."""
    return " " in text or not text.isascii()


def named_question(value: Any, depth: int = 0) -> str | None:
    """The question in an app's input, where its shape or its name leaves no doubt."""
    if isinstance(value, str):
        return value if is_words(value) else None
    if depth > _MAX_DEPTH:
        return None
    if not isinstance(value, dict):
        if messages := parse_messages(value):
            return user_text(messages)
        is_content = isinstance(value, list) and all("type" in as_dict(part) for part in value)
        return from_parts("user", value)[-1].content if is_content else None
    # Beside a field that names the question, `messages` holds the earlier turns.
    for key in QUESTION_KEYS:
        is_named = key in value and not (key == "prompt" and "messages" in value)
        if is_named and (found := named_question(value[key], depth + 1)):
            return found
    if messages := parse_messages(value):
        return user_text(messages)
    for key, item in value.items():
        inner = maybe_json(item) if key in _ENVELOPE_KEYS else item
        if isinstance(inner, dict) and not _is_background(key) and (found := named_question(inner, depth + 1)):
            return found
    return None


def named_answer(value: Any, depth: int = 0) -> str | None:
    """The answer in an app's output, where its shape or its name leaves no doubt."""
    if isinstance(value, str):
        return without_reasoning(value) if is_words(value) else None
    if depth > _MAX_DEPTH or (isinstance(value, list) and stream_events(value) is not None):
        return None
    if isinstance(value, dict):
        for key in _ANSWER_KEYS:
            # In a graph's state, an empty field is one that no step has filled.
            found = named_answer(value[key], depth + 1) if key in value else None
            if found or (found is not None and "messages" not in value):
                return found
    if messages := parse_messages(value, "assistant"):
        return final_text(messages)
    if isinstance(value, dict):
        others = [key for key, item in value.items() if isinstance(item, str) and is_prose(item)]
        for key in _VAGUE_ANSWER_KEYS:
            alone = all(other == key or other in QUESTION_KEYS for other in others)
            if key in value and alone and (found := named_answer(value[key], depth + 1)) is not None:
                return found
        if len(value) == 1 and "messages" in (state := as_dict(next(iter(value.values())))):
            return named_answer(state, depth + 1)
        for key in _ENVELOPE_KEYS:
            if isinstance(inner := maybe_json(value.get(key)), dict) and set(others) <= {key}:
                return named_answer(inner, depth + 1)
    return None


def texts_in(value: Any, depth: int = 0) -> Iterator[str]:
    """The strings in a value that could be a question or an answer. Of a conversation, only the user's last."""
    if isinstance(value, str):
        if value and is_words(value, Repr.POSSIBLE):
            yield value
    elif depth > _MAX_DEPTH:
        return
    elif messages := parse_messages(value):
        if text := user_text(messages):
            yield text
    elif isinstance(value, dict):
        for key, item in value.items():
            if not _is_background(key):
                yield from texts_in(item, depth + 1)
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item, depth + 1)


def is_conversation(value: Any) -> bool:
    """Whether a value is laid out as messages, even if they cannot be read."""
    if isinstance(value, dict):
        return "messages" in value or "generations" in value or ("choices" in value and "model" in value)
    return any("role" in as_dict(item) or "parts" in as_dict(item) for item in as_list(value))


def has_data(value: Any, depth: int = 0) -> bool:
    """Whether a value holds anything but empty containers, empty strings, placeholders and reprs."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth > _MAX_DEPTH or any(has_data(item, depth + 1) for item in items)
    return bool(named_question(value)) if isinstance(value, str) else value is not None


def _is_background(key: Any) -> bool:
    return isinstance(key, str) and (key in _MACHINERY or _BACKGROUND.search(key) is not None)
