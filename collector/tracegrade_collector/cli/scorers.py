"""`tracegrade scorers`: manages live scorers through the registry in the data directory."""

import re
from dataclasses import replace
from datetime import UTC, datetime

import click
import msgspec

from tracegrade.errors import ConfigError
from tracegrade.loading import load
from tracegrade.paths import data_dir
from tracegrade.registry import lifecycle
from tracegrade.registry.registration import STOPPED, Registration, ScorerSamplingConfig
from tracegrade.registry.spec import parse_rate, parse_rates, read_sources
from tracegrade.registry.standing import Standing, standing_of
from tracegrade.registry.store import Entry, ScorerStore
from tracegrade.text import escaped


@click.group(name="scorers")
def command() -> None:
    """List, start, stop and delete live scorers.

    A collector with the same TRACEGRADE_DATA_DIR follows without a restart.
    """


@command.command(name="list")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each scorer's definition.")
def list_(as_json: bool) -> None:
    """Show the registered scorers, and why the collector does not run a started one. None of their code runs."""
    scorers = [(entry, standing_of(entry, data_dir())) for entry in ScorerStore(data_dir()).latest()]
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode([_described(*each) for each in scorers])))
        return
    if not scorers:
        _say(f"No scorer is registered in {data_dir()}. Try: tracegrade scorers start pii_detection")
        return
    rows = [
        ("NAME", "VERSION", "STATUS", "RATE", "SERVICE", "FILTER", "ALSO WHEN" * any(e.also_when for e, _ in scorers))
    ]
    for e, standing in scorers:
        rate = f"{e.rate:g}+{e.suspect_rate:g}" if e.suspect_rate else f"{e.rate:g}"
        limits = e.service or "all", e.filter_string or "", e.also_when or ""
        rows.append((e.name, str(e.version), standing.status, rate, *limits))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        _say("  ".join(map(str.ljust, row, widths)).rstrip())
    for entry, standing in scorers:
        if standing.problem:
            click.echo()
            _say(f"{entry.name}: {standing.problem}")


@command.command()
@click.argument("scorer")
@click.option(
    "--rate",
    "--sample-rate",
    help="The share to score at random, up to 1. Default: its current rate, or 1, or with a rule 0.",
)
@click.option("--also-when", help="Also score each trace that matches. It sees other scorers' results. '' removes it.")
@click.option("--suspect-rate", help="Also score this share of the traces: those that look likeliest to fail.")
@click.option("--filter", "filter_string", help="Score only the traces that match. '' removes the filter.")
@click.option("--service", help="Score only this service's traces. '' removes the limit.")
def start(
    scorer: str,
    rate: str | None,
    also_when: str | None,
    suspect_rate: str | None,
    filter_string: str | None,
    service: str | None,
) -> None:
    """Start a scorer, or change its rates, rule or filter.

    SCORER is a registered name, a built-in such as safety, checks.py:name, or checks.py for all of a file's
    scorers. What is not registered yet, or comes from a file, is registered first.
    """
    store = ScorerStore(data_dir())
    share = suspects = None
    if store.get(scorer) is None and "@" in scorer and not re.search(r"\.(py|json)", scorer.rpartition("@")[2]):
        share, suspects = parse_rates(scorer.rpartition("@")[2], scorer)
        scorer = scorer.rpartition("@")[0]
    if rate is not None:
        share = parse_rate(rate, f"--rate {rate}")
    if suspect_rate is not None:
        suspects = parse_rate(suspect_rate, f"--suspect-rate {suspect_rate}", "suspect")
    config = lifecycle.checked(ScorerSamplingConfig(share, filter_string, also_when, suspects))
    if ".py" not in scorer:  # a file may bring rates of its own
        _to_start(config, store.get(scorer))  # so that a mistake registers nothing
    for name in [scorer] if store.get(scorer) else _register(scorer, store):
        started = lifecycle.get_scorer(name=name)  # what cannot be loaded is not started
        entry = lifecycle.configure(started, _to_start(config, store.get(name)), service)
        limits = f" of the service {entry.service}" if entry.service else ""
        limits += f" where {entry.filter_string}" if entry.filter_string else ""
        limits += f", and the {entry.suspect_rate * 100:g}% that look likeliest to fail" if entry.suspect_rate else ""
        limits += f", and also when {entry.also_when}" if entry.also_when else ""
        unit = "sessions" if started.is_session_level_scorer else "traces"
        if lifecycle.give_notices(started):
            _say(f"Started {name} (version {entry.version}) on {entry.rate * 100:g}% of {unit}{limits}.")


def _to_start(config: ScorerSamplingConfig, entry: Entry | None) -> ScorerSamplingConfig:
    """The settings with the default rate filled in. Raises if they would leave the scorer stopped."""
    if (entry.registration if entry else Registration(0)).changed(config).is_started:
        return config
    if config.sample_rate is None and config.also_when is None:
        return replace(config, sample_rate=1.0)
    raise ConfigError(
        "Starting a scorer needs a rate above 0, or an --also-when rule. To stop one, use `tracegrade scorers stop`."
    )


@command.command()
@click.argument("name")
def stop(name: str) -> None:
    """Stop a scorer. It stays registered with its filter, and loses its rates and its rule."""
    lifecycle.find(name)
    ScorerStore(data_dir()).configure(name, STOPPED)
    _say(f"Stopped {name}.")


@command.command()
@click.argument("name")
@click.option("--version", default="all", show_default=True, help="The version to delete.")
def delete(name: str, version: str) -> None:
    """Delete a scorer, or one version of it."""
    if version != "all" and not (version.isdecimal() and len(version) < 10):
        raise ConfigError(f"--version takes a number or all, not {version!r}.")
    lifecycle.delete_scorer(name=name, version="all" if version == "all" else int(version))
    _say(f"Deleted {name}." if version == "all" else f"Deleted version {version} of {name}.")


def _register(spec: str, store: ScorerStore) -> list[str]:
    sources = read_sources(spec, None)
    try:
        # The model and its key are needed where the collector runs, not here.
        found = load(sources, check=False)
    except ConfigError as error:
        registered = ", ".join(entry.name for entry in store.latest())
        if registered and all(source.kind == "builtin" for source in sources):
            raise ConfigError(f"{error} Registered: {registered}.") from None
        raise
    if not found:
        raise ConfigError(f"{spec!r} names no scorer. Give a registered name, a built-in or checks.py:name.")
    for live in found:
        if live.source.kind == "file" or store.get(live.scorer.name) is None:
            lifecycle.register(live.scorer, experiment_id=live.service)
            if live.scorer.status == "STARTED":  # by its file
                own = ScorerSamplingConfig(live.rate, live.filter_string, live.also_when or "", live.suspect_rate)
                lifecycle.configure(live.scorer, own)
            else:
                lifecycle.configure(live.scorer, ScorerSamplingConfig(filter_string=live.filter_string))
    return [live.scorer.name for live in found]


def _described(entry: Entry, standing: Standing) -> dict[str, object]:
    return {
        "name": entry.name,
        "version": entry.version,
        "status": standing.status,
        "problem": standing.problem,
        "sample_rate": entry.rate,
        "filter_string": entry.filter_string,
        "also_when": entry.also_when,
        "suspect_rate": entry.suspect_rate,
        "service": entry.service,
        "registered_at": datetime.fromtimestamp(int(entry.registered_at), UTC),
        "definition": entry.definition,
    }


def _say(line: str) -> None:
    click.echo(escaped(line))
