"""Reads CSV, JSON and JSON Lines files into numbered records, as people and spreadsheets save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tracegrade.errors import ConfigError
from tracegrade.evaluation.columns import INPUT_NAMES, Columns

Record = tuple[str, Any]  # where it is in the file, and its value

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # rows
_TOTALS = {"total", "totals", "grand total", "sum", "average", "mean"}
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


def json_records(path: Path, text: str) -> list[Record]:
    """The values of an array, or of a file that has one value after another."""
    try:
        records = list(_json_values(path, text))
    except ConfigError:
        records = list(_json_values(path, _LAST_COMMA.sub(r"\1", _COMMENT.sub(r"\1", text))))
    return records


def _json_values(path: Path, text: str) -> Iterator[Record]:
    def skip(position: int) -> int:
        found = _BETWEEN_VALUES.match(text, position)
        return found.end() if found else position

    position, counted, line, number = skip(0), 0, 1, 0
    in_array = False
    while position < len(text):
        if text[position] == "[]"[in_array]:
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


def csv_records(path: Path, text: str, columns: Columns) -> Iterator[Record]:
    """The rows below the header, numbered as a spreadsheet shows them. Cells stay text, and empty ones are None."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    delimiter, header_number, header = _find_header(path, text, columns)
    names = [name for name in header if name]
    if len({name.lower() for name in names}) < len(names):
        raise ConfigError(f"{path}, row {header_number}: two columns have the same name. Rename one.")
    roles = [columns.role(name) if name else "tags" for name in header]
    needed = 1 + max(index for index, role in enumerate(roles) if role in ("inputs", "outputs", "trace"))
    named = 1 + max(index for index, name in enumerate(header) if name)
    number = 0
    try:
        for number, cells in enumerate(_reader(text, delimiter, strict=True), 1):
            cells = [cell.strip() for cell in cells]
            filled = {role for role, cell in zip(roles, cells, strict=False) if cell} - {"tags"}
            if number <= header_number or cells == header or not any(cells):
                continue
            if len(cells) < needed or (len(cells) > len(header) and any(cells[named:])):
                raise ConfigError(
                    f"{path}, row {number} has {len(cells)} cells, and the header names {len(names)}. Put double "
                    f"quotes around any cell that holds a {delimiter!r} or a line break."
                )
            is_total = cells[0].lower().rstrip(":") in _TOTALS and "outputs" not in filled and any(cells[1:])
            if filled and not (is_total and all(map(_is_number_or_empty, cells[1:]))):
                yield f"row {number}", {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
    except csv.Error as error:
        raise ConfigError(
            f'{path}, row {number + 1} has a stray or unclosed quote ({error}). Inside a quoted cell, write " as "".'
        ) from None


def _is_number_or_empty(cell: str) -> bool:
    return not any(map(str.isalpha, cell))


def _reader(text: str, delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(path: Path, text: str, columns: Columns) -> tuple[str, int, list[str]]:
    """The separator and the row that give the most column names that we know. Above it may be a title."""
    best: tuple[str, int, list[str]] | None = None
    most = (0, 0, 0)
    for delimiter in _DELIMITERS:
        for number, cells in enumerate(islice(_reader(text[:1_000_000], delimiter), _HEADER_WITHIN), 1):
            cells = [cell.strip() for cell in cells]
            roles = [columns.role(cell) for cell in cells if cell and len(cell) < 100]
            merit = len(roles) - roles.count("tags"), -number, len(cells)
            if ("inputs" in roles or "trace" in roles) and merit > most:
                best, most = (delimiter, number, cells), merit
    if best is None:
        first = text.strip().partition("\n")[0][:200]
        raise ConfigError(
            f"{path} has no column of inputs: it starts with {first!r}. Name that column {', '.join(INPUT_NAMES)} "
            "or inputs.<name>."
        )
    # A file of one column has no separator, so its commas are text.
    return best if len(best[2]) > 1 else ("\x1f", best[1], best[2])
