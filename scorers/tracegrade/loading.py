"""Turns `Source` values into scorers. It runs users' code, so in the collector only workers call it."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pydantic import ValidationError

from tracegrade.errors import ConfigError
from tracegrade.registry.files import ScorerFile
from tracegrade.registry.lifecycle import check_choices
from tracegrade.registry.registration import Registration
from tracegrade.registry.spec import Source, read_sources
from tracegrade.registry.user_code import cause_of
from tracegrade.registry.versions import version_of
from tracegrade.scoring import Scorer
from tracegrade.text import did_you_mean


@dataclass(frozen=True, slots=True)
class LiveScorer:
    """A loaded scorer, with the share and the kind of traffic that it sees."""

    scorer: Scorer
    rate: float
    filter_string: str | None
    service: str | None
    version: str
    source: Source
    also_when: str | None = None
    suspect_rate: float = 0.0

    @property
    def is_started(self) -> bool:
        return self.rate > 0 or self.also_when is not None


def load(
    sources: Iterable[Source],
    on_error: Callable[[Source, ConfigError], None] | None = None,
    *,
    check: bool = True,
    on_start: Callable[[Source], None] = lambda source: None,
) -> list[LiveScorer]:
    """The scorers of these sources, ready to run. A source that fails raises, or goes to `on_error` and is left out.

    Without `check`, a scorer need not have its model and key in this process.
    """
    loaded: dict[str, LiveScorer] = {}
    files: dict[tuple[str, str], ScorerFile] = {}
    for source in sorted(sources, key=lambda source: source.kind == "registered"):
        if source.kind == "registered" and source.name in loaded:
            continue
        on_start(source)
        try:
            added: dict[str, LiveScorer] = {}
            for live in _scorers_of(source, files):
                name = live.scorer.name
                if other := added.get(name) or loaded.get(name):
                    where = f"in {source}" if name in added else f"from {other.source} and from {source}"
                    raise ConfigError(f"Two scorers are named {name!r}, {where}. Remove one, or give it another name.")
                check_choices(live.scorer, live.also_when, live.suspect_rate)
                if check and live.is_started:
                    _check_ready(live.scorer)
                added[name] = live
            loaded |= added
        except ConfigError as error:
            if on_error is None:
                raise
            on_error(source, error)
    return list(loaded.values())


def load_scorers(spec: str) -> list[Scorer]:
    """The scorers that a list in the form of `TRACEGRADE_SCORERS` names, whatever their rates."""
    return [live.scorer for live in load(read_sources(spec, None))]


def _scorers_of(source: Source, files: dict[tuple[str, str], ScorerFile]) -> list[LiveScorer]:
    def live(scorer: Scorer, version: str, settings: Registration = source.registration) -> LiveScorer:
        _, rate, filter_string, service, also_when, suspect_rate = settings
        return LiveScorer(scorer, rate, filter_string, service, version, source, also_when, suspect_rate)

    if source.kind == "registered":
        from tracegrade.registry.packing import unpack

        return [live(unpack(source), str(source.version))]
    if source.kind == "builtin":
        from importlib.metadata import version

        return [live(_built_in(source.name or ""), version("tracegrade"))]
    if source.path.lower().endswith(".json"):
        from tracegrade.saving import judge_from

        judge = judge_from(source.text, source.path)
        if source.name not in (None, judge.name):
            raise ConfigError(f"{source.path} has no scorer named {source.name!r}. Its judge is {judge.name!r}.")
        return [live(judge, version_of(source.text))]
    key = source.path, source.text
    file = files[key] = files.get(key) or ScorerFile(*key)
    scorers, found = [file.select(source.name)] if source.name else file.scorers(), []
    for scorer, its_version in zip(scorers, file.versions(scorers), strict=True):
        own = scorer._registration or source.registration
        if not own.is_started:
            own = own._replace(sample_rate=source.rate, suspect_rate=source.suspect_rate)
        found.append(live(scorer, its_version, own))
    return found


def _built_in(name: str) -> Scorer:
    from tracegrade.builtin import BY_NAME

    def plain(spelling: str) -> str:
        return re.sub(r"[-_ ]|\(\)$", "", spelling).lower()

    names = {plain(known): known for known in BY_NAME}
    if plain(name) not in names:
        close = did_you_mean(plain(name), names, show=lambda match: repr(names[match]))
        raise ConfigError(
            f"No built-in scorer is named {name!r}.{close} Choose from {', '.join(sorted(BY_NAME))}, or give your "
            "own as checks.py, checks.py:name or judge.json."
        )
    cls = BY_NAME[names[plain(name)]]
    try:
        return cls()  # type: ignore[call-arg,unused-ignore]
    except ValidationError as error:
        raise ConfigError(
            f"The scorer {name!r} needs arguments ({cause_of(error)}). Write `check = {cls.__name__}(...)` in a "
            "Python file, and name that file instead."
        ) from None


def _check_ready(scorer: Scorer) -> None:
    try:
        scorer.check_ready()
    except Exception as error:
        raise ConfigError(f"The scorer {scorer.name!r} cannot run: {cause_of(error)}") from None
