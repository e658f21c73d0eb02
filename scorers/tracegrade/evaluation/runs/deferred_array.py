"""A pandas column whose `Deferred` cells are built each time they are read. Importing this imports pandas."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy
from pandas import Series, isna
from pandas.api.extensions import ExtensionArray, ExtensionDtype, take
from pandas.api.indexers import check_array_indexer
from pandas.api.types import is_integer

from tracegrade.evaluation.runs.deferred import built


class DeferredDtype(ExtensionDtype):
    name = "deferred"
    type = object
    na_value = None

    @classmethod
    def construct_array_type(cls) -> Any:
        return DeferredArray


class DeferredArray(ExtensionArray):
    def __init__(self, cells: Sequence[Any]) -> None:
        self._cells = numpy.fromiter(cells, object, len(cells))

    @classmethod
    def _from_sequence(cls, scalars: Sequence[Any], *, dtype: Any = None, copy: bool = False) -> Self:
        return cls(scalars)

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence[Self]) -> Self:
        return cls([cell for array in to_concat for cell in array._cells])

    @property
    def dtype(self) -> DeferredDtype:
        return DeferredDtype()

    @property
    def nbytes(self) -> int:
        return self._cells.nbytes

    def __len__(self) -> int:
        return len(self._cells)

    def __iter__(self) -> Iterator[Any]:
        return map(built, self._cells)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return numpy.fromiter(self, object, len(self)).astype(dtype or object, copy=False)

    def __getitem__(self, key: Any) -> Any:
        cells: Any = self._cells[check_array_indexer(self, key)]
        return built(cells) if is_integer(key) else type(self)(cells)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._cells[check_array_indexer(self, key)] = value._cells if isinstance(value, DeferredArray) else value

    def __eq__(self, other: Any) -> Any:
        return self.__array__() == other

    def _explode(self) -> tuple[Any, Any]:
        items = Series(self.__array__()).explode()
        return items.to_numpy(), numpy.bincount(items.index)

    def isna(self) -> Any:
        return isna(self._cells)

    def take(self, indexer: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Self:
        cells: Any = take(self._cells, indexer, allow_fill=allow_fill, fill_value=fill_value)
        return type(self)(cells)

    def copy(self) -> Self:
        return self._concat_same_type([self])
