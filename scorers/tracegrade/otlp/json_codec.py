"""OTLP/JSON to protobuf bytes, and back.

OTLP/JSON is not proto3 JSON: ids are hex, which the stock parser would silently read as base64. Reading
is driven by the message descriptors, so one encoder serves every signal.
"""

import base64
import re
import struct
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import msgspec
from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message

from tracegrade.otlp.wire import field, varint

Encoder = Callable[[Any], bytes]

LONGEST_CACHED_KEY = 255
_ID_KEYS = ("traceId", "spanId", "parentSpanId")
_FIXED = {
    FieldDescriptor.TYPE_DOUBLE: (1, "<d"),
    FieldDescriptor.TYPE_FIXED64: (1, "<Q"),
    FieldDescriptor.TYPE_SFIXED64: (1, "<q"),
    FieldDescriptor.TYPE_FIXED32: (5, "<I"),
}
_ESCAPE = re.compile(rb"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F]..)|.)", re.DOTALL)
_FAULTS = (TypeError, ValueError, AttributeError, KeyError, OverflowError, struct.error)


class BadJson(ValueError):
    """The text is not OTLP/JSON. The message says where."""


def loads(body: bytes | str) -> Any:
    """Parse JSON text."""
    try:
        try:
            return msgspec.json.decode(body)
        except msgspec.DecodeError:
            # The JavaScript SDK cuts long values in the middle of a surrogate pair.
            raw = body.encode() if isinstance(body, str) else body
            return msgspec.json.decode(_ESCAPE.sub(lambda found: rb"\ufffd" if found[1] else found[0], raw))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadJson(str(error)) from None


def to_protobuf(document: Any, message: type[Message], on_bad_item: Callable[[str], None] | None = None) -> bytes:
    """Encode a parsed OTLP/JSON request.

    With `on_bad_item`, a span, log record or metric that cannot be read is reported and left out, and its
    neighbours are kept.
    """
    descriptor: Any = message.DESCRIPTOR
    try:
        try:
            return _message_encoder(descriptor)(document)
        except BadJson:
            if on_bad_item is None:
                raise
            return _without_bad_items(document, descriptor, on_bad_item, depth=3)
    except RecursionError:
        raise BadJson("values are nested too deeply") from None


def to_document(message: Message) -> dict[str, Any]:
    """A message as OTLP/JSON, ready for any JSON encoder."""
    document = json_format.MessageToDict(message, use_integers_for_enums=True)
    _ids_to_hex(document)
    return document


def _ids_to_hex(node: dict[str, Any]) -> None:
    for key, value in node.items():
        if key in _ID_KEYS:
            node[key] = base64.b64decode(value).hex()
        elif key != "attributes":
            for child in value if isinstance(value, list) else (value,):
                if isinstance(child, dict):
                    _ids_to_hex(child)


def _without_bad_items(node: Any, descriptor: Descriptor, report: Callable[[str], None], depth: int) -> bytes:
    encode = _message_encoder(descriptor)
    if depth == 0:
        try:
            return encode(node)
        except BadJson as error:
            report(str(error))
            return b""
    nested: Any = descriptor.fields_by_number[1 if depth == 3 else 2]
    if not isinstance(node, dict) or not isinstance(node.get(nested.json_name), list):
        return encode(node)
    children = (_without_bad_items(child, nested.message_type, report, depth - 1) for child in node[nested.json_name])
    kept = b"".join(field(nested.number, child) for child in children if child)
    return encode(node | {nested.json_name: None}) + kept


@cache
def _message_encoder(descriptor: Descriptor) -> Encoder:
    encoders: dict[str, Encoder] = {}

    def encode(node: Any) -> bytes:
        if not encoders:  # filled on first use, because AnyValue contains itself
            for entry in descriptor.fields:
                encoders[entry.json_name] = encoders[entry.name] = _field_encoder(entry)
        if type(node) is not dict:
            raise BadJson(f"expected an object for {descriptor.name}, not {type(node).__name__}")
        parts = []
        for key, value in node.items():
            if value is not None and key in encoders:
                try:
                    parts.append(encoders[key](value))
                except BadJson as error:
                    raise BadJson(f"{key[:40]}: {error}"[:300]) from None
                except _FAULTS:
                    raise BadJson(f"{key} is not a valid value for {descriptor.name}") from None
        return b"".join(parts)

    return encode


def _field_encoder(entry: Any) -> Encoder:
    one = _value_encoder(entry)
    # Only a repeated field has a list as its default.
    if entry.default_value != []:
        return one
    if entry.message_type and entry.message_type.name == "KeyValue":
        return _attributes_encoder(entry.number, one)
    return lambda values: b"".join(map(one, _expect(values, list)))


def _value_encoder(entry: Any) -> Encoder:
    number, kind = entry.number, entry.type
    if kind == FieldDescriptor.TYPE_MESSAGE:
        encode = _message_encoder(entry.message_type)
        return lambda value: field(number, encode(value))
    if kind == FieldDescriptor.TYPE_STRING:
        return lambda value: field(number, value.encode())
    if kind == FieldDescriptor.TYPE_BYTES:
        decode = bytes.fromhex if entry.json_name in _ID_KEYS else from_base64
        return lambda value: field(number, decode(value))
    if kind in _FIXED:
        wire_type, layout = _FIXED[kind]
        head, convert = varint(number << 3 | wire_type), float if kind == FieldDescriptor.TYPE_DOUBLE else _integer
        return lambda value: head + struct.pack(layout, convert(value))
    tag = varint(number << 3)
    if kind == FieldDescriptor.TYPE_BOOL:
        return lambda value: tag + varint(_expect(value, bool))
    if kind == FieldDescriptor.TYPE_SINT32:
        return lambda value: tag + varint(_integer(value) << 1 ^ _integer(value) >> 31)
    # The spec wants enums as numbers, but files written by protobuf's own encoder have names.
    names = {value.name: value.number for value in entry.enum_type.values} if entry.enum_type else {}
    return lambda value: tag + varint(names[value] if value in names else _integer(value))


def _attributes_encoder(number: int, general: Encoder) -> Encoder:
    """String attributes are most of any request, so they skip the general encoder."""

    def encode(pairs: Any) -> bytes:
        parts: list[bytes] = []
        for pair in _expect(pairs, list):
            try:
                key, string = pair["key"], pair["value"].get("stringValue")
            except _FAULTS:
                key = string = None
            if type(string) is str and type(key) is str and len(key) <= LONGEST_CACHED_KEY:
                content = string.encode()
                parts += attribute_head(number, key, len(content)), content
            else:
                parts.append(general(pair))
        return b"".join(parts)

    return encode


@lru_cache(maxsize=4096)
def attribute_head(number: int, key: str, size: int, is_integer: bool = False) -> bytes:
    """A `KeyValue` as field `number`, but for its last `size` bytes: the string, or the integer's varint."""
    value = b"\x18" if is_integer else b"\x0a" + varint(size)
    pair = b"".join((field(1, key.encode()), b"\x12", varint(len(value) + size), value))
    return b"".join((varint(number << 3 | 2), varint(len(pair) + size), pair))


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError
    return value


def _integer(value: Any) -> int:
    number = int(value)
    if (type(value) is float and number != value) or not -(2**63) <= number < 2**64:
        raise ValueError
    return number


def from_base64(text: str) -> bytes:
    """In either alphabet, with or without padding."""
    return base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")
