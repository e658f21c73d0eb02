"""Register, start, update, stop and delete live scorers. A running collector follows the registry."""

import logging
import math
import os
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, Literal, TypeVar, cast

from tracegrade.errors import ConfigError
from tracegrade.filters import compile_filter
from tracegrade.filters.rules import compile_rule, cycles_among, doubts_about
from tracegrade.paths import data_dir
from tracegrade.registry.registration import Registration, ScorerSamplingConfig
from tracegrade.registry.spec import Source
from tracegrade.registry.standing import collector_uses, standing_of
from tracegrade.registry.store import Entry, ScorerStore
from tracegrade.registry.user_code import recording
from tracegrade.text import did_you_mean

if TYPE_CHECKING:
    from tracegrade.scoring import Scorer

S = TypeVar("S", bound="Scorer")

log = logging.getLogger("tracegrade")

_RULE = "feedback.no_tool_errors = 'false'"
_LOAD_PATIENCE = 20  # seconds for which `start` waits to hear whether a running collector could load the scorer


def register(scorer: S, name: str | None = None, experiment_id: str | None = None) -> S:
    from tracegrade.registry.packing import definition, pack

    name = scorer.name if name is None else name
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise ConfigError(f"A scorer cannot be registered as {name!r}. Give a name such as 'safety'.")
    service = _service(experiment_id)
    copy = scorer.model_copy(update={"name": name})
    copy._registration = None
    if recorded := recording.get():
        recorded.originals.append(scorer)
        recorded.scorers[name] = copy = _with(copy, Registration(1, experiment_id=service))
        return copy
    store = ScorerStore(data_dir())
    earlier = store.get(name)
    if service and earlier and earlier.service not in (None, service):
        raise ConfigError(
            f"{name!r} is already registered for the service {earlier.service!r}. Register this scorer under another "
            f"name, or register one scorer for all services and start it with a filter such as "
            f'"service IN ({earlier.service!r}, {service!r})".'
        )
    if earlier and earlier.damage:
        raise ConfigError(f"Cannot register {name!r}. {earlier.damage}")
    entry = store.add(name, pack(copy), definition(copy), service)
    return _with(copy, entry.registration)


def start(
    scorer: S, sampling_config: ScorerSamplingConfig, name: str | None = None, experiment_id: str | None = None
) -> S:
    config = checked(sampling_config)
    if not (config.sample_rate or config.also_when):
        raise ConfigError(
            "Starting a scorer needs a sample rate above 0, as in ScorerSamplingConfig(sample_rate=0.2), or an "
            "also_when rule."
        )
    if recorded := recording.get():
        recorded.any_started = True
    started = _change(scorer, name, experiment_id, config)
    if not recorded:
        give_notices(started)
    return started


def update(
    scorer: S, sampling_config: ScorerSamplingConfig, name: str | None = None, experiment_id: str | None = None
) -> S:
    return _change(scorer, name, experiment_id, checked(sampling_config))


def get_scorer(*, name: str, version: int | None = None, experiment_id: str | None = None) -> "Scorer":
    """A registered scorer, by default its latest version."""
    from tracegrade.registry.packing import unpack

    if (recorded := recording.get()) and name in recorded.scorers:
        return recorded.scorers[name]
    return unpack(Source.registered(find(name, version, experiment_id)))


def list_scorers(*, experiment_id: str | None = None) -> "list[Scorer]":
    """The latest version of each registered scorer. With `experiment_id`, of those that cover that service."""
    from tracegrade.registry.packing import unpack

    scorers = []
    for entry in ScorerStore(data_dir()).latest():
        if experiment_id is None or entry.service in (None, _service(experiment_id)):
            try:
                scorers.append(unpack(Source.registered(entry)))
            except ConfigError as error:
                log.warning("%s", error)
    return scorers


def delete_scorer(*, name: str, version: int | Literal["all"] | None = None, experiment_id: str | None = None) -> None:
    """Delete one version of a registered scorer, or with `version="all"` the scorer itself."""
    if version != "all" and type(version) is not int:
        raise ConfigError(f'Say which version of {name!r} to delete: a number, or version="all".')
    if recorded := recording.get():
        recorded.scorers.pop(name, None)
        return
    number = version if isinstance(version, int) else None
    find(name, number, experiment_id)
    ScorerStore(data_dir()).delete(name, number)


def find(name: str, version: int | None = None, experiment_id: str | None = None) -> Entry:
    store = ScorerStore(data_dir())
    latest = store.get(name)
    if latest is None:
        names = [entry.name for entry in store.latest()]
        close = did_you_mean(str(name), names)
        raise ConfigError(
            f"No scorer named {name!r} is registered in {store.path.parent}.{close} "
            f"Registered: {', '.join(names) or 'none'}. Call .register() on a scorer first."
        )
    if experiment_id is not None and latest.service not in (None, _service(experiment_id)):
        raise ConfigError(f"{name!r} is registered for the service {latest.service!r}, not {experiment_id!r}.")
    entry = latest if version is None else store.get(name, version)
    if entry is None:
        raise ConfigError(f"{name!r} has no version {version}. Its latest is {latest.version}.")
    return entry


def checked(config: ScorerSamplingConfig) -> ScorerSamplingConfig:
    """A tidy copy, once each field is known to be good."""
    if not hasattr(config, "sample_rate"):
        raise ConfigError(f"sampling_config takes a ScorerSamplingConfig(sample_rate=...), not {config!r}.")
    return ScorerSamplingConfig(
        _checked_rate(config.sample_rate, "sample"),
        _checked_filter(config.filter_string, compile_filter, "A filter is text such as \"status = 'OK'\""),
        # MLflow's own ScorerSamplingConfig has neither of these.
        _checked_filter(getattr(config, "also_when", None), compile_rule, f"also_when is text such as {_RULE!r}"),
        _checked_rate(getattr(config, "suspect_rate", None), "suspect"),
    )


def _checked_rate(given: object, kind: str) -> float | None:
    if given is None:
        return None
    rate = float(given) if isinstance(given, Real) else math.nan
    if not 0 <= rate <= 1:
        raise ConfigError(f"The {kind} rate must be a number from 0 to 1, not {given!r}.")
    return rate


def _checked_filter(text: object, compile_text: Callable[[str], object], expected: str) -> str | None:
    if text is None:
        return None
    if not isinstance(text, str):
        raise ConfigError(f"{expected}, not {text!r}.")
    if text.strip():
        compile_text(text)
    return text.strip()


def check_choices(scorer: "Scorer", also_when: str | None, suspect_rate: float | None) -> None:
    if (also_when or suspect_rate) and scorer.is_session_level_scorer:
        raise ConfigError(
            f"{scorer.name!r} scores sessions, and {'also_when' if also_when else 'a suspect rate'} chooses single "
            "traces. Give it a sample rate and a filter alone."
        )


def configure(scorer: "Scorer", config: ScorerSamplingConfig, service: str | None = None) -> Entry:
    """Change the settings of a registered scorer, unless they could not run."""
    store = ScorerStore(data_dir())
    check_choices(scorer, config.also_when, config.suspect_rate)
    rules = {entry.name: entry.also_when for entry in store.latest()} if config.also_when else {}
    if cycle := cycles_among(rules | {scorer.name: config.also_when}).get(scorer.name):
        raise ConfigError(cycle)
    store.configure(scorer.name, config, service)
    return find(scorer.name)


def give_notices(scorer: "Scorer") -> bool:
    """Say why a scorer that was just started may produce nothing. Gives False if it is known not to run."""
    folder = data_dir()
    entry = find(scorer.name)
    standing = standing_of(entry, folder, _LOAD_PATIENCE)
    if standing.problem:
        log.warning("%r is %s. %s", scorer.name, standing.status, standing.problem)
    elif not collector_uses(folder):
        log.warning(
            "%r is started, but no collector is using %s. It will score once `tracegrade serve` runs with that "
            "TRACEGRADE_DATA_DIR.",
            scorer.name,
            folder,
        )
        if not os.environ.get("TRACEGRADE_SCORERS"):  # whose scorers only a collector knows
            live = [each.name for each in ScorerStore(folder).latest(only_started=True)]
            for doubt in doubts_about(entry.name, entry.filter_string, entry.also_when, live):
                log.warning("%s", doubt)
    if scorer._needs_expectations():
        log.warning(
            "%r compares with ground truth, so it will skip live traces on which the app recorded no expectations.",
            scorer.name,
        )
    return standing.status not in ("FAILED", "SHADOWED")


def _change(scorer: S, name: str | None, experiment_id: str | None, config: ScorerSamplingConfig) -> S:
    name = name or scorer.name
    # Naming a service when stopping must not leave the scorer limited to it.
    service = _service(experiment_id) if config.sample_rate != 0 or config.also_when else None
    if recorded := recording.get():
        known = recorded.scorers[name] if name in recorded.scorers else register(scorer, name)
        assert known._registration is not None
        check_choices(known, config.also_when, config.suspect_rate)
        recorded.scorers[name] = _with(known, known._registration.changed(config, service))
        return cast(S, recorded.scorers[name])
    find(name, None, experiment_id)
    entry = configure(scorer.model_copy(update={"name": name}), config, service)
    if (scorer.name, scorer.scorer_version) != (name, entry.version):
        return cast(S, get_scorer(name=name))
    return _with(scorer, entry.registration)


def _with(scorer: S, registration: Registration) -> S:
    copy = scorer.model_copy()
    copy._registration = registration
    return copy


def _service(experiment_id: str | None) -> str | None:
    return None if experiment_id is None else str(experiment_id) or None
