"""Opens one of the collector's SQLite files. A damaged one is built again from the rows that can still be read."""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from isal.isal_zlib import crc32

from tracegrade.errors import ConfigError
from tracegrade.sqlite import open_store, refuse_newer
from tracegrade_collector.store.disk import wal
from tracegrade_collector.store.disk.data_dir import Quarantine
from tracegrade_collector.store.disk.salvage import FILE_HEADER_BYTES, Row, Wreck, page_size_in
from tracegrade_collector.telemetry.logs import log, warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics

# The plain SQLITE_ERROR is what a missing table or a garbled schema gives.
_DAMAGE_CODES = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR
_PLAUSIBLE_VERSIONS = range(2**16)
_TYPES = {"INTEGER": int, "REAL": int | float, "TEXT": str, "BLOB": bytes}
_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"


@dataclass(frozen=True)
class Layout:
    """The format of a file. A new version may only add columns at the end of a table, each with a default."""

    store: str  # its name in the metrics
    version: int
    schema: str
    main_table: str  # its rows have a shape of their own, so they are recognised anywhere in the file
    page_size: int = 4096
    upgrades: Mapping[int, str] = field(default_factory=dict)  # from each earlier version to the next
    after_rebuild: str = ""
    checked_at_start: bool = True  # which reads all of it
    keyed_table: str = ""  # one WITHOUT ROWID, whose rows are recognised anywhere too


def checksum(content: bytes, context: bytes = b"") -> int:
    """For a row: SQLite itself notices damage only to the structure of a file."""
    return crc32(content, crc32(context))


def is_damage(error: BaseException | None) -> bool:
    code = getattr(error, "sqlite_errorcode", 0)
    return code & 0xFF in _DAMAGE_CODES or code == sqlite3.SQLITE_IOERR_SHORT_READ


class Damaged(Exception):
    """The file must be rebuilt. The message says how that shows."""


class StoreFile:
    """One SQLite file. `open` and `rebuild` block, need this process to have no connection, and raise `ConfigError`."""

    def __init__(self, path: Path, layout: Layout, metrics: Metrics) -> None:
        self.path, self.layout, self._metrics = path, layout, metrics
        self._quarantine = Quarantine(path.parent)
        self._rebuilt = path.with_name(f"{path.name}.rebuilt")
        self.builds = 0  # how often this process has made the file anew, empty or from a damaged one
        metrics.damaged[layout.store,] += 0  # a rebuild counts from a thread, where it must not add a series

    def refuse_newer(self) -> None:
        with contextlib.suppress(OSError):
            if page_size_in(header := self._header()) and _version_in(header) in _PLAUSIBLE_VERSIONS:
                refuse_newer(self.path, _version_in(header), self.layout.version)

    def open(self) -> sqlite3.Connection:
        try:
            return self.open_unless_damaged()
        except Damaged as damage:
            return self.rebuild(str(damage))

    def open_unless_damaged(self) -> sqlite3.Connection:
        try:
            self._swap_in()
            self._check_files()
            return self._checked_connection()
        except (OSError, sqlite3.Error, ConfigError) as error:
            cause = error.__cause__ if isinstance(error, ConfigError) else error
            if is_damage(cause):
                raise Damaged(str(cause)) from None
            if isinstance(error, ConfigError):
                raise
            raise ConfigError(f"Cannot open {self.path}: {error}. Check its permissions and its disk.") from error

    def rebuild(self, cause: str) -> sqlite3.Connection:
        building = self.path.with_name(f"{self.path.name}.rebuilding")
        try:
            _remove(building)
            with contextlib.closing(self._connect(building)) as db:
                count = self._salvage_into(db)
            building.rename(self._rebuilt)  # from here on, a restart finishes the job
            self._swap_in()
        except (OSError, sqlite3.Error) as error:
            with contextlib.suppress(OSError):
                _remove(building)
            raise ConfigError(
                f"{self.path} is damaged ({cause}), and cannot be rebuilt: {error}. Free as much disk space as it "
                "takes, or move it away."
            ) from error
        self.builds += 1
        self._metrics.damaged[self.layout.store,] += 1
        message = "%s was damaged (%s). It is rebuilt, with the %d %s that could be read, and the old file is in %s."
        log.error(message, self.path, cause, count, self.layout.main_table, self._quarantine.folder)
        return self._connect(self.path)

    def note_damaged_row(self, table: str) -> None:
        self._metrics.damaged[self.layout.store,] += 1
        warn_rarely(("damaged row", table), "A row of the table %s in %s is damaged, and is ignored.", table, self.path)

    def _connect(self, path: Path) -> sqlite3.Connection:
        layout = self.layout
        db = open_store(path, layout.schema, layout.version, page_size=layout.page_size, upgrades=layout.upgrades)
        db.text_factory = lambda text: text.decode(errors="replace")
        return db

    def _header(self) -> bytes:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            return file.read(FILE_HEADER_BYTES)
        return b""

    def _check_files(self) -> None:
        """For damage that SQLite would take for something else, and make worse."""
        header = self._header()
        if not header and not (self.path.exists() and wal.committed_frames(self.path, self.layout.page_size)):
            self.builds += 1
            return
        if not (page_size := page_size_in(header)) or _version_in(header) not in _PLAUSIBLE_VERSIONS:
            raise Damaged("its header is unreadable")
        if wal.hides_commits(self.path, page_size):
            raise Damaged("a part of its write-ahead log is unreadable")

    def _checked_connection(self) -> sqlite3.Connection:
        with contextlib.ExitStack() as on_failure, contextlib.closing(sqlite3.connect(":memory:")) as model:
            on_failure.callback((db := self._connect(self.path)).close)
            model.executescript(self.layout.schema)
            if any(_columns(db, table) != _columns(model, table) for (table,) in model.execute(_TABLES).fetchall()):
                raise Damaged("a table is missing or changed")
            if self.layout.checked_at_start and db.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
                raise Damaged("a page is malformed")
            on_failure.pop_all()
        return db

    def _salvage_into(self, db: sqlite3.Connection) -> int:
        """Gives the number of rows of the main table."""
        db.execute("PRAGMA journal_mode = OFF")  # a log would double the space that it takes
        with contextlib.ExitStack() as files:
            wreck = Wreck(self.path, self.layout.page_size, files)
            db.execute("BEGIN")
            for (table,) in db.execute(_TABLES).fetchall():
                _insert(db, table, wreck.rows_of(table))
                if table in (self.layout.main_table, self.layout.keyed_table):
                    _insert(db, table, wreck.stray_rows(has_rowid=table == self.layout.main_table))
                _insert(db, table, wreck.scraps())
            db.execute("COMMIT")
        db.executescript(f"{self.layout.after_rebuild}; PRAGMA journal_mode = WAL")
        [(count,)] = db.execute(f"SELECT count(*) FROM {self.layout.main_table}")
        return int(count)

    def _swap_in(self) -> None:
        if not self._rebuilt.exists():
            return
        wal.index_of(self.path).unlink(missing_ok=True)
        self._quarantine.take([wal.log_of(self.path), self.path])
        self._rebuilt.rename(self.path)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


class _Column(NamedTuple):
    name: str
    type: str
    required: bool
    default: str | None
    is_key: bool

    def takes(self, value: object) -> bool:
        return not self.required if value is None else isinstance(value, _TYPES[self.type])


def _columns(db: sqlite3.Connection, table: str) -> list[_Column]:
    return [_Column(*row[1:]) for row in db.execute(f"PRAGMA table_info({table})")]


def _insert(db: sqlite3.Connection, table: str, rows: Iterable[Row]) -> None:
    """Those that have the table's shape. Of two with one key, the first stays."""
    columns = _columns(db, table)
    fewest = max(position for position, each in enumerate(columns, 1) if each.required and each.default is None)
    for rowid, values in rows:
        if columns[0].is_key and columns[0].type == "INTEGER":
            values[0] = rowid if values[0] is None else values[0]
        if fewest <= len(values) <= len(columns) and all(map(_Column.takes, columns, values)):
            names, places = ", ".join(each.name for each in columns[: len(values)]), ", ".join("?" * len(values))
            db.execute(f"INSERT OR IGNORE INTO {table} ({names}) VALUES ({places})", values)


def _version_in(header: bytes) -> int:
    return int.from_bytes(header[60:64])


def _remove(path: Path) -> None:
    for file in path, wal.log_of(path), wal.index_of(path):
        file.unlink(missing_ok=True)
