"""A span that waits long keeps only itself in the journal."""

import asyncio
import contextlib
import random

from tests.collector.scorer_files import SHAPE
from tests.support.servers import wait_until
from tests.support.spans import attributes, rag, request, span
from tracegrade.otlp.groups import split
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import LANES, SCORED, SENT, SETTLED, Checkpoint, Integrity
from tracegrade_collector.store.opening import open_store
from tracegrade_collector.telemetry.metrics import Metrics


def test_a_rootless_trace_keeps_only_its_own_spans_and_is_whole_after_a_kill(serve, backend):
    collector = serve(backend, code=SHAPE, hold_seconds=600, trace_timeout_seconds=600)
    root, *children = rag()
    others = [rag(padding=50_000) for _ in children]
    for child, other in zip(children, others, strict=True):
        collector.send([*other, child])
    wait_until(lambda: 0 < collector.metric("journal_bytes") < 2000)
    collector.send(after := rag())  # its commit covers the trimmed rows
    backend.wait_for_all(after)
    wait_until(lambda: collector.metric("journal_bytes") < 2000)
    collector.kill()

    collector.start().send([root])
    collector.wait_until_settled()
    assert attributes(backend.wait_for(root))["eval.shape"].startswith("answer:3:")
    assert [len(backend.trace(trace[0].trace_id)) for trace in [[root], *others]] == [3, 3, 3]


@contextlib.asynccontextmanager
async def opened(folder):
    """A running store."""
    store = open_store(Settings(data_dir=folder, settle_seconds=0), Metrics(), lambda salt: None, for_backend=True)
    running = asyncio.create_task(store.run())
    try:
        await store.read(0, LANES, 1)  # its partition
        yield store
    finally:
        running.cancel()
        await store.close()


def items_of(record):
    return [(origin, item) for origin, group in split(record.payload) for item in group]


def test_marks_stay_with_their_spans_however_often_a_record_is_trimmed(tmp_path, monkeypatch):
    monkeypatch.setattr("tracegrade_collector.store.sqlite.store._TRIM_SECONDS", 0.01)
    rng = random.Random(1)
    payload = b"".join(request([span(f"span {n}")], service=rng.choice("ab")).SerializeToString() for n in range(60))

    async def run():
        async with opened(tmp_path) as store:
            await store.append("traces", payload)
        expected = None
        for _ in range(3):
            async with opened(tmp_path) as store:
                [record] = await store.read(0, LANES, 1)
                record.marks = record.marks or bytearray(60)
                items = items_of(record)
                assert record.integrity is Integrity.SOUND
                assert expected in (None, list(zip(items, record.marks, strict=True)))
                for _ in range(3):
                    size, unsettled = record.size, [at for at, mark in enumerate(record.marks) if mark != SETTLED]
                    for index in rng.sample(unsettled, 4):
                        record.marks[index] = SETTLED
                    store.commit(Checkpoint({record}))
                    async with asyncio.timeout(30):
                        while record.size == size:
                            await asyncio.sleep(0.005)
                for index in rng.sample([at for at, mark in enumerate(record.marks) if not mark], 3):
                    record.marks[index] = rng.choice([SENT, SCORED])
                store.commit(Checkpoint({record}))
                expected = [(item, mark) for item, mark in zip(items, record.marks, strict=True) if mark != SETTLED]
        assert len(expected) == 24

    asyncio.run(run())
