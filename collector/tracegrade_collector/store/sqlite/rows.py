"""The rows of the tables `records` and `marks`: how they are found, checked and trimmed."""

import contextlib
import sqlite3
import struct
from collections.abc import Iterable
from itertools import compress
from typing import Any, NamedTuple

from tracegrade.otlp.groups import pack, split
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.validation import trace_ids_of
from tracegrade_collector.store import SCORES, SETTLED, TURNS
from tracegrade_collector.store.disk.database import MAX_UPTIME
from tracegrade_collector.store.disk.file import checksum
from tracegrade_collector.store.sqlite.lane import READ_BYTES, Lane

OVERHEAD = 100  # the bytes of a row beyond its payload
_ROWS_AT_ONCE = 1024  # of any lane, since a read runs on the event loop
# `lane_of`, in SQL. A stream whose name is damaged falls to the spans, so some reader meets every row.
_LANE = f"""CASE WHEN stream IN ('{Signal.LOGS}', '{Signal.METRICS}', '{TURNS}', '{SCORES}') THEN stream
            ELSE '{Signal.TRACES}' END"""
_pack_time = struct.Struct("<d").pack


class Row(NamedTuple):
    """A record and its marks as they are stored. After damage, a value may be of any type."""

    id: int
    stream: Any
    arrival: Any
    payload: Any
    checksum: Any
    owners: Any
    marks: Any
    marks_checksum: Any

    @property
    def is_sound(self) -> bool:
        if not (isinstance(self.stream, str) and isinstance(self.arrival, float) and isinstance(self.payload, bytes)):
            return False
        return bool(self.checksum == record_checksum(self.stream, self.arrival, self.payload))

    def has_sound_marks(self, arrival: float) -> bool:
        if not isinstance(self.marks, bytes):
            return False
        if self.marks_checksum is None:
            return self.checksum is None and max(self.marks) <= SETTLED
        return bool(self.marks_checksum == marks_checksum(self.marks, arrival))

    def without_settled(self, marks: bytes) -> "Row | None":
        """None if the row cannot be trusted: a new checksum would hide its damage."""
        if not self.is_sound:
            return None
        items = [(origin, item) for origin, group in split(self.payload) for item in group]
        if len(items) != len(marks):
            return None
        unsettled = [mark != SETTLED for mark in marks]
        payload, marks = pack(compress(items, unsettled)), bytes(compress(marks, unsettled))
        return self._replace(
            payload=payload,
            checksum=record_checksum(self.stream, self.arrival, payload),
            owners=b"".join(set(trace_ids_of(payload))) if self.stream == Signal.TRACES else b"",
            marks=marks,
            marks_checksum=marks_checksum(marks, self.arrival),
        )

    def write(self, db: sqlite3.Connection) -> None:
        changed = self.payload, self.checksum, self.owners, self.id
        db.execute("UPDATE records SET payload = ?, checksum = ?, owners = ? WHERE id = ?", changed)
        db.execute("REPLACE INTO marks VALUES (?, ?, ?)", (self.id, self.marks, self.marks_checksum))


def record_checksum(stream: str, arrival: float, payload: bytes) -> int:
    return checksum(payload, stream.encode() + _pack_time(arrival))


def marks_checksum(marks: bytes, arrival: float) -> int:
    return checksum(marks, _pack_time(arrival))


def summary(for_backend: bool, db: sqlite3.Connection) -> sqlite3.Cursor:
    """By lane and by whether they can be read now: the rows' first and last id, count, size, first and last arrival."""
    arrival = f"CASE WHEN arrival BETWEEN 0 AND {MAX_UPTIME} THEN arrival END"
    query = f"""SELECT {_LANE}, ? OR for_backend IS 0, min(id), max(id), count(*), sum(length(payload) + ?),
                ifnull(min({arrival}), 0), ifnull(max({arrival}), 0) FROM records GROUP BY 1, 2"""
    return db.execute(query, [for_backend, OVERHEAD])


def fetch(numbers: Iterable[int], db: sqlite3.Connection) -> list[Row]:
    query = """SELECT id, stream, arrival, payload, records.checksum, owners, marks, marks.checksum
               FROM records LEFT JOIN marks ON record = id WHERE id = ?"""
    return [Row(*row) for number in numbers for row in db.execute(query, [number]).fetchall()]


def next_of(lane: Lane, for_backend: bool, db: sqlite3.Connection) -> tuple[list[Row], int, object]:
    """The lane's next rows, then the id and arrival of the row to go on from."""
    ours = f"{_LANE} = :lane AND (:all OR for_backend IS 0)"
    scan = f"SELECT id, arrival, {ours}, length(payload) FROM records WHERE id BETWEEN :next AND :last ORDER BY id"
    bounds = {"lane": str(lane.name), "all": for_backend, "next": lane.next_id, "last": lane.last_id}
    numbers: list[int] = []
    total = 0
    with contextlib.closing(db.execute(scan, bounds)) as found:
        for scanned, (number, arrival, is_ours, size) in enumerate(found):
            if (total >= READ_BYTES or scanned >= _ROWS_AT_ONCE) and number > lane.next_id:
                return fetch(numbers, db), number, arrival
            if is_ours:
                numbers.append(number)
                total += size or 0
    return fetch(numbers, db), lane.last_id + 1, None
