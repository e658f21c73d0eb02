"""Masks personal data and secrets in an export request, before anything stores or reads it.

The screen marks what may match. The walk enters only the fields that hold a mark and copies the rest as
bytes, so ids, times and unknown fields cannot change. It follows the message descriptors, so it reaches
every string of every signal.
"""

import re
import warnings
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import tracegrade.pii as pii
from tracegrade.errors import ConfigError
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.wire import field
from tracegrade.pii import named
from tracegrade_collector.privacy import TransformWarning
from tracegrade_collector.privacy.masking import SECRET_LABEL, Masker
from tracegrade_collector.privacy.own_patterns import OwnPatterns, RationedPatterns
from tracegrade_collector.privacy.screen import Screen

_TEXT, _KEY, _INTEGER = "text", "key", "integer"
_FIXED_SIZES = {1: 8, 3: 0, 4: 0, 5: 4}  # by wire type
_NEXT_ITEM_BYTES, _NEARBY_BYTES = 8, 200  # from the end of one value to the start of another
_UNFINISHED = (
    "Values were masked whole, because TRACEGRADE_REDACT_PATTERNS took too long on them. Look for nested or leading "
    r"repetition, such as (\w+)+ or .*word, and bound it."
)

# For each tag of a message: one of the three above, or the layout of a nested message.
_Layout = dict[int, Any]


class Redactor:
    """The transform of `TRACEGRADE_REDACT`."""

    def __init__(self, kinds: Sequence[str], patterns: Sequence[str], key: bytes = b"") -> None:
        """`key` seals the digests that keep masked session ids distinct. Collectors that share traffic share it."""
        self._kinds = frozenset(kind for name in kinds for kind in _kinds(name))
        self._patterns, self._key = tuple(patterns), key
        self._masker = Masker(self._kinds, OwnPatterns(patterns) if patterns else None, key)
        # Nothing is known of what users' own patterns match.
        self._screen = None if patterns else Screen(self._kinds)

    def __call__(self, signal: Signal, payload: bytes) -> bytes:
        return self._redact(self._masker, signal, payload)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (tuple(self._kinds), self._patterns, self._key)

    def rationed(self, signal: Signal, payload: bytes) -> bytes:
        """The same in bounded time: a value that users' patterns cannot finish is masked whole."""
        patterns = RationedPatterns(self._patterns)
        masked = self._redact(Masker(self._kinds, patterns, self._key), signal, payload)
        if patterns.unfinished:
            warnings.warn(_UNFINISHED, TransformWarning, stacklevel=1)
        return masked

    def _redact(self, masker: Masker, signal: Signal, payload: bytes) -> bytes:
        marks = self._screen.marks(payload) if self._screen else None
        # Two series of a metric must not become one.
        walk = _Walk(masker, payload, marks, distinct=signal is Signal.METRICS)
        return walk.message(_request_layout(signal), 0, len(payload), marks, "") or payload


@cache
def _unpickled(kinds: tuple[str, ...], patterns: tuple[str, ...], key: bytes) -> Redactor:
    """A helper process gets the redactor with every job, and keeps one, with what that has cached."""
    return Redactor(kinds, patterns, key)


class _Walk:
    def __init__(self, masker: Masker, data: bytes, marks: bytearray | None, distinct: bool) -> None:
        self._masker = masker
        self._data = data
        self._marks = marks
        self._distinct = distinct
        self._name: tuple[str, int] | None = None  # the label and the end of a recent value such as "password"

    def message(self, layout: _Layout, at: int, end: int, marks: bytearray | None, label: str) -> bytes | None:
        """The message between two offsets, masked, or None if it has nothing to mask."""
        data, copied = self._data, at
        parts: list[bytes] = []
        next_mark = at if marks is None else marks.find(1, at, end)
        while at < end and next_mark >= 0:
            field_start = at
            tag, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
            if tag & 7 in _FIXED_SIZES:
                at += _FIXED_SIZES[tag & 7]
                continue
            number, start = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
            at = start + number if tag & 7 else start
            kind = layout.get(tag)
            if kind is _KEY:
                key = data[start:at].decode(errors="replace")
                label = named.inner_label(label, key) if label and self._masker.masks_secrets else key
                # A key such as `password` makes its value a secret, with no mark of its own.
                marks = None if next_mark < at else marks
            if next_mark >= at or kind is None:
                continue
            if kind is _INTEGER:
                masked, tag = self._masker.integer(number, label, self._distinct), 1 << 3
            elif kind is _TEXT or kind is _KEY:
                masked = self._text(start, at, marks, label, kind is _KEY)
            else:
                masked = self.message(kind, start, at, marks, label)
            if masked is not None:
                parts += data[copied:field_start], field(tag >> 3, masked)
                copied = at
            next_mark = at if marks is None else marks.find(1, at, end)
        return b"".join([*parts, data[copied:end]]) if parts else None

    def _text(self, start: int, end: int, marks: bytearray | None, label: str, is_key: bool) -> bytes | None:
        raw = self._data[start:end]
        if is_key:
            label = ""
        elif self._masker.masks_secrets:
            label = self._label_by_neighbour(raw, start, label)
        # Two keys of one list must not become the same.
        masked = self._masker.value(raw, label, is_key or self._distinct, marks and marks[start:end])
        return None if masked == raw else masked

    def _label_by_neighbour(self, raw: bytes, start: int, label: str) -> str:
        """A secret's name can be a value too: the item before it in an array, or a `name` beside its `value`."""
        if self._name:
            name_label, gap = self._name[0], start - self._name[1]
            is_next_item = label == name_label and gap <= _NEXT_ITEM_BYTES
            if is_next_item and not named.reads_as_words(raw.decode(errors="replace")):
                return SECRET_LABEL
            if gap < _NEARBY_BYTES and named.are_name_and_value(name_label, label):
                return SECRET_LABEL
            if gap >= _NEARBY_BYTES or named.holds_a_name(label):
                self._name = None
        if len(raw) < 80 and _is_secret_name(raw):
            end = start + len(raw)
            self._name = label, end
            if self._marks:  # mark what follows, so that the walk visits the value that this may name
                nearby = min(_NEARBY_BYTES, len(self._marks) - end)
                self._marks[end : end + nearby] = b"\1" * nearby
        return label


@lru_cache(maxsize=4096)
def _is_secret_name(raw: bytes) -> bool:
    return named.is_secret_name(raw.decode(errors="replace"))


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while data[at] >= 0x80:
        number |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return number | data[at] << shift, at + 1


@cache
def _request_layout(signal: Signal) -> _Layout:
    return _layout(signal.request.DESCRIPTOR, {})


def _layout(descriptor: Any, known: dict[str, _Layout]) -> _Layout:
    if descriptor.full_name not in known:
        layout = known[descriptor.full_name] = {}
        for member in descriptor.fields:
            tag = member.number << 3
            if member.message_type is not None:
                layout[tag | 2] = _layout(member.message_type, known)
            elif member.type == member.TYPE_STRING or member.name == "bytes_value":
                layout[tag | 2] = _KEY if member.name == "key" else _TEXT
            elif member.name == "int_value":
                layout[tag] = _INTEGER
    return known[descriptor.full_name]


def _kinds(name: str) -> Sequence[str]:
    kind = re.sub(r"[ -]", "_", name.strip().lower())
    kind = pii.ALIASES.get(kind, kind)
    if kind not in (*pii.KINDS, "all"):
        raise ConfigError(
            f"TRACEGRADE_REDACT has no kind {name!r}. Choose from {', '.join(pii.KINDS)} or all, and give your own "
            "patterns in TRACEGRADE_REDACT_PATTERNS."
        )
    return pii.KINDS if kind == "all" else [kind]
