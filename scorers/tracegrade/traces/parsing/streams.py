"""Streams that were recorded as they were sent: server-sent events, JSON lines, or a list of events.

A stream is never itself the answer. Where its events are of a known kind, the text is put together from them.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgspec

from tracegrade.traces.messages import Message, final_text, parse_messages
from tracegrade.traces.values import as_dict, as_list, as_str, first_of, from_json, whole

_START = re.compile(r'\s*+(?:(?:data|event|id|retry):|: )|[0-9a-f]:["{\[]|\{"')
_FIELD = re.compile(r"(data|event|id|retry|): ?(.*)")
_NUMBERED_LINE = re.compile(r'([0-9a-k]):(["{\[].*)')  # the data stream of the Vercel AI SDK
_NEXT_OBJECT = re.compile(r'\}\s*+\{"')
_LOST_BREAK = re.compile(r"(?:\\n){2}(?=data:|event:|\Z)|(?<=\})(?=data: )")

_KIND_KEYS = ("type", "event", "object", "kind", "event_type")
_EVENT_KIND = re.compile(
    r"\w[._-]?(delta|chunk)$|^response\.|^on_\w+_(start|stream|end)$|_(stream|response)_event$"
    r"|^(message|run|text|text_message|step|stream|content_block|workflow|node)[._-]?(start|stop|end|finish|content)"
)
_TEXT_KIND = re.compile("text|token|delta|chunk|content|message|answer|stream|response|^(ai|assistant|data)$")
_OTHER_KIND = re.compile("reason|think|thought|argument|json|status|source|citation|progress|human|user|system|audio")
_TOOL_KIND = re.compile("tool|function_call")
_FINAL_KIND = re.compile("final|done|complete|finish|result|(^|[._-])end$")
_SURE_KEYS = ("delta", "textDelta", "token", "chunk", "contentBlockDelta")
_PIECE_KEYS = (*_SURE_KEYS, "content", "text", "answer", "response", "parts", "message", "data", "event", "kwargs")
_PLAIN_EVENT_KEYS = frozenset((*_PIECE_KEYS, *_KIND_KEYS, "id", "index", "done", "finish_reason"))
_NAMED_ANSWER_KEYS = ("answer", "final_answer", "final_output", "response", "reply")
_FINAL_KEYS = (*_NAMED_ANSWER_KEYS, "output", "result", "content", "text")
_STAGES = frozenset(("start", "end", "done", "final", "status"))
_STATE_KEYS = frozenset(("documents", "context", "generation"))
_NOTICE_KEYS = frozenset(("status", "step", "stage"))
_SAMPLE = 16
_MAX_DEPTH = 6
_decode_all = msgspec.json.Decoder().decode_lines  # with or without line breaks between the values


def stream_events(value: Any) -> list[Any] | None:
    """The events of a value that is a stream, or else None."""
    if isinstance(value, str):
        return _from_text(value) if _START.match(value) else None
    if not isinstance(value, list) or not value:
        return None
    if isinstance(first := value[0], str):
        if not _START.match(first) or not all(isinstance(item, str) for item in value):
            return None
        return _from_text("".join(value)) or _from_text("\n\n".join(value) + "\n\n")
    if isinstance(first, dict) and "role" in first and "type" not in first:
        return None  # the usual list is one of messages
    return value if _are_events(value) else None


def _from_text(text: str) -> list[Any] | None:
    if text.startswith("{"):
        try:
            objects = _decode_all(text) if _NEXT_OBJECT.search(text) else []
        except (ValueError, RecursionError):
            return None
        return objects if len(objects) > 1 and _are_events(objects) else None
    if "\n" not in text:  # frames that have lost their line breaks, or had them escaped
        text = _LOST_BREAK.sub("\n\n", text)
    lines = re.split(r"\r?\n", text.lstrip())
    if (frames := _frames(lines)) is not None:
        return frames
    numbered = [_NUMBERED_LINE.fullmatch(line) for line in lines if line]
    if len(numbered) < 2 or not all(numbered):
        return None
    kinds = {"0": "token", "9": "tool_call", "3": "error"}
    return [{"type": kinds.get(line[1], "status"), "token": from_json(line[2])} for line in numbered if line]


def _frames(lines: list[str]) -> list[Any] | None:
    """Server-sent events, each as an object. Data that is not a JSON object is left as text."""
    events: list[Any] = []
    name, is_framed, after_data = None, False, False
    for number, line in enumerate(lines, 1):
        if not line:
            is_framed = is_framed or (after_data and number < len(lines))
            name = None
        elif (field := _FIELD.fullmatch(line)) is None:
            if not is_framed or not lines[-1] == lines[-2] == "":  # a token with a line break breaks its frame
                return None
            events.append(line)
        elif field[1] == "event":
            name = field[2]
        elif field[1] == "data":
            after_data = True
            data = from_json(field[2]) if field[2].startswith("{") else field[2]
            if field[2] != "[DONE]":
                events.append({"event": name} | data if name and isinstance(data, dict) else data)
    is_data = after_data and (not events or any(isinstance(event, dict) for event in events))
    return events if is_framed or is_data else None


def _are_events(items: list[Any]) -> bool:
    sample = [_unwrapped(item) for item in items[:_SAMPLE] + items[_SAMPLE:][-_SAMPLE:]]
    if any(_is_event(item, alone=len(items) == 1) for item in sample):
        return True
    plain = [item for item in sample if item.keys() <= _PLAIN_EVENT_KEYS]
    if len(sample) > 1 and all(map(_kind, sample)) and any(_kind(item) in _STAGES for item in plain):
        return not any("role" in item or _kind(item) in ("ai", "human") for item in sample)
    # Pieces of one text break at spaces, as the items of a list never do.
    pieces = [piece for item in plain if (piece := _piece(item))]
    if len(pieces) < 2 or parse_messages(sample) or any(len(item) > 1 and item not in plain for item in sample):
        return False
    return any(piece != piece.strip(" ") for piece in pieces)


def _is_event(item: dict[str, Any], alone: bool) -> bool:
    if _EVENT_KIND.search(_kind(item)) or "delta" in _first(item.get("choices")) or "contentBlockDelta" in item:
        return not alone or not parse_messages(item)  # a graph's last message may have been made of chunks
    if item.keys() <= _PLAIN_EVENT_KEYS and (_kind(item) == "token" or as_str(first_of(item, *_SURE_KEYS))):
        return True
    is_agents_event = "author" in item and ("invocation_id" in item or "invocationId" in item)
    if is_agents_event or "text" in as_dict(item.get("delta")):
        return True
    is_partial = "candidates" in item or (item.get("done") is False and "model" in item)
    return not alone and (is_partial or _state_messages(item) is not None or not _STATE_KEYS.isdisjoint(_update(item)))


def _unwrapped(item: Any) -> dict[str, Any]:
    """A graph streams pairs: the mode and the event, or a chunk and its metadata."""
    for _ in range(2):
        if isinstance(item, list) and len(item) == 2:
            item = item[1] if item[0] in ("messages", "updates", "values", "custom") else item[0]
    return as_dict(item)


def _first(items: Any) -> dict[str, Any]:
    return as_dict(items[0]) if isinstance(items, list) and items else {}


def _kind(event: dict[str, Any]) -> str:
    if event.get("type") == "constructor":
        path = as_list(event.get("id"))  # LangChain's serialised form names the class
        return str(path[-1]).lower() if path else ""
    return next((kind.lower() for key in _KIND_KEYS if isinstance(kind := event.get(key), str)), "")[:80]


def _update(event: dict[str, Any]) -> dict[str, Any]:
    """What a node of a graph changed, which is streamed under the node's name."""
    return as_dict(next(iter(event.values()))) if len(event) == 1 and _PLAIN_EVENT_KEYS.isdisjoint(event) else {}


def _state_messages(event: dict[str, Any]) -> list[Message] | None:
    """What a graph's state says, or one node's update of it."""
    if answer := as_str(first_of(_update(event), "answer", "final_answer", "generation", "response")):
        return [Message("assistant", answer)]
    state = event if "messages" in event else _update(event)
    return (parse_messages(state, "assistant") or None) if "messages" in state else None


def streamed_text(events: list[Any]) -> str | None:
    """The text that a stream ends with. None if it ends in a tool call or an error, or cannot be understood."""
    pieces: list[str] = []
    finished: str | None = None
    previous: dict[str, Any] = {}
    for item in events:
        event = _unwrapped(item)
        kind = _kind(event)
        if not event and whole(item) != {}:
            return None  # bare data may be a token or a notice, and has lost its spaces
        if "error" in kind or "failed" in kind or event.get("error"):
            return None
        if (messages := _whole_messages(event, kind, pieces)) is not None:
            pieces, finished = [], final_text(messages)
        elif _is_tool_use(event):
            pieces, finished = [], None  # the text so far only announced the call
        elif piece := _piece(event):
            # Some frameworks send each piece twice: as the provider gave it, and in an event of their own.
            is_repeat = pieces[-1:] == [piece] and previous.keys().isdisjoint(event)
            if not is_repeat:
                pieces.append(piece)
                previous = event
    if len(pieces) > 2 and pieces[0] != pieces[-1] and all(new.startswith(old) for old, new in pairwise(pieces)):
        pieces = pieces[-1:]  # each event repeats all the text so far
    return final_text([Message("assistant", "".join(pieces))]) if pieces else finished


def _whole_messages(event: dict[str, Any], kind: str, pieces: list[str]) -> list[Message] | None:
    """What an event holds that is not a piece, but all of a message."""
    if "author" in event:
        return None if event.get("partial") else parse_messages(event.get("content"), "assistant") or None
    if kind in ("ai", "aimessage"):
        return parse_messages(event) or None
    if not _FINAL_KIND.search(kind) or _OTHER_KIND.search(kind) or _TOOL_KIND.search(kind):
        return _state_messages(event)
    fields = as_dict(event.get("data")) or event
    if messages := parse_messages(first_of(fields, "item", "response", "message", "output"), "assistant"):
        return messages
    text = as_str(first_of(fields, *_FINAL_KEYS))
    if not text or any(word in kind for word in ("step", "node", "chain", "task", "retriev")):
        return None
    # A last event may only say that the stream is over.
    repeats_pieces = pieces and "".join(pieces[-8:]).strip() in text
    is_answer = "final" in kind or text == first_of(fields, *_NAMED_ANSWER_KEYS) or repeats_pieces
    return [Message("assistant", text)] if is_answer or (not pieces and kind not in _STAGES) else None


def _is_tool_use(event: dict[str, Any]) -> bool:
    return any(_TOOL_KIND.search(_kind(part)) or part.get("tool_calls") for part in _levels(event))


def _levels(event: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """An event, and the objects on the way down to its text."""
    for _ in range(_MAX_DEPTH):
        yield event
        inner = _first(first_of(event, "choices", "candidates")) or first_of(event, *_PIECE_KEYS, "content_block")
        if not isinstance(inner, dict):
            return
        event = inner


def _piece(event: dict[str, Any], depth: int = 0) -> str | None:
    for level in _levels(event):
        kind = _kind(level)
        if _OTHER_KIND.search(kind) or (kind and not _TEXT_KIND.search(kind)) or level.get("thought"):
            return None
        is_second_choice = level.get("index") and "delta" in level and not kind
        if is_second_choice or level.get("role") not in (None, "assistant", "model"):
            return None
    found = first_of(level, *(key for key in _PIECE_KEYS if key != "event"))
    if isinstance(found, list) and not depth:
        return "".join(_piece(as_dict(part), depth + 1) or "" for part in found)
    is_notice = not kind and (found is level.get("message") or not _NOTICE_KEYS.isdisjoint(level))
    return None if is_notice else as_str(found)
