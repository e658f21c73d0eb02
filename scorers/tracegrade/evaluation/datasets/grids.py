"""Finds the table in a grid of cells, as a CSV file or a worksheet gives it. No row below the header is left out."""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from tracegrade.errors import ConfigError
from tracegrade.evaluation.datasets.columns import INPUT_NAMES, SUBJECT_FIELDS, Columns

FileRecord = tuple[str, Any]  # where it is in the file, and its value

_HEADER_WITHIN = 30  # rows
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?", re.IGNORECASE)


class Header(NamedTuple):
    """A row that names a column of inputs."""

    known: int  # how many of its names mean something to us
    number: int
    cells: list[str]


def find_header(rows: Iterable[list[str]], columns: Columns) -> Header | None:
    """The first of the rows that give the most column names that we know."""
    found = []
    for number, cells in enumerate(islice(rows, _HEADER_WITHIN), 1):
        roles = [columns.role(cell) for cell in cells if cell and len(cell) < 100]
        if any(role in SUBJECT_FIELDS for role in roles):
            found.append(Header(len(roles) - roles.count("tags"), number, cells))
    return max(found, key=lambda header: header.known, default=None)


def no_header(source: str, start: str) -> ConfigError:
    return ConfigError(
        f"{source} has no column of inputs: it starts with {start[:200]!r}. Name that column {', '.join(INPUT_NAMES)} "
        "or inputs.<name>."
    )


def grid_records(source: str, rows: Iterable[list[str]], header: Header, columns: Columns) -> list[FileRecord]:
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


def _check_title(source: str, number: int, cells: list[str], header: Header, columns: Columns) -> None:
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


def _check_totals(source: str, records: Sequence[FileRecord], columns: Columns) -> None:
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
