"""Makes what the ledger and the receipts remember follow a partition to its next owner."""

from collections.abc import Iterable

from tracegrade.annotation import Result
from tracegrade_collector.assembler import Closed, LiveTrace
from tracegrade_collector.grading.receipts import Receipt, Receipts
from tracegrade_collector.ledger import ClosedRow, Ledger
from tracegrade_collector.settings import Settings
from tracegrade_collector.store.disk.database import Database
from tracegrade_collector.store.kafka.state import Legacy, Note
from tracegrade_collector.store.kafka.store import KafkaJournal


class SharedReceipts(Receipts):
    def __init__(self, database: Database, journal: KafkaJournal) -> None:
        super().__init__(database)
        self._shared = journal
        self.inherited: dict[int, dict[bytes, list[Note]]] = {}  # by partition
        self._noted: set[bytes] = set()

    def recall(self, key: bytes) -> Receipt | None:
        receipt = super().recall(key)
        for notes in self.inherited.values():
            for note in notes.pop(key, ()):
                self._noted.add(key)
                receipt = receipt or Receipt()
                receipt.delivered += note.delivered
                if note.result and all(result.scorer != note.result.scorer for result in receipt.results):
                    receipt.results.append(note.result)
        return receipt

    def note(self, key: bytes, result: Result | None = None, delivered: Iterable[tuple[str, bytes]] = ()) -> None:
        note = Note(key, result, [*delivered])
        super().note(key, result, note.delivered)
        self._noted.add(key)
        self._share(note)

    def forget(self, key: bytes) -> None:
        super().forget(key)
        if key in self._noted:
            self._noted.remove(key)
            self._share(Note(key))

    def _share(self, note: Note) -> None:
        # A key starts with the trace's id or the session's key.
        if partition := self._shared.owner_of(note.key[:16]):
            partition.notes.append(note)


class SharedLedger(Ledger):
    def __init__(self, settings: Settings, database: Database, journal: KafkaJournal, receipts: SharedReceipts) -> None:
        super().__init__(settings, database, journal, receipts)
        self._owned, self._inherited = journal.owned, receipts.inherited
        journal.on_adopt = self._adopt
        journal.tell_partial_traces(self.partial.add)

    def _store_closed(self, trace: LiveTrace, row: ClosedRow) -> None:
        if partition := self._owned.get(trace.partition):
            partition.finished.append(row)

    def _adopt(self, number: int, legacy: Legacy) -> None:
        self._inherited[number] = legacy.notes
        for trace in legacy.finished.values():
            # Its `copy` is on the old owner's disk.
            closed = Closed(trace.reason, trace.span_ids, trace.keep, trace.genai, trace.root_id)
            if (ours := self.closed.get(trace.trace_id)) and ours.root_id == trace.root_id:
                closed.copy = ours.copy
            self.closed.remember(trace.trace_id, closed)
