"""The scorers in force, and how they follow their files and the registry.

A source that cannot run costs only itself: its last good version stays, or it is left out. The one exception is a
mistake in `TRACEGRADE_SCORERS` at start-up, which stops the collector.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from tracegrade.errors import ConfigError
from tracegrade.filters.rules import cycles_among, doubts_about
from tracegrade.registry import standing
from tracegrade.registry.spec import Source
from tracegrade.registry.standing import Standing
from tracegrade.scoring.sampling import describe
from tracegrade_collector.scoring.rules import Rules
from tracegrade_collector.scoring.screening import Clues
from tracegrade_collector.scoring.wanted import WantedSources
from tracegrade_collector.settings import Settings
from tracegrade_collector.telemetry.logs import log, warn_rarely
from tracegrade_collector.telemetry.metrics import Metrics
from tracegrade_collector.workers.pool import LOAD_SECONDS, Pool
from tracegrade_collector.workers.protocol import ScorerInfo
from tracegrade_collector.workers.task import Submitter

_POLL_SECONDS = 0.25
# For how long one registered scorer may keep the others waiting, and all of them the collector's start.
# What needs longer is loaded in the background.
_FIRST_TRY_SECONDS = 15
_START_SECONDS = 40
_KEEPS_RUNNING = "The last good version keeps running."


class ActiveScorers:
    """The pool of workers in force, its scorers, and the older pools that still finish their work."""

    def __init__(
        self, settings: Settings, metrics: Metrics, submitter: Submitter[Any], check: Callable[[list[ScorerInfo]], None]
    ) -> None:
        """`check` raises ConfigError for scorers that must not run."""
        self._settings, self._metrics, self._submitter, self._check = settings, metrics, submitter, check
        self._wanted = WantedSources(settings, self._report)
        self._problems: dict[Source, str] = {}  # why each of these does not run
        self.dialects: dict[str, Mapping[str, Any]] = {}  # the keys of each that a scorer file has ever registered
        self._tried: set[Source] = set()
        self._is_starting = True
        self._first_try: float = _FIRST_TRY_SECONDS
        self._is_slow = False  # a source may have failed only for want of time
        self._published: dict[Source, Standing] | None = None
        self._reviews: dict[str, Standing] = {}  # by scorer
        self.pools: list[Pool[Any]] = []  # the last is in force; the others finish what they have
        self._adopt(self._pool_of([]))
        self._first = self._pool_of(self._wanted.sources)  # it loads while the collector does

    def _pool_of(self, sources: list[Source]) -> Pool[Any]:
        return Pool(sources, self._settings, self._metrics, self._submitter)

    def _adopt(self, pool: Pool[Any], broken: Collection[Source] = ()) -> None:
        self.pool = pool
        self.pools.append(pool)
        self._in_force = [source for source in pool.setup.sources if source not in broken]
        cycles = cycles_among({name: info.also_when for name, info in pool.scorers.items()})
        self.trace_scorers = [info for name, info in pool.scorers.items() if not info.session and name not in cycles]
        self.session_scorers = [info for info in pool.scorers.values() if info.session]
        self.trace_rate = max((info.reach for info in self.trace_scorers), default=0.0)
        self.session_rate = max((info.rate for info in self.session_scorers), default=0.0)
        self.clues = Clues(self.trace_scorers, [dialect.fields for dialect in pool.dialects])
        self.rules = Rules(self.trace_scorers)
        self.human_names = self.rules.human_names
        self._review(cycles)

    def _review(self, cycles: Mapping[str, str]) -> None:
        """Say, once, what is wrong with the scorers' rules and filters when they are taken together."""
        live, reviews = [info.name for info in self.trace_scorers], {}
        for name, info in self.pool.scorers.items():
            if name in cycles:
                reviews[name] = Standing("FAILED", f"{name!r} does not run. {cycles[name]}")
            elif doubts := doubts_about(name, info.filter_string, info.also_when, [*live, *cycles]):
                reviews[name] = Standing("STARTED", " ".join(doubts))
        for name, review in reviews.items():
            if review != self._reviews.get(name):
                (self._report if name in cycles else partial(log.warning, "%s"))(str(review.problem))
        self._reviews = reviews

    async def load(self) -> None:
        sources = self._wanted.sources
        named = [source for source in sources if source.kind != "registered"]
        try:
            async with asyncio.timeout(None if named == sources else _START_SECONDS):
                await self._switch(self._first, _FIRST_TRY_SECONDS)
        except TimeoutError:
            log.warning("The scorers are slow to load, so the registered ones will join once they have.")
            await self._switch(self._pool_of(named), _FIRST_TRY_SECONDS)
            self._is_slow = True
        self._check([])  # last, since a scorer's own problem is the clearer message
        self._is_starting = False

    async def follow(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            reload = tasks.create_task(self._reload()) if self._is_slow else None
            while True:
                await self._publish()
                await asyncio.sleep(_POLL_SECONDS)
                if await self._wanted.poll():
                    if reload:
                        reload.cancel()  # it may hang on the very file that has been corrected
                    reload = tasks.create_task(self._reload())

    async def _reload(self) -> None:
        """In order of promise, so that no source waits behind one that may hang again."""
        wanted = self._wanted.sources
        self._problems = {source: cause for source, cause in self._problems.items() if source in wanted}
        failed = set(self._problems)
        interrupted = self._tried.difference(self._in_force)
        self._tried, self._is_slow = set(wanted), False
        await self._change_to(self._without(wanted, failed | interrupted), self._first_try)
        await self._change_to(self._without(wanted, self._problems), self._first_try)
        if failed or self._is_slow:
            await self._change_to(wanted, LOAD_SECONDS)

    async def _change_to(self, sources: list[Source], registered_seconds: float) -> None:
        if sources != self._in_force:
            try:
                await self._switch(self._pool_of(sources), registered_seconds)
            except ConfigError as error:  # no worker can start
                if self._is_starting:
                    raise
                self._report(f"{_KEEPS_RUNNING} {error}")

    async def _switch(self, pool: Pool[Any], registered_seconds: float) -> None:
        """Put the pool in force, or else as many of its sources as can run."""
        sources = pool.setup.sources
        try:
            broken = await self._problems_of(pool, registered_seconds)
            self._note(sources, broken)
            usable = self._without(sources, broken)
            if usable == self._in_force:
                return
            if _running(pool) <= set(usable) <= set(sources):
                self._adopt(pool, broken)
                if not self._is_starting:
                    log.info("Scorers changed: %s", self.summary())
                return
        finally:
            if pool is not self.pool:
                pool.close()
        await self._change_to(usable, registered_seconds)

    async def _problems_of(self, pool: Pool[Any], registered_seconds: float) -> dict[Source, str]:
        sources, started = pool.setup.sources, time.monotonic()
        broken = dict(await pool.load(registered_seconds))
        self.dialects.update({dialect.name: dialect.fields for dialect in pool.dialects})
        seconds = time.monotonic() - started
        if broken and seconds >= registered_seconds:
            self._is_slow = True
        else:  # a scorer that is known to be slow must not drop out at each change
            self._first_try = max(_FIRST_TRY_SECONDS, 2 * seconds)
        for info in pool.scorers.values():
            try:
                self._check([info])
            except ConfigError as error:
                broken[sources[info.source]] = f"The scorer {info.name!r} cannot run: {error}"
        return broken

    def _note(self, sources: list[Source], broken: dict[Source, str]) -> None:
        for source, cause in broken.items():
            if self._is_starting and source.kind != "registered":
                raise ConfigError(cause)
        self._tried.update(sources)
        known = self._problems
        self._problems = {source: cause for source, cause in known.items() if source not in sources}
        for source, cause in broken.items():
            consequence = _KEEPS_RUNNING if self._last_good(source, broken) else "It does not run."
            self._problems[source] = f"{consequence} {cause}"
            if self._problems[source] != known.get(source):
                self._report(self._problems[source])

    def _without(self, sources: list[Source], unfit: Collection[Source]) -> list[Source]:
        """Each unfit source gives way to its last good version, if it has one."""
        chosen = (self._last_good(source, unfit) if source in unfit else source for source in sources)
        return [source for source in chosen if source]

    def _last_good(self, source: Source, unfit: Collection[Source]) -> Source | None:
        for other in self._in_force:
            if (other.kind, other.path, other.name) == (source.kind, source.path, source.name) and other not in unfit:
                return other
        return None

    def _report(self, problem: str) -> None:
        self._metrics.reload_failures[()] += 1
        log.error("Cannot load a scorer. %s", problem)

    async def _publish(self) -> None:
        running = _running(self.pool)
        standings = {source: standing.STARTED if source in running else standing.SHADOWED for source in self._in_force}
        sources, scorers = self.pool.setup.sources, self.pool.scorers
        standings |= {sources[scorers[name].source]: review for name, review in self._reviews.items()}
        standings |= {source: Standing("FAILED", problem) for source, problem in self._problems.items()}
        standings = {source: each for source, each in standings.items() if source.kind == "registered"}
        if standings != self._published:
            try:
                await asyncio.to_thread(standing.publish, self._settings.data_dir, standings)
            except OSError as error:
                warn_rarely("standing", "Cannot tell `tracegrade scorers list` which scorers run: %s.", error)
                return
            for source in standings.keys() - (self._published or {}).keys():
                if standings[source] == standing.SHADOWED:
                    log.warning("%s does not run. %s", source, standing.SHADOWED.problem)
            self._published = standings

    def summary(self) -> str:
        running = [info for info in self.pool.scorers.values() if info.session or info in self.trace_scorers]
        described = (f"{info.name} ({describe(info.rate, info.suspect_rate, info.also_when)})" for info in running)
        return ", ".join(described) or "none"

    def tick(self, share: float) -> None:
        for pool in list(self.pools):
            pool.share = share
            pool.tick()
            if pool is not self.pool and pool.idle:
                pool.close()
                self.pools.remove(pool)

    def close(self) -> None:
        for pool in {self._first, *self.pools}:
            pool.close()


def _running(pool: Pool[Any]) -> set[Source]:
    return {pool.setup.sources[info.source] for info in pool.scorers.values()}
