"""Sets of rows as Python integers, one bit a row. Intersecting and counting a million takes a fraction of a ms."""

import random
import sys
from array import array
from collections.abc import Container, Sequence
from itertools import compress, count

_FROM_DIGITS = bytes.maketrans(b"01", b"\0\1")


def rows_with(column: bytes, wanted: Container[int]) -> int:
    """The rows whose byte is one of these."""
    digits = column.translate(bytes(b"01"[byte in wanted] for byte in range(256)))
    return int(digits[::-1] or b"0", 2)


def flags(rows: int) -> bytes:
    """A byte for each row up to the last in the set, as `itertools.compress` takes them."""
    return f"{rows:b}".encode()[::-1].translate(_FROM_DIGITS)


def listed(rows: int) -> "array[int]":
    return array("I", compress(count(), flags(rows)))


def drawn(rows: int, most: int) -> Sequence[int]:
    """The rows, or so many of them at random. The same rows give the same draw."""
    every = listed(rows)
    return every if len(every) <= most else sorted(random.Random(0).sample(every, most))


class Planes:
    """A column of codes as one set for each binary digit, so that a thousand values take the room of ten."""

    def __init__(self, codes: Sequence[int], highest: int) -> None:
        raw = array("H", codes).tobytes()
        halves = (raw[::2], raw[1::2]) if sys.byteorder == "little" else (raw[1::2], raw[::2])
        everything = (1 << len(codes)) - 1
        ones = [
            rows_with(halves[digit // 8], {byte for byte in range(256) if byte >> digit % 8 & 1})
            for digit in range(highest.bit_length())
        ]
        self._planes = [(everything ^ plane, plane) for plane in ones]

    def select(self, code: int, rows: int) -> int:
        """Those of the rows that have this code."""
        for digit, plane in enumerate(self._planes):
            rows &= plane[code >> digit & 1]
        return rows
