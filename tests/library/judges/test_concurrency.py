"""How much of a provider's capacity the client uses, on a simulated clock."""

import heapq
import random
from types import SimpleNamespace

import pytest

from tracegrade.judges.client import concurrency
from tracegrade.judges.client.concurrency import Ceiling, Concurrency

A_SECOND, LATENCY, SECONDS, STEP = 10, 0.4, 120, 0.002
START = 1000.0
every_kind = pytest.mark.parametrize("kind", ["at once", "each second", "in any second"])


def has_room(kind, now, starts, running):
    if kind == "at once":
        return running < A_SECOND * LATENCY
    since = now // 1 if kind == "each second" else now - 1
    return len(starts) < A_SECOND or starts[-A_SECOND] < since


def starts_taken(monkeypatch, kind, spread, limited_for=SECONDS):
    """When the provider took each call, from a client that always has more."""
    now, resume_at, starts, running, rng = START, 0, [], [], random.Random(1)
    monkeypatch.setattr(concurrency, "time", SimpleNamespace(monotonic=lambda: now))
    slots = concurrency.Concurrency(concurrency.Ceiling(256))
    while (now := now + STEP) < START + SECONDS:
        while running and running[0][0] <= now:
            slots.in_flight -= 1
            slots.answered(heapq.heappop(running)[1], 120)
        if now < resume_at or slots.is_over_limit or slots.early_by() > 0:
            continue
        sent = slots.send()
        if now > START + limited_for or has_room(kind, now, starts, len(running)):
            starts.append(now)
            heapq.heappush(running, (now + LATENCY * rng.uniform(1 - spread, 1 + spread), sent))
        else:
            slots.in_flight -= 1
            slots.refused(sent, 1)
            resume_at = now + 1
    return starts


@every_kind
@pytest.mark.parametrize("spread", [0, 0.6])
def test_a_provider_that_asks_to_wait_a_second_is_kept_near_its_capacity(monkeypatch, kind, spread):
    assert len(starts_taken(monkeypatch, kind, spread)) >= 0.8 * A_SECOND * SECONDS


@every_kind
@pytest.mark.parametrize("spell", [2, 4, 6, 10])
def test_a_short_spell_of_refusals_is_over_about_as_fast_as_it_came(monkeypatch, kind, spell):
    starts, due = starts_taken(monkeypatch, kind, 0.3, limited_for=spell), START + 2.5 * spell + 4
    assert sum(due < at < due + 1 for at in starts) > 10 * A_SECOND


def test_one_refusal_of_an_idle_model_does_not_space_out_the_calls_after_it():
    slots = Concurrency(Ceiling(256))
    sent = slots.send()
    slots.in_flight -= 1
    slots.refused(sent, retry_after=0)
    assert [slots.early_by() <= 0 for _ in range(3)] == [True] * 3
