"""A time limit is on a call's own time, whatever else computes in the process."""

import asyncio
import threading
import time

import pytest

from tests.support.servers import wait_until
from tracegrade import evaluate, make_scorer_ensemble, scorer

ROWS = 24
LIMIT = 0.5  # well under what the rows take together


def compute(seconds=0.04):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))
    return 1


def wait_then_compute():
    time.sleep(0.1)
    return compute()


async def wait_then_compute_on_the_loop():
    await asyncio.sleep(0.01)
    compute()
    await asyncio.sleep(0.01)
    return 1


def limited(function, name=None):
    return scorer(function, name=name, timeout=LIMIT)


def errors(scorers, rows=ROWS, **options):
    data = [
        {"inputs": {"row": row}} | ({} if "predict_fn" in options else {"outputs": str(row)}) for row in range(rows)
    ]
    counts = evaluate(data, scorers, quiet=True, **options).counts
    assert all(each["scored"] + each["errors"] == rows for each in counts.values())
    return {name: each["errors"] for name, each in counts.items() if each["errors"]}


@pytest.mark.parametrize("function", [compute, wait_then_compute, wait_then_compute_on_the_loop])
def test_calls_that_compute_do_not_use_up_each_others_time(function):
    assert errors([limited(function), limited(lambda: time.sleep(0.05) or 1, "waits")]) == {}


def test_nor_do_the_members_of_an_ensemble():
    assert errors([make_scorer_ensemble(name="panel", scorers=[limited(compute)], ensemble_fn="mean")]) == {}


def test_nor_does_an_app_that_computes():
    assert errors([limited(compute)], rows=16, predict_fn=lambda row: str(compute())) == {}


def test_scorers_that_wait_keep_their_concurrency_beside_one_that_computes():
    together = threading.Barrier(ROWS, timeout=60)
    assert errors([scorer(compute), scorer(lambda: together.wait() >= 0, name="meets")], concurrency=2 * ROWS) == {}


def test_a_call_that_overruns_times_out_alone_and_one_that_spins_is_stopped():
    over, stopped = threading.Event(), []

    def spins(outputs):
        try:
            while outputs == "1" and not over.is_set():
                pass
            return 1
        except BaseException:
            stopped.append(outputs)
            raise

    async def spins_on_the_loop(outputs):
        return spins(outputs)

    def polls():
        while not over.wait(0.01):
            pass

    async def hangs():
        await asyncio.Event().wait()

    try:
        found = errors(list(map(limited, [spins, spins_on_the_loop, polls, hangs, compute])), rows=4)
        assert found == {"spins": 1, "spins_on_the_loop": 1, "polls": 4, "hangs": 4}
        wait_until(lambda: len(stopped) == 2)
    finally:
        over.set()


def test_an_async_scorer_that_blocks_costs_only_its_own_results():
    over = threading.Event()

    async def blocks(outputs):
        return outputs not in ("1", "3") or over.wait()

    async def waits():
        return await asyncio.sleep(0.05, 1)

    try:
        assert errors([limited(blocks), scorer(waits)], rows=6) == {"blocks": 2}
        assert errors([scorer(waits)]) == {}
    finally:
        over.set()


def test_async_scorers_and_apps_have_one_loop_in_every_run():
    loops = set()

    async def note():
        return loops.add(asyncio.get_running_loop()) or "yes"

    for _ in range(2):
        assert errors([scorer(note)], rows=2, predict_fn=lambda row: note()) == {}
    assert len(loops) == 1
