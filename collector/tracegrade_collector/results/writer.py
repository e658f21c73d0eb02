"""Moves batches through the feed into the file, and gets over the failure of either. It blocks."""

import contextlib
import math
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tracegrade.errors import ConfigError
from tracegrade_collector.results.access import decoded, parcels_of
from tracegrade_collector.results.batch import Batch
from tracegrade_collector.results.file import ResultFile
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import Unavailable
from tracegrade_collector.store.disk.data_dir import Quarantine
from tracegrade_collector.store.feed import Feed, Positions, open_feed
from tracegrade_collector.telemetry.logs import log, warn_rarely

T = TypeVar("T")
_SEND_SECONDS, _RETRY_SECONDS = 1, 2
_FOLLOWER = "follower"
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Writer:
    """Use it from one thread. Others may read its attributes."""

    def __init__(self, settings: Settings, on_lost: Callable[[int], None], on_damage: Callable[[], None]) -> None:
        self._settings, self._on_lost, self._on_damage = settings, on_lost, on_damage
        self._feed: Feed | None = None
        self._file: ResultFile | None = None
        self._positions: Positions = {}
        self._failure, self._failed_at = "", -math.inf
        self._first_state: bytes | None = None
        self.size = 0
        self.is_broken = False

    @property
    def behind(self) -> bool:
        return self._feed is None or self._feed.behind

    def write(self, batches: list[Batch], state: bytes | None) -> list[Batch]:
        """Gives what it has stored, which is the same unless the feed is shared. `state` is the follower's."""
        parcels, stored = parcels_of(batches, self._settings), []
        at_risk = sum(parcel.rows for parcel in parcels)
        try:
            feed = self._open_feed()
            feed.keep_up(self._on_lost)
            if feed.is_shared:  # and then the others get them, whatever becomes of our file
                at_risk = 0
            else:
                self.with_file(lambda file: None)
            feed.send(parcels, _SEND_SECONDS)
            stored, at_risk = self.with_file(self._receive), 0
            self.with_file(lambda file: self._tidy(file, state))
            self.is_broken = False
        except Unavailable as error:
            self.is_broken = True
            self._on_lost(at_risk)
            warn_rarely("results", "Results are not being kept here. Spans and their scores go on as usual. %s", error)
        return stored

    def _receive(self, file: ResultFile) -> list[Batch]:
        if not (encoded := self._open_feed().receive(self._positions)):
            return []
        file.add(batches := list(decoded(encoded)), self._positions)
        return batches

    def _tidy(self, file: ResultFile, state: bytes | None) -> None:
        if state:
            file.save_state(_FOLLOWER, state)
        file.tidy()
        self.size = file.size

    def take_first_state(self) -> bytes | None:
        """What the follower had saved when the file was first opened. It is given once."""
        state = self._first_state
        if state:
            self._first_state = b""
        return state

    def look_ahead(self) -> None:
        self._open_feed().look_ahead()

    def with_file(self, work: Callable[[ResultFile], T]) -> T:
        """Raises `Unavailable`."""
        path = self._settings.data_dir / self._open_feed().file_name
        try:
            if self._file is None:
                self._refuse_hasty_retry()
                self._file = ResultFile(path, self._settings)
                self._positions = self._file.positions
                if self._first_state is None:
                    self._first_state = self._file.state(_FOLLOWER) or b""
            return work(self._file)
        except (sqlite3.Error, ConfigError) as error:
            self._close_file()
            if getattr(error.__cause__ or error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE and self._set_aside(path):
                return self.with_file(work)
            raise self._failed(str(error) if isinstance(error, ConfigError) else f"{path}: {error}.") from None

    def _open_feed(self) -> Feed:
        if self._feed is None:
            self._refuse_hasty_retry()
            try:
                self._feed = open_feed(self._settings)
            except (ConfigError, Unavailable) as error:
                raise self._failed(str(error)) from None
        return self._feed

    def _failed(self, cause: str) -> Unavailable:
        self._failure, self._failed_at = cause, time.monotonic()
        return Unavailable(cause)

    def _refuse_hasty_retry(self) -> None:
        if time.monotonic() - self._failed_at < _RETRY_SECONDS:
            raise Unavailable(self._failure)

    def _set_aside(self, path: Path) -> bool:
        quarantine = Quarantine(self._settings.data_dir)
        try:
            quarantine.take(Path(f"{path}{end}") for end in ("", "-wal", "-shm"))
        except OSError:
            return False
        log.warning("%s is damaged. It is set aside in %s, and a new one is begun.", path, quarantine.folder)
        self._on_damage()
        return True

    def remove_files(self) -> None:
        """With the store off, nothing would ever expire in them."""
        for path in self._settings.data_dir.glob("results*.db*"):
            with contextlib.suppress(OSError):
                path.unlink()
                log.info("Removed %s, since TRACEGRADE_RESULTS_DAYS is 0.", path)

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def close(self) -> None:
        self._close_file()
        if self._feed:
            self._feed.close()
