"""Damages the files of a data directory, as a failing disk would."""

import contextlib
import sqlite3


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def sql(path, script):
    """Run it, and leave nothing in the write-ahead log."""
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(f"{script}; PRAGMA wal_checkpoint(TRUNCATE)")


def replace_text(path, old, new):
    """Damage that no parser would notice."""
    sql(path, "")
    content = path.read_bytes()
    assert old in content and len(old) == len(new)
    path.write_bytes(content.replace(old, new))


def zero_root_page(path, table):
    sql(path, "")
    with contextlib.closing(sqlite3.connect(path)) as db:
        [(page, size)] = db.execute(
            "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = ?", [table]
        )
    overwrite(path, (page - 1) * size, bytes(4096))
