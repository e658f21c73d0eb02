"""Writes down what has become of each span, so that a restart neither loses nor repeats one."""

import asyncio
from collections.abc import Iterable

from tracegrade_collector.store import SETTLED, Checkpoint, Record
from tracegrade_collector.store.base import Store
from tracegrade_collector.table.trace import Item


class Checkpointer:
    """Gathers the progress of one turn of the event loop, and commits it together."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._next: Checkpoint | None = None

    @property
    def next(self) -> Checkpoint:
        """Add to it at once, since it is committed soon."""
        if self._next is None:
            self._next = Checkpoint()
            asyncio.get_running_loop().call_soon(self.flush)
        return self._next

    def mark(self, items: Iterable[Item], flags: int) -> None:
        changed = self.next.records
        for item in items:
            if (record := item.record) and record.marks:
                record.marks[item.index] |= flags
                changed.add(record)

    def mark_indexes(self, record: Record, indexes: Iterable[int], flags: int) -> None:
        marks = record.marks
        assert marks is not None
        for index in indexes:
            marks[index] |= flags
        self.next.records.add(record)

    def settle(self, record: Record) -> None:
        """All of the record has been dealt with, whatever its items' marks say."""
        record.marks = bytearray([SETTLED]) * len(record.marks or ())
        self.next.records.add(record)

    def flush(self) -> None:
        checkpoint, self._next = self._next, None
        if checkpoint:
            self._store.commit(checkpoint)
