"""Backends that are slow, far away, limited or poisoned, in simulated time."""

import random

import pytest

from tests.support.simulated_backend import HANG, Model, Simulation
from tracegrade_collector.exporter.transport import (
    Denied,
    Down,
    Exhausted,
    Fault,
    Refused,
    Throttled,
    TooLarge,
    Unavailable,
)

REQUEST = 500_000  # bytes, of those that `send` makes by default


def poisoned(error, **model):
    return Simulation(Model(answer=lambda request: error if request.is_poisoned else None, **model))


def only_poison(heads):
    return sorted(head for head in heads if head.startswith(b"!"))


@pytest.mark.parametrize("shares", ["turns", "fairly"])
@pytest.mark.parametrize("latency", [0.002, 0.1])
@pytest.mark.parametrize(("rate", "requests"), [(0.2e6, 30), (1e6, 60), (10e6, 100)])
def test_a_backlog_drains_at_capacity_from_a_cold_start_with_no_timeout(rate, requests, latency, shares):
    run = Simulation(Model(rate, shares, latency))
    run.send(requests)
    assert run.drain() < requests * REQUEST / rate / 0.85
    assert (run.timeouts, run.repeats) == (0, 0)


@pytest.mark.parametrize("finishes_abandoned", [True, False])
@pytest.mark.parametrize(("before", "after"), [(20e6, 1e6), (0.2e6, 10e6)])
def test_it_follows_a_change_of_capacity(before, after, finishes_abandoned):
    run = Simulation(Model(before, "fairly", finishes_abandoned=finishes_abandoned))
    run.send(200)
    run.run(1)
    run.model.rate, left = after, len(run.unsettled) * 10_000
    assert run.drain() < left / after / 0.8
    assert run.repeats < 0.05 * run.items and not run.parked


@pytest.mark.parametrize("was_near", [False, True])
@pytest.mark.parametrize("latency", [2, 5])
def test_a_backend_that_is_far_but_has_room_gets_large_requests_side_by_side(latency, was_near):
    run = Simulation(Model(shares="each"))
    if was_near:
        run.send(items=5)
        run.drain()
    run.model.latency = latency
    run.send(100)
    assert run.drain() < 9 * latency and not run.timeouts
    assert any(request.others == 3 and request.size > 3e6 for request in run.requests)


@pytest.mark.parametrize("overhead", [0.5, 3])
def test_a_backend_with_one_writer_and_a_cost_for_each_request_gets_few_of_them(overhead):
    run = Simulation(Model(overhead=overhead))
    run.send(60)
    run.drain()
    assert len(run.requests) < 16 and not run.timeouts


def test_a_gateway_that_gives_up_sooner_than_we_do_is_learned():
    run = Simulation(Model(1e6, latency=0.2, gateway_timeout=2, finishes_abandoned=False))
    run.send(60)
    assert run.drain() < 45 and run.timeouts <= 4


def test_a_span_too_large_for_the_timeout_gets_the_time_that_it_needs():
    run = Simulation(Model(0.2e6))
    run.send(items=1, size=6_000_000)
    run.send()
    assert run.drain() < 35 and (run.timeouts, run.parked) == (0, [])


def test_a_restart_would_repeat_only_what_is_in_flight():
    run = Simulation(Model(0.2e6))
    run.send(items=400)
    run.run(12)
    assert len(run.stored) > 150 and run.unsettled.isdisjoint(list(run.stored)[:-10])


@pytest.mark.parametrize("error", [Fault("500"), HANG, Unavailable("503"), Down("-"), Denied("401"), Exhausted("-")])
def test_a_backend_that_takes_nothing_gets_few_requests_and_parks_nothing(error):
    run = Simulation(Model())
    run.send()
    run.drain()
    run.model.answer = lambda request: error
    for _ in range(20):
        run.send(3, size=1000)
        run.run(30)
    assert run.schedule.failing and run.schedule.stuck_seconds(run.now) == pytest.approx(600)
    assert len(run.requests) < 200
    run.model.answer, before = lambda request: None, len(run.requests)
    assert run.drain() < 12 and len(run.requests) - before < 30
    assert (run.parked, run.repeats, run.schedule.failing) == ([], 0, False)


@pytest.mark.parametrize("error", [Fault("500"), HANG, Refused("400")])
@pytest.mark.parametrize("position", [0, 3, 5])
def test_poison_is_parked_alone_though_no_other_traffic_flows(error, position):
    run = poisoned(error)
    sent = run.send(items=6, poison=lambda number: number == position)
    run.drain(120)
    assert run.parked == [sent[position]] and len(run.stored) == 5


def test_one_span_that_fails_waits_until_another_shows_that_the_backend_is_up():
    run = poisoned(Fault("500"))
    bad = run.send(items=1, poison=lambda number: True)
    run.run(300)
    assert (run.parked, run.schedule.failing) == ([], False)
    good = run.send(items=1)
    run.run(0.1)
    assert list(run.stored) == good
    run.drain(10)
    assert run.parked == bad


@pytest.mark.parametrize(("items", "size", "poison_in"), [(50, 1000, 20), (1, 1000, 1), (1, 1_000_000, 1)])
def test_much_poison_at_the_head_holds_up_nothing_behind_it(items, size, poison_in):
    run = poisoned(Fault("500"))
    sent = run.send(24, items, size, poison=lambda number: number % poison_in == 0)
    good = run.send(4)
    run.run(15)
    assert run.stored.keys() >= set(good)
    for _ in range(60):  # only other traffic can tell poison from an outage
        run.send(items=1)
        run.run(1)
    assert sorted(run.parked) == only_poison(sent) and run.schedule.idle and not run.repeats


@pytest.mark.parametrize("error", [Fault("500"), HANG, Unavailable("503")])
def test_traffic_flows_while_poison_is_searched_for(error):
    run = poisoned(error)
    run.send(size=100)
    run.drain()
    sent, late = run.send(size=100, poison=lambda number: number == 77), 0
    for _ in range(150):
        good = run.send(items=3, size=100)
        run.run(1)
        late += not run.stored.keys() >= set(good)
    assert run.parked == only_poison(sent) and run.schedule.idle and late <= 1


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("items", [1, 20])
def test_a_backend_that_fails_at_random_parks_nothing(items, seed):
    rng = random.Random(seed)
    run = Simulation(Model(answer=lambda request: Fault("500") if rng.random() < 0.5 else None), seed=seed)
    for _ in range(100):
        run.send(items=items, size=100)
        run.run(0.3)
    run.drain()
    assert (run.parked, run.repeats) == ([], 0)


@pytest.mark.parametrize("error", [TooLarge("413"), Exhausted("-")])
def test_a_limit_on_size_is_learned_and_only_a_span_above_it_is_parked(error):
    run = Simulation(Model(answer=lambda request: error if request.size > 200_000 else None))
    run.send(20)
    huge = run.send(items=1, size=300_000)
    run.send(20)
    run.drain(30)
    assert run.parked == huge
    assert sum(request.error is not None for request in run.requests) < 0.2 * len(run.requests)


@pytest.mark.parametrize("error", [Throttled("429"), Throttled("429", 1), Exhausted("-")])
def test_a_rate_limit_is_used_and_parks_nothing_even_if_its_burst_is_below_a_batch(error):
    tokens, refilled_at = 0.0, 0.0

    def limit(request):
        nonlocal tokens, refilled_at
        tokens, refilled_at = min(tokens + (request.at - refilled_at) * 0.3e6, 0.6e6), request.at
        if request.size > tokens:
            return error
        tokens -= request.size
        return None

    run = Simulation(Model(answer=limit))
    run.send(40)
    assert run.drain() < 40 * REQUEST / 0.3e6 / 0.8 and not run.parked


def test_a_wait_that_is_asked_for_holds_for_every_request():
    run = Simulation(Model(50e6))
    run.send(60)
    run.run(0.1)
    refusals = iter([Throttled("429", 7)])
    run.model.answer = lambda request: next(refusals, None)
    run.drain()
    [refused] = [request for request in run.requests if request.error]
    assert not [request for request in run.requests if refused.reply_at < request.at < refused.reply_at + 7]


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_backend_answers_each_span_is_settled_once(seed):
    rng = random.Random(seed)
    errors = [Fault(""), HANG, Unavailable(""), Down("", 1), Throttled(""), Exhausted(""), Refused(""), TooLarge("")]
    answers = [*errors, *[None] * rng.randrange(1, 20)]
    run = Simulation(Model(answer=lambda request: rng.choice(answers)), seed=seed)
    sent = []
    for _ in range(30):
        sent += run.send(rng.randrange(1, 4), rng.choice([1, 2, 30]), rng.choice([20, 20_000]))
        run.run(rng.choice([0.001, 0.1, 5]))
    run.model.answer = lambda request: None
    run.drain()
    assert sorted([*run.stored.elements(), *run.parked]) == sent and run.schedule.idle
