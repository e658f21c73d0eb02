"""Remembers, also across a restart, the traces that have lost a part to a damaged record."""

import time
from collections.abc import Iterable

from tracegrade_collector.store.disk.database import Database
from tracegrade_collector.store.disk.table import Shelf

_MAX_TRACES = 200_000


class PartialTraces:
    def __init__(self, database: Database, seconds: float) -> None:
        """`seconds` is the longest that a trace stays open."""
        self._seconds = seconds
        self._shelf = Shelf(database, "partial_traces", list[bytes], seconds, 18 * _MAX_TRACES)
        self._since = {trace_id: time.monotonic() for _, ids in self._shelf.stored() for trace_id in ids}

    def __contains__(self, trace_id: object) -> bool:
        return trace_id in self._since

    def add(self, trace_ids: Iterable[bytes]) -> None:
        if new := [trace_id for trace_id in trace_ids if trace_id not in self._since]:
            self._since |= dict.fromkeys(new, time.monotonic())
            self._shelf.put(new)

    def expire(self) -> None:
        self._shelf.expire()
        oldest = time.monotonic() - self._seconds
        if len(self._since) > _MAX_TRACES or next(iter(self._since.values()), oldest) < oldest:
            newest = list(self._since.items())[-_MAX_TRACES:]
            self._since = {trace_id: since for trace_id, since in newest if since >= oldest}
