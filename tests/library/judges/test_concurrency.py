"""How much of a provider's capacity the client uses, on a simulated clock."""

import heapq
import random
from types import SimpleNamespace

import pytest

from tracegrade.judges.client import concurrency
from tracegrade.judges.client.concurrency import Ceiling, Concurrency

A_SECOND, LATENCY, SECONDS, STEP = 10, 0.4, 120, 0.002


def has_room(kind, now, starts, running):
    if kind == "at once":
        return running < A_SECOND * LATENCY
    since = now // 1 if kind == "each second" else now - 1
    return len(starts) < A_SECOND or starts[-A_SECOND] < since


@pytest.mark.parametrize("kind", ["at once", "each second", "in any second"])
@pytest.mark.parametrize("spread", [0, 0.6])
def test_a_provider_that_asks_to_wait_a_second_is_kept_near_its_capacity(monkeypatch, kind, spread):
    now, resume_at, starts, running, rng = 1000.0, 0, [], [], random.Random(1)
    monkeypatch.setattr(concurrency, "time", SimpleNamespace(monotonic=lambda: now))
    slots = concurrency.Concurrency(concurrency.Ceiling(256))
    while (now := now + STEP) < 1000 + SECONDS:
        while running and running[0][0] <= now:
            slots.in_flight -= 1
            slots.answered(heapq.heappop(running)[1], 120)
        if now < resume_at or slots.is_over_limit or slots.early_by() > 0:
            continue
        sent = slots.send()
        if has_room(kind, now, starts, len(running)):
            starts.append(now)
            heapq.heappush(running, (now + LATENCY * rng.uniform(1 - spread, 1 + spread), sent))
        else:
            slots.in_flight -= 1
            slots.refused(sent, 1)
            resume_at = now + 1
    assert len(starts) >= 0.8 * A_SECOND * SECONDS


def test_one_refusal_of_an_idle_model_does_not_space_out_the_calls_after_it():
    slots = Concurrency(Ceiling(256))
    sent = slots.send()
    slots.in_flight -= 1
    slots.refused(sent, retry_after=0)
    assert [slots.early_by() <= 0 for _ in range(3)] == [True] * 3
