"""The unread records of one lane of the SQLite journal. Nothing here does I/O."""

from collections import deque

from tracegrade_collector.store import Record

READ_BYTES = 2**20  # at a time, so that the pipeline can stop before it has too much
_FRESH_RECORDS = 1024


class Lane:
    """A queue whose oldest records may be `fresh`, still in memory. Of the rest, the backlog, only totals are kept."""

    def __init__(self, name: str, fresh_room: int) -> None:
        self.name, self._fresh_room = name, fresh_room
        self.size = 0  # of all that is unsettled, read or not
        self.fresh: deque[Record] = deque()
        self._fresh_bytes = 0
        self.backlog_count = self.backlog_bytes = 0
        self.backlog_from = 0.0  # the arrival of its first record
        self.next_id = self.last_id = 0  # it lies between these, among the records of other lanes

    @property
    def first_unread(self) -> float | None:
        """When the oldest unread record arrived."""
        if self.fresh:
            return self.fresh[0].arrival
        return self.backlog_from if self.backlog_count else None

    @property
    def unread_bytes(self) -> int:
        return self._fresh_bytes + self.backlog_bytes

    def add(self, record: Record) -> None:
        """The record is on disk."""
        if not self.backlog_count and self._fresh_bytes < self._fresh_room and len(self.fresh) < _FRESH_RECORDS:
            self.fresh.append(record)
            self._fresh_bytes += record.size
            return
        if not self.backlog_count:
            self.next_id, self.backlog_from = record.id, record.arrival
        self.last_id = record.id
        self.backlog_count += 1
        self.backlog_bytes += record.size

    def take_fresh(self) -> list[Record]:
        records, rest = [], self._fresh_bytes - READ_BYTES
        while self.fresh and self._fresh_bytes > rest:
            records.append(self.fresh.popleft())
            self._fresh_bytes -= records[-1].size
        return records

    def advance(self, records: list[Record], next_id: int) -> tuple[int, int]:
        """These are all that the backlog has before `next_id`. Gives the number and size of any that vanished."""
        self.next_id = next_id
        self.backlog_count -= len(records)
        self.backlog_bytes -= sum(record.size for record in records)
        if next_id <= self.last_id:
            self.backlog_count = max(self.backlog_count, 1)  # a rebuilt file may have more rows than were counted
            return 0, 0
        vanished = max(self.backlog_count, 0), self.backlog_bytes
        self.backlog_count = self.backlog_bytes = 0
        return vanished
