"""Settings of the C allocator and the system that suit a process with large buffers and many connections."""

import contextlib
import ctypes
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8
_ENOUGH_FILES = 65_536
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_allocator() -> None:
    """glibc maps each large buffer afresh, and the page faults cost more than everything we do with it."""
    options = {_M_MMAP_THRESHOLD: 8 * 2**20, _M_TRIM_THRESHOLD: 32 * 2**20, _M_TOP_PAD: 4 * 2**20, _M_ARENA_MAX: 2}
    if _GLIBC:
        for option, value in options.items():
            _GLIBC.mallopt(option, value)


def release_memory() -> None:
    """Give back what a burst has left free."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def raise_file_limit() -> int:
    """Gives the new limit on open files. The usual 1,024 is there for programs that use `select`."""
    import resource  # Windows has none, and `evaluate --export` imports this module

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    files = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return files


def tune_scheduler() -> None:
    """The same share of the CPU, but gRPC's threads no longer preempt the event loop for every small request."""
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
