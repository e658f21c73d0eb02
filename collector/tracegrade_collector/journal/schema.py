"""The format of `journal.db`. Changing it, or anything that is encoded into it, needs a migration.

tests/formats/ holds a sample of each format, which every later release must open.
"""

from pathlib import Path

from tracegrade.sqlite import open_store
from tracegrade_collector.journal.database import Database

FORMAT = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS records (
    id INTEGER PRIMARY KEY, stream TEXT NOT NULL, arrival REAL NOT NULL, for_backend INTEGER NOT NULL,
    payload BLOB NOT NULL
);
-- Apart from the records, so that a change does not rewrite a payload.
CREATE TABLE IF NOT EXISTS marks (record INTEGER PRIMARY KEY, marks BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS closed (id INTEGER PRIMARY KEY, at REAL NOT NULL, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS copies (id INTEGER PRIMARY KEY, at REAL NOT NULL, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS receipts (id INTEGER PRIMARY KEY, at REAL NOT NULL, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS state (key TEXT PRIMARY KEY, value BLOB NOT NULL)
"""


def open_journal_database(data_dir: Path) -> Database:
    return Database(open_store(data_dir / "journal.db", _SCHEMA, FORMAT, page_size=65536), cache_mb=12)


def stored_salt(database: Database) -> bytes:
    """Random bytes that stay the same for this data directory. Call it at start-up only."""
    database.connection.execute("INSERT OR IGNORE INTO state VALUES ('salt', randomblob(16))")
    return bytes(database.connection.execute("SELECT value FROM state WHERE key = 'salt'").fetchone()[0])
