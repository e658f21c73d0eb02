"""Which live traces a scorer sees."""

from enum import StrEnum
from hashlib import blake2s
from typing import Literal

# Registered scorers may have been pickled with these two, under this module's name.
from tracegrade.registry.registration import Registration as Registration
from tracegrade.registry.registration import ScorerSamplingConfig as ScorerSamplingConfig

_SALTED = blake2s(digest_size=8, person=b"tg-score")

Targeted = Literal["rule", "suspect"]
SelectedBy = Literal["sample", "rule", "suspect"]  # in the order in which they are served when not all can be
Selection = float | Targeted  # how a scorer came to a trace: the rate of its random sample, or another way


class ScorerStatus(StrEnum):
    """Whether a scorer is in the registry, and whether it scores live traffic."""

    UNREGISTERED = "UNREGISTERED"
    STARTED = "STARTED"
    STOPPED = "STOPPED"


def selected_by(selection: Selection | None) -> SelectedBy:
    return selection if isinstance(selection, str) else "sample"


def describe(sample_rate: float, suspect_rate: float, also_when: str | None) -> str:
    """Such as "2% + 8% suspects + when feedback.safety = 'no'"."""
    suspects = f" + {suspect_rate * 100:g}% suspects" if suspect_rate else ""
    return f"{sample_rate * 100:g}%{suspects}" + (f" + when {' '.join(also_when.split())}" if also_when else "")


def sample_point(key: bytes) -> float:
    """Where a trace or session falls in [0, 1). It is sampled at every rate above that, so samples nest.

    The whole id is hashed, because head sampling upstream skews its low bits.
    """
    digest = _SALTED.copy()
    digest.update(key)
    return (int.from_bytes(digest.digest()) >> 11) / 2**53
