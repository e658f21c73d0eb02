"""Decides which texts the store may hold: those that many traces share, and that name nobody.

Until a text is known to be shared it stays in memory, and the store gets 16 bits of its checksum. That is enough to
find it among the few shared texts of its column later, and too little to confirm a guess at an id or an address.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from zlib import crc32

from tracegrade import pii
from tracegrade_collector.results import SERVICE

MIN_TRACES = 5
# Of the traces whose value in that column is not shared. One customer among hundreds stays below it.
_MIN_SHARE = 0.02
_MANY_TRACES = 20  # which are enough at any share, in a column with no more values than can be kept, such as tenants
_MAX_TEXTS, _MAX_SERVICES, _MAX_COLUMNS, _MAX_SCORERS = 200, 1000, 150, 100
_MAX_WAITING = 20_000
_SECONDS = 86_400  # after which the limits start again, so that old releases make room for new ones


@dataclass(slots=True)
class _Column:
    shared: set[str] = field(default_factory=set)
    waiting: Counter[str] = field(default_factory=Counter)
    waiting_traces: int = 0
    is_endless: bool = False  # it has had more values than can be kept, as ids do

    def is_common(self, text: str) -> bool:
        count = self.waiting[text]
        return count >= _MIN_SHARE * self.waiting_traces or (count >= _MANY_TRACES and not self.is_endless)


class Vocabulary:
    """Counts the texts of each column."""

    def __init__(self) -> None:
        self._start_again()

    def _start_again(self) -> None:
        self._since = time.monotonic()
        self._columns: dict[tuple[str, str], _Column] = defaultdict(_Column)
        self._in_use: set[tuple[str, str]] = set()
        self._scorers: set[str] = set()
        self._waiting = 0

    def has_room_for(self, scorer: str) -> bool:
        if len(self._scorers) < _MAX_SCORERS:
            self._scorers.add(scorer)
        return scorer in self._scorers

    def shared(self, name: tuple[str, str], texts: list[str], cells: Iterable[str]) -> list[str]:
        """Count the traces that have each of these texts, given a cell for each, and give those that may be stored."""
        if time.monotonic() - self._since > _SECONDS:
            self._start_again()
        if self._waiting > _MAX_WAITING:
            self._forget_singles()
        column, is_service = self._columns[name], name == ("attribute", SERVICE)
        if not (unshared := set(texts) - column.shared):
            return texts
        new = Counter(filter(unshared.__contains__, cells))
        self._waiting -= len(column.waiting)
        column.waiting.update(new)
        column.waiting_traces += sum(new.values())
        column.is_endless |= len(column.shared) + len(column.waiting) > _MAX_TEXTS
        least = 1 if is_service else MIN_TRACES
        for text in sorted((each for each in new if column.waiting[each] >= least), key=new.__getitem__, reverse=True):
            if is_service:
                may_share = len(column.shared) < _MAX_SERVICES
            else:
                has_room = len(column.shared) < _MAX_TEXTS and (column.shared or len(self._in_use) < _MAX_COLUMNS)
                may_share = bool(has_room and column.is_common(text)) and not is_personal(name[1], text)
            if may_share:
                column.shared.add(text)
                column.waiting_traces -= column.waiting.pop(text)
                self._in_use.add(name)
        self._waiting += len(column.waiting)
        return [text for text in texts if text in column.shared]

    def _forget_singles(self) -> None:
        """Ids fill the memory. Their columns stay suspect, but less so as time passes."""
        for name, column in list(self._columns.items()):
            commonest = column.waiting.most_common(_MAX_WAITING // 2 // len(self._columns))
            column.waiting = Counter({text: count for text, count in commonest if count > 1})
            column.waiting_traces = max(column.waiting_traces // 2, column.waiting.total())
            if not column.shared and column.waiting_traces < MIN_TRACES:
                del self._columns[name]
        self._waiting = sum(len(column.waiting) for column in self._columns.values())


def is_personal(key: str, text: str) -> bool:
    """Whether it holds an address, a phone or card number, or a secret."""
    return bool(pii.find(text, label=key) or pii.find(key))


def digest_of(name: tuple[str, str], text: str) -> int:
    return (crc32(" ".join(name).encode()) & 0xFFFF) << 16 | crc32(text.encode()) & 0xFFFF
