"""The data directory: its lock, and its folder `damaged`."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

import filelock

from tracegrade.errors import ConfigError
from tracegrade.paths import make_private

# What is set aside holds conversations, so it is not kept for ever.
_SECONDS, _MAX_BYTES = 7 * 86_400, 256 * 2**20


def exclusive(data_dir: Path, if_taken: str = "") -> contextlib.AbstractContextManager[object]:
    """Keep a second collector out. `if_taken` replaces the usual error."""
    lock = filelock.FileLock(make_private(data_dir) / "collector.lock")
    try:
        return lock.acquire(timeout=1)  # `Scorer.start` takes it for a moment, to see whether a collector runs
    except filelock.Timeout:
        raise ConfigError(
            if_taken or f"Another collector is using {data_dir}. Stop it, or give this one its own TRACEGRADE_DATA_DIR."
        ) from None
    except OSError as error:
        raise ConfigError(f"Cannot write to {data_dir} ({error.strerror}). Set TRACEGRADE_DATA_DIR.") from None


class Quarantine:
    """Where damaged records and files are set aside. Its methods block, and raise `OSError`."""

    def __init__(self, data_dir: Path) -> None:
        self.folder = data_dir / "damaged"

    def keep(self, name: str, content: bytes) -> Path:
        path = self._place(name)
        path.touch(mode=0o600)
        path.write_bytes(content)
        return path

    def take(self, files: Iterable[Path]) -> None:
        """Move in those of the files that exist. Their new names keep a database and its log together."""
        prefix = self._place("")
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                file.chmod(0o600)
                os.utime(file.rename(f"{prefix}{file.name}"))

    def prune(self) -> None:
        """Delete what is too old, and what is over the cap. The newest stays, whatever its size."""
        files = [(file.stat(), file) for file in self.folder.glob("*") if file.is_file()]
        newer_bytes = 0
        for stat, file in sorted(files, key=lambda pair: -pair[0].st_mtime_ns):
            if newer_bytes > _MAX_BYTES or stat.st_mtime < time.time() - _SECONDS:
                file.unlink()
            newer_bytes += stat.st_size

    def _place(self, name: str) -> Path:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        return self.folder / f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{name}"
