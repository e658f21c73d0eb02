"""`tracegrade scorers`: manages live scorers through the registry in the data directory."""

from datetime import UTC, datetime

import click
import msgspec

from tracegrade.errors import ConfigError
from tracegrade.loading import load
from tracegrade.paths import data_dir
from tracegrade.registry import lifecycle
from tracegrade.registry.spec import parse_rate, read_sources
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
    rows = [("NAME", "VERSION", "STATUS", "RATE", "SERVICE", "FILTER")]
    rows += [
        (e.name, str(e.version), standing.status, f"{e.rate:g}", e.service or "all", e.filter_string or "")
        for e, standing in scorers
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        _say("  ".join(map(str.ljust, row, widths)).rstrip())
    for entry, standing in scorers:
        if standing.problem:
            click.echo()
            _say(f"{entry.name}: {standing.problem}")


@command.command()
@click.argument("scorer")
@click.option("--rate", "--sample-rate", help="The share to score, up to 1. Default: its current rate, or 1.")
@click.option("--filter", "filter_string", help="Score only the traces that match. '' removes the filter.")
@click.option("--service", help="Score only this service's traces. '' removes the limit.")
def start(scorer: str, rate: str | None, filter_string: str | None, service: str | None) -> None:
    """Start a scorer, or change its rate or filter.

    SCORER is a registered name, a built-in such as safety, checks.py:name, or checks.py for all of a file's
    scorers. What is not registered yet, or comes from a file, is registered first.
    """
    store = ScorerStore(data_dir())
    if store.get(scorer) is None and "@" in scorer and ".py" not in scorer.rpartition("@")[2]:
        scorer, _, suffix = scorer.rpartition("@")
        rate = rate or suffix
    share = None if rate is None else parse_rate(rate, f"--rate {rate}")
    if share == 0:
        raise ConfigError("Starting a scorer needs a rate above 0. To stop one, use `tracegrade scorers stop`.")
    filter_string = lifecycle.checked_filter(filter_string)
    for name in [scorer] if store.get(scorer) else _register(scorer, store):
        started = lifecycle.get_scorer(name=name)  # what cannot be loaded is not started
        store.configure(name, share or started.sample_rate or 1.0, filter_string, service)
        entry = lifecycle.find(name)
        limits = f" of the service {entry.service}" if entry.service else ""
        limits += f" where {entry.filter_string}" if entry.filter_string else ""
        unit = "sessions" if started.is_session_level_scorer else "traces"
        if lifecycle.give_notices(started):
            _say(f"Started {name} (version {entry.version}) on {entry.rate * 100:g}% of {unit}{limits}.")


@command.command()
@click.argument("name")
def stop(name: str) -> None:
    """Stop a scorer. It stays registered."""
    lifecycle.find(name)
    ScorerStore(data_dir()).configure(name, 0.0, None, None)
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
            store.configure(live.scorer.name, live.scorer.sample_rate or None, live.filter_string, None)
    return [live.scorer.name for live in found]


def _described(entry: Entry, standing: Standing) -> dict[str, object]:
    return {
        "name": entry.name,
        "version": entry.version,
        "status": standing.status,
        "problem": standing.problem,
        "sample_rate": entry.rate,
        "filter_string": entry.filter_string,
        "service": entry.service,
        "registered_at": datetime.fromtimestamp(int(entry.registered_at), UTC),
        "definition": entry.definition,
    }


def _say(line: str) -> None:
    click.echo(escaped(line))
