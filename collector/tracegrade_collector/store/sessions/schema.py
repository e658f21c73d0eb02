"""The format of `sessions.db`. tests/formats/ holds a sample of each, which every later release must open."""

from tracegrade_collector.store.disk.file import Layout

FORMAT = 2
_SINCE_2 = """
CREATE INDEX IF NOT EXISTS whole_sessions ON sessions (touched) WHERE loss IS NULL;
CREATE INDEX IF NOT EXISTS large_sessions ON sessions (size) WHERE loss IS NULL AND size > 16384;
-- The size of the sessions that are whole, which the cap is on.
CREATE TABLE IF NOT EXISTS total (id INTEGER PRIMARY KEY CHECK (id = 1), size INTEGER NOT NULL);
INSERT OR IGNORE INTO total SELECT 1, ifnull(sum(size), 0) FROM sessions;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON sessions BEGIN UPDATE total SET size = size + new.size; END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON sessions BEGIN UPDATE total SET size = size - old.size; END;
CREATE TRIGGER IF NOT EXISTS resized AFTER UPDATE OF size ON sessions
    BEGIN UPDATE total SET size = size + new.size - old.size; END
"""
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS sessions (
    key BLOB PRIMARY KEY,
    version INTEGER NOT NULL,  -- names its last change
    due INTEGER NOT NULL,      -- it has changed since it was scored
    seen REAL NOT NULL,        -- its last turn, on a clock that stops with the collector
    touched REAL NOT NULL,     -- the same, on the wall clock
    part INTEGER NOT NULL,     -- its partition of a shared journal
    first INTEGER NOT NULL,    -- and its first record there
    size INTEGER NOT NULL DEFAULT 0,  -- of its turns, while it is whole. If they add up to another, one has vanished
    loss TEXT                  -- why it lacks a turn. It then keeps only a stand-in for its last one
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS due_sessions ON sessions (part, seen) WHERE due;
CREATE INDEX IF NOT EXISTS shared_sessions ON sessions (part, first) WHERE first >= 0;
CREATE INDEX IF NOT EXISTS old_sessions ON sessions (touched);
CREATE TABLE IF NOT EXISTS turns (
    session BLOB NOT NULL REFERENCES sessions ON DELETE CASCADE, trace_id BLOB NOT NULL, start INTEGER NOT NULL,
    turn BLOB NOT NULL, checksum INTEGER, UNIQUE (session, trace_id)
);
{_SINCE_2}
"""
_FROM_1 = f"""
ALTER TABLE sessions ADD size INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD loss TEXT;
ALTER TABLE turns ADD checksum INTEGER;
UPDATE sessions SET size = (SELECT ifnull(sum(length(turn)), 0) FROM turns WHERE session = key);
{_SINCE_2}
"""
# Turns whose session has vanished get one whose size shows that it is damaged.
_AFTER_REBUILD = """
INSERT OR IGNORE INTO sessions (key, version, due, seen, touched, part, first)
    SELECT DISTINCT session, 1, 1, 0, CAST(strftime('%s') AS REAL), 0, -1 FROM turns
"""
# Reading all of it at each start would take minutes, so damage is repaired when a statement meets it.
LAYOUT = Layout(
    "sessions",
    FORMAT,
    _SCHEMA,
    "turns",
    upgrades={1: _FROM_1},
    after_rebuild=_AFTER_REBUILD,
    checked_at_start=False,
    keyed_table="sessions",
)
