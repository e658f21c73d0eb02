"""Each processor runs once on each departure: the spans of an assembled trace, or of a session, that leave together.

To add one, write a function of a `Departure` in a file here, and list it in `chain.py`. It changes the departure in
place, and returns at once. Spans that are not assembled pass no processor; `privacy/` shows how to change those.
"""

from collections.abc import Callable, Sequence

import msgspec

from tracegrade.annotation import Result
from tracegrade.otlp.groups import Origin
from tracegrade_collector.results import Root
from tracegrade_collector.workers.protocol import TraceSummary


class Departure(msgspec.Struct, gc=False):
    """Encoded spans of one trace on their way out, and the results that go with them."""

    spans: list[tuple[Origin, bytes]] = []  # what is exported once every processor has run
    notes: dict[int, bytes] = {}  # encoded results to add to those spans, by position
    late_notes: list[tuple[Origin, bytes, bytes]] = []  # spans that have left before, each with such a note
    identity: Sequence[str] = ()  # sets these late notes apart from others for the same span
    feedback: list[tuple[Origin, bytes, bytes]] = []  # people's, in the form of late notes. It is placed already
    logged_feedback: list[tuple[Origin, bytes, bytes]] = []  # the same, where a log record has brought it
    root_id: bytes = b""  # if it is known
    # Only in the last departure of a trace or session that was scored, even one that `KEEP_RATE` has emptied:
    results: Sequence[Result] = ()
    root: Root | None = None
    summary: TraceSummary | None = None


Processor = Callable[[Departure], None]
