"""Paces a provider's calls across every process that shares a data directory."""

import asyncio
import os
import struct
import time
from pathlib import Path
from typing import TYPE_CHECKING

from tracegrade.errors import ConfigError
from tracegrade.paths import data_dir, make_private

if TYPE_CHECKING:
    from filelock import BaseFileLock

_NUMBER = struct.Struct("<d")
_SMALLEST_SHARE = 0.01  # a replica that has just lost its partitions still finishes its traces
_claims: dict[Path, "BaseFileLock"] = {}


def set_rate_share(fraction: float) -> None:
    """Give this data directory's processes `fraction` of each rate limit, for as long as this process lives."""
    if not 0 <= fraction <= 1:
        raise ConfigError(f"A share of the rate limits is between 0 and 1, not {fraction!r}.")
    folder = _folder(data_dir())
    with _lock(folder / "lock"):
        _write(folder / "share", fraction)
        if folder not in _claims:
            _claims[folder] = _lock(folder / "share.lock")
        _try(_claims[folder])


class Pace:
    """Spaces one provider's calls, by a file that says when the next is due. A second's calls may go at once."""

    def __init__(self, data: Path, provider: str, per_minute: float) -> None:
        self._folder = _folder(data)
        self._file = self._folder / provider
        self._lock = _lock(self._folder / "lock")
        self._claim = _lock(self._folder / "share.lock")
        self._per_minute = per_minute
        self._queue = asyncio.Lock()

    async def wait(self) -> None:
        # Nothing is reserved ahead, so a call that gives up waiting costs the others nothing.
        async with self._queue:
            while (seconds := self._take()) > 0:
                await asyncio.sleep(min(seconds, 1))

    def _take(self) -> float:
        if not _try(self._lock):
            return 0.002
        try:
            interval = 60 / (self._per_minute * self._share())
            now = time.time()
            due = max(_read(self._file, now), now)
            if due > now + 1 + 60 / (self._per_minute * _SMALLEST_SHARE):  # the clock was set back
                due = now
            if (early := due - now - max(1 - interval, 0)) <= 0:
                _write(self._file, due + interval)
            return early
        finally:
            self._lock.release()

    def _share(self) -> float:
        share = _read(self._folder / "share", 1.0)
        if share < 1 and _try(self._claim):  # whoever set it has gone
            self._claim.release()
            _write(self._folder / "share", share := 1.0)
        return max(share, _SMALLEST_SHARE)


def _folder(data: Path) -> Path:
    return make_private(make_private(data) / "judge-rates")


def _lock(path: Path) -> "BaseFileLock":
    from filelock import FileLock

    return FileLock(path, thread_local=False)


def _try(lock: "BaseFileLock") -> bool:
    try:
        lock.acquire(blocking=False)
    except TimeoutError:
        return False
    return True


def _read(path: Path, default: float) -> float:
    try:
        return float(_NUMBER.unpack(path.read_bytes())[0])
    except (FileNotFoundError, struct.error):
        return default


def _write(path: Path, number: float) -> None:
    # In place: truncating makes some file systems flush.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
        file.write(_NUMBER.pack(number))
