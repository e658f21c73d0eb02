"""The settings of a live scorer. They are read without importing any scorer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tracegrade.errors import ConfigError


@dataclass(frozen=True)
class ScorerSamplingConfig:
    """Which live traces to score. A field that is None stays as it is, and empty text removes a filter or a rule."""

    sample_rate: float | None = None  # the share that is drawn at random: only it gives pass rates
    filter_string: str | None = None  # limits all three choices
    also_when: str | None = None  # and every trace that matches. It sees the results of other live scorers
    suspect_rate: float | None = None  # and this share more: those that look likeliest to fail


STOPPED = ScorerSamplingConfig(0.0, also_when="", suspect_rate=0.0)


class Registration(NamedTuple):
    """What the registry knows about a scorer."""

    version: int
    sample_rate: float = 0.0
    filter_string: str | None = None
    experiment_id: str | None = None
    also_when: str | None = None
    suspect_rate: float = 0.0

    @property
    def is_started(self) -> bool:
        return self.sample_rate > 0 or self.also_when is not None

    def changed(self, config: ScorerSamplingConfig, service: str | None = None) -> "Registration":
        """With the settings that are not None. Raises `ConfigError` if they do not go together."""
        given = {**vars(config), "experiment_id": service}
        changes: dict[str, Any] = {
            key: None if value == "" else value for key, value in given.items() if value is not None
        }
        new = self._replace(**changes)
        if not new.is_started:
            if config.suspect_rate:
                raise ConfigError(
                    "Suspects need a sample rate above 0 beside them, such as 0.02. Only the random sample gives the "
                    "pass rate, and finds new kinds of failure."
                )
            return new._replace(suspect_rate=0.0)
        if new.suspect_rate and round(new.sample_rate + new.suspect_rate, 9) > 1:
            raise ConfigError(
                f"The sample rate, {new.sample_rate:g}, and the suspect rate, {new.suspect_rate:g}, add up to more "
                "than 1. Suspects are chosen on top of the sample, so lower one of them."
            )
        return new
