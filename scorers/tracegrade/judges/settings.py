"""The `TRACEGRADE_JUDGE_*` variables that tune calls. docs/providers.md describes them."""

import math
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from tracegrade.errors import ConfigError
from tracegrade.judges.providers import PROVIDERS


class Settings(NamedTuple):
    concurrency: int
    max_chars: int | None
    cache_days: float
    rate_limits: Mapping[str, float]


def settings() -> Settings:
    names = ("CONCURRENCY", "MAX_CHARS", "CACHE_DAYS", "RATE_LIMITS")
    return _parsed(*(os.environ.get(f"TRACEGRADE_JUDGE_{name}", "").strip() for name in names))


@lru_cache(maxsize=8)
def _parsed(concurrency: str, max_chars: str, cache_days: str, rate_limits: str) -> Settings:
    return Settings(
        int(_number("CONCURRENCY", concurrency or "256", 1, "the most calls in flight for a provider")),
        int(_number("MAX_CHARS", max_chars, 1000, "the most trace content in a prompt")) if max_chars else None,
        _number("CACHE_DAYS", cache_days or "7", 0, "the days for which a verdict is kept"),
        parse_rate_limits(rate_limits),
    )


def parse_rate_limits(text: str) -> dict[str, float]:
    """Requests a minute by provider, from text such as `openai=500,anthropic=50`."""
    limits: dict[str, float] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        provider, _, given = (part.strip().lower() for part in item.partition("="))
        if not 0 < (rate := _float(given)) < math.inf:
            raise ConfigError(
                f"TRACEGRADE_JUDGE_RATE_LIMITS has {item!r}. Give each provider its requests a minute, above 0, "
                "as in openai=500,anthropic=50."
            )
        if provider not in PROVIDERS:
            raise ConfigError(
                f"TRACEGRADE_JUDGE_RATE_LIMITS names {provider!r}, which is no provider. Use {', '.join(PROVIDERS)}."
            )
        if provider in limits:
            raise ConfigError(f"TRACEGRADE_JUDGE_RATE_LIMITS names {provider!r} twice. Keep one.")
        limits[provider] = rate
    return limits


def _number(name: str, text: str, least: int, meaning: str) -> float:
    if not least <= (number := _float(text)) < math.inf:
        raise ConfigError(f"TRACEGRADE_JUDGE_{name} is {text!r}. Give {meaning}: a number, {least} or more.")
    return number


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
