"""Spoils one block of a stopped collector's files, and works out from the bytes what that block held."""

import contextlib
import re
import shutil
import sqlite3
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.chaos import stream

BLOCK = 4096
_ROW_HEAD = 128  # a row's own header is this close to the first trace id in it
_TRACE_ID = re.compile(re.escape(stream.trace_id(0)[:8]) + b"(.{8})", re.DOTALL)


class Damage(NamedTuple):
    """Each request is a list of places: a trace's number, and a span's position in it."""

    requests: list  # all that the journal had
    held: list  # those that the block held a part of
    is_traceable: bool = True  # the block held nothing but spans, so the journal still knows whose they were


def damage_journal(data_dir, owed, rng):
    payloads = _payloads(data_dir)
    requests = list(map(_places, payloads))
    blocks = _blocks(data_dir / "journal.db")
    # Most blocks are free or out of date, so mostly take one that matters.
    waiting = {number for number, _ in owed}
    wanted = [block for block, numbers in blocks.items() if numbers & waiting] if rng.random() < 0.75 else []
    block = rng.choice(wanted or list(blocks))
    content = _spoil(*block, rng)
    held = [places for places in requests if any(number in blocks[block] for number, _ in places)]
    return Damage(requests, held, any(content in payload for payload in payloads))


def damage_sessions(data_dir, rng):
    if blocks := list(_blocks(data_dir / "sessions.db")):
        _spoil(*(blocks[0] if rng.random() < 0.25 else rng.choice(blocks)), rng)


def _blocks(database):
    """The traces that each block names, by file and offset, for the blocks that are not empty."""
    blocks = {}
    for file in filter(Path.exists, [database, database.with_name(f"{database.name}-wal")]):
        content = file.read_bytes()
        for start in range(0, len(content) - BLOCK + 1, BLOCK):
            if content.count(0, start, start + BLOCK) < BLOCK:
                ids = _TRACE_ID.findall(content, max(start - _ROW_HEAD, 0), start + BLOCK + _ROW_HEAD)
                blocks[file, start] = set(map(int.from_bytes, ids))
    return blocks


def _spoil(file, start, rng):
    """Gives what was there."""
    with file.open("r+b") as opened:
        opened.seek(start)
        content = opened.read(BLOCK)
        opened.seek(start)
        opened.write(rng.choice([bytes(BLOCK), rng.randbytes(BLOCK)]))
    return content


def _payloads(data_dir):
    """Read from a copy, since opening the journal would fold its log into it."""
    with tempfile.TemporaryDirectory(dir=data_dir.parent) as folder:
        for file in data_dir.glob("journal.db*"):
            shutil.copy(file, folder)
        with contextlib.closing(sqlite3.connect(Path(folder, "journal.db"))) as db:
            rows = db.execute("SELECT CAST(payload AS BLOB) FROM records WHERE stream = 'traces'")
            return [payload for (payload,) in rows]


def _places(payload):
    """Of a request that earlier damage may have left unreadable."""
    spans = re.finditer(_TRACE_ID.pattern + b"\x12\x08(.{8})", payload, re.DOTALL)
    return [(int.from_bytes(span[1]), int.from_bytes(span[2]) - 1) for span in spans]
