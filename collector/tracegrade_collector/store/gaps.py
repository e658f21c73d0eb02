"""The traces that are known to lack a part, which must not be scored. Nothing here does I/O."""

from collections import OrderedDict
from collections.abc import Iterable

from tracegrade_collector.settings import Settings
from tracegrade_collector.store.formats import Gap, GapRow


class Gaps(OrderedDict[bytes, GapRow]):
    """By trace id, oldest first. Each is kept for as long as a trace can stay open."""

    def __init__(self, settings: Settings, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self.seconds = settings.max_trace_age_seconds + settings.trace_timeout_seconds

    def add(self, trace_ids: Iterable[bytes], gap: Gap, now: float) -> list[GapRow]:
        """Gives those that are new."""
        new = {trace_id: GapRow(trace_id, gap, now) for trace_id in trace_ids if trace_id not in self}
        self.update(new)
        return list(new.values())

    def expire(self, now: float) -> None:
        while self and (len(self) > self._capacity or next(iter(self.values())).since < now - self.seconds):
            self.popitem(last=False)
