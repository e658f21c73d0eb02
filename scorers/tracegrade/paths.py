"""Where the journal, the registry and stored runs live."""

import os
from pathlib import Path

import platformdirs

from tracegrade.errors import ConfigError


def data_dir() -> Path:
    """`TRACEGRADE_DATA_DIR`, or the platform's user data folder. It may not exist yet."""
    return Path(os.environ.get("TRACEGRADE_DATA_DIR") or platformdirs.user_data_dir("tracegrade")).expanduser()


def make_private(folder: Path) -> Path:
    """Create the data directory, for its owner alone: it holds conversations, and code that the collector runs."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        stat = folder.stat()
        # A mounted volume may belong to another user, who chose its mode.
        if stat.st_mode & 0o077 and hasattr(os, "getuid") and stat.st_uid == os.getuid():
            folder.chmod(0o700)
    except OSError as error:
        raise ConfigError(
            f"Cannot use {folder} as the data directory ({error.strerror}). Set TRACEGRADE_DATA_DIR to a folder "
            "that you can write to."
        ) from error
    return folder
