"""Keeps freed memory for the next request."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8


def tune_allocator() -> None:
    """glibc maps each large buffer afresh, and the page faults cost more than everything we do with it."""
    if platform.libc_ver()[0] == "glibc":
        options = {_M_MMAP_THRESHOLD: 8 * 2**20, _M_TRIM_THRESHOLD: 32 * 2**20, _M_TOP_PAD: 4 * 2**20, _M_ARENA_MAX: 2}
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
