"""Bounds the scorer calls in flight."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager


class Slots:
    """A free slot goes to the earliest row that has no call running, and failing that to the earliest row.

    So in a busy run the judges of a row follow each other directly, and each finds the row's prompt prefix in the
    provider's cache. Started together, all but one would hold a slot only to wait for that.
    """

    def __init__(self, size: int) -> None:
        self._free = size
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}
        self._running: Counter[Hashable] = Counter()

    @asynccontextmanager
    async def one_for(self, row: Hashable) -> AsyncIterator[None]:
        """A waiter is cancelled only when the whole run is, so a slot that it was just given need not come back."""
        loop = asyncio.get_running_loop()
        turn = loop.create_future()
        self._waiting.setdefault(row, deque()).append(turn)
        loop.call_soon(self._hand_out)  # not at once: the rows that are ready by then get their share
        await turn
        try:
            yield
        finally:
            self._free += 1
            self._running[row] -= 1
            if not self._running[row]:
                del self._running[row]
            self._hand_out()

    def _hand_out(self) -> None:
        while self._free and self._waiting:
            row = next((row for row in self._waiting if row not in self._running), next(iter(self._waiting)))
            turn = self._waiting[row].popleft()
            if not self._waiting[row]:
                del self._waiting[row]
            if not turn.cancelled():
                self._free -= 1
                self._running[row] += 1
                turn.set_result(None)
