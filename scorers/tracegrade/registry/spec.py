"""Reads `TRACEGRADE_SCORERS` and the registry into `Source` values. No scorer's code runs here."""

import math
import os
import re
from importlib.util import decode_source
from pathlib import Path
from typing import Literal

import msgspec

from tracegrade.errors import ConfigError
from tracegrade.registry.registration import Registration, ScorerSamplingConfig
from tracegrade.registry.store import Entry, ScorerStore
from tracegrade.registry.versions import version_of_neighbours

EXAMPLE = "safety,checks.py:word_count@0.5,more.py"
_ENTRY = re.compile(r"(?P<target>.*?)(?:\s*@(?P<rate>(?:(?!\.py|\.json)[^@/\\])*))?", re.DOTALL)
_FILE = re.compile(r"(?P<path>.+\.(?:py|json))(?:\s*::?\s*(?P<name>[^\\]*))?", re.IGNORECASE)


class Source(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that a worker needs to load a scorer. It carries the code, so a later, broken edit cannot spoil it."""

    kind: Literal["builtin", "file", "registered"]
    name: str | None = None  # of a file: the one scorer to take, or None for all
    rate: float = 1.0
    filter_string: str | None = None
    service: str | None = None
    also_when: str | None = None
    suspect_rate: float = 0.0
    path: str = ""
    text: str = ""
    neighbours: str = ""  # changes with the user's modules that the file imports
    payload: bytes = b""
    version: int = 0
    damage: str | None = None  # why a registered one cannot be loaded

    @classmethod
    def registered(cls, entry: Entry) -> "Source":
        settings = entry.rate, entry.filter_string, entry.service, entry.also_when, entry.suspect_rate
        return cls(
            "registered", entry.name, *settings, payload=entry.payload, version=entry.version, damage=entry.damage
        )

    @property
    def registration(self) -> Registration:
        return Registration(
            self.version, self.rate, self.filter_string, self.service, self.also_when, self.suspect_rate
        )

    def __str__(self) -> str:
        if self.kind == "file":
            return f"{self.path}:{self.name}" if self.name else self.path
        return f"{self.name} (registered, version {self.version})" if self.version else str(self.name)


def read_sources(spec: str, data_dir: Path | None) -> list[Source]:
    """The entries of `spec`, then the started scorers of the registry in `data_dir`, if it has one."""
    sources = list(map(_parse, entries_of(spec)))
    if data_dir is not None:
        sources += map(Source.registered, ScorerStore(data_dir).latest(only_started=True))
    return sources


def entries_of(spec: str) -> list[str]:
    entries = [entry.strip() for entry in re.split(r",\s*|\n\s*", spec.strip())] if spec.strip() else []
    if not all(entries):
        raise ConfigError(f"The list of scorers {spec!r} has an empty entry. Remove the extra comma.")
    return entries


def shadows(spec: str, name: str) -> bool:
    """Whether `spec` names this scorer outright. What a whole file defines is known only once it has run."""
    try:
        sources = read_sources(spec, None)
    except ConfigError:
        return False
    return any(source.name == name for source in sources)


def _parse(entry: str) -> Source:
    parts = _ENTRY.fullmatch(entry)
    if parts is None or not parts["target"]:
        raise ConfigError(f"The entry {entry!r} names no scorer. A list of scorers looks like {EXAMPLE}.")
    rate, suspect_rate = (1.0, None) if parts["rate"] is None else parse_rates(parts["rate"], entry)
    try:
        suspect_rate = Registration(0).changed(ScorerSamplingConfig(rate, suspect_rate=suspect_rate)).suspect_rate
    except ConfigError as error:
        raise ConfigError(f"The entry {entry!r} cannot run. {error}") from None
    file = _FILE.fullmatch(parts["target"])
    if file is None:
        return Source("builtin", parts["target"], rate, suspect_rate=suspect_rate)
    # Links are not resolved: Kubernetes updates a ConfigMap by pointing them elsewhere.
    path = os.path.abspath(os.path.expanduser(file["path"]))
    if file["name"] == "":
        raise ConfigError(f"The entry {entry!r} has no name after its colon. Give one, or remove the colon.")
    text, neighbours = read_file(path), version_of_neighbours(path)
    return Source("file", file["name"], rate, suspect_rate=suspect_rate, path=path, text=text, neighbours=neighbours)


def parse_rates(text: str, entry: str) -> tuple[float, float | None]:
    """What follows an `@`: the sample rate, and after a plus sign the suspect rate."""
    sample, *suspect = map(str.strip, re.split(r"(?<![eE])\+", text, maxsplit=1))
    return parse_rate(sample, entry), parse_rate(suspect[0], entry, "suspect") if suspect else None


def parse_rate(text: str, entry: str, kind: str = "sample") -> float:
    try:
        rate = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        rate = math.nan
    if not 0 <= rate <= 1:
        raise ConfigError(f"The {kind} rate in {entry!r} must be a number from 0 to 1. One trace in five is 0.2.")
    return rate


def read_file(path: str) -> str:
    try:
        return decode_source(Path(path).read_bytes())
    except FileNotFoundError:
        raise ConfigError(f"The scorer file {path} does not exist. Check its name and the current folder.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read the scorer file {path}: {error.strerror}.") from None
    except (SyntaxError, ValueError):
        raise ConfigError(f"The scorer file {path} is not UTF-8 text. Save it as UTF-8.") from None
