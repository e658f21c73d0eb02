"""The library's settings as they are now. They load on first use, since pydantic-settings is slow to import."""

import os
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tracegrade.settings import LibrarySettings


def current_settings() -> "LibrarySettings":
    """A notebook may change a variable between two calls, so the values are the key of the cache."""
    from tracegrade.settings import LIBRARY_VARIABLES

    return _parsed(*map(os.environ.get, LIBRARY_VARIABLES))


@lru_cache(maxsize=1)
def _parsed(*_values: str | None) -> "LibrarySettings":
    from tracegrade.settings import LibrarySettings

    return LibrarySettings.load()
