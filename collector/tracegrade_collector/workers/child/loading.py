"""Loads a worker's sources, and finds out what the collector must know of them without running their code."""

import contextlib
import os
import resource
import sys
from importlib import import_module
from pathlib import Path

from tracegrade.loading import LiveScorer, load
from tracegrade.registry.spec import Source
from tracegrade.scoring.runner import Runner
from tracegrade.traces.dialects import Dialect, registered
from tracegrade_collector.workers.protocol import DialectKeys, Loaded, ScorerInfo, Setup, SharedStatus


def load_sources(setup: Setup, status: SharedStatus) -> tuple[dict[str, LiveScorer], Loaded]:
    os.environ.update(setup.environment)
    inherited = dict(os.environ)
    positions = {setup.sources[index]: index for index in setup.chosen}
    loaded = Loaded([], [], [], {}, {})
    known, memory = set(registered()), memory_in_use()

    def on_start(source: Source | None) -> None:
        # Whatever is new comes from the source that has just been loaded.
        nonlocal memory
        before, memory = memory, memory_in_use()
        loaded.sizes[status.loading - 1] = memory - before
        for dialect in set(registered()) - known:
            known.add(dialect)
            _note_dialect(dialect, status.loading - 1, setup, loaded)
        status.loading = 0 if source is None else positions[source] + 1
        status.ticks += 1

    chosen = [setup.sources[index] for index in setup.chosen]
    found = load(chosen, lambda source, error: loaded.errors.append((source, str(error))), on_start=on_start)
    on_start(None)
    loaded.scorers = [_describe(live, positions[live.source], setup) for live in found if live.is_started]
    if setup.isolated:
        _import_clients({model.partition(":")[0] for info in loaded.scorers for model in info.models})
    loaded.environment = {
        name: value for name, value in os.environ.items() if inherited.get(name) != value and value.isprintable()
    }
    return {live.scorer.name: live for live in found}, loaded


def _import_clients(providers: set[str]) -> None:
    """Now, since it takes a second or more, which the first calls would lose from their time limits."""
    for provider in providers - {"local"}:
        with contextlib.suppress(ImportError):  # its judge has said which extra is missing
            import_module("anthropic" if provider == "anthropic" else "openai")


def _describe(live: LiveScorer, source: int, setup: Setup) -> ScorerInfo:
    scorer, runner = live.scorer, Runner(live.scorer, setup.timeout)
    return ScorerInfo(
        name=scorer.name,
        version=live.version,
        rate=live.rate,
        filter_string=live.filter_string,
        service=live.service,
        session=scorer.is_session_level_scorer,
        timeout=runner.timeout,
        is_async=runner.is_async,
        calls_model=scorer.calls_model,
        models=sorted(scorer.declared_models()),
        ours=scorer.calls_model and not scorer.runs_user_code(),
        source=source,
        on_spans=scorer.on_spans,
        shares_calls=scorer.shares_calls(),
        also_when=live.also_when,
        suspect_rate=live.suspect_rate,
    )


def _note_dialect(dialect: Dialect, source: int, setup: Setup, loaded: Loaded) -> None:
    values = {name: getattr(dialect, name) for name in vars(Dialect) if not name.startswith("_")}
    fields: dict[str, str | list[str]] = {
        name: value if isinstance(value, str) else list(value)
        for name, value in values.items()
        if isinstance(value, str | tuple | list | set | frozenset)
    }
    loaded.dialects.append(DialectKeys(source, dialect.name, fields))
    if setup.strips_content and not (dialect.markers or dialect.scopes):
        cause = (
            f"TRACEGRADE_STRIP_CONTENT cannot strip the dialect {dialect.name} of {setup.sources[source]}, because "
            "only its `matches` method knows its spans. Give it `markers`, or install it as an entry point."
        )
        loaded.errors.append((setup.sources[source], cause))


def memory_in_use() -> int:
    if sys.platform == "linux":  # where `getrusage` starts from the collector's own peak
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
