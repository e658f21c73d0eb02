"""Reads the table in a CSV file or an Excel workbook into numbered records. No row below the header is left out.

A workbook's cells become the text that the sheet shows, as in a CSV file.
"""

import contextlib
import csv
import io
import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tracegrade.errors import ConfigError
from tracegrade.evaluation.datasets.columns import INPUT_NAMES, SUBJECT_FIELDS, Columns
from tracegrade.evaluation.datasets.files import FileRecord

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30  # rows
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?", re.IGNORECASE)
_PLAIN_FORMAT = re.compile(r"(?:#,##)?(0+)(?:\.(0+))?(%?)")


class _Header(NamedTuple):
    """A row that names a column of inputs."""

    known: int  # how many of its names mean something to us
    number: int
    cells: list[str]


def csv_records(path: Path, text: str, columns: Columns) -> list[FileRecord]:
    """The rows below the header. Cells stay text."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    text = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")
    delimiter, header = _csv_header(path, text, columns)
    return _grid_records(path, _checked_rows(path, text, delimiter, header, columns), header, columns)


def workbook_records(path: Path, raw: bytes, columns: Columns, sheet: str | None) -> list[FileRecord]:
    """Of the sheet that is named, or else of the one visible sheet that has a column of inputs."""
    values, formulas = _load(path, raw, data_only=True), _load(path, raw, data_only=False)
    titles = [each.title for each in values.worksheets]
    if sheet is not None and sheet not in titles:
        raise ConfigError(f"{path} has no sheet named {sheet!r}. It has {', '.join(map(repr, titles))}.")
    chosen = [sheet] if sheet is not None else [title for title in titles if values[title].sheet_state == "visible"]
    grids = {title: _grid(values[title]) for title in chosen}
    headers = {title: header for title, grid in grids.items() if (header := _find_header(grid, columns))}
    if not headers:
        raise _no_header(path, next((", ".join(row) for grid in grids.values() for row in grid if any(row)), ""))
    if len(headers) > 1:
        raise ConfigError(
            f"{path} has a table on each of the sheets {', '.join(map(repr, headers))}. Name one: --sheet NAME, or "
            "read_dataset(path, sheet=NAME)."
        )
    [(title, header)] = headers.items()
    _check_formulas(path, values[title], formulas[title])
    return _grid_records(path, grids[title], header, columns)


def _find_header(rows: Iterable[list[str]], columns: Columns) -> _Header | None:
    """The first of the rows that give the most column names that we know."""
    found = []
    for number, cells in enumerate(islice(rows, _HEADER_WITHIN), 1):
        roles = [columns.role(cell) for cell in cells if cell and len(cell) < 100]
        if any(role in SUBJECT_FIELDS for role in roles):
            found.append(_Header(len(roles) - roles.count("tags"), number, cells))
    return max(found, key=lambda header: header.known, default=None)


def _no_header(source: Path, start: str) -> ConfigError:
    return ConfigError(
        f"{source} has no column of inputs: it starts with {start[:200]!r}. Name that column {', '.join(INPUT_NAMES)} "
        "or inputs.<name>."
    )


def _grid_records(source: Path, rows: Iterable[list[str]], header: _Header, columns: Columns) -> list[FileRecord]:
    """The rows below the header, numbered as a spreadsheet shows them. Empty cells are None."""
    names = [name for name in header.cells if name]
    if len({name.lower() for name in names}) < len(names):
        raise ConfigError(f"{source}, row {header.number}: two columns have the same name. Rename one.")
    records: list[FileRecord] = []
    for number, cells in enumerate(rows, 1):
        if number < header.number:
            _check_title(source, number, cells, header, columns)
        elif number > header.number and not (len(names) > 1 and cells == header.cells):  # joined files repeat it
            record = {name: cell or None for name, cell in zip(header.cells, cells, strict=False) if name}
            if any(record.values()):
                records.append((f"row {number}", record))
    _check_totals(source, records, columns)
    return records


def _check_title(source: Path, number: int, cells: list[str], header: _Header, columns: Columns) -> None:
    """A title may stand above the header. A row that could be a header itself may mean that data stands there too."""
    filled = [cell for cell in cells if cell]
    is_full = len(filled) >= max(2, sum(map(bool, header.cells)))
    names_inputs = any(columns.role(cell) in SUBJECT_FIELDS for cell in filled if len(cell) < 100)
    is_group_names = number + 1 == header.number  # such as "Inputs" and "Outputs", each over several columns
    is_heading = len(filled) == 1 and number + 2 == header.number
    if is_full or (names_inputs and not is_group_names and not is_heading):
        raise ConfigError(
            f"{source}: row {header.number} looks like the header, but row {number} above it may be a header or data "
            f"too. Delete what stands above the header, and name its column of inputs {', '.join(INPUT_NAMES)} or "
            "inputs.<name>."
        )


def _check_totals(source: Path, records: Sequence[FileRecord], columns: Columns) -> None:
    """A last row that is labelled as a total may as well be a question, so it is neither dropped nor scored."""
    if len(records) < 2:
        return
    where, last = records[-1]
    label, *others = (cell for cell in last.values() if cell)
    if not _TOTAL.fullmatch(label) or any(character.isalpha() for cell in others for character in cell):
        return
    for name, cell in last.items():
        above = [record.get(name) for _, record in records[:-1]]
        is_gap = cell is None and all(above) and columns.role(name) != "tags"
        if is_gap or (len(above) > 1 and _is_sum(cell, above)):
            raise ConfigError(
                f"{source}, {where} starts with {label!r}, and may be a row of totals. Delete it or, if it is a "
                "question, move it up."
            )


def _is_sum(total: str | None, cells: list[str | None]) -> bool:
    """As they stand, or by their digits alone, which serves for any separators and currency signs."""
    for unwanted in (r"\s", r"[^\d-]"):
        with contextlib.suppress(ValueError):
            whole, *parts = (float(re.sub(unwanted, "", cell or "")) for cell in (total, *cells))
            if math.isclose(whole, sum(parts)):
                return True
    return False


def _checked_rows(path: Path, text: str, delimiter: str, header: _Header, columns: Columns) -> Iterator[list[str]]:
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


def _csv_header(path: Path, text: str, columns: Columns) -> tuple[str, _Header]:
    """With the separator that gives the most column names that we know."""
    start = text[:1_000_000]
    found = [(each, header) for each in _DELIMITERS if (header := _find_header(_rows(start, each), columns))]
    if not found:
        raise _no_header(path, start.strip().partition("\n")[0])
    delimiter, header = max(found, key=lambda pair: (pair[1].known, -pair[1].number, len(pair[1].cells)))
    # A file of one column has no separator, so its commas are text.
    return delimiter if len(header.cells) > 1 else "\x1f", header


def _load(path: Path, raw: bytes, *, data_only: bool) -> Any:
    try:
        import openpyxl
    except ImportError:
        raise ConfigError(f"{path} is a workbook. Run `pip install 'tracegrade[xlsx]'`, or save it as CSV.") from None
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
            return openpyxl.load_workbook(io.BytesIO(raw), data_only=data_only)
    except Exception as error:  # a damaged file can raise anything from the zip and XML readers
        raise ConfigError(f"Cannot read {path} as an .xlsx workbook ({error}). Save it as CSV UTF-8.") from None


def _grid(sheet: Any) -> list[list[str]]:
    grid = [[_text(cell) for cell in row] for row in sheet.iter_rows()]
    for merged in sheet.merged_cells.ranges:  # a cell that spans rows belongs to each of them
        for row in grid[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = grid[merged.min_row - 1][merged.min_col - 1]
    return grid


def _check_formulas(path: Path, values: Any, formulas: Any) -> None:
    """A program that writes a formula stores no result for it, which would read as an empty cell."""
    for row in formulas.iter_rows():
        for cell in row:
            result = values[cell.coordinate] if cell.data_type == "f" else None
            if result is not None and result.value is None and result.data_type == "n":
                raise ConfigError(
                    f"{path}, cell {cell.coordinate} holds a formula without its result. Open the file in a "
                    "spreadsheet program, and save it."
                )


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime):
        return str(value.date() if value.time() == time() else value)
    text = unescape(str(value)).replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " ")
    return unicodedata.normalize("NFC", text).strip()


def _number(value: float, number_format: str) -> str:
    """With the zeros and the percent sign that the cell shows, as in 007, 12.50 and 25%, but never rounded."""
    if not (shown := _PLAIN_FORMAT.fullmatch(number_format)):
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    digits, decimals, percent = len(shown[1]), len(shown[2] or ""), shown[3]
    exact = f"{value * 100 if percent else value:.15g}"
    padded = f"{float(exact):0{digits + decimals + bool(decimals)}.{decimals}f}"
    return (padded if float(padded) == float(exact) else exact) + percent
