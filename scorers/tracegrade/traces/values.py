"""Recorded values: from OTLP bytes, from JSON text and from an app's objects to plain Python values.

Nothing here raises on bad data. JSON that an SDK's length limit has cut becomes a `Cut`, which is not a
string, so that no reader can mistake it for what somebody said.
"""

import ast
import json
import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
from google.protobuf.message import DecodeError

from tracegrade.text import to_json
from tracegrade.traces.views_pb2 import Pair, ResourceView, ScopeView, Value

_decode = msgspec.json.Decoder().decode
_BAD_JSON = (msgspec.DecodeError, ValueError, RecursionError)
_MAX_REPR = 200_000  # Python's parser needs a hundred times the memory of its input
_JSON_START = re.compile(r'\{\s*("|$)|\[\s*([{\["]|$)')
# What libraries write in place of content that they were told not to record, or could not.
_PLACEHOLDER = re.compile(
    r"<elided>|__REDACTED__|\[REDACTED\]|<redacted>|redacted-by-litellm|\[Scrubbed due to [^\]]*\]"
    r"|<not (specified|serializable)>|Object of type \w+ is not JSON serializable"
)


@dataclass(frozen=True, slots=True)
class Cut:
    """JSON text that ends too soon. `remedy` is for a limit of the library's own, as opposed to the SDK's."""

    text: str
    remedy: str = ""

    @property
    def is_structure(self) -> bool:
        return not self.text.startswith('"')

    def also_cut(self, text: str | None) -> bool:
        """Whether plain text from the same process has met the same limit, which it does not show itself."""
        return text is not None and len(text) == len(self.text)


def decode(encoded: bytes) -> Any:
    """The Python value of an encoded `AnyValue`."""
    # Nearly every value is a string shorter than 16 KiB, a small count, or a score.
    size = len(encoded) - 2
    if size > 0 and encoded[0] == 0x0A:
        if encoded[1] == size < 0x80:
            return encoded[2:].decode("utf-8", "replace")
        if size <= 0x4000 and encoded[1] > 0x7F and size > 1 and encoded[1] & 0x7F | encoded[2] << 7 == size - 1:
            return encoded[3:].decode("utf-8", "replace")
    elif size == 0 and encoded[0] == 0x18 and encoded[1] < 0x80:
        return encoded[1]
    if size == 7 and encoded[0] == 0x21:
        return struct.unpack_from("<d", encoded, 1)[0]
    try:
        return _plain(Value.FromString(encoded))
    except DecodeError:
        return None


def decode_pairs(pairs: Iterable[Pair]) -> dict[str, Any]:
    return {pair.key.decode("utf-8", "replace"): decode(pair.value) for pair in pairs}


def readable(view: Any, encoded: Iterable[bytes]) -> list[Any]:
    """These encoded messages, parsed, without any that is damaged."""
    found = []
    for item in encoded:
        try:
            found.append(view.FromString(item))
        except DecodeError:
            continue
    return found


@lru_cache(maxsize=256)
def resource_attributes(envelope: bytes) -> dict[str, Any]:
    """Many spans share a resource, so each is decoded once."""
    return next((decode_pairs(view.resource.attributes) for view in readable(ResourceView, [envelope])), {})


@lru_cache(maxsize=256)
def scope_name(envelope: bytes) -> str:
    return next((view.scope.name.decode(errors="replace") for view in readable(ScopeView, [envelope])), "")


def _plain(value: Value) -> Any:
    kind = value.WhichOneof("kind")
    if kind == "text":
        return value.text.decode("utf-8", "replace")
    if kind == "entries":
        return {entry.key.decode("utf-8", "replace"): _plain(entry.value) for entry in value.entries.values}
    if kind == "items":
        return [_plain(item) for item in value.items.values]
    return getattr(value, kind) if kind else None


def from_json(value: Any) -> Any:
    """Read a value that a library always writes as JSON text. Text that never was JSON stays as it is."""
    if not isinstance(value, str):
        return from_json(value.decode("utf-8", "replace")) if isinstance(value, bytes) else value
    try:
        return _decode(value)
    except _BAD_JSON:
        pass
    if "NaN" in value or "Infinity" in value or "\\ud" in value:
        # Python's encoder writes these, and JavaScript's cuts surrogate pairs. Only the standard parser reads them.
        try:
            return _decode(json.dumps(json.loads(value), ensure_ascii=False).encode(errors="replace"))
        except _BAD_JSON:
            try:
                return json.loads(value, parse_constant=lambda _: None)
            except _BAD_JSON:
                pass
    return Cut(value) if value[:1] in '{["' and not is_placeholder(value) else value


def maybe_json(value: Any) -> Any:
    """Read a value that is plain text, or JSON text when it is an object or a list."""
    if isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    if not isinstance(value, str) or not value.startswith(("{", "[")):
        return value
    parsed = from_json(value)
    if isinstance(parsed, Cut) and not (_JSON_START.match(value) and _is_unfinished(value)):
        return value
    return parsed


def _is_unfinished(text: str) -> bool:
    try:
        _decode(text)
    except _BAD_JSON as error:
        return "trailing characters" not in str(error)
    return False


def tool_value(value: Any) -> Any:
    """Read tool arguments or results, which come as a value, as JSON text, or as the repr of dicts."""
    if not isinstance(value, str):
        return value
    if value.startswith(("{'", "[{'")):
        return from_repr(value)
    if value.startswith('"') and isinstance(inner := from_json(value), str):
        value = inner
    return maybe_json(value)


def maybe_structure(value: Any) -> Any:
    """Like `maybe_json`, for an attribute that people set by hand, often to `str(messages)`."""
    return from_repr(value) if isinstance(value, str) and value.startswith(("{'", "[{'")) else maybe_json(value)


def from_repr(value: Any) -> Any:
    """Read the repr of a dict or a list. Other text stays as it is."""
    if not isinstance(value, str) or not value.startswith(("{", "[")) or len(value) > _MAX_REPR:
        return value
    try:
        return to_plain(ast.literal_eval(value))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value if value.endswith(("}", "]")) else Cut(value)


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and len(value) < 80 and _PLACEHOLDER.fullmatch(value) is not None


def whole(value: Any) -> Any:
    return None if isinstance(value, Cut) else value


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def as_str(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def unwrapped(value: Any, key: str) -> Any:
    """What a library has put in an object under this one key. Any other value comes back as it is."""
    return value[key] if isinstance(value, dict) and value.keys() == {key} else value


def first_of(mapping: Mapping[str, Any], *keys: str) -> Any:
    for key in keys:
        if (value := mapping.get(key)) is not None:
            return value
    return None


def to_plain(value: Any) -> Any:
    """The JSON form of any object, as Python values."""
    return whole(from_json(to_json(value)))
