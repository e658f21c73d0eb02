"""What waits to be exported: what each caller handed in, and runs of its items."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

from tracegrade.otlp.groups import Item, Origin, items_of, split

Done = Callable[[], None]
Progress = Callable[[range], None]

_ITEM_FRAME, _ORIGIN_FRAME = 6, 12  # the most bytes that protobuf puts around each
_OVERHEAD = 500  # bytes that a queued export costs besides its payload
_GONE: Item = Origin(b"", b""), b""
_numbers = count()


class PendingExport:
    """One caller's items, or its request, which stays bytes unless it has to be cut.

    `done` is called once every item is accepted, parked or let go. Before that, `progress` is called with the
    positions of those that are.
    """

    __slots__ = ("_done", "_left", "_offsets", "_progress", "count", "items", "number", "payload", "size", "weight")

    def __init__(
        self, content: bytes | Sequence[Item], count: int, done: Done, progress: Progress | None = None
    ) -> None:
        self.payload, self.items = (content, []) if isinstance(content, bytes) else (b"", list(content))
        self._done, self._progress = done, progress
        self.count = self._left = count
        self.number = next(_numbers)
        self._offsets = _offsets_of(self.items) if self.items else []
        self.size = self._offsets[-1] + _envelope(self.items[0][0]) if self.items else len(self.payload)
        self.weight = self.size + _OVERHEAD  # the memory that it still takes

    def run(self, start: int, stop: int) -> "Run":
        offsets = self._unpacked()
        return Run(self, start, stop, offsets[stop] - offsets[start] + _envelope(self.items[start][0]))

    def stop_within(self, start: int, size: float) -> int:
        """Where a run from `start` must stop to stay within `size`. It has at least one item."""
        offsets = self._unpacked()
        return max(bisect_right(offsets, offsets[start] + size - _envelope(self.items[start][0])) - 1, start + 1)

    def finish(self, start: int, stop: int) -> list[Done]:
        """Forget these items, and give the callback that is due, if any."""
        self._left -= stop - start
        if not self._left:
            self.weight = 0
            return [self._done]
        self.weight -= sum(len(item) for _, item in self.items[start:stop])
        self.items[start:stop] = [_GONE] * (stop - start)  # one item that is left must not pin the rest
        return [partial(self._progress, range(start, stop))] if self._progress else []

    def _unpacked(self) -> list[int]:
        if self.payload:
            self.items = items_of(split(self.payload))
            self.payload, self._offsets = b"", _offsets_of(self.items)
        return self._offsets


class Run(NamedTuple):
    """Items of one export that follow each other. `size` is about that of a request that holds them, and no less."""

    export: PendingExport
    start: int
    stop: int
    size: int

    @property
    def items(self) -> int:
        return self.stop - self.start

    @property
    def rank(self) -> tuple[int, int]:
        return self.export.number, self.start

    def cut(self, at: int) -> tuple[list["Run"], list["Run"]]:
        """What is before position `at`, and the rest. Either may be nothing."""
        if not self.start < at < self.stop:
            return ([self], []) if at >= self.stop else ([], [self])
        return [self.export.run(self.start, at)], [self.export.run(at, self.stop)]

    def cut_to(self, size: float) -> tuple[list["Run"], list["Run"]]:
        if self.size <= size or self.items == 1:
            return [self], []
        return self.cut(self.export.stop_within(self.start, size))


def take_batch(runs: deque[Run], cut_at: float, gather: float, *, fills: bool = False) -> list[Run]:
    """Remove the next request. A run over `cut_at` bytes is cut, and whole ones are added up to `gather`.

    If it `fills`, another is cut too, rather than leave much of the request empty.
    """
    batch, rest = runs.popleft().cut_to(cut_at)
    runs.extendleft(rest)
    size = batch[0].size
    while runs and not rest and size + runs[0].size <= gather:
        size += runs[0].size
        batch.append(runs.popleft())
    if fills and runs and not rest and size < 0.8 * gather:
        [first], rest = runs[0].cut_to(gather - size)
        if size + first.size <= gather:
            runs.popleft()
            runs.extendleft(rest)
            batch.append(first)
    return batch


def cut_after(runs: list[Run], items: int) -> tuple[list[Run], list[Run]]:
    """The first so many items, and the rest."""
    first, rest = [], []
    for run in runs:
        before, after = run.cut(run.start + items)
        first += before
        rest += after
        items -= run.items
    return first, rest


def _offsets_of(items: list[Item]) -> list[int]:
    """Where each item would start in a request that has them all, not counting the first origin."""
    offsets, end, last = [0], 0, items[0][0]
    for origin, item in items:
        end += len(item) + _ITEM_FRAME + (0 if origin is last else _envelope(origin))
        offsets.append(end)
        last = origin
    return offsets


def _envelope(origin: Origin) -> int:
    return len(origin.resource) + len(origin.scope) + _ORIGIN_FRAME
