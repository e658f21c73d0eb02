"""Shifts the wall clock of a Python process by the seconds in a file, which another process may change."""

import mmap
import os
import time

with open(os.environ["CHAOS_CLOCK_FILE"], "rb") as file:
    _shift = memoryview(mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ)).cast("q")
_true_ns = time.time_ns
time.time_ns = lambda: _true_ns() + _shift[0] * 10**9
time.time = lambda: time.time_ns() / 1e9
