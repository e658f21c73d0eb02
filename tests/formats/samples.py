"""The samples of each release, which `write.py` made."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

each_release = pytest.mark.parametrize(
    "release", sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda folder: folder.name
)


def restore(dumps, data):
    data.mkdir(exist_ok=True)
    for dump in dumps.glob("*.sql"):
        with closing(sqlite3.connect(data / f"{dump.stem}.db")) as db:
            db.executescript(f"PRAGMA journal_mode = WAL; {dump.read_text()}")
