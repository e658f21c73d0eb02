"""Runs, their rows and people's labels, in one SQLite file of the data directory."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tracegrade.errors import ConfigError, TracegradeError
from tracegrade.evaluation.datasets.files import read_bytes
from tracegrade.evaluation.runs.records import FORMAT_VERSION, Row, Run, encode
from tracegrade.paths import data_dir, make_private
from tracegrade.sqlite import open_store

_SCHEMA = """
CREATE TABLE IF NOT EXISTS runs (number INTEGER PRIMARY KEY AUTOINCREMENT, run_id TEXT NOT NULL UNIQUE, run BLOB);
CREATE TABLE IF NOT EXISTS rows (
    run INTEGER NOT NULL, position INTEGER NOT NULL, trace_id TEXT NOT NULL, row BLOB NOT NULL, spans BLOB NOT NULL,
    UNIQUE (run, position)
);
CREATE INDEX IF NOT EXISTS rows_by_trace ON rows (trace_id);
CREATE TABLE IF NOT EXISTS labels (assessment_id TEXT NOT NULL UNIQUE, trace_id TEXT NOT NULL, assessment BLOB);
CREATE INDEX IF NOT EXISTS labels_by_trace ON labels (trace_id)
"""
_NUMBER = "(SELECT number FROM runs WHERE run_id = ?)"
_decode_row = msgspec.json.Decoder(Row).decode
_decode_run = msgspec.json.Decoder(Run).decode


class RunStore:
    """The stored runs. It connects for each use, so that a result can be kept, shared between threads or pickled."""

    def __init__(self) -> None:
        self.path: Path = data_dir().absolute() / "runs.db"
        self._held: sqlite3.Connection | None = None

    @contextmanager
    def held_open(self) -> Iterator[None]:
        """One connection for every use in the block. SQLite writes its whole log back when the last one closes."""
        with self.connected() as self._held:
            try:
                yield
            finally:
                self._held = None

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        make_private(self.path.parent)
        try:
            if self._held:
                yield self._held
                return
            with closing(open_store(self.path, _SCHEMA, FORMAT_VERSION, page_size=16384)) as db:
                yield db
        except sqlite3.Error as error:
            raise TracegradeError(
                f"Cannot use {self.path}: {error}. Check the free disk space; `tracegrade runs delete` removes runs."
            ) from error

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self.connected() as db, db:
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("BEGIN IMMEDIATE")
            yield db

    def _select(self, query: str, *arguments: Any) -> Iterator[Any]:
        if self.path.exists():
            with self.connected() as db:
                yield from db.execute(query, arguments)

    def save(self, run: Run, rows: Iterable[Row] = ()) -> None:
        """Add or update the run and these rows of it. Doing so twice changes nothing."""
        with self._writing() as db:
            db.execute("INSERT OR IGNORE INTO runs (run_id) VALUES (?)", (run.run_id,))
            db.execute("UPDATE runs SET run = ? WHERE run_id = ?", (encode(run), run.run_id))
            [(number,)] = db.execute(f"SELECT {_NUMBER}", (run.run_id,))
            values = ((number, row.position, row.trace_id, encode(replace(row, spans=b"")), row.spans) for row in rows)
            db.executemany("INSERT OR REPLACE INTO rows VALUES (?, ?, ?, ?, ?)", values)

    def runs(self) -> list[Run]:
        """Newest first."""
        return [_decode_run(run) for (run,) in self._select("SELECT run FROM runs ORDER BY number DESC")]

    def find(self, reference: str) -> Run:
        """The run with this id or start of an id, the newest of this name, or the `latest`."""
        runs = self.runs()
        named = [run for run in runs if reference in (run.run_id, run.name)]
        if reference == "latest" and not named:
            named = runs
        started = [run for run in runs if len(reference) >= 4 and run.run_id.startswith(reference.lower())]
        if named or len(started) == 1:
            return (named or started)[0]
        if started:
            raise ConfigError(f"{len(started)} runs have an id that starts with {reference!r}. Give more of it.")
        raise ConfigError(
            f"There is no run file {reference!r}, and no such run in {self.path.parent}. "
            "`tracegrade runs list` shows the stored runs."
        )

    def rows(self, run_id: str, *, spans: bool) -> Iterator[Row]:
        columns = "row, spans" if spans else "row, x''"
        query = f"SELECT {columns} FROM rows WHERE run = {_NUMBER} ORDER BY position"
        for row, encoded in self._select(query, run_id):
            yield replace(_decode_row(row), spans=encoded)

    def rows_of_trace(self, trace_id: str) -> list[tuple[str, Row]]:
        """With the id of each one's run, oldest first."""
        query = "SELECT run_id, row, spans FROM rows JOIN runs ON rows.run = number WHERE trace_id = ? ORDER BY number"
        return [(run, replace(_decode_row(row), spans=spans)) for run, row, spans in self._select(query, trace_id)]

    def delete(self, run_id: str) -> None:
        """Labels go too, unless another run has their trace."""
        with self._writing() as db:
            db.execute(
                f"DELETE FROM labels WHERE trace_id IN (SELECT trace_id FROM rows WHERE run = {_NUMBER}) AND NOT "
                f"EXISTS (SELECT 1 FROM rows WHERE rows.trace_id = labels.trace_id AND run != {_NUMBER})",
                (run_id, run_id),
            )
            db.execute(f"DELETE FROM rows WHERE run = {_NUMBER}", (run_id,))
            db.execute("DELETE FROM runs WHERE run_id = ?", (run_id,))

    def add_labels(self, labels: Iterable[dict[str, Any]]) -> None:
        """One replaces any earlier label with its id."""
        with self._writing() as db:
            values = ((label["assessment_id"], label["trace_id"], encode(label)) for label in labels)
            db.executemany("INSERT OR REPLACE INTO labels VALUES (?, ?, ?)", values)

    def labels(self, trace_id: str | None = None) -> dict[str, list[dict[str, Any]]]:
        """By trace id, oldest first."""
        where, arguments = ("WHERE trace_id = ?", [trace_id]) if trace_id else ("", [])
        found: dict[str, list[dict[str, Any]]] = {}
        for owner, label in self._select(f"SELECT trace_id, assessment FROM labels {where} ORDER BY rowid", *arguments):
            found.setdefault(owner, []).append(msgspec.json.decode(label))
        return found


class _Header(msgspec.Struct):
    format: str
    version: int
    rows: int = 0
    run: msgspec.Raw = msgspec.Raw()
    labels: dict[str, list[dict[str, Any]]] = {}


class RunFile:
    """A run as JSON Lines: a header, and then one line a row. It reads like a `RunStore` of one run."""

    FORMAT = "tracegrade.run"

    def __init__(self, path: Path) -> None:
        raw = read_bytes(path)
        try:
            first, *lines = raw.decode(json.detect_encoding(raw)).strip().split("\n")
            header = msgspec.json.decode(first, type=_Header)
            if header.format != self.FORMAT or header.version != FORMAT_VERSION:
                raise ConfigError(
                    f"{path} has format {header.format} {header.version}, and this release reads {self.FORMAT} "
                    f"{FORMAT_VERSION}. Upgrade tracegrade."
                )
            self.run = _decode_run(header.run)
            self._rows = [_decode_row(line) for line in lines]
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ConfigError(
                f"{path} is not a saved run, or is damaged ({error}). `tracegrade runs save` and `result.save(path)` "
                "write one."
            ) from None
        if len(self._rows) != header.rows:
            raise ConfigError(f"{path} has {len(self._rows)} of its {header.rows} rows. Save the run again.")
        self._labels = header.labels

    @classmethod
    def lines(
        cls, run: Run, count: int, rows: Iterable[Row], labels: dict[str, list[dict[str, Any]]]
    ) -> Iterator[bytes]:
        yield encode(_Header(cls.FORMAT, FORMAT_VERSION, count, msgspec.Raw(encode(run)), labels)) + b"\n"
        for row in islice(rows, count):
            yield encode(row) + b"\n"

    def rows(self, run_id: str, *, spans: bool) -> Iterator[Row]:
        return iter(self._rows)

    def labels(self) -> dict[str, list[dict[str, Any]]]:
        return self._labels


def write_file(path: Path, parts: Iterable[bytes]) -> Path:
    """Whole or not at all, so that a failure does not cost the baseline that was there."""
    target = path.expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ConfigError(f"Cannot write {path}: it is not a regular file.")
    partial = target.with_name(f".{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.writelines(parts)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    return path
