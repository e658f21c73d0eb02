"""Masks one value. JSON, at any depth of quoting, stays valid and keeps its layout."""

import hashlib
import json
import re
from collections.abc import Collection
from functools import lru_cache

import msgspec

import tracegrade.pii as pii
from tracegrade.pii import named
from tracegrade.traces.dialects import declared, label_keys, registered
from tracegrade_collector.privacy.own_patterns import OwnPatterns

SECRET_LABEL = "secret"  # a label that makes any value a secret

_STARTS_AS_JSON = re.compile(rb'\s*+["{\[]')
_TOKEN = re.compile(rb'("(?:[^"\\]++|\\.)*+")(\s*+:)?|(-?\d[\d.eE+-]*+)|\}', re.DOTALL)
_MAX_QUOTING = 16  # JSON within JSON. Anything deeper is masked as text.
_LETTERS = str.maketrans("0123456789abcdef", "abcdefghijklmnop")  # digits could look like a number to mask

_SESSION_LABEL = re.compile(r"(?:session|conversation|thread|chat)(?:[._-]?id)?\Z", re.IGNORECASE)
_ID_LABEL = re.compile(r"(?:span|trace|parent|observation)[._-]?id\Z", re.IGNORECASE)
_HEX_ID = re.compile(r"[0-9a-f]{16}")
# Users' own patterns can match anything, so they are kept off the words and counts that give a trace its shape.
_SHAPE_LABEL = re.compile(
    r"(?:(?:\A|\.)(?:role|type|kind|mime_type|spanType|operationId|operation\.name|event\.name|finish_reason|index)"
    r"|[tT]okens|token_count\.\w+|usage_details)\Z"
)
_SHAPE_VALUE = re.compile(r"[A-Za-z_./]{1,40}|\d{1,8}")
_COMMON_NAMESPACES = ("input", "output", "session", "user", "service", "exception", "event", "eval", "tracegrade")


class Masker:
    """Replaces what it finds in a value by markers. A value's `label` is the key that it stands under."""

    def __init__(self, kinds: Collection[str], patterns: OwnPatterns | None, key: bytes) -> None:
        self._kinds = kinds
        self.masks_secrets = "secret" in kinds
        self._patterns = patterns
        self._key = hashlib.sha256(key).digest()
        self._session_keys = frozenset(label_keys("session"))
        self._type_keys = frozenset(dialect.type_key for dialect in registered())
        roots = {*_COMMON_NAMESPACES, *(namespace.partition(".")[0] for namespace in declared("namespaces"))}
        self._shape_name = re.compile(rf"(?:{'|'.join(map(re.escape, roots))})(?:\.(?:[a-z][A-Za-z_]*+|\d{{1,4}}+))++")
        self._short = lru_cache(maxsize=4096)(self._plain)  # keys and names repeat

    def value(self, raw: bytes, label: str, distinct: bool, marks: bytearray | None, depth: int = 0) -> bytes:
        """`raw`, masked. With `distinct`, values that differ stay different. With `marks`, the rest is known clean."""
        if _STARTS_AS_JSON.match(raw) and depth < _MAX_QUOTING and _is_json(raw):
            return self._json(raw, label, distinct, marks, depth)
        return (self._short if len(raw) + len(label) < 200 else self._plain)(raw, label, distinct)

    def integer(self, number: int, label: str, distinct: bool) -> bytes | None:
        """The text that replaces an integer value, if it is a card number or the like."""
        digits = str(number).encode()
        masked = self._plain(digits, label, distinct, own_patterns=False)
        return None if masked == digits else masked

    def _json(self, raw: bytes, outer_label: str, distinct: bool, marks: bytearray | None, depth: int) -> bytes:
        parts: list[bytes] = []
        copied, label, key_marked = 0, outer_label, False
        secrets = self._named_secrets(raw)
        is_secret = self.masks_secrets and named.is_secret_label(outer_label)
        for token in _TOKEN.finditer(raw):
            start, end = token.span()
            marked = marks is None or marks.find(1, start, end) >= 0
            string, is_key, number = token.groups()
            if is_key:
                label, key_marked, end = _unquoted(string).decode(), marked, token.end(1)
                label = named.inner_label(outer_label, label) if is_secret else label
            elif not string and not number:
                label, key_marked = outer_label, False
                continue
            is_named = secrets and ((start, end) if number else (start + 1, end - 1)) in secrets
            if not (marked or key_marked or is_named):
                continue
            plain = number or _unquoted(string)
            # Two keys of one object must not become the same.
            own_label = "" if is_key else SECRET_LABEL if is_named else label
            masked = self.value(plain, own_label, distinct or bool(is_key), None, depth + 1)
            if masked != plain:
                parts += raw[copied:start], msgspec.json.encode(masked.decode(errors="replace"))
                copied = end
        return b"".join([*parts, raw[copied:]])

    def _named_secrets(self, raw: bytes) -> set[named.Place]:
        """The strings of some JSON that are secret because of a name elsewhere in it."""
        if self.masks_secrets and any(pii.secret_word_hints(raw)):
            # With no escaped quote to take for an end, and with one character for each byte.
            return set(named.named_secrets(raw.replace(b"\\\\", b"__").replace(b'\\"', b"__").decode("latin-1")))
        return set()

    def _plain(self, raw: bytes, label: str, distinct: bool, own_patterns: bool = True) -> bytes:
        text = raw.decode(errors="surrogateescape")
        found = pii.find(text, self._kinds, label)
        if self._patterns and own_patterns and not self._gives_shape(text, label):
            found = pii.merged([*found, *self._patterns.find(text)])
        if not found or (_HEX_ID.fullmatch(text) and _ID_LABEL.search(label[-20:])):
            return raw
        distinct = distinct or label in self._session_keys or _SESSION_LABEL.search(label[-20:]) is not None
        parts: list[str] = []
        copied = 0
        for start, end, kind in found:
            parts += text[copied:start], pii.marker(kind, self._digest(text[start:end]) if distinct else "")
            copied = end
        return "".join([*parts, text[copied:]]).encode(errors="surrogateescape")

    def _digest(self, text: str) -> str:
        digest = hashlib.blake2s(text.encode(errors="replace"), digest_size=8, key=self._key)
        return digest.hexdigest().translate(_LETTERS)

    def _gives_shape(self, text: str, label: str) -> bool:
        if label:
            return bool(_SHAPE_VALUE.fullmatch(text) and (label in self._type_keys or _SHAPE_LABEL.search(label[-40:])))
        return self._shape_name.fullmatch(text) is not None


def _is_json(raw: bytes) -> bool:
    # Not msgspec: apps write NaN and half a surrogate pair into their JSON, and it refuses both.
    try:
        json.loads(raw.decode())
    except (ValueError, RecursionError):
        return False
    return True


def _unquoted(string: bytes) -> bytes:
    if b"\\" not in string:
        return string[1:-1]
    text: str = json.loads(string.decode())
    return text.encode(errors="replace")
