"""Any block of the journal's files may go bad. That costs the records that the block held, and no others."""

import asyncio
import contextlib
import random
import shutil
import sqlite3
from functools import cache

import pytest

from tests.support.damage import overwrite
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import LANES, Checkpoint, Integrity
from tracegrade_collector.store.opening import open_store
from tracegrade_collector.telemetry.metrics import Metrics

BLOCK, PAGE = 4096, 65536
HEADS, OTHERS = 8, 4
LAST = b"each of the last two commits holds only this"


@contextlib.asynccontextmanager
async def opened(folder):
    metrics = Metrics()
    store = open_store(Settings(data_dir=folder), metrics, lambda salt: None, for_backend=True)
    try:
        await store.read(0, LANES, 1)  # its partition
        yield store, metrics
    finally:
        await store.close()


async def read_all(journal):
    records = []
    while any(map(journal.lag_of, LANES)):
        records += await journal.read(0, LANES, 1)
    return records


def payload(number, size):
    """Any 16 bytes of it say whose they are."""
    return (b"<%06d>" % number) * (size // 8)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Gives the files of a journal, and the payloads that are still in it, by number."""

    async def write(folder, killed):
        rng = random.Random(1)
        payloads = {n: payload(n, rng.choice([400, 3000, 3000, 30_000, 150_000])) for n in range(45)}
        async with opened(folder) as (journal, _):
            for first in range(0, 45, 5):
                await asyncio.gather(*[journal.append("traces", payloads[n]) for n in range(first, first + 5)])
            for record in (await read_all(journal))[:10]:
                record.marks = bytearray()
                journal.commit(Checkpoint({record}))
            for _ in range(2):
                await journal.append("traces", LAST)
            files = {file.name: file.read_bytes() for file in folder.glob("journal.db*")}
        files = files if killed else {file.name: file.read_bytes() for file in folder.glob("journal.db*")}
        return files, {n: payloads[n] for n in range(10, 45)}

    return cache(lambda killed: asyncio.run(write(tmp_path_factory.mktemp("journal"), killed)))


def reopen(folder, files):
    """The payloads that are read as sound, and how much damage is counted."""

    async def read():
        async with opened(folder) as (journal, metrics):
            records = await read_all(journal)
            await journal.append("traces", b"it can be written again")
        flagged = sum(record.integrity is not Integrity.SOUND for record in records)
        sound = [record.payload for record in records if record.integrity is Integrity.SOUND]
        return sound, flagged + metrics.damaged["journal",]

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return asyncio.run(read())


def check(folder, files, payloads, name, start, end, replacement):
    content = files[name]
    sound, counted = reopen(folder, files | {name: content[:start] + replacement + content[end:]})
    # A row's header, checksum and link to its next page lie just beside its payload.
    near = content[max(start - 64, 0) : end + 64]
    lost = {number for number, whole in payloads.items() if whole not in sound}
    assert lost <= {number for number in payloads if payload(number, 8) in near}, (name, start)
    assert counted or not lost, (name, start)
    assert all(each == each[:8] * (len(each) // 8) for each in sound if each.startswith(b"<")), (name, start)


@pytest.mark.parametrize("killed", [False, True], ids=["stopped", "killed"])
def test_a_bad_block_costs_only_the_records_that_it_held(stored, tmp_path, killed):
    files, payloads = stored(killed)
    name, rng = "journal.db-wal" if killed else "journal.db", random.Random(2)
    # The first block of a page has its header. In the log, each page follows a header of 24 bytes.
    heads = range(32, len(files[name]), PAGE + 24) if killed else range(0, len(files[name]), PAGE)
    places = [0, heads[1], *rng.sample(heads, min(HEADS, len(heads))), *rng.sample(range(len(files[name])), OTHERS)]
    for place in places:
        start = place // BLOCK * BLOCK
        garbage = rng.choice([bytes(BLOCK), rng.randbytes(BLOCK)])
        check(tmp_path / "data", files, payloads, name, start, start + BLOCK, garbage)


@pytest.mark.parametrize("share", [0.5, 0.99])
def test_a_truncated_file_costs_only_what_was_cut_off(stored, tmp_path, share):
    files, payloads = stored(False)
    size = len(files["journal.db"])
    check(tmp_path / "data", files, payloads, "journal.db", int(size * share), size, b"")


def test_the_log_is_read_although_the_main_file_is_empty(stored, tmp_path):
    files, payloads = stored(True)
    sound, _ = reopen(tmp_path / "data", files | {"journal.db": b""})
    assert set(payloads.values()) <= set(sound)


def test_damage_is_repaired_while_the_journal_is_in_use(tmp_path):
    payloads = [payload(number, 10**6) for number in range(30)]  # more than memory holds of it

    async def run():
        async with opened(tmp_path) as (journal, metrics):
            for each in payloads:
                await journal.append("traces", each)
            with contextlib.closing(sqlite3.connect(tmp_path / "journal.db")) as db:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                [(root,)] = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'records'")
            overwrite(tmp_path / "journal.db", (root - 1) * PAGE, bytes(BLOCK))
            await journal.append("traces", b"later")
            return [record.payload for record in await read_all(journal)], metrics.damaged["journal",]

    assert asyncio.run(run()) == ([*payloads, b"later"], 1)


@pytest.mark.parametrize("back", [PAGE + 24, PAGE // 2], ids=["its header", "its page"])
def test_damage_to_the_last_frame_of_the_log_does_not_undo_its_commit(stored, tmp_path, back):
    files, _ = stored(True)
    log = bytearray(files["journal.db-wal"])
    log[-back : -back + 24] = b"?" * 24
    sound, counted = reopen(tmp_path / "data", files | {"journal.db-wal": bytes(log)})
    assert counted and sound[-1] == sound[-2] == LAST


def test_a_commit_that_a_kill_cut_short_is_no_damage(stored, tmp_path):
    files, payloads = stored(True)
    log = files["journal.db-wal"]
    for unfinished in log[:-100], log[:-100] + b"what an older frame left".ljust(100):
        sound, counted = reopen(tmp_path / "data", {"journal.db": files["journal.db"], "journal.db-wal": unfinished})
        assert (sound[:-1], counted) == (list(payloads.values()), 0)
