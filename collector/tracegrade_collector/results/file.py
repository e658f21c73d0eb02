"""The SQLite file of results. Everything here blocks, and raises `sqlite3.Error`.

Batches are appended as they come, and small ones are later sealed into large ones, which are quick to read.
"""

import contextlib
import time
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import IntEnum
from pathlib import Path

import msgspec
from isal import isal_zlib

from tracegrade.sqlite import open_store
from tracegrade_collector.results import Label, Root
from tracegrade_collector.results.batch import FORMAT, Batch, decode, encode
from tracegrade_collector.results.frame import Frame
from tracegrade_collector.results.roots import in_shards, shard_of
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store.feed import Positions

DAY = 86_400
_SCHEMA = """
CREATE TABLE IF NOT EXISTS batches (
    id INTEGER PRIMARY KEY, kind INTEGER, shard INTEGER, time REAL, items INTEGER, size INTEGER, data BLOB
);
CREATE INDEX IF NOT EXISTS batches_by_kind ON batches (kind, shard, id, time, items, size);
CREATE TABLE IF NOT EXISTS labels (
    trace_id BLOB, name TEXT, who BLOB, time REAL, stored REAL, data BLOB, PRIMARY KEY (trace_id, name, who)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS labels_by_age ON labels (stored);
CREATE TABLE IF NOT EXISTS state (key TEXT PRIMARY KEY, value BLOB)
"""
_UNSEALED = -1  # in place of a shard
_ROW_BYTES, _LABEL_BYTES = 100, 500  # what SQLite needs for a row beside its data, and for a label at most
_POSITIONS = "positions"
_decode_label = msgspec.msgpack.Decoder(Label).decode


class Kind(IntEnum):
    """What a stored batch holds."""

    ROWS = 1
    RATIONALES = 2
    ROOTS = 3
    DRAWS = 4


# Each has its own share of the cap, so that a flood of one evicts nothing else. The rest is SQLite's slack.
_SHARES = {Kind.ROWS: 0.35, Kind.RATIONALES: 0.1, Kind.ROOTS: 0.25, Kind.DRAWS: 0.02}
_LABELS_SHARE = 0.1
_SEALED_ITEMS = {Kind.ROWS: 8192, Kind.ROOTS: 32_768}
_SEALED_BATCHES = 1000


def _depth(root: Root) -> tuple[bool, int]:
    """A true root wins. Of entry spans, the outermost started first."""
    return root.is_entry, root.start if root.is_entry else 0


class ResultFile:
    """One connection to the file. Other processes may have theirs."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self._settings, self._cap = settings, settings.results_mb * MIB
        self._db = open_store(path, _SCHEMA, FORMAT)
        self._db.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; PRAGMA busy_timeout = 5000;"
            "PRAGMA cache_size = -512; PRAGMA wal_autocheckpoint = 128; PRAGMA journal_size_limit = 524288"
        )
        self.damaged = 0  # batches that could not be decoded
        self._untidy_bytes = 0
        self._tidied_at = -float("inf")

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def transaction(self, mode: str = "IMMEDIATE") -> Iterator[None]:
        self._db.execute(f"BEGIN {mode}")
        with self._db:
            yield

    # Writing

    def add(self, batches: Iterable[Batch], positions: Positions) -> None:
        """`positions` says how far the feed has been read, with these."""
        with self.transaction():
            for batch in batches if self._settings.results_days else ():
                self._add(batch)
            if positions:
                self.save_state(_POSITIONS, encode(positions))

    def _add(self, batch: Batch) -> None:
        if batch.block:
            self._insert(Kind.ROWS, batch, len(batch.block))
        elif batch.roots:
            self._insert(Kind.ROOTS, batch, len(batch.roots))
        elif batch.rationales and time.time() - batch.time < self._settings.rationale_days * DAY:
            self._insert(Kind.RATIONALES, batch, len(batch.rationales))
        elif batch.draws:
            self._insert(Kind.DRAWS, batch, len(batch.draws))
        elif batch.labels:
            self._untidy_bytes += len(batch.labels) * _LABEL_BYTES
            self._db.executemany(
                "INSERT INTO labels VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (trace_id, name, who) DO UPDATE "
                "SET time = excluded.time, stored = excluded.stored, data = excluded.data WHERE excluded.time >= time",
                [(each.trace_id, each.name, each.who, each.time, batch.time, encode(each)) for each in batch.labels],
            )

    def _insert(self, kind: Kind, batch: Batch, items: int, shard: int = _UNSEALED) -> None:
        data = encode(batch)
        if kind is Kind.ROWS:  # whose columns are often nearly empty
            data = isal_zlib.compress(data, 1)
        self._untidy_bytes += (size := len(data) + _ROW_BYTES)
        self._db.execute(
            "INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, ?, ?)", (kind, shard, batch.time, items, size, data)
        )

    def state(self, key: str) -> bytes | None:
        found = self._db.execute("SELECT value FROM state WHERE key = ?", [key]).fetchone()
        return found[0] if found else None

    def save_state(self, key: str, value: bytes) -> None:
        self._db.execute("REPLACE INTO state VALUES (?, ?)", (key, value))

    # Reading

    @property
    def positions(self) -> Positions:
        stored = self.state(_POSITIONS)
        return msgspec.msgpack.decode(stored, type=Positions) if stored else {}

    def batches(self, since: float) -> Iterator[Batch]:
        """What a reader of results needs, of all that was stored from that time on."""
        for kind in Kind.ROWS, Kind.RATIONALES:
            yield from self._select(kind, "time >= ? ORDER BY id", since)
        yield from self._select(Kind.DRAWS, "TRUE")
        yield Batch(0, FORMAT, labels=[_decode_label(data) for (data,) in self._db.execute("SELECT data FROM labels")])

    def last_rows(self) -> Iterator[Batch]:
        """Newest first."""
        return self._select(Kind.ROWS, "TRUE ORDER BY id DESC")

    def find(self, trace_ids: Collection[bytes]) -> dict[bytes, tuple[Root | None, list[Label]]]:
        by_shard: dict[int, list[bytes]] = {_UNSEALED: list(trace_ids)}
        for trace_id in trace_ids:
            by_shard.setdefault(shard_of(trace_id), []).append(trace_id)
        roots: dict[bytes, Root] = {}
        for shard in sorted(by_shard, reverse=True):  # the unsealed are the newest
            for batch in self._select(Kind.ROOTS, "shard = ? ORDER BY id", shard):
                for trace_id in by_shard[shard]:
                    for root in batch.roots.find(trace_id) if batch.roots else ():
                        roots[trace_id] = min(roots.get(trace_id, root), root, key=_depth)
        query = "SELECT data FROM labels WHERE trace_id = ? ORDER BY time"
        return {
            trace_id: (roots.get(trace_id), [_decode_label(data) for (data,) in self._db.execute(query, [trace_id])])
            for trace_id in trace_ids
        }

    def _select(self, kind: Kind, condition: str, *values: float) -> Iterator[Batch]:
        # Only ids are sorted, which the index has. SQLite would sort the data too.
        ids = self._db.execute(f"SELECT id FROM batches WHERE kind = ? AND {condition}", (kind, *values)).fetchall()
        for number in ids:
            for (data,) in self._db.execute("SELECT data FROM batches WHERE id = ?", number).fetchall():
                try:
                    yield decode(zlib.decompress(data) if kind is Kind.ROWS else data)
                except (msgspec.DecodeError, zlib.error, UnicodeDecodeError, TypeError):
                    self.damaged += 1

    # Upkeep

    @property
    def size(self) -> int:
        [(pages, page_size)] = self._db.execute("SELECT * FROM pragma_page_count, pragma_page_size")
        return int(pages * page_size)

    def tidy(self) -> None:
        """Seal, expire and evict, if it is time to."""
        settings, now = self._settings, time.time()
        seconds: dict[Kind, float] = dict.fromkeys(Kind, settings.results_days * DAY)
        seconds[Kind.RATIONALES] = settings.rationale_days * DAY
        pause = min(60, *(each / 10 or 60 for each in seconds.values()))
        if self._untidy_bytes < min(self._cap / 50, MIB / 2) and time.monotonic() - self._tidied_at < pause:
            return
        self.seal(now - min(DAY, seconds[Kind.ROWS] / 30))
        with self.transaction():
            before = self._db.total_changes
            self._expire({kind: now - each for kind, each in seconds.items()})
            has_expired = self._db.total_changes > before
            self._evict()
        self._untidy_bytes, self._tidied_at = 0, time.monotonic()
        if self.size > 1.5 * self._cap + MIB:  # the cap was lowered
            self._db.execute("VACUUM")
        if has_expired:  # or the text would live on in the log. Without waiting, since a report may be reading
            self._db.executescript(
                "PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE); PRAGMA busy_timeout = 5000"
            )

    def seal(self, oldest: float = 0) -> None:
        """If there is enough to seal, or some of it is from before that time."""
        with self.transaction():
            for kind in _SEALED_ITEMS:
                self._seal(kind, oldest)

    def _seal(self, kind: Kind, oldest: float) -> None:
        unsealed = f"FROM batches WHERE kind = {kind} AND shard = {_UNSEALED}"
        [(count, items, size, first, last)] = self._db.execute(
            f"SELECT count(*), total(items), total(size), min(time), max(time) {unsealed}"
        )
        is_full = count >= _SEALED_BATCHES or items >= _SEALED_ITEMS[kind] or size > self._cap * _SHARES[kind] / 4
        if not count or not (is_full or first < oldest):
            return
        batches = list(self._select(kind, "shard = ? ORDER BY id", _UNSEALED))
        self._db.execute(f"DELETE {unsealed}")
        if kind is Kind.ROWS:
            block = Frame(batch.block for batch in batches if batch.block).block()
            self._insert(kind, Batch(last, FORMAT, block=block), len(block), 0)
        else:
            for shard, roots in in_shards(batch.roots for batch in batches if batch.roots).items():
                self._insert(kind, Batch(last, FORMAT, roots=roots), len(roots), shard)

    def _expire(self, oldest: Mapping[Kind, float]) -> None:
        self._db.executemany("DELETE FROM batches WHERE kind = ? AND time < ?", oldest.items())
        self._db.execute("DELETE FROM labels WHERE stored < ?", [oldest[Kind.ROWS]])

    def _evict(self) -> None:
        if self.size < self._cap * min(_SHARES.values()):
            return
        for kind, size in self._db.execute("SELECT kind, total(size) FROM batches GROUP BY kind").fetchall():
            if size > (room := self._cap * _SHARES[kind]):
                self._db.execute(
                    "DELETE FROM batches WHERE id IN (SELECT id FROM (SELECT id, sum(size) OVER (ORDER BY id DESC) "
                    "AS newer FROM batches WHERE kind = ?) WHERE newer > ?)",
                    (kind, 0.95 * room),
                )
        self._db.execute(
            "DELETE FROM labels WHERE stored <= (SELECT stored FROM labels ORDER BY stored DESC LIMIT 1 OFFSET ?)",
            [int(self._cap * _LABELS_SHARE / _LABEL_BYTES)],
        )
