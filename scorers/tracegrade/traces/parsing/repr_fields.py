"""Reads the fields out of an object's repr, for libraries that record their messages in no other way.

Python's own parser will not do: reprs hold `<Role.USER: 'user'>` and `<function f at 0x1>`, and pydantic's have
neither brackets nor commas. Nothing is evaluated.
"""

import re
from collections.abc import Iterator
from typing import Any

from tracegrade.text import encodable
from tracegrade.traces.values import from_json, whole

_TOKEN = r"""(?s)'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|[^\s'"()\[\]{}<>,=:]++\(?|[^\s,]"""
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}
_CONSTANTS = {"None": None, "True": True, "False": False}
_MAX_DEPTH = 50


def read_repr(text: str) -> dict[str, Any]:
    """The fields of `Name(a=1, b='x')` or `a=1 b='x'`, with the objects in them as dicts too.

    Where the text is cut or broken, these are the fields that were whole by then.
    """
    tokens = (match[0] for match in re.finditer(_TOKEN, text))
    closer = None
    if re.match(r"[\w.]++\(", text):
        closer = _CLOSERS[next(tokens)[-1]]
    fields: dict[str, Any] = {}
    try:
        for name, value in _entries(tokens, closer, 0):
            if name is not None:
                fields.setdefault(name, value)
    except ValueError:
        pass
    return fields


def _entries(tokens: Iterator[str], closer: str | None, depth: int) -> Iterator[tuple[str | None, Any]]:
    """The values up to the closing bracket, each with its name or key if it has one."""
    name = None
    unnamed: list[Any] = []  # the last value, which the next token may show to be a name
    for token in tokens:
        if token == closer:
            break
        if token in ("=", ":"):
            name = str(unnamed.pop()) if unnamed else None
        elif name is not None:
            yield name, _value(token, tokens, depth)
            name = None
        else:
            if unnamed:
                yield None, unnamed.pop()
            unnamed.append(_value(token, tokens, depth))
    else:
        if closer is not None:
            raise ValueError("a bracket is never closed")
    if unnamed:
        yield None, unnamed.pop()


def _value(token: str, tokens: Iterator[str], depth: int) -> Any:
    if token in ("'", '"', *_CLOSERS.values()) or depth > _MAX_DEPTH:
        raise ValueError("a quote or a bracket has no partner")
    if token[0] in "'\"":
        return _unescaped(token[1:-1])
    opener = token[-1]
    if opener not in _CLOSERS:
        return _CONSTANTS[token] if token in _CONSTANTS else whole(from_json(token))
    entries = list(_entries(tokens, _CLOSERS[opener], depth + 1))
    named = {name: value for name, value in entries if name is not None}
    if opener == "<":  # an enum's member shows its value, and other objects show nothing
        return entries[0][1] if named and len(entries) == 1 else None
    return named if named or opener == "{" else [value for _, value in entries]


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return text
    return encodable(text.encode("latin-1", "backslashreplace").decode("unicode_escape"))
