"""Register, start, update, stop and delete live scorers. A running collector follows the registry."""

import logging
import math
from numbers import Real
from typing import TYPE_CHECKING, Literal, TypeVar, cast

from tracegrade.errors import ConfigError
from tracegrade.filters import compile_filter
from tracegrade.paths import data_dir
from tracegrade.registry.spec import Source
from tracegrade.registry.standing import collector_uses, standing_of
from tracegrade.registry.store import Entry, ScorerStore
from tracegrade.registry.user_code import recording
from tracegrade.text import did_you_mean

if TYPE_CHECKING:
    from tracegrade.scoring import Scorer, ScorerSamplingConfig

S = TypeVar("S", bound="Scorer")

log = logging.getLogger("tracegrade")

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
        recorded.scorers[name] = copy = _with(copy, 1, 0.0, None, service)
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
    return _with(copy, entry.version, entry.rate, entry.filter_string, entry.service)


def start(
    scorer: S, sampling_config: "ScorerSamplingConfig", name: str | None = None, experiment_id: str | None = None
) -> S:
    rate, filter_string = _checked(sampling_config)
    if not rate:
        raise ConfigError("Starting a scorer needs a sample rate above 0: ScorerSamplingConfig(sample_rate=0.2).")
    if recorded := recording.get():
        recorded.any_started = True
    started = _change(scorer, name, experiment_id, rate, filter_string)
    if not recorded:
        give_notices(started)
    return started


def update(
    scorer: S, sampling_config: "ScorerSamplingConfig", name: str | None = None, experiment_id: str | None = None
) -> S:
    return _change(scorer, name, experiment_id, *_checked(sampling_config))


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


def _checked(config: "ScorerSamplingConfig") -> tuple[float | None, str | None]:
    """The rate and the filter, once both are known to be good."""
    if not hasattr(config, "sample_rate"):
        raise ConfigError(f"sampling_config takes a ScorerSamplingConfig(sample_rate=...), not {config!r}.")
    rate = config.sample_rate
    if rate is not None:
        rate = float(rate) if isinstance(rate, Real) else math.nan
        if not 0 <= rate <= 1:
            raise ConfigError(f"The sample rate must be a number from 0 to 1, not {config.sample_rate!r}.")
    return rate, checked_filter(config.filter_string)


def checked_filter(text: str | None) -> str | None:
    """None leaves a scorer's filter as it is, and empty text removes it."""
    if text is None:
        return None
    if not isinstance(text, str):
        raise ConfigError(f"A filter is text such as \"status = 'OK'\", not {text!r}.")
    if text.strip():
        compile_filter(text)
    return text.strip()


def give_notices(scorer: "Scorer") -> bool:
    """Say why a scorer that was just started may produce nothing. Gives False if it is known not to run."""
    folder = data_dir()
    standing = standing_of(find(scorer.name), folder, _LOAD_PATIENCE)
    if standing.problem:
        log.warning("%r is %s. %s", scorer.name, standing.status, standing.problem)
    elif not collector_uses(folder):
        log.warning(
            "%r is started, but no collector is using %s. It will score once `tracegrade serve` runs with that "
            "TRACEGRADE_DATA_DIR.",
            scorer.name,
            folder,
        )
    if scorer._needs_expectations():
        log.warning(
            "%r compares with ground truth, so it will skip live traces on which the app recorded no expectations.",
            scorer.name,
        )
    return standing.status not in ("FAILED", "SHADOWED")


def _change(scorer: S, name: str | None, experiment_id: str | None, rate: float | None, filter_string: str | None) -> S:
    name = name or scorer.name
    # Naming a service when stopping must not leave the scorer limited to it.
    service = _service(experiment_id) if rate != 0 else None
    if recorded := recording.get():
        known = recorded.scorers[name] if name in recorded.scorers else register(scorer, name)
        assert known._registration is not None
        _, old_rate, old_filter, old_service = known._registration
        rate = old_rate if rate is None else rate
        filter_string = old_filter if filter_string is None else filter_string
        recorded.scorers[name] = _with(known, 1, rate, filter_string or None, service or old_service)
        return cast(S, recorded.scorers[name])
    find(name, None, experiment_id)
    ScorerStore(data_dir()).configure(name, rate, filter_string, service)
    entry = find(name)
    if (scorer.name, scorer.scorer_version) != (name, entry.version):
        return cast(S, get_scorer(name=name))
    return _with(scorer, entry.version, entry.rate, entry.filter_string, entry.service)


def _with(scorer: S, version: int, rate: float, filter_string: str | None, service: str | None) -> S:
    from tracegrade.scoring.sampling import Registration

    copy = scorer.model_copy()
    copy._registration = Registration(version, rate, filter_string, service)
    return copy


def _service(experiment_id: str | None) -> str | None:
    return None if experiment_id is None else str(experiment_id) or None
