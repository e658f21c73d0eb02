"""Frees the memory that nothing uses any more.

Python looks for cycles whenever its objects have grown by a number. Spans make no cycles, so that walks open traces
for nothing. And it comes too late for an exception's cycle, whose few objects can hold megabytes of spans.
"""

import asyncio
import gc
import time

import psutil

from tracegrade_collector.system.tuning import release_memory

_BUSY_CORES = 0.05
_GROWTH = 1.125
_YOUNG_SWEEPS, _FULL_SWEEPS = 30, 900
_YOUNG, _ALL = 1, 2  # generations. Collecting the young meets each open trace only once


async def reclaim_memory() -> None:
    """Takes the place of Python's own collections. Start it once start-up is over."""
    gc.freeze()  # what start-up made lives for good
    gc.disable()
    try:
        reclaimer = Reclaimer()
        while True:
            cpu = time.process_time()
            await asyncio.sleep(1)
            reclaimer.sweep(is_busy=time.process_time() - cpu > _BUSY_CORES)
    finally:
        gc.enable()


class Reclaimer:
    """Collects garbage when a burst has ended, when memory has grown, and now and then."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._least = self._process.memory_info().rss  # since memory was last given back
        self._sweeps, self._was_busy = 0, False

    def sweep(self, *, is_busy: bool) -> None:
        size, has_calmed = self._process.memory_info().rss, self._was_busy and not is_busy
        self._sweeps, self._was_busy, self._least = self._sweeps + 1, is_busy, min(self._least, size)
        if not self._sweeps % _YOUNG_SWEEPS:
            gc.collect(_YOUNG if self._sweeps % _FULL_SWEEPS else _ALL)
        if has_calmed or size > self._least * _GROWTH:
            gc.collect(_ALL if has_calmed else _YOUNG)
            release_memory()  # or the next garbage would first fill that, and each peak would be higher than the last
            self._least = size
