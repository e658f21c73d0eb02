"""Opens the SQLite files of the data directory, each of which records its format version."""

import sqlite3
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from tracegrade.errors import ConfigError

_LOCK_SECONDS = 30


def open_store(
    path: Path, schema: str, version: int, *, page_size: int = 4096, upgrades: Mapping[int, str] | None = None
) -> sqlite3.Connection:
    """Open or create a store, in autocommit mode. `schema` must be safe to run twice (`IF NOT EXISTS`).

    `upgrades` has the script that takes each earlier version to the next. They all commit together, or none does.
    """
    try:
        with ExitStack() as on_failure:
            db = sqlite3.connect(path, timeout=_LOCK_SECONDS, isolation_level=None, check_same_thread=False)
            on_failure.callback(db.close)
            [(found,)] = db.execute("PRAGMA user_version")
            refuse_newer(path, found, version)
            if found <= 0:
                db.execute(f"PRAGMA page_size = {page_size}")
                _use_wal(db)
            if found < version:
                steps = [(upgrades or {})[step] for step in range(found, version)] if found > 0 else [schema]
                db.executescript(f"BEGIN IMMEDIATE; {'; '.join(steps)}; PRAGMA user_version = {version}; COMMIT")
            on_failure.pop_all()
    except sqlite3.Error as error:
        raise ConfigError(
            f"Cannot open {path}: {error}. Check its permissions and the free disk space, or move it away if it "
            "is damaged."
        ) from error
    return db


def _use_wal(db: sqlite3.Connection) -> None:
    """Where two processes create one file, SQLite fails this statement at once, without waiting for the lock."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


def refuse_newer(path: Path, found: int, version: int) -> None:
    if found > version:
        raise ConfigError(
            f"{path} has format version {found}, and this release reads version {version}. Upgrade tracegrade, "
            "or set TRACEGRADE_DATA_DIR to another folder."
        )
