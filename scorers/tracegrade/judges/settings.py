"""What the `TRACEGRADE_JUDGE_*` variables mean for one model. docs/providers.md describes them."""

import math

from tracegrade.environment import current_settings
from tracegrade.errors import ConfigError
from tracegrade.judges.prompts.layout import Question, narrowed
from tracegrade.judges.providers import PROVIDERS, ModelName


def max_chars(name: ModelName | None, question: Question | None = None) -> int:
    """The most trace content in one prompt."""
    provider = PROVIDERS.get(name.provider if name else "", PROVIDERS["openai"])
    most = current_settings().judge_max_chars or provider.max_chars
    return narrowed(question, most) if question and provider.cuts_silently else most


def rate_limit(name: ModelName) -> float | None:
    """The requests a minute that the user allows for this model's provider."""
    return parse_rate_limits(current_settings().judge_rate_limits or "").get(name.provider)


def parse_rate_limits(text: str) -> dict[str, float]:
    """Requests a minute by provider, from text such as `openai=500,anthropic=50`."""
    limits: dict[str, float] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        provider, _, given = (part.strip().lower() for part in item.partition("="))
        try:
            rate = float(given)
        except ValueError:
            rate = math.nan
        if not 0 < rate < math.inf:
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
