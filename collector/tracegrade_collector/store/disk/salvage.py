"""Reads rows straight from the pages of a damaged SQLite file (https://sqlite.org/fileformat2.html).

SQL stops at the first bad page, and cannot reach the intact pages below it. Nothing here trusts what it reads, so a
row may be wrong: callers check its shape, and its readers its checksum.
"""

import contextlib
import os
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tracegrade_collector.store.disk import wal

Value = int | float | str | bytes | None

FILE_HEADER_BYTES = 100
_MAGIC = b"SQLite format 3\0"
_PAGE_SIZES = {2**power for power in range(9, 17)}
_INDEX_INTERIOR, _TABLE_INTERIOR, _INDEX_LEAF, _TABLE_LEAF = 2, 5, 10, 13
_INTEGER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8}
_CONSTANTS = {0: None, 8: 0, 9: 1}
_FLOAT, _FIRST_STRING = 7, 12
_LONGEST_ROW_HEADER = 64
# How a table's cell starts: its size, its rowid, and the length of its header.
_CELL_START = re.compile(rb"(?=[\x80-\xff]{0,4}[\x00-\x7f][\x80-\xff]{0,6}[\x00-\x7f][\x03-\x18])")
_UNREADABLE = IndexError, ValueError, struct.error


class Row(NamedTuple):
    """A row as it was found on a page."""

    rowid: int | None
    values: list[Value]


def page_size_in(header: bytes) -> int | None:
    """None unless this is how a SQLite file starts."""
    if len(header) < FILE_HEADER_BYTES or not header.startswith(_MAGIC) or not set(header[18:20]) <= {1, 2}:
        return None
    size = int.from_bytes(header[16:18])
    size = 65536 if size == 1 else size
    return size if size in _PAGE_SIZES else None


class Wreck:
    """A damaged database, with what its write-ahead log has committed."""

    def __init__(self, path: Path, usual_page_size: int, stack: ExitStack) -> None:
        self._file = stack.enter_context(path.open("rb")).fileno()
        self._size = page_size_in(_read(self._file, FILE_HEADER_BYTES, 0)) or usual_page_size
        frames = wal.committed_frames(path, self._size)
        self._log = stack.enter_context(wal.log_of(path).open("rb")).fileno() if frames else self._file
        self._in_log = {frame.page: frame.offset for frame in frames if frame.page}
        self._in_file = -(-path.stat().st_size // self._size)
        self._last_page = self._in_file + len(frames)
        self._seen: set[int] = set()
        self._nameless = [frame.offset for frame in frames if not frame.page]  # pages of the log with no number
        self._cut_off = False  # the last walk met a page that may have had others below it
        self._unsound: list[bytes] = []  # pages that have yet to be searched for `scraps`
        tables = [*self._walk(1), *self.scraps()]
        self._roots = {row.values[1]: row.values[3] for row in tables if len(row.values) == 5}

    def rows_of(self, table: str) -> Iterator[Row]:
        root = self._roots.get(table)
        self._cut_off = bool(self._nameless) or not isinstance(root, int)
        if isinstance(root, int):
            yield from self._walk(root)

    def stray_rows(self, *, has_rowid: bool) -> Iterator[Row]:
        """Rows that may belong to the table that was read last, although its tree no longer leads to them."""
        if not self._cut_off:
            return
        skipped = self._seen | set(self._free_pages())
        kinds = (_TABLE_LEAF,) if has_rowid else (_INDEX_LEAF, _INDEX_INTERIOR)
        for number in sorted({*range(2, self._in_file + 1), *self._in_log} - skipped):
            if (page := self._page(number))[0] in kinds:
                yield from self._read_page(page, 0, [])
        for offset in self._nameless:
            yield from self._read_page(_read(self._log, self._size, offset), 0, [])

    def scraps(self) -> Iterator[Row]:
        """What is left on the damaged pages met so far. It may be an old, spoilt copy of a row that was read whole."""
        while self._unsound:
            page = self._unsound.pop(0)
            # The list of cells is at the start of a page, and the cells at its end, so they may have survived it.
            for found in _CELL_START.finditer(page):
                with contextlib.suppress(*_UNREADABLE):
                    yield self._cell(page, found.start(), has_rowid=True)

    def _page(self, number: int) -> bytes:
        """What is missing reads as zeros."""
        if number in self._in_log:
            return _read(self._log, self._size, self._in_log[number])
        return _read(self._file, self._size, (number - 1) * self._size) if number > 0 else bytes(self._size)

    def _free_pages(self) -> Iterator[int]:
        """They still hold the rows that were deleted."""
        trunk, seen = int.from_bytes(self._page(1)[32:36]), set()
        while trunk and trunk not in seen:
            seen.add(trunk)
            page = self._page(trunk)
            trunk, count = struct.unpack_from(">II", page)
            if count <= self._size // 4 - 2:
                yield from struct.unpack_from(f">{count}I", page, 8)

    def _walk(self, root: int) -> Iterator[Row]:
        waiting = [root]
        while waiting:
            number = waiting.pop()
            if number in self._seen:
                self._cut_off = True
                continue
            self._seen.add(number)
            children: list[int] = []
            yield from self._read_page(self._page(number), FILE_HEADER_BYTES if number == 1 else 0, children)
            waiting += reversed(children)

    def _read_page(self, page: bytes, start: int, children: list[int]) -> Iterator[Row]:
        """The rows of a page of a tree. The pages below it are added to `children`."""
        kind, count = page[start], int.from_bytes(page[start + 3 : start + 5])
        interior = kind in (_INDEX_INTERIOR, _TABLE_INTERIOR)
        pointers_at = start + (12 if interior else 8)
        sound = (interior or kind in (_INDEX_LEAF, _TABLE_LEAF)) and pointers_at + 2 * count <= len(page)
        pointers = struct.unpack_from(f">{count}H", page, pointers_at) if sound else ()
        for at in pointers:
            if interior:
                children.append(int.from_bytes(page[at : at + 4]))
            try:
                if kind != _TABLE_INTERIOR:
                    yield self._cell(page, at + 4 * interior, has_rowid=kind == _TABLE_LEAF)
            except _UNREADABLE:
                sound = False
        if interior:
            children.append(int.from_bytes(page[start + 8 : start + 12]))
        if not sound:
            self._cut_off = True
            self._unsound.append(page)

    def _cell(self, page: bytes, at: int, *, has_rowid: bool) -> Row:
        size, at = _varint(page, at)
        rowid, at = _varint(page, at) if has_rowid else (None, at)
        header_size, types = _row_header(page[at : at + _LONGEST_ROW_HEADER])
        if not types or header_size + sum(map(_width, types)) != size or size > self._last_page * self._size:
            raise ValueError("not a row")
        content = self._content(page, at, size, has_rowid=has_rowid)
        values, at = [], header_size
        for kind in types:
            values.append(_value(kind, content[at : at + _width(kind)]))
            at += _width(kind)
        return Row(rowid, values)

    def _content(self, page: bytes, at: int, size: int, *, has_rowid: bool) -> bytes:
        """A row's bytes: those in its cell, then those on its chain of overflow pages."""
        most = self._size - 35 if has_rowid else (self._size - 12) * 64 // 255 - 23
        if size <= most:
            return page[at : at + size].ljust(size, b"\0")
        least = (self._size - 12) * 32 // 255 - 23
        local = least + (size - least) % (self._size - 4)
        local = local if local <= most else least
        parts, number = [page[at : at + local]], int.from_bytes(page[at + local : at + local + 4])
        for _ in range(local, size, self._size - 4):
            overflow = self._page(number)
            parts.append(overflow[4:])
            # Where the link is lost, the next page of the file is the best guess.
            link = int.from_bytes(overflow[:4])
            number = link if 0 < link <= self._last_page else number + 1
        return b"".join(parts)[:size].ljust(size, b"\0")


def _read(file: int, size: int, offset: int) -> bytes:
    try:
        return os.pread(file, size, offset).ljust(size, b"\0")
    except (OSError, OverflowError):  # a bad sector, or a page number that is nonsense
        return bytes(size)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends. Those of nine bytes do not occur in our files."""
    number = 0
    for end in range(at, at + 8):
        number = number << 7 | data[end] & 0x7F
        if data[end] < 0x80:
            return number, end + 1
    raise ValueError("not a number")


def _row_header(data: bytes) -> tuple[int, list[int]]:
    """Its size, and the serial type of each value."""
    size, at = _varint(data, 0)
    types = []
    while at < size:
        kind, at = _varint(data, at)
        types.append(kind)
    return size, types


def _width(kind: int) -> int:
    if kind >= _FIRST_STRING:
        return (kind - _FIRST_STRING) // 2
    return 8 if kind == _FLOAT else _INTEGER_BYTES.get(kind, 0)


def _value(kind: int, data: bytes) -> Value:
    if kind >= _FIRST_STRING:
        return data.decode(errors="replace") if kind % 2 else data
    if kind == _FLOAT:
        return float(struct.unpack(">d", data)[0])
    return int.from_bytes(data, signed=True) if kind in _INTEGER_BYTES else _CONSTANTS.get(kind)
