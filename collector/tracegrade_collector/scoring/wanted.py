"""Watches the files that `TRACEGRADE_SCORERS` names, and the registry."""

import asyncio
from collections.abc import Callable
from functools import partial

from tracegrade.errors import ConfigError
from tracegrade.registry.spec import Source, entries_of, read_sources
from tracegrade_collector.settings import Settings

_Reading = list[Source] | str  # or why it cannot be read


class _Watched:
    """One entry of the list, or the registry. While it cannot be read, it has the sources that it last had."""

    def __init__(self, read: Callable[[], list[Source]]) -> None:
        self._read = read
        self.taken = self.seen = self.read()
        self.sources = [] if isinstance(self.taken, str) else self.taken

    def read(self) -> _Reading:
        try:
            return self._read()
        except ConfigError as error:
            return str(error)


class WantedSources:
    """The sources that should run. Each is read apart, so that a missing file holds up no other change."""

    def __init__(self, settings: Settings, report: Callable[[str], None]) -> None:
        self._report = report
        named = [_Watched(partial(read_sources, entry, None)) for entry in entries_of(settings.scorers)]
        for each in named:
            if isinstance(each.taken, str):
                raise ConfigError(each.taken)
        registry = _Watched(partial(read_sources, "", settings.data_dir))
        if isinstance(registry.taken, str):
            report(f"No registered scorer runs. {registry.taken}")
        self._watched = [*named, registry]

    @property
    def sources(self) -> list[Source]:
        return [source for each in self._watched for source in each.sources]

    async def poll(self) -> bool:
        """Whether the sources have changed."""
        before = self.sources
        readings = await asyncio.to_thread(lambda: [each.read() for each in self._watched])
        for each, found in zip(self._watched, readings, strict=True):
            # Only what has held for two polls, since an editor may be half way through saving.
            if found == each.seen and found != each.taken:
                each.taken = found
                if isinstance(found, str):
                    self._report(f"The last good version keeps running. {found}")
                else:
                    each.sources = found
            each.seen = found
        return self.sources != before
