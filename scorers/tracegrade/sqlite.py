"""Opens the SQLite files of the data directory, each of which records its format version."""

import sqlite3
from pathlib import Path

from tracegrade.errors import ConfigError


def open_store(path: Path, schema: str, version: int, *, page_size: int = 4096) -> sqlite3.Connection:
    """Open or create a store, in autocommit mode. `schema` must be safe to run twice (`IF NOT EXISTS`)."""
    try:
        db = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
        [(found,)] = db.execute("PRAGMA user_version")
        if found == 0:
            db.execute(f"PRAGMA page_size = {page_size}")
            db.execute("PRAGMA journal_mode = WAL")
            db.executescript(f"BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {version}; COMMIT")
    except sqlite3.Error as error:
        raise ConfigError(
            f"Cannot open {path}: {error}. Check its permissions and the free disk space, or move it away if it "
            "is damaged."
        ) from error
    if found not in (0, version):
        db.close()
        raise ConfigError(
            f"{path} has format version {found}, and this release reads version {version}. Upgrade tracegrade, "
            "or set TRACEGRADE_DATA_DIR to another folder."
        )
    return db
