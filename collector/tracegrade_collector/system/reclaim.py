"""Frees the memory that nothing uses any more."""

import gc

import psutil

from tracegrade_collector.system.tuning import release_memory

_BURST = 16 * 2**20
_GROWTH = 1.125


class Reclaimer:
    """Python looks for cycles when it has made many objects, but one exception's cycle can hold megabytes of spans."""

    def __init__(self) -> None:
        self.routed = 0  # bytes, since memory was last given back
        self._routed_before = 0
        self._process = psutil.Process()
        self._least = self._size()  # since garbage was last collected

    def sweep(self) -> None:
        """Call it about once a second."""
        size = self._size()
        if self.routed == self._routed_before > _BURST:  # a burst has ended
            self.routed = 0
            gc.collect()
            release_memory()
        elif size > self._least * _GROWTH:
            gc.collect(1)  # which meets each open trace only once
            self._least = size
        self._least, self._routed_before = min(self._least, size), self.routed

    def _size(self) -> int:
        return self._process.memory_info().rss
