"""Which share of live traffic a scorer sees."""

from dataclasses import dataclass
from enum import StrEnum
from hashlib import blake2s
from typing import NamedTuple

_SALTED = blake2s(digest_size=8, person=b"tg-score")


@dataclass(frozen=True)
class ScorerSamplingConfig:
    """The share of live traces to score, and a filter that they must match."""

    sample_rate: float | None = None
    filter_string: str | None = None


class ScorerStatus(StrEnum):
    """Whether a scorer is in the registry, and whether it scores live traffic."""

    UNREGISTERED = "UNREGISTERED"
    STARTED = "STARTED"
    STOPPED = "STOPPED"


class Registration(NamedTuple):
    """What the registry knows about a scorer."""

    version: int
    sample_rate: float = 0.0
    filter_string: str | None = None
    experiment_id: str | None = None


def sample_point(key: bytes) -> float:
    """Where a trace or session falls in [0, 1). It is sampled at every rate above that, so samples nest.

    The whole id is hashed, because head sampling upstream skews its low bits.
    """
    digest = _SALTED.copy()
    digest.update(key)
    return (int.from_bytes(digest.digest()) >> 11) / 2**53
