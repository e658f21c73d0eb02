"""The registry's SQLite file. A name has one sampling setting, and its latest version is the one that runs."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from tracegrade.errors import ConfigError
from tracegrade.filters import compile_filter
from tracegrade.filters.rules import compile_rule
from tracegrade.paths import make_private
from tracegrade.registry.registration import Registration, ScorerSamplingConfig
from tracegrade.sqlite import open_store

FORMAT_VERSION = 2
_SCHEMA = """
CREATE TABLE IF NOT EXISTS scorers (
    name TEXT PRIMARY KEY,
    last_version INTEGER NOT NULL,  -- assessments name their version, so a deleted one's number is not reused
    rate REAL NOT NULL DEFAULT 0,
    filter_string TEXT,
    service TEXT,
    also_when TEXT,
    suspect_rate REAL NOT NULL DEFAULT 0
);
CREATE TABLE IF NOT EXISTS versions (
    name TEXT NOT NULL,
    version INTEGER NOT NULL,
    registered_at REAL NOT NULL,
    definition TEXT NOT NULL,  -- for display
    payload BLOB NOT NULL,
    PRIMARY KEY (name, version)
)
"""
_UPGRADES = {
    1: "ALTER TABLE scorers ADD also_when TEXT; ALTER TABLE scorers ADD suspect_rate REAL NOT NULL DEFAULT 0",
}
_SETTINGS = "rate, filter_string, service, also_when, suspect_rate"  # in the order of `Registration`
_SELECT = f"""
SELECT name, version, {_SETTINGS}, registered_at, definition, payload
FROM scorers JOIN versions USING (name)
WHERE version = coalesce(?, (SELECT max(version) FROM versions AS other WHERE other.name = scorers.name))
AND name = ?
"""


class Entry(NamedTuple):
    """One version of a scorer, with the sampling setting of its name."""

    name: str
    version: int
    rate: float
    filter_string: str | None
    service: str | None
    also_when: str | None
    suspect_rate: float
    registered_at: float
    definition: str
    payload: bytes
    damage: str | None = None  # if set, only the name can be relied on

    @property
    def registration(self) -> Registration:
        return Registration(
            self.version, self.rate, self.filter_string, self.service, self.also_when, self.suspect_rate
        )


class ScorerStore:
    """The registered scorers. Each call opens the file afresh, in case it was replaced. Only `add` creates it."""

    def __init__(self, data_dir: Path) -> None:
        self.path = data_dir / "registry.db"

    def latest(self, *, only_started: bool = False) -> list[Entry]:
        return self._select(None, "rate > 0 OR also_when NOT NULL" if only_started else "true")

    def get(self, name: str, version: int | None = None) -> Entry | None:
        return next(iter(self._select(version, "name = ?", name)), None)

    def add(self, name: str, payload: bytes, definition: str, service: str | None) -> Entry:
        make_private(self.path.parent)
        with self._transaction("IMMEDIATE") as db:
            db.execute("INSERT OR IGNORE INTO scorers (name, last_version) VALUES (?, 0)", (name,))
            db.execute(
                "UPDATE scorers SET last_version = last_version + 1, service = coalesce(?, service) WHERE name = ?",
                (service, name),
            )
            db.execute(
                "INSERT INTO versions SELECT name, last_version, ?, ?, ? FROM scorers WHERE name = ?",
                (time.time(), definition, payload, name),
            )
            return Entry(*db.execute(_SELECT, (None, name)).fetchone())

    def configure(self, name: str, config: ScorerSamplingConfig, service: str | None = None) -> None:
        """Change the settings that are not None. An empty filter, rule or service removes it."""
        with self._transaction("IMMEDIATE") as db:
            for row in db.execute(f"SELECT {_SETTINGS} FROM scorers WHERE name = ?", (name,)).fetchall():
                _, *settings = Registration(0, *row).changed(config, service)
                db.execute(f"UPDATE scorers SET ({_SETTINGS}) = (?, ?, ?, ?, ?) WHERE name = ?", (*settings, name))

    def delete(self, name: str, version: int | None) -> None:
        """Delete one version, or all. The name goes with its last version."""
        with self._transaction("IMMEDIATE") as db:
            db.execute("DELETE FROM versions WHERE name = ? AND version = coalesce(?, version)", (name, version))
            db.execute("DELETE FROM scorers WHERE name NOT IN (SELECT name FROM versions)")

    def _select(self, version: int | None, condition: str, *values: object) -> list[Entry]:
        """Each name is read apart, so that a damaged row or page costs only its scorer."""
        if not self.path.exists():
            return []
        with self._transaction("DEFERRED") as db:
            db.text_factory = partial(str, encoding="utf-8", errors="replace")
            names = db.execute(f"SELECT name FROM scorers WHERE {condition} ORDER BY name", values).fetchall()
            return [entry for (name,) in names if (entry := _entry(db, name, version))]

    @contextmanager
    def _transaction(self, mode: str) -> Iterator[sqlite3.Connection]:
        try:
            with closing(open_store(self.path, _SCHEMA, FORMAT_VERSION, upgrades=_UPGRADES)) as db, db:
                db.execute(f"BEGIN {mode}")
                yield db
        except sqlite3.Error as error:
            raise ConfigError(
                f"Cannot use the scorer registry {self.path}: {error}. Check its permissions and the free disk space."
            ) from error


def _entry(db: sqlite3.Connection, name: str, version: int | None) -> Entry | None:
    try:
        if (row := db.execute(_SELECT, (version, name)).fetchone()) is None:
            return None
        entry = msgspec.convert(row, Entry, builtin_types=[bytes])
        if not 0 <= entry.rate <= 1:
            raise ValueError(f"its sample rate is {entry.rate}")
        if not 0 <= entry.suspect_rate <= 1:
            raise ValueError(f"its suspect rate is {entry.suspect_rate}")
        if entry.filter_string:
            compile_filter(entry.filter_string)
        if entry.also_when is not None:
            compile_rule(entry.also_when)
        return entry
    except sqlite3.OperationalError:  # the file is at fault, not this row
        raise
    except (sqlite3.DatabaseError, ValueError) as error:
        damage = f"Its entry in the registry is damaged ({error}). Delete the scorer, and register it again."
        return Entry(str(name), 0, 0.0, None, None, None, 0.0, 0.0, "", b"", damage)
