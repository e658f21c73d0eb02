"""What the collector made of each started scorer. It writes a file, which `start()` and `scorers list` read."""

import os
import time
from collections.abc import Mapping
from hashlib import blake2s
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from tracegrade.registry.spec import Source, shadows
from tracegrade.registry.store import Entry

FILE = "scorers.json"
_POLL_SECONDS = 0.05


class Standing(NamedTuple):
    """Whether a registered scorer runs and, if it does not, why."""

    status: Literal["STARTED", "STOPPED", "LOADING", "FAILED", "SHADOWED"]
    problem: str | None = None


STARTED = Standing("STARTED")
SHADOWED = Standing("SHADOWED", "TRACEGRADE_SCORERS has a scorer of the same name, which wins. Rename or remove one.")
_LOADING = Standing("LOADING", "The collector has not loaded it yet. `tracegrade scorers list` shows when it has.")


def publish(folder: Path, standings: Mapping[Source, Standing]) -> None:
    partial = folder / f".{FILE}.partial"
    partial.write_bytes(msgspec.json.encode({_key(source): each for source, each in standings.items()}))
    partial.replace(folder / FILE)


def standing_of(entry: Entry, folder: Path, patience: float = 0.0) -> Standing:
    """A running collector gets `patience` seconds to load the scorer."""
    if entry.damage:
        return Standing("FAILED", entry.damage)
    if not entry.registration.is_started:
        return Standing("STOPPED")
    key, deadline = _key(Source.registered(entry)), time.monotonic() + patience
    while collector_uses(folder):
        if (published := _published(folder)) is None:  # such as a collector that only receives
            return STARTED
        if key in published or time.monotonic() >= deadline:
            return published.get(key, _LOADING)
        time.sleep(_POLL_SECONDS)
    if shadows(os.environ.get("TRACEGRADE_SCORERS", ""), entry.name):
        return SHADOWED
    last = (_published(folder) or {}).get(key, STARTED)
    return last._replace(problem=last.problem and f"When a collector last ran: {last.problem}")


def collector_uses(folder: Path) -> bool:
    import filelock

    try:
        with filelock.FileLock(folder / "collector.lock", blocking=False):
            return False
    except (filelock.Timeout, PermissionError):
        return True


def _published(folder: Path) -> dict[str, Standing] | None:
    try:
        return msgspec.json.decode((folder / FILE).read_bytes(), type=dict[str, Standing])
    except (OSError, ValueError):
        return None


def _key(source: Source) -> str:
    """It changes with the version and with each setting, so that an old report is not taken for a new one."""
    return blake2s(msgspec.msgpack.encode(source), digest_size=12).hexdigest()
