"""What each person has said of each trace, so that a repeat counts once and a changed mind replaces."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any
from zlib import crc32

import msgspec

from tracegrade.assessments import OTHER, as_category
from tracegrade_collector.feedback.received import Received
from tracegrade_collector.results import Label
from tracegrade_collector.results.vocabulary import is_personal
from tracegrade_collector.telemetry.metrics import Metrics

_REMEMBERED = 20_000  # labels. The store of results has the older ones
_NAMES, _VALUES = 30, 12  # in the metrics: names, and values of each name
_CONTENT = slice(4)  # of a label's digest. The rest tells one sending of that content from another


class _Said(msgspec.Struct, gc=False):
    label: Label
    is_ours: bool  # this run has taken it on. An earlier run may have stored it and stopped before it left


class Ledger:
    """The latest label for each trace, name and person."""

    def __init__(self, keep: Callable[[Label], None], metrics: Metrics) -> None:
        self._keep, self._metrics = keep, metrics
        self._traces: OrderedDict[bytes, dict[tuple[str, bytes], _Said]] = OrderedDict()
        self._count = 0

    def recall(self, labels: Iterable[Label]) -> None:
        """Learn what the store of results has."""
        for label in labels:
            if (said := self._latest(label)) is None or said.label.time < label.time:
                self._put(_Said(label, is_ours=False))

    def enter(self, received: Received) -> bool:
        """False for a repeat, which must not leave."""
        feedback, received.is_entered = received.feedback, True
        if not received.is_human:  # an app's own assessment is only passed on
            return True
        digest = received.digest[_CONTENT] + crc32(received.given.hex().encode()).to_bytes(4)
        given = min(received.given, time.time())  # or a clock that is ahead would outvote every later change
        label = Label(received.trace_id, feedback.name, feedback.value, received.who, digest, given)
        said = self._latest(label)
        if said and said.label.digest[_CONTENT] == digest[_CONTENT]:
            is_replay = not said.is_ours and said.label.digest == digest
            said.is_ours |= is_replay
            return is_replay
        if said and label.time < said.label.time:  # overtaken: it leaves, and changes no figure
            return True
        self._put(_Said(label, is_ours=True))
        self._keep(msgspec.structs.replace(label, value=_storable(label.value)))
        received.replaces = _shown(said.label.value) if said else None
        received.counts = received.replaces != _shown(label.value)
        return True

    def count(self, received: Received, service: str) -> None:
        """Apart from `enter`, since the service is known only once the trace is."""
        if received.counts:
            received.counts, bounded = False, self._metrics.bounded
            name = bounded("feedback", received.feedback.name, _NAMES)
            for counter, value in (
                (self._metrics.feedback, _shown(received.feedback.value)),
                (self._metrics.feedback_replaced, received.replaces),
            ):
                if value is not None:
                    counter[name, bounded("service", service), bounded(f"feedback {name}", value, _VALUES)] += 1

    def values(self, trace_id: bytes) -> dict[str, list[Any]]:
        """By name, what each person now says of the trace."""
        found = defaultdict(list)
        for (name, _), said in self._traces.get(trace_id, {}).items():
            found[name].append(said.label.value)
        return dict(found)

    def clear(self) -> None:
        """What a partition's next owner does not finish may come back, and is then no repeat."""
        self._traces.clear()
        self._count = 0

    def _latest(self, label: Label) -> _Said | None:
        return self._traces.get(label.trace_id, {}).get((label.name, label.who))

    def _put(self, said: _Said) -> None:
        label = said.label
        self._count += self._latest(label) is None
        self._traces.setdefault(label.trace_id, {})[label.name, label.who] = said
        self._traces.move_to_end(label.trace_id)
        while self._count > _REMEMBERED:
            self._count -= len(self._traces.popitem(last=False)[1])


def _storable(value: Any) -> Any:
    """A form's free field can hold a comment or an address, which no store or metric may keep."""
    category = as_category(value)
    return OTHER if category == OTHER or (category and is_personal("", category)) else value


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return as_category(_storable(value)) or value.lower()
    return str(value).lower() if isinstance(value, bool) else f"{value:g}"
