"""Joins the spans of many callers into one request, and tells each caller what became of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from tracegrade.otlp.groups import Item, Origin, join
from tracegrade_collector.exporter.delivery import call_each

Done = Callable[[], None]
Progress = Callable[[range], None]


@dataclass(slots=True)
class _Part:
    """What one caller added."""

    origins: list[Origin]  # of each span
    done: Done
    progress: Progress | None
    left: int


class Gathering:
    """A span that is stuck holds up only its own caller, so a restart does not repeat its neighbours."""

    def __init__(self) -> None:
        self.size = self.count = 0
        self._groups: dict[Origin, list[bytes]] = {}
        self._parts: list[_Part] = []

    def add(self, spans: Sequence[Item], done: Done, progress: Progress | None) -> None:
        groups, origins, size = self._groups, [], 0
        for origin, span in spans:
            size += len(span)
            origins.append(origin)
            if origin in groups:
                groups[origin].append(span)
            else:
                groups[origin] = [span]
        self._parts.append(_Part(origins, done, progress, len(spans)))
        self.count += len(spans)
        self.size += size

    def take_payload(self) -> bytes:
        groups, self._groups = self._groups, {}
        return join(groups.items())

    def done(self) -> None:
        call_each(part.done for part in self._parts if part.left or not part.origins)

    def progress(self, positions: range) -> None:
        """These spans of the request are through."""
        callbacks: list[Done] = []
        for part, index in self._places[positions.start : positions.stop]:
            part.left -= 1
            if not part.left:
                callbacks.append(part.done)
            elif part.progress:
                callbacks.append(partial(part.progress, range(index, index + 1)))
        call_each(callbacks)

    @cached_property
    def _places(self) -> list[tuple[_Part, int]]:
        """Whose each span is, in the order in which `join` writes them: by resource, then by scope."""
        resources: dict[bytes, dict[bytes, list[tuple[_Part, int]]]] = {}
        for part in self._parts:
            for index, (resource, scope) in enumerate(part.origins):
                resources.setdefault(resource, {}).setdefault(scope, []).append((part, index))
        return [place for scopes in resources.values() for places in scopes.values() for place in places]
