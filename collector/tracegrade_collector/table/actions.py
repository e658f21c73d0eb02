"""What the table asks for. Whoever feeds it carries these out in order, and reports back as each one says."""

from functools import cached_property

import msgspec

from tracegrade.otlp.groups import Packed
from tracegrade_collector.processors import Departure
from tracegrade_collector.scoring import Request
from tracegrade_collector.store.formats import ClosedRow, SavedResult
from tracegrade_collector.table.trace import Item, LiveTrace


class Score(msgspec.Struct, gc=False):
    """Submit this. Each answer goes to `scored`."""

    request: Request


class Cancel(msgspec.Struct, gc=False):
    """Nobody waits for this request any longer."""

    request: Request


class Export(msgspec.Struct, eq=False, dict=True):
    """Process and send the departure. Then call `acknowledged`, and meanwhile `partly_exported`."""

    trace: LiveTrace
    departure: Departure
    items: list[Item]
    carried: dict[tuple[str, bytes], Item]  # the scorer and target of each result in it, and the span that it is for

    @cached_property
    def item_of(self) -> dict[bytes, Item]:
        """By id. Empty if ids repeat, since then an id does not say which span has left."""
        by_id = {item.span_id: item for item in self.items}
        return by_id if len(by_id) == len(self.items) else {}

    @cached_property
    def carried_for(self) -> dict[bytes, list[tuple[str, bytes]]]:
        by_id: dict[bytes, list[tuple[str, bytes]]] = {}
        for result, item in self.carried.items():
            by_id.setdefault(item.span_id, []).append(result)
        return by_id


class RecordTurn(msgspec.Struct, gc=False, eq=False):
    """Store the trace as a turn of its session, or a stand-in for it. Then call `acknowledged`."""

    trace: LiveTrace


class Mark(msgspec.Struct, gc=False):
    """Add these flags to the items' marks in the journal, and with them save which results have left."""

    items: list[Item]
    flags: int
    saved: SavedResult | None = None


class Finish(msgspec.Struct, gc=False):
    """No score is owed on these items. The journal forgets each once it has been marked as sent too."""

    trace: LiveTrace
    items: list[Item]
    key: bytes | None  # of its saved results
    row: ClosedRow | None
    copy: Packed | None  # store this first, and call `copied`


class ReportTwins(msgspec.Struct, gc=False):
    """Tell the operator that different spans of this trace have one id."""

    trace_id: bytes


Action = Score | Cancel | Export | RecordTurn | Mark | Finish | ReportTwins
