"""Runs in the collector under test. Another process can shift its wall clock, and ask what memory it has in use."""

import ctypes
import mmap
import os
import signal
import sys
import time

_OBJECT_BYTES = 100  # about the mean of what Python allocates itself

with open(os.environ["CHAOS_CLOCK_FILE"], "rb") as file:
    _shift = memoryview(mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ)).cast("q")
_true_ns = time.time_ns
time.time_ns = lambda: _true_ns() + _shift[0] * 10**9
time.time = lambda: time.time_ns() / 1e9


class _Mallinfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def _tell_bytes_in_use(*_):
    """Resident memory also has the gaps that a burst leaves between what lives on."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    *_, mapped, _, _, allocated, _, _ = mallinfo().counts
    print(f"bytes in use: {mapped + allocated + sys.getallocatedblocks() * _OBJECT_BYTES}", file=sys.stderr)


signal.signal(signal.SIGUSR1, _tell_bytes_in_use)
