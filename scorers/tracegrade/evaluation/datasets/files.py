"""Reads CSV, JSON and JSON Lines files into numbered records, as people and spreadsheets save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracegrade.errors import ConfigError
from tracegrade.evaluation.datasets.columns import SUBJECT_FIELDS, Columns
from tracegrade.evaluation.datasets.grids import FileRecord, Header, find_header, grid_records, no_header

_DELIMITERS = ",;\t|"
_FENCE = re.compile(r"\A(\s*)```[\w-]*(.*)```\s*\Z", re.DOTALL)
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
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
    def skip(position: int) -> int:
        found = _BETWEEN_VALUES.match(text, position)
        return found.end() if found else position

    position, counted, line, number = skip(0), 0, 1, 0
    in_array = False
    while position < len(text):
        if text[position] == ("]" if in_array else "["):
            in_array = not in_array
            position = skip(position + 1)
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
        position = skip(position)
    if in_array:
        raise ConfigError(f"{path} ends after row {number} with no closing ]. It may have been cut short.")


def composed(value: Any) -> Any:
    """With accents as single characters, however the system that saved the file wrote them."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if isinstance(value, dict):
        return {composed(key): composed(item) for key, item in value.items()}
    return [composed(item) for item in value] if isinstance(value, list) else value


def csv_records(path: Path, text: str, columns: Columns) -> list[FileRecord]:
    """The rows below the header. Cells stay text."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    delimiter, header = _find_header(path, text, columns)
    return grid_records(str(path), _checked_rows(path, text, delimiter, header, columns), header, columns)


def _checked_rows(path: Path, text: str, delimiter: str, header: Header, columns: Columns) -> Iterator[list[str]]:
    roles = [columns.role(name) if name else "tags" for name in header.cells]
    needed = 1 + max(index for index, role in enumerate(roles) if role in (*SUBJECT_FIELDS, "outputs"))
    named = 1 + max(index for index, name in enumerate(header.cells) if name)
    number = 0
    try:
        for number, cells in enumerate(_rows(text, delimiter, strict=True), 1):
            is_uneven = len(cells) < needed or (len(cells) > len(header.cells) and any(cells[named:]))
            if is_uneven and number > header.number and any(cells):
                raise ConfigError(
                    f"{path}, row {number} has {len(cells)} cells, and the header names {named}. Put double "
                    f"quotes around any cell that holds a {delimiter!r} or a line break."
                )
            yield cells
    except csv.Error as error:
        raise ConfigError(
            f'{path}, row {number + 1} has a stray or unclosed quote ({error}). Inside a quoted cell, write " as "".'
        ) from None


def _rows(text: str, delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    for cells in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict):
        yield [cell.strip() for cell in cells]


def _find_header(path: Path, text: str, columns: Columns) -> tuple[str, Header]:
    """With the separator that gives the most column names that we know."""
    start = text[:1_000_000]
    found = [(each, header) for each in _DELIMITERS if (header := find_header(_rows(start, each), columns))]
    if not found:
        raise no_header(str(path), start.strip().partition("\n")[0])
    delimiter, header = max(found, key=lambda pair: (pair[1].known, -pair[1].number, len(pair[1].cells)))
    # A file of one column has no separator, so its commas are text.
    return delimiter if len(header.cells) > 1 else "\x1f", header
