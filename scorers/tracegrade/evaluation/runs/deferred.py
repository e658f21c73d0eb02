"""Cells of a long table that are built when they are read, from a pickled trace that is far smaller."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tracegrade.traces import Trace


@dataclass(slots=True)
class Deferred:
    build: Callable[[Trace], Any]
    pickled: bytes


def built(cell: Any) -> Any:
    return cell.build(pickle.loads(cell.pickled)) if isinstance(cell, Deferred) else cell


class DeferredList(Sequence[Any]):
    """The column, where pandas is not installed."""

    def __init__(self, cells: list[Any]) -> None:
        self._cells = cells

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, key: int | slice) -> Any:
        return DeferredList(self._cells[key]) if isinstance(key, slice) else built(self._cells[key])
