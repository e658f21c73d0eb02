"""A framework's state: what a graph or an agent carries from step to step, and often takes and returns whole."""

import re
from typing import Any

from tracegrade.traces.messages import Message, last_user_index, parse_messages
from tracegrade.traces.parsing.repr_signs import Repr, repr_degree
from tracegrade.traces.parsing.streams import stream_events
from tracegrade.traces.text import QUESTION_KEYS
from tracegrade.traces.values import as_dict, to_plain

# Where an agent's state has its structured answer.
STRUCTURED_KEY = "structured_response"
HISTORY_KEYS = frozenset(("history", "chat_history", "message_history", "conversation_history", "past_messages"))
_BOOKKEEPING_KEYS = (HISTORY_KEYS - {"history"}) | {
    *("intermediate_steps", "agent_scratchpad", "agent_outcome", "remaining_steps", "is_last_step", "past_steps"),
    *("__interrupt__", "goto", "checkpoint", "checkpoint_id", "channel_values", "configurable", "lc"),
    *("tasks_output", "raw_responses", "new_items", "last_agent", "session_state", "tool_calls"),
    *("scratchpad", "json_dict", "body_iterator", "raw_headers"),
}
# An answer may have fields of these names too, but not beside the question.
_WORKING_KEY = re.compile(r"(\w+_)?(documents|docs|context|results|route|next|plan|steps?|retries|attempts|iterations)")
_MAX_DEPTH = 4
_MAX_ITEMS = 32


def is_state(value: Any, reprs: Repr = Repr.LIKELY, depth: int = 0) -> bool:
    """Whether a value holds a framework's working parts: bookkeeping, messages, a stream, or objects' reprs."""
    if isinstance(value, str):
        return repr_degree(value) >= reprs or stream_events(value) is not None
    if depth > _MAX_DEPTH or not isinstance(value, dict | list):
        return False
    if isinstance(value, list):
        is_conversation = any(message.role != "unknown" for message in parse_messages(value[:_MAX_ITEMS]))
        if is_conversation or stream_events(value) is not None:
            return True
        return any(is_state(item, reprs, depth + 1) for item in value[:_MAX_ITEMS])
    if not _BOOKKEEPING_KEYS.isdisjoint(value):
        return True
    if repeats_question(value) and any(map(_WORKING_KEY.fullmatch, value)):
        return True
    return any(is_state(item, reprs, depth + 1) for item in value.values())


def repeats_question(value: Any) -> bool:
    """A "query" or a "prompt" may also be what the app was asked to write."""
    named = ((key, text) for key in QUESTION_KEYS if isinstance(text := as_dict(value).get(key), str))
    return any(key.startswith(("question", "user", "input")) or text.endswith(("?", "？")) for key, text in named)


def this_turn(value: Any, *, replies_only: bool = False) -> Any:
    """A conversation or a graph's state without its earlier turns. Any other value comes back as it is.

    A list of messages keeps its system message, and all from the last user message on. With `replies_only`, which is
    for outputs, it keeps only what follows that message.
    """
    return value if isinstance(value, str) else _trimmed(to_plain(value), replies_only, 0)


def _trimmed(value: Any, replies_only: bool, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        return value
    if isinstance(value, dict):
        # Beside a field that names the question, the messages are all earlier turns, unless they hold it too.
        question = next((value[key] for key in QUESTION_KEYS if isinstance(value.get(key), str)), None)
        kept = {key: item for key, item in value.items() if not _is_history(key, item, question)}
        return {key: _trimmed(item, replies_only, depth + 1) for key, item in kept.items()}
    if not isinstance(value, list):
        return value
    messages = parse_messages(value)
    start = _last_question(messages)
    if start is None:
        return [_trimmed(item, replies_only, depth + 1) for item in value]
    if replies_only:
        return [message.to_dict() for message in messages[start + 1 :] or messages[start:]]
    system = [message for message in messages[:start] if message.role == "system"]
    return value if len(system) == start else [message.to_dict() for message in system + messages[start:]]


def _last_question(messages: list[Message]) -> int | None:
    """Where this turn begins. A person may send several messages in a row."""
    start = next((index for index in reversed(range(len(messages))) if messages[index].role == "user"), None)
    while start and messages[start - 1].role == "user" and last_user_index(messages) is not None:
        start -= 1
    return start


def _is_history(key: str, item: Any, question: str | None) -> bool:
    if question is None or not (key in HISTORY_KEYS or key == "messages"):
        return key in HISTORY_KEYS and isinstance(item, list) and bool(parse_messages(item))
    asked = [message.content or "" for message in parse_messages(as_dict(item) or item) if message.role == "user"]
    return key in HISTORY_KEYS or (bool(asked) and question not in asked[-1] and question != "")
