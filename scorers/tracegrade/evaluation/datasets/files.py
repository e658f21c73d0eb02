"""Reads a file's text, and JSON and JSON Lines into numbered records, as people save them."""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracegrade.errors import ConfigError

FileRecord = tuple[str, Any]  # where it is in the file, and its value

_FENCE = re.compile(r"\A(\s*)```[\w-]*(.*)```\s*\Z", re.DOTALL)
_VALUE_START = re.compile(r"[^\s,\ufeff]")
_STRING = r'("(?:[^"\\\n]|\\.)*+")'
_COMMENT = re.compile(_STRING + r"|//[^\n]*")
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])")
# Not msgspec: this decoder reads one value from an offset, and says on which line it failed.
_decode_at = json.JSONDecoder(parse_constant=lambda _: None, strict=False).raw_decode


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path, raw: bytes, encoding: str | None) -> str:
    try:
        text = raw.decode(encoding or json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}, line {line}: the text is not {error.encoding.upper()}. Save the file as UTF-8 (in Excel: "
            "CSV UTF-8), or name its encoding: --encoding cp1252, or read_dataset(path, encoding='cp1252')."
        ) from None
    except LookupError:
        raise ConfigError(f"There is no encoding named {encoding!r}. Try cp1252, or shift_jis.") from None
    return _FENCE.sub(r"\1\2", text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def json_records(path: Path, text: str) -> list[FileRecord]:
    """The values of an array, or of a file that has one value after another."""
    try:
        return list(_json_values(path, text))
    except ConfigError:  # try again without comments and trailing commas
        return list(_json_values(path, _LAST_COMMA.sub(r"\1", _COMMENT.sub(r"\1", text))))


def _json_values(path: Path, text: str) -> Iterator[FileRecord]:
    position, counted, line, number = 0, 0, 1, 0
    in_array = False
    while start := _VALUE_START.search(text, position):
        position = start.start()
        if text[position] == ("]" if in_array else "["):
            in_array = not in_array
            position += 1
            continue
        line += text.count("\n", counted, position)
        counted = position
        number += 1
        where = f"row {number} (line {line})"
        try:
            value, position = _decode_at(text, position)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path}, {where} is not valid JSON: {error}.") from None
        yield where, value
    if in_array:
        raise ConfigError(f"{path} ends after row {number} with no closing ]. It may have been cut short.")


def composed(value: Any) -> Any:
    """With accents as single characters, however the system that saved the file wrote them."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if isinstance(value, dict):
        return {composed(key): composed(item) for key, item in value.items()}
    return [composed(item) for item in value] if isinstance(value, list) else value
