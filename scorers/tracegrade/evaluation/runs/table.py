"""Tables of results: pandas DataFrames where pandas is installed, and otherwise a small stand-in."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_SHOWN_ROWS, _SHOWN_COLUMNS, _SHOWN_WIDTH = 10, 6, 24
_NEEDS_PANDAS = "needs pandas: run `pip install 'tracegrade[pandas]'`, and this table will be a DataFrame."


class Table:
    """Columns of equal length, each a sequence."""

    def __init__(self, columns: dict[str, Sequence[Any]]) -> None:
        self._columns = columns

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __getitem__(self, key: str | list[str]) -> Any:
        if isinstance(key, str):
            return self._columns[key]
        if isinstance(key, list) and all(isinstance(name, str) for name in key):
            return Table({name: self._columns[name] for name in key})
        raise TypeError(f"Selecting rows {_NEEDS_PANDAS}")

    def to_dict(self, orient: str = "list") -> Any:
        if orient == "records":
            return [dict(zip(self._columns, row, strict=True)) for row in zip(*self._columns.values(), strict=True)]
        if orient == "list":
            return dict(self._columns)
        raise ValueError(f"to_dict({orient!r}) {_NEEDS_PANDAS}")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name if name.startswith("_") else f"`{name}` {_NEEDS_PANDAS}")

    def __repr__(self) -> str:
        shown = [
            [_cut(name), *(_cut(repr(cell)) for cell in cells[:_SHOWN_ROWS])]
            for name, cells in list(self._columns.items())[:_SHOWN_COLUMNS]
        ]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in shown]
        lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        return "\n".join([*lines, f"[{len(self)} rows; columns: {', '.join(self._columns)}]"])


def _cut(text: str) -> str:
    return text if len(text) <= _SHOWN_WIDTH else text[: _SHOWN_WIDTH - 1] + "…"


def make_table(records: Sequence[dict[str, Any]], columns: Sequence[str]) -> Any:
    cells: dict[str, Any] = {name: [record.get(name) for record in records] for name in columns}
    return import_module("pandas").DataFrame(cells) if find_spec("pandas") else Table(cells)
