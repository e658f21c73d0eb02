"""Paces what scorers spend on models. It does no I/O, and is told the time as seconds since the epoch.

Demand is what the scorers would spend at their full rates. The factor is what is left of the budget, over what the
recent demand would take in the rest of the period. So an ample budget is never throttled, and a short one is spread
over the whole period. The random samples are served first, rules from what those leave, and suspects from the rest.
"""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

import msgspec

from tracegrade.errors import ConfigError
from tracegrade.scoring.sampling import SelectedBy, Targeted
from tracegrade.scoring.usage import ModelCall

Unit = Literal["tokens", "money"]
Period = Literal["day", "month"]

_BUDGET = re.compile(
    r"(?P<sign>[$€£¥])? ?(?P<number>(?:\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d+)?(?:e\d\d?)?)"
    r" ?(?P<scale>k|m|million|b)? ?(?P<unit>tok|tokens?|[$€£¥]|usd|eur|gbp)?"
    r" ?(?:/|per|a)? ?(?P<period>d|day|daily|mo|month|monthly)"
)
_SCALES = {None: 1, "k": 1e3, "m": 1e6, "million": 1e6, "b": 1e9}
_AMOUNT = r"\s*[$€£¥]?(\d+\.?\d*|\.\d+)\s*"
_PRICE = re.compile(rf"([\w-]+):/(\S+?)\s*={_AMOUNT}/{_AMOUNT}(?:/{_AMOUNT})?(?:/{_AMOUNT})?")
_CACHE_WRITE_SURCHARGE = 1.25  # what Anthropic and OpenAI ask, over the price of input

HOUR = 3600
DAY = 24 * HOUR
HISTORY_HOURS, RECENT_HOURS = 24, 1
SURGE_SECONDS = 3 * HOUR  # how long demand above the usual is expected to last
FIRST_DAY_ALLOWANCE = 0.1  # of the budget: a first burst says little about the day
SAMPLED_SECONDS_AGO = 60  # a trace is sampled on arrival, and scored once it has settled
RESERVATION_SECONDS = 900  # a result that has not come by then is lost
BURST = 0.01  # of the budget: so much new demand moves the factors at once
UNKNOWN_CALL = ModelCall("", input_tokens=1000, output_tokens=200)


class Limit(NamedTuple):
    """`TRACEGRADE_BUDGET`."""

    amount: float
    unit: Unit
    period: Period

    def bounds(self, now: float) -> tuple[float, float]:
        """When the day or month of `now` starts and ends, in UTC."""
        start = datetime.fromtimestamp(now, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        if self.period == "day":
            return start.timestamp(), start.timestamp() + DAY
        start = start.replace(day=1)
        return start.timestamp(), (start + timedelta(days=32)).replace(day=1).timestamp()

    def __str__(self) -> str:
        amount = f"{self.amount:,.0f} tokens" if self.unit == "tokens" else f"{self.amount:,.2f} at your prices"
        return f"{amount} a {self.period}"


class Price(NamedTuple):
    """Per million tokens."""

    input: float
    output: float
    cached: float
    cache_write: float

    def of(self, call: ModelCall) -> float:
        cached = min(call.cached_tokens, call.input_tokens)
        written = min(call.cache_write_tokens, call.input_tokens - cached)
        fresh = call.input_tokens - cached - written
        sent = fresh * self.input + cached * self.cached + written * self.cache_write
        return (sent + call.output_tokens * self.output) / 1e6


def is_paid(model: str) -> bool:
    """A `local:` model runs on this machine, and costs nothing."""
    return not model.startswith("local:")


def parse_budget(text: str) -> Limit:
    parts = _BUDGET.fullmatch(" ".join(text.lower().split()))
    if parts is None or bool(parts["sign"]) == bool(parts["unit"]):
        raise ConfigError(
            f"TRACEGRADE_BUDGET is {text!r}. Give an amount, its unit and a day or a month, as in "
            "'2000000 tokens/day' or '50 USD/month'. In a shell, '$50/month' needs single quotes."
        )
    amount = float(re.sub("[,_]", "", parts["number"])) * _SCALES[parts["scale"]]
    if not amount:
        raise ConfigError(f"TRACEGRADE_BUDGET is {text!r}, which allows nothing. Give more, or stop the judges.")
    unit: Unit = "tokens" if "tok" in parts[0] else "money"
    return Limit(amount, unit, "day" if parts["period"].startswith("d") else "month")


def parse_prices(text: str) -> dict[str, Price]:
    prices = {}
    for entry in filter(None, map(str.strip, re.split(r"[,;\n]", text))):
        parts = _PRICE.fullmatch(entry)
        if parts is None:
            raise ConfigError(
                f"TRACEGRADE_PRICES has the entry {entry!r}. Give each model's price per million input and output "
                "tokens, then optionally of cache reads and writes, as in openai:/<model>=0.40/1.60/0.10."
            )
        provider, model, fresh, output, cached, written = parts.groups()
        cache_write = float(written) if written else float(fresh) * _CACHE_WRITE_SURCHARGE
        prices[f"{provider.lower()}:/{model}"] = Price(float(fresh), float(output), float(cached or fresh), cache_write)
    return prices


class _State(msgspec.Struct):
    """What survives a restart. A later release adds fields with defaults, or raises `format`."""

    format: int = 1
    period_start: float = 0.0
    spent: dict[str, dict[str, float]] = {}  # by unit and scorer: the user may change the budget's unit
    unit: str = ""  # of the fields below
    typical: dict[str, float] = {}  # the cost of one result, by scorer
    demand: dict[int, float] = {}  # of the random samples, by hour since the epoch
    watching_since: float = 0.0
    targeted_demand: dict[Targeted, dict[int, float]] = {}


class _Reservation(NamedTuple):
    cost: float
    factor: float
    at: float


class Budget:
    """What has been spent and set aside in this period, and the factor on sample rates that follows from it."""

    def __init__(self, limit: Limit, prices: Mapping[str, Price], saved: bytes | None = None) -> None:
        self.limit = limit
        self.share = 1.0  # this replica's fraction of the budget
        self._prices = prices
        # A model that turns up inside a code scorer has no price, and must not be free.
        self._dearest = Price(*map(max, zip(Price(0, 0, 0, 0), *prices.values(), strict=True))) if prices else None
        self._state = state = msgspec.msgpack.decode(saved, type=_State) if saved else _State()
        if state.unit != limit.unit:
            state.unit, state.typical, state.demand, state.targeted_demand = limit.unit, {}, {}, {}
        self._spent = sum(self.spent_by_scorer.values())
        self._period_end = 0.0
        self._pending: defaultdict[str, deque[_Reservation]] = defaultdict(deque)
        self._reserved = 0.0
        self._factors = deque([(-math.inf, 1.0)])  # of the last minute, with their times
        self._targeted_factors: dict[Targeted, float] = {"rule": 1.0, "suspect": 1.0}
        self._newly_wanted = 0.0  # since those were worked out

    @property
    def spent_by_scorer(self) -> dict[str, float]:
        """In this period, in the budget's unit."""
        return dict(self._state.spent.get(self.limit.unit, {}))

    def check_priced(self, models: Iterable[str]) -> None:
        missing = sorted(set(filter(is_paid, models)) - self._prices.keys())
        if self.limit.unit == "money" and (missing or not self._prices):
            model = missing[0] if missing else "<provider>:/<model>"
            raise ConfigError(
                f"TRACEGRADE_BUDGET is in money, but {', '.join(missing) or 'every model'} has no price. Add "
                f"{model}=INPUT/OUTPUT, per million tokens, to TRACEGRADE_PRICES, or give the budget in tokens."
            )

    def spends(self, scorer: str) -> bool:
        """Whether the scorer has been seen to call a paid model."""
        return scorer in self._state.typical

    def factor(self, now: float) -> float:
        """What to multiply the sample rates of the scorers that spend by."""
        if not 0 <= now - self._factors[-1][0] < 1:
            self._advance(now)
        return self._factors[-1][1]

    def want(self, scorer: str, way: Targeted, calls: float, now: float) -> float:
        """Note that a rule or a suspect rate asks for so many calls, and give the share of them that may be made.

        This demand is counted when it is asked for, since none of it may be left to measure.
        """
        cost = calls * self._typical(scorer)
        self._note_demand(way, cost, now)
        self._newly_wanted += cost
        if self._newly_wanted > BURST * self.limit.amount * self.share:
            self._advance(now)
        return 0.0 if self.exhausted(now) else self._targeted_factors[way]

    def exhausted(self, now: float) -> bool:
        """Whether the results so far, and those on their way, use up the period's budget."""
        self.factor(now)
        return self._spent + self._reserved >= self.limit.amount * self.share

    def reserve(self, scorer: str, now: float) -> None:
        """Set aside the cost of a call to a scorer that spends, until `settle`."""
        self.factor(now)
        cost = self._typical(scorer)
        self._pending[scorer].append(_Reservation(cost, max(factor for _, factor in self._factors), now))
        self._reserved += cost

    def settle(self, scorer: str, calls: Sequence[ModelCall], now: float, way: SelectedBy = "sample") -> None:
        """Record what one result cost, and release its reservation if it had one."""
        self.factor(now)
        reservation = pending.popleft() if (pending := self._pending.get(scorer)) else _Reservation(0.0, 1.0, now)
        self._reserved = max(self._reserved - reservation.cost, 0.0)
        if not (calls := [call for call in calls if is_paid(call.model)]):
            return
        state, costs = self._state, self._costs(calls)
        _add(state.spent, scorer, costs)
        cost = costs[self.limit.unit]
        self._spent += cost
        # A call that failed for free says nothing of what the next will cost.
        typical = state.typical.setdefault(scorer, cost or self._costs([UNKNOWN_CALL])[self.limit.unit])
        if any(call.ok for call in calls):
            state.typical[scorer] = typical + (cost - typical) * (0.3 if cost > typical else 0.1)
        if way == "sample":
            self._note_demand(way, cost / (reservation.factor or 1.0), now)

    def dump(self) -> bytes:
        """The state for `saved`. Calls in flight count as spent, since a crash would not get their cost back."""
        spent = {unit: dict(by_scorer) for unit, by_scorer in self._state.spent.items()}
        for scorer, pending in self._pending.items():
            if pending:
                _add(spent, scorer, {self.limit.unit: sum(reservation.cost for reservation in pending)})
        return msgspec.msgpack.encode(msgspec.structs.replace(self._state, spent=spent))

    def _typical(self, scorer: str) -> float:
        return self._state.typical.get(scorer) or self._costs([UNKNOWN_CALL])[self.limit.unit]

    def _demand_of(self, way: SelectedBy) -> dict[int, float]:
        return self._state.demand if way == "sample" else self._state.targeted_demand.setdefault(way, {})

    def _note_demand(self, way: SelectedBy, cost: float, now: float) -> None:
        state, demand, hour = self._state, self._demand_of(way), int(now // HOUR)
        if not (state.demand or any(state.targeted_demand.values())):
            state.watching_since = now
        demand[hour] = demand.get(hour, 0.0) + cost

    def _costs(self, calls: Sequence[ModelCall]) -> dict[str, float]:
        money = sum(price.of(call) for call in calls if (price := self._prices.get(call.model, self._dearest)))
        return {"tokens": sum(call.input_tokens + call.output_tokens for call in calls), "money": money}

    def _advance(self, now: float) -> None:
        state, factors = self._state, self._factors
        start, self._period_end = self.limit.bounds(now)
        if start > state.period_start:
            state.period_start, state.spent, self._spent = start, {}, 0.0
        for demand in state.demand, *state.targeted_demand.values():
            for hour in [hour for hour in demand if hour < now // HOUR - HISTORY_HOURS]:
                del demand[hour]
        for pending in self._pending.values():
            while pending and now - pending[0].at > RESERVATION_SECONDS:
                self._reserved = max(self._reserved - pending.popleft().cost, 0.0)
        left, expected = self.limit.amount * self.share - self._spent, self._expected(now, ["sample"])
        # Once nothing is left the factor stands, so that what it samples gets a skip that says why.
        factor = factors[-1][1] if left <= 0 else 1.0 if expected <= left else float(f"{left / expected:.2g}")
        factors.append((now, factor))
        while abs(now - factors[0][0]) > SAMPLED_SECONDS_AGO:
            factors.popleft()
        ways: list[SelectedBy] = ["sample"]
        for way in self._targeted_factors:
            ways.append(way)
            before, expected = expected, self._expected(now, ways)
            self._targeted_factors[way] = 1.0 if expected <= left else max(left - before, 0) / (expected - before or 1)
        self._newly_wanted = 0.0

    def _expected(self, now: float, ways: Sequence[SelectedBy]) -> float:
        """The demand from now to the period's end: the last day's pace, and any surge above it."""
        usual = self._pace(now, HISTORY_HOURS, ways)
        surge = max(self._pace(now, RECENT_HOURS, ways) - usual, 0)
        # Planning a little past the end keeps chance from emptying the budget in the last minutes.
        remaining = self._period_end - now + HOUR / 2
        return usual * remaining + surge * min(remaining, SURGE_SECONDS)

    def _pace(self, now: float, hours: int, ways: Sequence[SelectedBy]) -> float:
        """The demand per second, in this hour and so many before it."""
        state, first = self._state, now // HOUR - hours
        demand = sum(cost for way in ways for hour, cost in self._demand_of(way).items() if hour >= first)
        watched = now - max(state.watching_since, first * HOUR)
        first_day_left = max(1 - (now - state.watching_since) / DAY, 0)
        allowance = FIRST_DAY_ALLOWANCE * self.limit.amount * self.share * first_day_left
        return max(demand - allowance, 0) / max(watched, HOUR / 4)


def _add(spent: dict[str, dict[str, float]], scorer: str, costs: Mapping[str, float]) -> None:
    for unit, cost in costs.items():
        by_scorer = spent.setdefault(unit, {})
        by_scorer[scorer] = by_scorer.get(scorer, 0.0) + cost
