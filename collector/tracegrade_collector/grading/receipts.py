"""What a restart must know about unfinished work: verdicts that were paid for, and results that have left."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from tracegrade.annotation import Result
from tracegrade_collector.store.disk.database import Database
from tracegrade_collector.store.disk.table import Shelf

_SECONDS, _MAX_BYTES = 86_400, 256 * 2**20


class _Row(msgspec.Struct, array_like=True):
    key: bytes
    result: Result | None
    delivered: list[tuple[str, bytes]]


@dataclass(slots=True)
class Receipt:
    results: list[Result] = field(default_factory=list)
    delivered: list[tuple[str, bytes]] = field(default_factory=list)


class Receipts:
    def __init__(self, database: Database) -> None:
        self.shelf = Shelf(database, "receipts", _Row, _SECONDS, _MAX_BYTES)
        self._rows: dict[bytes, list[int]] = {}
        self._earlier: dict[bytes, Receipt] = {}
        for number, row in self.shelf.stored():
            self._rows.setdefault(row.key, []).append(number)
            receipt = self._earlier.setdefault(row.key, Receipt())
            receipt.results += [row.result] if row.result else []
            receipt.delivered += row.delivered

    def recall(self, key: bytes) -> Receipt | None:
        """What an earlier run did for this trace or session."""
        return self._earlier.pop(key, None)

    def note(self, key: bytes, result: Result | None = None, delivered: Iterable[tuple[str, bytes]] = ()) -> None:
        self._rows.setdefault(key, []).append(self.shelf.put(_Row(key, result, [*delivered])))

    def forget(self, key: bytes) -> None:
        if rows := self._rows.pop(key, None):
            self.shelf.remove(rows)
