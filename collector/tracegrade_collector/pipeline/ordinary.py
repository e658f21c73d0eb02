"""Spans of sampled traces that no scorer wants so far. They stay in batches of bytes, and the table never sees them.

A batch waits for the settle time, in case it has the root of a trace whose GenAI spans are about to come. Then it
leaves, and a copy stays on disk for the hold time, in case it has a trace's early steps. Memory keeps only the ids.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from tracegrade.otlp.groups import Origin, pack, split
from tracegrade.otlp.signals import Signal
from tracegrade.otlp.validation import trace_ids_of
from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.pipeline.checkpoint import Checkpointer
from tracegrade_collector.settings import MIB, Settings
from tracegrade_collector.store import SENT, SETTLED, Assigned, Record
from tracegrade_collector.store.base import Store
from tracegrade_collector.store.formats import Gap
from tracegrade_collector.table.trace import Item, LiveTrace
from tracegrade_collector.telemetry.logs import warn_rarely

BATCH_SPANS = 1024  # taking one trace out of a batch costs as much as the batch
_BATCH_BYTES, _TRACE_BYTES = 800, 150  # in memory


@dataclass(slots=True, eq=False)
class Batch:
    """Ordinary spans of one record."""

    record: Record | None  # until they are settled
    indexes: Sequence[int]  # in the record
    payload: bytes  # until they have left
    trace_ids: Collection[bytes]
    arrival: float  # on the journal's clock
    held_since: float = 0.0
    was_sent: bool = False  # by an earlier run, or because `FORWARD=scores` sends none
    is_waiting: bool = True
    has_expired: bool = False  # its copy had its full time, so a trace is scored without it
    number: int = 0  # of the copy on disk
    previous: dict[bytes, "Batch"] = field(default_factory=dict)  # for each trace, its batch before this one
    weight: int = 0


class OrdinarySpans:
    """Forwards batches after a wait, and gives up the spans of any trace that turns out to be wanted."""

    def __init__(
        self, settings: Settings, store: Store, outbox: Outbox, checkpointer: Checkpointer, count: Callable[[int], None]
    ) -> None:
        """`count` hears how many traces have left for the first time."""
        self._settings, self._store, self._outbox = settings, store, outbox
        self._checkpointer, self._count = checkpointer, count
        self._newest: dict[bytes, Batch] = {}  # of each trace
        self._waiting: dict[int, deque[Batch]] = defaultdict(deque)  # by partition, oldest first
        self._left: dict[int, deque[Batch]] = defaultdict(deque)
        self._waiting_bytes = self._weight = 0
        self._holding = True
        self._claimed: dict[bytes, bytes] = {}  # by trace: a request with the copies that it took from disk
        self._renewed_at = 0.0

    def known(self, trace_ids: set[bytes]) -> set[bytes]:
        return self._newest.keys() & trace_ids

    def add(self, partition: int, batch: Batch) -> None:
        self._index(batch)
        self._waiting_bytes += len(batch.payload)
        self._waiting[partition].append(batch)
        if not self._holding:
            self._release(partition)

    async def claim(self, trace_ids: set[bytes]) -> list[tuple[bytes, Item]]:
        """The spans of these traces, oldest first. Those that still wait become the caller's; the rest are copies."""
        wanted: dict[Batch, set[bytes]] = defaultdict(set)
        for trace_id in self.known(trace_ids):
            found: Batch | None = self._newest.pop(trace_id)
            while found and not found.has_expired:
                wanted[found].add(trace_id)
                found = found.previous.get(trace_id)
        batches = sorted(wanted, key=lambda batch: batch.arrival)
        copied = [batch for batch in batches if not batch.is_waiting]
        claimed = [pair for batch in batches if batch.is_waiting for pair in self._take(batch, wanted[batch])]
        from_disk: dict[bytes, list[tuple[Origin, bytes]]] = defaultdict(list)
        for batch in copied:
            was_delivered = not batch.payload
            for trace_id, origin, span in _spans_of(batch.payload or await self._copy_of(batch, wanted[batch])):
                if trace_id in wanted[batch]:
                    claimed.append((trace_id, item := Item.span(span, origin, None, 0, True, 0)))
                    item.was_delivered = was_delivered
                    from_disk[trace_id] += [(origin, span)] if was_delivered else []
        for trace_id, spans in from_disk.items():
            self._keep_claimed(trace_id, pack(spans))
        return claimed

    def renew(self, now: float, traces: Iterable[LiveTrace]) -> None:
        """Keep on disk the copies that these unfinished traces have claimed, since a restart must find them again."""
        if self._claimed and now - self._renewed_at > (self._settings.hold_seconds + self._settings.settle_seconds) / 2:
            claimed, self._claimed, self._renewed_at = self._claimed, {}, now
            for trace_id in claimed.keys() & {trace.trace_id for trace in traces}:
                self._keep_claimed(trace_id, claimed[trace_id])

    def _keep_claimed(self, trace_id: bytes, payload: bytes) -> None:
        if payload:
            self._claimed[trace_id] = payload
            self._store.keep_ordinary(payload, trace_id)

    def read_up_to(self, partition: int, time: float) -> None:
        waiting, left = self._waiting[partition], self._left[partition]
        settled = time - self._settings.settle_seconds
        while waiting and waiting[0].arrival <= settled:
            self._release(partition)
        while left and left[0].arrival < settled - self._settings.hold_seconds:
            left[0].has_expired = True
            self._forget(left.popleft())

    def tick(self, now: float, room: float) -> None:
        """Keep to the hold time, and to `room` bytes of memory."""
        most_waiting = min(room / 2, self._settings.journal_mb * MIB / 4)
        overdue = -1 if self._outbox.full else now - 0.9 * self._settings.hold_seconds
        if self._waiting_bytes > most_waiting:
            text = "Ordinary spans leave before the settle time, so results may miss their roots. Raise %s or %s."
            warn_rarely("early", text, "TRACEGRADE_MEMORY_MB", "TRACEGRADE_JOURNAL_MB", every=3600)
        for partition, waiting in self._waiting.items():
            while waiting and (self._waiting_bytes > most_waiting or waiting[0].held_since <= overdue):
                self._release(partition)
        while self._weight + self._waiting_bytes > room and any(self._left.values()):
            text = "Ordinary spans are forgotten early, so scorers may miss a trace's first steps. Raise %s."
            warn_rarely("look-back", text, "TRACEGRADE_MEMORY_MB", every=3600)
            self._forget(max(self._left.values(), key=len).popleft())

    def stop_holding(self) -> None:
        self._holding = False
        for partition, waiting in self._waiting.items():
            while waiting:
                self._release(partition)

    def assigned(self, assigned: Assigned) -> None:
        """Take up the copies that an earlier run left."""
        now = self._store.clock(assigned.partition) + self._store.lag
        for number, joined in assigned.ordinary:
            trace_ids = [joined[at : at + 16] for at in range(0, len(joined), 16)]
            batch = Batch(None, (), b"", trace_ids, now, is_waiting=False, number=number)
            self._index(batch)
            self._left[assigned.partition].append(batch)

    def revoked(self, partitions: Collection[int]) -> None:
        for partition in partitions:
            for batch in self._waiting.pop(partition, ()):
                self._waiting_bytes -= len(batch.payload)
                self._forget(batch)
            for batch in self._left.pop(partition, ()):
                self._forget(batch)

    def _index(self, batch: Batch) -> None:
        newest = self._newest
        batch.previous = {trace_id: newest[trace_id] for trace_id in newest.keys() & batch.trace_ids}
        newest.update(dict.fromkeys(batch.trace_ids, batch))
        batch.trace_ids = list(batch.trace_ids)
        batch.weight = _BATCH_BYTES + _TRACE_BYTES * len(batch.trace_ids)
        self._weight += batch.weight

    def _take(self, batch: Batch, trace_ids: set[bytes]) -> list[tuple[bytes, Item]]:
        taken, rest, indexes = [], [], []
        for index, (trace_id, origin, span) in zip(batch.indexes, _spans_of(batch.payload), strict=True):
            if trace_id in trace_ids:
                taken.append((trace_id, Item.span(span, origin, batch.record, index, batch.was_sent, batch.held_since)))
            else:
                rest.append((origin, span))
                indexes.append(index)
        self._waiting_bytes -= len(batch.payload)
        batch.payload, batch.indexes = pack(rest), indexes
        self._waiting_bytes += len(batch.payload)
        batch.trace_ids = [trace_id for trace_id in batch.trace_ids if trace_id not in trace_ids]
        batch.previous = {trace_id: each for trace_id, each in batch.previous.items() if trace_id not in trace_ids}
        return taken

    def _release(self, partition: int) -> None:
        batch = self._waiting[partition].popleft()
        batch.is_waiting = False
        self._waiting_bytes -= len(batch.payload)
        self._count(len(batch.trace_ids) - len(batch.previous))
        if not batch.indexes:
            self._forget(batch)
            return
        self._left[partition].append(batch)
        if batch.was_sent:
            self._sent(batch)
        else:
            done, progress = partial(self._sent, batch), partial(self._mark, batch, SENT)
            self._outbox.add_request(Signal.TRACES, batch.payload, len(batch.indexes), done, progress=progress)

    def _sent(self, batch: Batch) -> None:
        if batch.trace_ids:  # it has not been forgotten meanwhile
            batch.number = self._store.keep_ordinary(batch.payload, b"".join(batch.trace_ids))
        self._mark(batch, SETTLED, range(len(batch.indexes)))
        batch.record, batch.indexes, batch.payload = None, (), b""

    def _mark(self, batch: Batch, flags: int, positions: range) -> None:
        if batch.record:
            self._checkpointer.mark_indexes(batch.record, batch.indexes[positions.start : positions.stop], flags)

    def _forget(self, batch: Batch) -> None:
        for trace_id in batch.trace_ids:
            if self._newest.get(trace_id) is batch:
                del self._newest[trace_id]
        self._weight -= batch.weight
        batch.trace_ids, batch.previous, batch.number = (), {}, 0

    async def _copy_of(self, batch: Batch, trace_ids: set[bytes]) -> bytes:
        if batch.number and (payload := await self._store.ordinary(batch.number)):
            return payload
        if batch.held_since:  # a copy that an earlier run left may simply have had its time
            self._store.note_gap(trace_ids, Gap.EVICTED)
        return b""


def _spans_of(payload: bytes) -> Iterator[tuple[bytes, Origin, bytes]]:
    trace_ids = iter(trace_ids_of(payload))
    return ((next(trace_ids), origin, span) for origin, spans in split(payload) for span in spans)
