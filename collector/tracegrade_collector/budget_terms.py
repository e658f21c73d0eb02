"""Reads `TRACEGRADE_BUDGET` and `TRACEGRADE_PRICES`."""

import re
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from tracegrade.errors import ConfigError
from tracegrade.scoring.usage import ModelCall

Unit = Literal["tokens", "money"]
Period = Literal["day", "month"]

_CURRENCY = r"(?:us\$|[$€£¥]|usd|eur|gbp|dollars?|euros?)"
_BUDGET = re.compile(
    rf"(?P<before>{_CURRENCY})? ?(?P<number>(?:\d{{1,3}}(?:[, ]\d{{3}})+|\d+(?:_\d+)*)(?:\.\d+)?(?:e\+?\d\d?)?|\.\d+) ?"
    rf"(?P<scale>k|m|b|thousand|million|billion)? ?(?:(?P<tokens>tok(?:ens?)?)|(?P<after>{_CURRENCY}))?"
    r" ?(?:/|per|a|each|every)? ?(?:(?P<day>d|day|daily)|mo|month|monthly)"
)
_SCALES = {None: 1, "k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "b": 1e9, "billion": 1e9}
_AMOUNT = r"\s*[$€£¥]?(\d+\.?\d*|\.\d+)\s*"
_PRICE = re.compile(rf"([\w-]+):/(\S+?)\s*={_AMOUNT}/{_AMOUNT}(?:/{_AMOUNT})?(?:/{_AMOUNT})?")
_CACHE_WRITE_SURCHARGE = 1.25  # what Anthropic and OpenAI ask, over the price of input


class Limit(NamedTuple):
    amount: float
    unit: Unit
    period: Period

    def bounds(self, now: float) -> tuple[float, float]:
        """When the day or month of `now` starts and ends, in UTC."""
        start = datetime.fromtimestamp(now, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        if self.period == "day":
            return start.timestamp(), start.timestamp() + 86_400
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
    if parts is None or sum(parts[unit] is not None for unit in ("before", "tokens", "after")) != 1:
        raise ConfigError(
            f"TRACEGRADE_BUDGET is {text!r}. Give an amount, its unit and a day or a month, as in "
            "'2000000 tokens/day' or '50 USD/month'. In a shell, '$50/month' needs single quotes."
        )
    amount = float(re.sub(r"[, _]", "", parts["number"])) * _SCALES[parts["scale"]]
    if not amount:
        raise ConfigError(f"TRACEGRADE_BUDGET is {text!r}, which allows nothing. Give more, or stop the judges.")
    return Limit(amount, "tokens" if parts["tokens"] else "money", "day" if parts["day"] else "month")


def parse_prices(text: str) -> dict[str, Price]:
    prices = {}
    for entry in filter(None, map(str.strip, re.split(r"[,;\n]", text))):
        parts = _PRICE.fullmatch(entry)
        if parts is None:
            raise ConfigError(
                f"TRACEGRADE_PRICES has the entry {entry!r}. Give each model's price per million input and output "
                "tokens, then optionally of cache reads and writes, as in openai:/gpt-4.1-mini=0.40/1.60/0.10."
            )
        provider, model, fresh, output, cached, written = parts.groups()
        cache_write = float(written) if written else float(fresh) * _CACHE_WRITE_SURCHARGE
        prices[f"{provider.lower()}:/{model}"] = Price(float(fresh), float(output), float(cached or fresh), cache_write)
    return prices
