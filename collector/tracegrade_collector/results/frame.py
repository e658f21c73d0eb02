"""Rows as columns of numbers, so that a million of them need no Python object each."""

import math
from array import array
from collections.abc import Collection, Iterable
from enum import StrEnum
from itertools import compress
from typing import Any

import msgspec

from tracegrade_collector.results import SERVICE, Verdict
from tracegrade_collector.results.vocabulary import digest_of

_MAX_CODE = 2**16 - 1
_ID = 16
_SCORED = (Verdict.PASSED, Verdict.FAILED, Verdict.NEUTRAL)


class Field(StrEnum):
    """What a column holds. Those of a score are named as in `Score`."""

    KEY = "key"
    TIME = "time"
    ATTRIBUTE = "attribute"
    VERDICT = "verdict"
    SAMPLED = "sampled"
    RATE = "rate"
    NUMBER = "number"
    VERSION = "version"
    CATEGORY = "category"


Name = tuple[Field, str]  # with the name of the attribute or the scorer
TEXTS = (Field.ATTRIBUTE, Field.VERSION, Field.CATEGORY)
OF_SCORES = (Field.VERDICT, Field.SAMPLED, Field.RATE, Field.NUMBER, Field.VERSION, Field.CATEGORY)
_BLANKS: dict[Field, "array[Any]"] = {
    Field.KEY: array("Q", [0]),
    Field.TIME: array("d", [0]),
    Field.VERDICT: array("B", [0]),
    Field.SAMPLED: array("B", [0]),
    Field.RATE: array("f", [0]),
    Field.NUMBER: array("d", [math.nan]),
    **{field: array("H", [0]) for field in TEXTS},
}


class Block(msgspec.Struct, array_like=True):
    """Rows as they are stored. In a column of texts, a cell is 0 for none, or a position in its list from 1."""

    trace_ids: bytes
    columns: list[tuple[Field, str, list[str], bytes]]
    # Texts that too few traces had shared yet: each one's row, and a digest that is too short to give it away.
    rare_keys: bytes = b""
    rare_digests: bytes = b""

    def __len__(self) -> int:
        return len(self.trace_ids) // _ID


class Frame:
    """Blocks, end to end. With a `service`, only its rows."""

    def __init__(self, blocks: Iterable[Block] = (), service: str | None = None) -> None:
        self.trace_ids = bytearray()
        self._service = service
        self._cells: dict[Name, array[Any]] = {}  # a column ends after the last block that has it
        self._codes: dict[Name, dict[str, int]] = {}
        self._rare_keys, self._rare_digests = array("Q"), array("I")
        for block in blocks:
            self.add(block)

    def __len__(self) -> int:
        return len(self.trace_ids) // _ID

    def names(self, field: Field) -> list[str]:
        return [name for its_field, name in self._cells if its_field is field]

    def cells(self, field: Field, name: str = "") -> "array[Any]":
        if (cells := self._cells.get((field, name))) is None:
            cells = self._cells[field, name] = _BLANKS[field][:0]
        if missing := len(self) - len(cells):
            cells += _BLANKS[field] * missing
        return cells

    def texts(self, field: Field, name: str) -> list[str]:
        return list(self._codes.get((field, name), ()))

    def rows_of(self, keys: Collection[int]) -> dict[int, int]:
        """The row that has each of these keys."""
        return {key: row for row, key in enumerate(self.cells(Field.KEY)) if key in keys} if keys else {}

    def add(self, block: Block) -> None:
        wanted = None if self._service is None else _rows_of_service(block, self._service)
        if wanted is not None and 1 not in wanted:
            return
        if wanted is not None and 0 not in wanted:
            wanted = None
        for field, name, texts, data in block.columns:
            new = array(_BLANKS[field].typecode, data)
            if wanted:
                new = array(new.typecode, compress(new, wanted))
                if field in TEXTS and not any(new):
                    continue
            if texts:
                known = self._codes.setdefault((field, name), {})
                new = recoded(new, [0, *(known.get(text) or _new_code(known, text) for text in texts)])
            self.cells(field, name).extend(new)
        self.trace_ids += _chosen_ids(block.trace_ids, wanted) if wanted else block.trace_ids
        self._rare_keys.frombytes(block.rare_keys)
        self._rare_digests.frombytes(block.rare_digests)

    def complete(self) -> None:
        """Call it after the last block."""
        self._merge_repeats()
        self._fill_in_rare()

    def _fill_in_rare(self) -> None:
        """Give the first traces that had a text that text, if enough others have had it since."""
        meanings: dict[int, tuple[Name, int] | None] = {}
        for name, codes in self._codes.items() if self._rare_keys else ():
            for text, code in codes.items():
                digest = digest_of(name, text)
                meanings[digest] = None if digest in meanings else (name, code)
        pairs = zip(self._rare_keys, self._rare_digests, strict=True)
        found = [(key, meaning) for key, digest in pairs if (meaning := meanings.get(digest))]
        rows = self.rows_of({key for key, _ in found})
        for key, (name, code) in found:
            if key in rows:
                self.cells(*name)[rows[key]] = code
        self._rare_keys, self._rare_digests = array("Q"), array("I")

    def _merge_repeats(self) -> None:
        """Make one row of all that have the same key."""
        keys = self.cells(Field.KEY)
        if len(set(keys)) == len(keys):
            return
        first: dict[int, int] = {}
        wanted = bytearray(first.setdefault(key, row) == row for row, key in enumerate(keys))
        pairs = [(first[key], row) for row, key in enumerate(keys) if not wanted[row]]
        del first
        for name in self.names(Field.ATTRIBUTE):
            cells = self.cells(Field.ATTRIBUTE, name)
            for kept, later in pairs:
                cells[kept] = cells[kept] or cells[later]
        for name in self.names(Field.VERDICT):
            verdicts, sampled, *_ = columns = [self.cells(field, name) for field in OF_SCORES]
            for kept, later in pairs:
                # The later wins, but a skip takes the place of no score, nor a targeted result that of the sample's.
                old, new = (verdicts[kept] in _SCORED, sampled[kept]), (verdicts[later] in _SCORED, sampled[later])
                if verdicts[later] and new >= old:
                    for cells in columns:
                        cells[kept] = cells[later]
        self._keep(wanted)

    def keep_between(self, since: float, until: float) -> None:
        times = self.cells(Field.TIME)
        if times and not since <= min(times) <= max(times) < until:
            self._keep(bytearray(since <= time < until for time in times))

    def _keep(self, wanted: bytearray) -> None:
        for name, cells in self._cells.items():
            self._cells[name] = array(cells.typecode, compress(cells, wanted))
        self.trace_ids = _chosen_ids(self.trace_ids, wanted)

    def block(self) -> Block:
        """All of it, without what is still rare."""
        self.complete()
        columns = [(*name, self.texts(*name), self.cells(*name).tobytes()) for name in list(self._cells)]
        return Block(bytes(self.trace_ids), columns)


def _new_code(known: dict[str, int], text: str) -> int:
    return known.setdefault(text, len(known) + 1) if len(known) < _MAX_CODE else 0


def recoded(cells: "array[int]", codes: list[int]) -> "array[int]":
    if max(len(codes) - 1, *codes) < 256:  # then one byte of each cell is 0, and stays so
        return array("H", cells.tobytes().translate(bytes(codes).ljust(256)))
    return array("H", [codes[code] for code in cells])


def _rows_of_service(block: Block, service: str) -> bytes:
    for field, name, texts, data in block.columns:
        if (field, name) == (Field.ATTRIBUTE, SERVICE) and service in texts:
            return bytes(map((texts.index(service) + 1).__eq__, array("H", data)))
    return b""


def _chosen_ids(trace_ids: bytes | bytearray, wanted: bytes | bytearray) -> bytearray:
    chosen = bytearray()
    for start in compress(range(0, len(trace_ids), _ID), wanted):
        chosen += trace_ids[start : start + _ID]
    return chosen
