"""Protobuf encoding by hand, for the few messages that we write.

Concatenating encoded messages merges them, so adding to a span is appending to its bytes. This is
several times cheaper than building messages through the runtime's Python API.
"""

import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

_ONE_BYTE = [bytes([number]) for number in range(0x80)]
_SHORT = _ONE_BYTE + [bytes([number & 0x7F | 0x80, number >> 7]) for number in range(0x80, 0x4000)]
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}".encode()

fixed64 = struct.Struct("<Q").pack
double = struct.Struct("<d").pack


def varint(number: int) -> bytes:
    if 0 <= number < 0x4000:
        return _SHORT[number]
    number &= 2**64 - 1
    return _ONE_BYTE[number] if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def field(number: int, content: bytes) -> bytes:
    """A length-delimited field."""
    size = len(content)
    return b"".join((_SHORT[number << 3 | 2], _SHORT[size] if size < 0x4000 else varint(size), content))


def text(value: str) -> bytes:
    """UTF-8 that every backend stores: no lone surrogate and no NUL."""
    return value.encode(errors="replace").replace(b"\0", _REPLACEMENT)


def any_value(value: Any) -> bytes:
    """An encoded `AnyValue`."""
    if isinstance(value, str):
        return field(1, text(value))
    if isinstance(value, bool):
        return b"\x10\x01" if value else b"\x10\x00"
    if isinstance(value, int):
        return b"\x18" + varint(value) if -(2**63) <= value < 2**63 else any_value(str(value))
    if isinstance(value, float):
        return b"\x21" + double(value)
    if isinstance(value, Mapping):
        return field(6, b"".join(attribute(1, str(key), item) for key, item in value.items()))
    if isinstance(value, (list, tuple)):
        return field(5, b"".join(field(1, any_value(item)) for item in value))
    if isinstance(value, bytes):
        return field(7, value)
    return b"" if value is None else any_value(str(value))


def attribute(number: int, key: str, value: Any) -> bytes:
    """A `KeyValue` as field `number` of its parent: 9 in a span, 3 in an event, 6 in a log record."""
    return field(number, _key(key) + field(2, any_value(value)))


@lru_cache(maxsize=1024)
def _key(key: str) -> bytes:
    return field(1, text(key))
