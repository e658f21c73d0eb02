"""Once a trace has left, no file of the data directory has its text."""

import asyncio

import pytest

from tests.collector.scorer_files import SHAPE
from tests.collector.store.test_trimming import opened
from tests.support.servers import wait_until
from tests.support.spans import rag
from tracegrade_collector.store import LANES, SCORES
from tracegrade_collector.store.disk import database
from tracegrade_collector.store.disk.file import Layout, StoreFile
from tracegrade_collector.telemetry.metrics import Metrics

SECRET = "the vault opens at dawn. "
LAYOUT = Layout("test", 1, "CREATE TABLE IF NOT EXISTS notes (note TEXT NOT NULL)", "notes")


def files_that_tell(folder):
    return [file.name for file in folder.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def test_a_clean_stop_wipes_what_has_left(serve, backend, tmp_path):
    collector = serve(backend, code=SHAPE)
    collector.send([span for size in (1, 100, 20_000) for span in rag(SECRET * size)])
    collector.wait_until_settled()
    assert collector.stop() == 0
    assert files_that_tell(tmp_path / "data") == []


@pytest.mark.parametrize("kind", ["quiet", "busy", "too large to copy"])
def test_an_open_file_loses_its_deleted_rows_and_keeps_the_others(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(database, "_QUIET_SECONDS", 0.02)
    monkeypatch.setattr(database, "_WIPE_SECONDS", 120 if kind == "quiet" else 0.1)
    is_large = kind == "too large to copy"
    if is_large:
        monkeypatch.setattr(database, "_WIPE_BYTES", 1)

    async def run():
        db = database.Database(StoreFile(tmp_path / "notes.db", LAYOUT, Metrics()), overwrites=is_large)
        notes = [("kept",), (SECRET,), (SECRET * 10_000,)]
        await db.write(lambda db: db.executemany("INSERT INTO notes VALUES (?)", notes))
        assert files_that_tell(tmp_path)
        await db.write(lambda db: db.execute("DELETE FROM notes WHERE note != 'kept'"))
        wiped = asyncio.create_task(asyncio.to_thread(wait_until, lambda: not files_that_tell(tmp_path)))
        while kind == "busy" and not wiped.done():
            await db.write(lambda db: db.execute("UPDATE notes SET note = 'kept'"))
        await wiped
        assert await db.read(lambda db: db.execute("SELECT note FROM notes").fetchall()) == [("kept",)]
        await db.close()

    asyncio.run(run())


def test_scores_that_no_api_is_set_for_do_not_stay_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr("tracegrade_collector.store.sqlite.store._UNWANTED_SECONDS", 0)

    async def run():
        async with opened(tmp_path) as store:
            await store.append(SCORES, SECRET.encode())
            await store.append("traces", b"unsent")
        assert files_that_tell(tmp_path) == ["journal.db"]
        async with opened(tmp_path) as store:
            assert [record.payload for record in await store.read(0, LANES, 1)] == [b"unsent"]
            await store.append("traces", b"later")
        assert files_that_tell(tmp_path) == []

    asyncio.run(run())
