import math
import random
from collections import Counter
from datetime import UTC, datetime

import pytest

from tracegrade import ConfigError
from tracegrade.scoring.usage import ModelCall
from tracegrade_collector.budget import DAY, HOUR, Budget, parse_budget, parse_prices

MODEL = "openai:/small"
MIDNIGHT = datetime(2027, 3, 1, tzinfo=UTC).timestamp()
CALL = ModelCall(MODEL, 900, 100)
TRACES_A_DAY = 20_000  # at 1,000 tokens each


def diurnal(peak_hour):
    """Nineteen times as busy at the peak as at night."""
    return lambda now: 1 + 0.9 * math.cos((now / HOUR - peak_hour) * math.pi / 12)


def bursty(now):
    return 10 if now % (5 * HOUR) < 900 else 0.526


def simulate(limit, load, days, step=60):
    """Traces seen and scored, by hour. A step's traces are scored as one call, to keep the test quick."""
    budget, rng = Budget(parse_budget(limit), {}), random.Random(0)
    seen, scored = Counter(), Counter()
    for elapsed in range(0, days * DAY, step):
        now = MIDNIGHT + elapsed
        traces = int(TRACES_A_DAY * load(elapsed) * step / DAY + rng.random())
        factor = budget.factor(now)
        sampled = sum(rng.random() < factor for _ in range(traces))
        seen[elapsed // HOUR] += traces
        if sampled and not budget.exhausted(now):
            budget.reserve("judge", now)
            budget.settle("judge", [ModelCall(MODEL, 900 * sampled, 100 * sampled)], now)
            scored[elapsed // HOUR] += sampled
    return seen, scored


LOADS = {"early peak": diurnal(3), "midday peak": diurnal(13), "late peak": diurnal(22), "bursts": bursty}


@pytest.mark.parametrize("load", LOADS)
def test_a_short_budget_lasts_the_day_and_watches_every_hour(load):
    seen, scored = simulate("4M tokens/day", LOADS[load], days=3)  # a fifth of the demand
    for day in range(3):
        assert 0.85 * 4000 < sum(scored[24 * day + hour] for hour in range(24)) < 1.01 * 4000
    assert all(scored[hour] for hour in range(72))
    assert all(0.04 < scored[hour] / seen[hour] < 0.6 for hour in range(24, 72))


@pytest.mark.parametrize("load", LOADS)
def test_an_ample_budget_is_never_throttled(load):
    seen, scored = simulate("50M tokens/day", LOADS[load], days=2, step=120)
    assert scored == +seen


def test_a_month_is_spread_over_its_days():
    _, scored = simulate("62M tokens/month", diurnal(13), days=31, step=1200)
    days = [sum(scored[24 * day + hour] for hour in range(24)) for day in range(31)]
    assert 0.95 * 62_000 < sum(days) < 1.01 * 62_000
    assert all(1200 < day < 2800 for day in days[1:])


def test_traffic_that_jumps_tenfold_at_noon_leaves_something_for_the_night():
    _, scored = simulate("4M tokens/day", lambda now: 10 if now > 1.5 * DAY else 1, days=2)
    assert sum(scored[hour] for hour in range(24, 48)) < 1.01 * 4000
    assert min(scored[hour] for hour in range(36, 48)) > 20


def test_calls_in_flight_cannot_overshoot():
    budget, now = Budget(parse_budget("50000 tokens/day"), {}), MIDNIGHT
    budget.settle("judge", [CALL], now)
    dispatched = 0
    while not budget.exhausted(now):
        budget.reserve("judge", now)
        dispatched += 1
    assert dispatched == 49
    budget.settle("judge", [], now)  # answered from the cache
    assert not budget.exhausted(now)


def test_a_result_that_never_comes_does_not_hold_the_budget_for_good():
    budget = Budget(parse_budget("1000 tokens/day"), {})
    budget.reserve("judge", MIDNIGHT)
    assert budget.exhausted(MIDNIGHT + 60)
    assert not budget.exhausted(MIDNIGHT + HOUR)


def test_spend_survives_a_restart_and_ends_with_its_period():
    limit = parse_budget("2000 tokens/day")
    before = Budget(limit, {})
    before.settle("judge", [CALL], MIDNIGHT)
    before.settle("word_count", [], MIDNIGHT)
    before.reserve("judge", MIDNIGHT)  # in flight at the crash
    after = Budget(limit, {}, before.dump())
    assert after.exhausted(MIDNIGHT + DAY - 1)
    assert after.spent_by_scorer == {"judge": 2000}
    assert (after.spends("judge"), after.spends("word_count")) == (True, False)
    assert not after.exhausted(MIDNIGHT + DAY)
    assert after.spent_by_scorer == {}


def test_a_replica_spends_only_its_share():
    budget = Budget(parse_budget("4000 tokens/day"), {})
    budget.settle("judge", [CALL], MIDNIGHT)
    assert not budget.exhausted(MIDNIGHT)
    budget.share = 0.25
    assert budget.exhausted(MIDNIGHT)


def test_money_is_counted_at_the_users_prices():
    prices = parse_prices(f"{MODEL}=0.40/1.60/0.10,\n ollama:/llama3:8b = $0 / $0")
    budget = Budget(parse_budget("$50/month"), prices)
    budget.settle("cached", [ModelCall(MODEL, 2_000_000, 1_000_000, cached_tokens=1_000_000)], MIDNIGHT)
    budget.settle("free", [ModelCall("ollama:/llama3:8b", 1_000_000)], MIDNIGHT)
    budget.settle("unpriced", [ModelCall("openai:/other", 1_000_000)], MIDNIGHT)
    assert budget.spent_by_scorer == pytest.approx({"cached": 2.1, "free": 0, "unpriced": 0.4})
    budget.check_priced([MODEL])
    with pytest.raises(ConfigError, match=r"openai:/other has no price.*TRACEGRADE_PRICES"):
        budget.check_priced([MODEL, "openai:/other"])
    Budget(parse_budget("1M tokens/day"), {}).check_priced([MODEL])


@pytest.mark.parametrize(("price", "cost"), [("4/20", 5), ("4/20/0.4", 5), ("4/20/0.4/8", 8), ("4/20/0.4/0", 0)])
def test_a_cache_write_costs_a_quarter_more_than_input_unless_it_has_a_price(price, cost):
    budget = Budget(parse_budget("$50/month"), parse_prices(f"{MODEL}={price}"))
    budget.settle("judge", [ModelCall(MODEL, 2_000_000, cache_write_tokens=1_000_000)], MIDNIGHT)
    assert budget.spent_by_scorer == pytest.approx({"judge": 4 + cost})


def test_a_local_model_needs_no_price_and_spends_nothing():
    budget = Budget(parse_budget("$50/month"), parse_prices(f"{MODEL}=1/2"))
    budget.check_priced(["local:/encoder"])
    budget.settle("relevance", [ModelCall("local:/encoder")], MIDNIGHT)
    assert not budget.spends("relevance")


@pytest.mark.parametrize(
    ("limit", "spellings"),
    [
        ((2e6, "tokens", "day"), ["2000000 tokens/day", "2,000,000 Tokens per day", "2M tokens a day", "2e6 tok/d"]),
        ((1.5e6, "tokens", "month"), ["1.5 million tokens monthly", " 1_500_000 tokens / month "]),
        ((50, "money", "month"), ["$50/month", "50 USD per month", "€50.00/mo", "50$/month"]),
    ],
)
def test_a_budget_reads_the_same_however_it_is_spelt(limit, spellings):
    assert set(map(parse_budget, spellings)) == {limit}


@pytest.mark.parametrize("text", ["", "0/month", "50/day", "$50", "$5 tokens/day", "1,5 EUR/day", "$5/year", "$0/day"])
def test_an_unclear_budget_is_refused(text):
    with pytest.raises(ConfigError, match="TRACEGRADE_BUDGET"):
        parse_budget(text)


@pytest.mark.parametrize("text", ["gpt-4.1=1/2", f"{MODEL}=1", f"{MODEL}=0,40/1,60", f"{MODEL}=-1/2"])
def test_an_unclear_price_is_refused(text):
    with pytest.raises(ConfigError, match="TRACEGRADE_PRICES"):
        parse_prices(text)


@pytest.mark.parametrize(
    ("millions", "expected"),
    [(40, [1, 1, 1]), (12, [1, 1, 0.5]), (3, [1, 0.5, 0]), (1, [0.5, 0, 0])],
)
def test_a_short_budget_cuts_suspects_first_and_the_random_sample_last(millions, expected):
    budget, served = Budget(parse_budget(f"{millions}M tokens/day"), {}), Counter()
    demand = {"sample": 2e6, "rule": 2e6, "suspect": 16e6}  # tokens a day. An unseen call is taken as 1,200
    for step in range(3 * 288):
        now = MIDNIGHT + step * 300
        for way, tokens in demand.items():
            if way == "sample":
                budget.reserve("judge", now)
            share = budget.factor(now) if way == "sample" else budget.want("unseen", way, tokens / 288 / 1200, now)
            calls = [ModelCall(MODEL, round(share * tokens / 288))] if share else []
            budget.settle("judge", calls, now, way)
            served[way] += share / 288 * (step >= 2 * 288)
    assert list(served.values()) == pytest.approx(expected, abs=0.12)
