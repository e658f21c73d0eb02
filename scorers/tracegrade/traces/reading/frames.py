"""The words that frameworks put around the user's text in a prompt."""

import re
from functools import lru_cache

from tracegrade.traces.dialects import declared


def unframed(prompt: str) -> str:
    """The user's text. The span may be any library's, since a framework calls models through a client."""
    frames = declared("prompt_frames")
    if not frames or (found := _any_of(frames).match(prompt)) is None:
        return prompt
    return found[found.lastindex or 0] or prompt


@lru_cache(maxsize=1)
def _any_of(frames: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(frames), re.DOTALL)
