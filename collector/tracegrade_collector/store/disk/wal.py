"""Reads SQLite's write-ahead log (https://sqlite.org/fileformat2.html#the_write_ahead_log).

SQLite takes the first frame with a wrong checksum for the end of the log. That is right after a crash. After damage
it would drop, without a word, every later commit, and those were acknowledged.
"""

import contextlib
import sqlite3
import struct
from pathlib import Path
from typing import NamedTuple

_HEADER_BYTES = 32
_FRAME = struct.Struct(">II8sII")  # page, size of the database if this frame commits, salt, and two checksums
_BIG_ENDIAN_MAGIC = b"\x37\x7f\x06\x83"
_SALT_AT = 16
_INDEX = struct.Struct("=16xI12x8s")  # of the index's header: the number of frames, and their salt
_MAX_PAGE = 2**26  # random bytes in a frame's header rarely give a page number below this


class Frame(NamedTuple):
    """One page in the log."""

    page: int  # 0 if its header is damaged
    offset: int  # of the page's content in the log


def log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def index_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-shm")


def committed_frames(path: Path, page_size: int) -> list[Frame]:
    """The frames up to the last commit, whatever their checksums."""
    frames: list[Frame] = []
    committed, indexed = 0, _frames_in_index(path)
    with contextlib.suppress(FileNotFoundError), log_of(path).open("rb") as log:
        header_salt = log.read(_HEADER_BYTES)[_SALT_AT : _SALT_AT + 8]
        headers = []
        for start in range(_HEADER_BYTES, log.seek(0, 2) - _FRAME.size - page_size + 1, _FRAME.size + page_size):
            log.seek(start)
            headers.append((start, *_FRAME.unpack(log.read(_FRAME.size))[:3]))
        # A log is written again from its start, with a new salt, so older frames may follow the current ones.
        salts = [salt for _, page, _, salt in headers if 0 < page < _MAX_PAGE]
        current = header_salt if header_salt in salts else next(iter(salts), None)
        for number, (start, page, commits, salt) in enumerate(headers, 1):
            frames.append(Frame(page if salt == current else 0, start + _FRAME.size))
            if (frames[-1].page and commits) or number == indexed:
                committed = number
    return frames[:committed]


def hides_commits(path: Path, page_size: int) -> bool:
    """Whether SQLite would stop short in the log. Ask while this process has no connection to the database."""
    frames, indexed = committed_frames(path, page_size), _frames_in_index(path)
    if indexed > len(frames) or (frames and not frames[-1].page):
        return True
    if not frames:
        return False
    # A connection that can write would delete the log as it closes.
    with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
        db.execute("PRAGMA user_version")
        accepted = _frames_in_index(path)  # which connecting has built again
    if accepted < indexed:
        return True
    # A process that is killed in a commit leaves only its very last frame unfinished.
    return accepted < len(frames) and not _checksums_hold(path, page_size, range(accepted + 1, len(frames)))


def _frames_in_index(path: Path) -> int:
    """A process that is killed leaves its index of the log, which counts only whole commits. 0 if there is none."""
    try:
        with index_of(path).open("rb") as index, log_of(path).open("rb") as log:
            header, salt = index.read(_INDEX.size), log.read(_HEADER_BYTES)[_SALT_AT : _SALT_AT + 8]
        frames, indexed_salt = _INDEX.unpack(header)
    except (FileNotFoundError, struct.error):
        return 0
    return int(frames) if indexed_salt == salt else 0


def _checksums_hold(path: Path, page_size: int, numbers: range) -> bool:
    with log_of(path).open("rb") as log:
        header = log.read(_HEADER_BYTES)
        order = ">" if header.startswith(_BIG_ENDIAN_MAGIC) else "<"
        # Each checksum goes on from the one before, and the first from that of the header.
        if _checksum(header[:-8], order, (0, 0)) != struct.unpack(">II", header[-8:]):
            return False
        for number in numbers:
            start = _HEADER_BYTES + (number - 1) * (_FRAME.size + page_size)
            log.seek(start - page_size - 8 if number > 1 else start - 8)
            previous = struct.unpack(">II", log.read(8))
            log.seek(start)
            frame = log.read(_FRAME.size + page_size)
            _, _, salt, *stored = _FRAME.unpack_from(frame)
            found = _checksum(frame[:8] + frame[_FRAME.size :], order, previous)
            if salt != header[_SALT_AT : _SALT_AT + 8] or found != tuple(stored):
                return False
    return True


def _checksum(data: bytes, order: str, previous: tuple[int, ...]) -> tuple[int, int]:
    first, second = previous
    for one, other in struct.iter_unpack(f"{order}II", data):
        first = (first + one + second) & 0xFFFFFFFF
        second = (second + other + first) & 0xFFFFFFFF
    return first, second
