"""The format of `journal.db`. Changing it, or anything that is encoded into it, needs a migration.

tests/formats/ holds a sample of each format, which every later release must open.
"""

from pathlib import Path

from tracegrade_collector.store import TRACE_LOGS
from tracegrade_collector.store.disk.database import Database
from tracegrade_collector.store.disk.file import Layout, StoreFile
from tracegrade_collector.telemetry.metrics import Metrics

FORMAT = 2


def _expiring_tables(*tables: str) -> str:
    columns = "id INTEGER PRIMARY KEY, at REAL NOT NULL, value BLOB NOT NULL, checksum INTEGER"
    return "; ".join(f"CREATE TABLE IF NOT EXISTS {table} ({columns})" for table in tables)


_TABLES_SINCE_2 = _expiring_tables("partial_traces", "stored_turns", "lost_turns", "ordinary_spans", "ordinary_ids")
# A row of version 1 has no checksum.
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS records (
    id INTEGER PRIMARY KEY, stream TEXT NOT NULL, arrival REAL NOT NULL, for_backend INTEGER NOT NULL,
    payload BLOB NOT NULL, checksum INTEGER,
    owners BLOB  -- the ids of its traces, or the key of its session: who lacks a part if the payload is damaged
);
-- Apart from the records, so that a change does not rewrite a payload.
CREATE TABLE IF NOT EXISTS marks (record INTEGER PRIMARY KEY, marks BLOB NOT NULL, checksum INTEGER);
{_expiring_tables("closed", "copies", "receipts")};
CREATE TABLE IF NOT EXISTS state (key TEXT PRIMARY KEY, value BLOB NOT NULL);
{_TABLES_SINCE_2}
"""
# In version 1, one record of logs was both forwarded and joined to its traces. It keeps its place among the spans,
# and a copy is forwarded, unless its first mark says that it has been sent.
_OLD_GENAI_LOGS = "stream = 'logs' AND owners IS NULL AND instr(payload, CAST('gen_ai.' AS BLOB))"
_SPLIT_LOGS = f"""
INSERT INTO records (stream, arrival, for_backend, payload, owners)
    SELECT stream, arrival, for_backend, payload, x'' FROM records LEFT JOIN marks ON record = id
    WHERE {_OLD_GENAI_LOGS} AND ifnull(substr(marks, 1, 1), x'') NOT IN (x'01', x'03') ORDER BY id;
UPDATE records SET stream = '{TRACE_LOGS}' WHERE {_OLD_GENAI_LOGS}
"""
_FROM_1 = f"""
ALTER TABLE records ADD checksum INTEGER;
ALTER TABLE records ADD owners BLOB;
ALTER TABLE marks ADD checksum INTEGER;
ALTER TABLE closed ADD checksum INTEGER;
ALTER TABLE copies ADD checksum INTEGER;
ALTER TABLE receipts ADD checksum INTEGER;
{_TABLES_SINCE_2};
{_SPLIT_LOGS}
"""
_AFTER_REBUILD = f"DELETE FROM marks WHERE record NOT IN (SELECT id FROM records); {_SPLIT_LOGS}"
_LAYOUT = Layout("journal", FORMAT, _SCHEMA, "records", 65536, {1: _FROM_1}, _AFTER_REBUILD)


def open_journal_database(data_dir: Path, metrics: Metrics) -> Database:
    # Every span is deleted from here, so overwriting would double the writes.
    database = Database(StoreFile(data_dir / "journal.db", _LAYOUT, metrics), cache_mb=12, overwrites=False)
    database.open_now()
    return database


def stored_salt(database: Database) -> bytes:
    """Random bytes that stay the same for this data directory. Call it at start-up only."""
    database.connection.execute("INSERT OR IGNORE INTO state VALUES ('salt', randomblob(16))")
    [(salt,)] = database.connection.execute("SELECT CAST(value AS BLOB) FROM state WHERE key = 'salt'")
    return bytes(salt)
