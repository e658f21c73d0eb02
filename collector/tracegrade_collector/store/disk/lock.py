"""Keeps a second collector out of a data directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from tracegrade.errors import ConfigError
from tracegrade.paths import make_private


@contextmanager
def exclusive(data_dir: Path) -> Iterator[None]:
    lock = filelock.FileLock(make_private(data_dir) / "collector.lock")
    try:
        lock.acquire(timeout=1)  # `Scorer.start` takes it for a moment, to see whether a collector runs
    except filelock.Timeout:
        raise ConfigError(
            f"Another collector is using {data_dir}. Stop it, or give this one its own TRACEGRADE_DATA_DIR."
        ) from None
    except OSError as error:
        raise ConfigError(f"Cannot write to {data_dir} ({error.strerror}). Set TRACEGRADE_DATA_DIR.") from None
    try:
        yield
    finally:
        lock.release()
