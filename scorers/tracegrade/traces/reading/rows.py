"""The question and the earlier turns in inputs that were given and not traced, such as those of a data set's row."""

from typing import Any

from tracegrade.traces.messages import Message, parse_messages
from tracegrade.traces.reading.question import earlier_turns
from tracegrade.traces.reading.state import HISTORY_KEYS, this_turn
from tracegrade.traces.text import QUESTION_KEYS, named_question, request_text
from tracegrade.traces.values import as_dict, maybe_structure, to_plain

_CONVERSATION_KEYS = (*QUESTION_KEYS, *sorted(HISTORY_KEYS))


def row_question(inputs: Any) -> str:
    """Of a conversation, the last user turn, as in a trace. Otherwise the lone field, or else all of the inputs."""
    lone = _lone(inputs)
    if isinstance(lone, str) and not lone.startswith(("[", "{")):
        return lone
    value = _plain(inputs)
    if not _conversation(value):
        return _instructions(_lone(value)) or (lone if isinstance(lone, str) else request_text(inputs))
    latest = this_turn(value) or value
    asked = [message.content for message in _conversation(latest) if message.role == "user"]
    if not asked:  # the conversation was all history, and another field is this turn
        return row_question(latest)
    return named_question(latest) or asked[-1] or request_text(latest)


def row_history(inputs: Any, question: str | None) -> list[Message]:
    """The system message and the turns before this one."""
    messages = _conversation(_plain(inputs))
    system = [message for message in messages if message.role == "system" and message.content]
    if all(question != message.content for message in messages) and messages and messages[-1].role == "assistant":
        messages = [*messages, Message("user", question)]  # another field held it
    return system + earlier_turns(question, messages)


def _instructions(value: Any) -> str | None:
    """A prompt may put its whole task in system messages, as many of OpenAI Evals do."""
    messages = parse_messages(value) if isinstance(value, list) else []
    if any(message.role != "system" for message in messages):
        return None
    return "\n\n".join(message.content for message in messages if message.content)


def _lone(inputs: Any) -> Any:
    return next(iter(inputs.values())) if isinstance(inputs, dict) and len(inputs) == 1 else inputs


def _plain(inputs: Any) -> Any:
    lone = _lone(inputs)
    return maybe_structure(lone) if isinstance(lone, str) else to_plain(inputs)


def _conversation(value: Any) -> list[Message]:
    """Messages under another name, beside other fields, are material to work on, such as a transcript to sum up."""
    for candidate in (value, _lone(value), *map(as_dict(value).get, _CONVERSATION_KEYS)):
        messages = parse_messages(candidate) if isinstance(candidate, dict | list) else []
        if any(message.role == "user" for message in messages):
            return messages
    return []
