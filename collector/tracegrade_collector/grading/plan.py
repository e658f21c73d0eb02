"""The scorers in force, and how they follow their files and the registry."""

import asyncio
from collections.abc import Callable

from tracegrade.errors import ConfigError
from tracegrade.registry.sources import Source, read_sources
from tracegrade_collector.logs import log
from tracegrade_collector.metrics import Metrics
from tracegrade_collector.settings import Settings
from tracegrade_collector.workers.lane import Listener
from tracegrade_collector.workers.pool import Pool
from tracegrade_collector.workers.protocol import ScorerInfo

_POLL_SECONDS = 0.25


class Plan:
    def __init__(
        self, settings: Settings, metrics: Metrics, listener: Listener, check: Callable[[list[ScorerInfo]], None]
    ) -> None:
        """`check` raises ConfigError for scorers that must not run."""
        self._settings, self._metrics, self._listener, self._check = settings, metrics, listener, check
        self._read: list[Source] | str = read_sources(settings.scorers, settings.data_dir)
        self.pools: list[Pool] = []  # the last is in force; the others finish what they have
        self._adopt(self._pool_of(self._read))

    def _pool_of(self, sources: list[Source]) -> Pool:
        return Pool(sources, self._settings, self._metrics, self._listener)

    def _adopt(self, pool: Pool) -> None:
        self.pool = pool
        self.pools = [*(other for other in self.pools if other is not pool), pool]
        self.trace_scorers = [info for info in pool.scorers.values() if not info.session]
        self.session_scorers = [info for info in pool.scorers.values() if info.session]
        self.trace_rate = max((info.rate for info in self.trace_scorers), default=0.0)
        self.session_rate = max((info.rate for info in self.session_scorers), default=0.0)

    async def load(self) -> None:
        """At start-up, a mistake in `TRACEGRADE_SCORERS` stops the collector. One in the registry does not."""
        try:
            errors = await self.pool.load()
        except ConfigError as error:
            named = [source for source in self.pool.setup.sources if source.kind != "registered"]
            if named == self.pool.setup.sources:
                raise
            self.pool.close()
            self._adopt(self._pool_of(named))
            errors = await self.pool.load()
            self._report(
                str(error), "No registered scorer runs until that one is stopped: see `tracegrade scorers list`."
            )
        for source, cause in errors:
            if source.kind != "registered":
                raise ConfigError(cause)
            self._report(cause, "It does not run.")
        self._check(list(self.pool.scorers.values()))
        self._adopt(self.pool)

    async def follow(self) -> None:
        previous = self._read
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            found: list[Source] | str
            try:
                found = await asyncio.to_thread(read_sources, self._settings.scorers, self._settings.data_dir)
            except ConfigError as error:
                found = str(error)
            # Only what has held for two polls, since an editor may be half way through saving.
            if found == previous and found != self._read:
                self._read = found
                try:
                    if isinstance(found, str):
                        raise ConfigError(found)
                    await self._switch(found)
                except ConfigError as error:
                    self._report(str(error), "The last good version keeps running.")
            previous = found

    async def _switch(self, sources: list[Source]) -> None:
        pool = self._pool_of(sources)
        try:
            broken = dict(await pool.load())
            good = {(source.kind, source.path, source.name): source for source in self.pool.setup.sources}
            patched = [
                good.get((each.kind, each.path, each.name), each) if each in broken else each for each in sources
            ]
            for source, cause in broken.items():
                self._report(cause, "It does not run." if source in patched else "The last good version keeps running.")
            if patched == self.pool.setup.sources:
                return
            if patched != sources:
                pool.close()
                pool = self._pool_of(patched)
                await pool.load()
            self._check(list(pool.scorers.values()))
            self._adopt(pool)
            log.info("Scorers changed: %s", self.summary())
        finally:
            if pool is not self.pool:
                pool.close()

    def _report(self, cause: str, consequence: str) -> None:
        self._metrics.reload_failures[()] += 1
        log.error("Cannot load a scorer. %s %s", consequence, cause)

    def summary(self) -> str:
        return ", ".join(f"{info.name} ({info.rate * 100:g}%)" for info in self.pool.scorers.values()) or "none"

    def tick(self, share: float) -> None:
        for pool in list(self.pools):
            pool.share = share
            pool.tick()
            if pool is not self.pool and pool.idle:
                pool.close()
                self.pools.remove(pool)

    def close(self) -> None:
        for pool in self.pools:
            pool.close()
