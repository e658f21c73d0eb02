"""Reads an Excel workbook into numbered records. Cells become the text that the sheet shows, as in a CSV file."""

import io
import re
import unicodedata
import warnings
from datetime import datetime, time
from pathlib import Path
from typing import Any

from tracegrade.errors import ConfigError
from tracegrade.evaluation.datasets.columns import Columns
from tracegrade.evaluation.datasets.grids import FileRecord, find_header, grid_records, no_header

_PLAIN_FORMAT = re.compile(r"(?:#,##)?(0+)(?:\.(0+))?(%?)")


def workbook_records(path: Path, raw: bytes, columns: Columns, sheet: str | None) -> list[FileRecord]:
    """Of the sheet that is named, or else of the one visible sheet that has a column of inputs."""
    values, formulas = _load(path, raw, data_only=True), _load(path, raw, data_only=False)
    titles = [each.title for each in values.worksheets]
    if sheet is not None and sheet not in titles:
        raise ConfigError(f"{path} has no sheet named {sheet!r}. It has {', '.join(map(repr, titles))}.")
    chosen = [sheet] if sheet is not None else [title for title in titles if values[title].sheet_state == "visible"]
    grids = {title: _grid(values[title]) for title in chosen}
    headers = {title: header for title, grid in grids.items() if (header := find_header(grid, columns))}
    if not headers:
        raise no_header(str(path), next((", ".join(row) for grid in grids.values() for row in grid if any(row)), ""))
    if len(headers) > 1:
        raise ConfigError(
            f"{path} has a table on each of the sheets {', '.join(map(repr, headers))}. Name one: --sheet NAME, or "
            "read_dataset(path, sheet=NAME)."
        )
    [(title, header)] = headers.items()
    _check_formulas(path, values[title], formulas[title])
    return grid_records(str(path), grids[title], header, columns)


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
