"""The `TRACEGRADE_` variables that the library reads. The collector's settings extend them."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from tracegrade.errors import ConfigError

PREFIX = "TRACEGRADE_"


def setting(section: str, default: Any, description: str, **bounds: Any) -> Any:
    """A field, with its section and its text for docs/settings.md."""
    return Field(default, description=description, json_schema_extra={"section": section}, **bounds)


class LibrarySettings(BaseSettings):
    """What scorers, judges and searches read from the environment, in a collector or outside one."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, allow_inf_nan=False)

    scorer_timeout_seconds: float = setting(
        "Scoring", 120, "The time limit of one scorer call. Give seconds, or 0 for no limit.", ge=0
    )
    max_scored_spans: int = setting(
        "Scoring", 100, "The most spans of one trace that a scorer with `on_spans` scores. More are sampled.", ge=1
    )
    judge_model: str | None = setting("Judges", None, "`<provider>:/<model>` for judges that name no model.")
    judge_api: Literal["chat", "decisions"] = setting(
        "Judges", "chat", "`chat` or `decisions`, for judges that name no `model_api`."
    )
    judge_concurrency: int = setting("Judges", 256, "The most calls in flight to one provider's address.", ge=1)
    judge_rate_limits: str | None = setting("Judges", None, "Requests a minute, as `openai=500,anthropic=50`.")
    judge_max_chars: int | None = setting(
        "Judges", None, "The most trace content in one prompt. Unset: by provider. A cut is flagged.", ge=1000
    )
    judge_cache_days: float = setting("Judges", 7, "How long a verdict is kept for reuse. 0 keeps none.", ge=0)
    jaeger_url: str | None = setting(
        "Offline", None, "Jaeger's query address, for `search_traces` and `tracegrade evaluate`."
    )

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """The settings of the environment, or one `ConfigError` that says what is wrong with them."""
        try:
            return cls(**overrides)
        except ValidationError as error:
            problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if not problem["loc"]:
            raise ConfigError(f"{cause}.")
        name = str(problem["loc"][0])
        meaning = getattr(cls.model_fields.get(name), "description", "")
        raise ConfigError(f"{PREFIX}{name.upper()} is {problem['input']!r}: {cause}. {meaning}")


LIBRARY_VARIABLES = [PREFIX + name.upper() for name in LibrarySettings.model_fields]
