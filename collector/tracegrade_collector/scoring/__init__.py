"""Scoring as a service: a `Request` goes in, and `Update`s come out. Start at `service.py`."""

from collections.abc import Sequence

import msgspec

from tracegrade.annotation import Result
from tracegrade.errors import Skip
from tracegrade.filters.rules import Values
from tracegrade.otlp.groups import Packed
from tracegrade_collector.workers.protocol import TraceSummary

OVERLOADED = Skip("overloaded: the collector shed scoring to keep spans moving", "overloaded")


class Request(msgspec.Struct, gc=False, eq=False, kw_only=True):
    """One trace or session, for the scorers that sample it."""

    key: bytes  # of its saved results: the same after a restart
    trace_id: bytes  # of the trace that takes the results
    traces: list[Packed]
    size: int  # in memory
    point: float  # it is sampled at every rate above this
    quiet: float  # seconds since its last span came
    share: float = 1.0  # the chance that it had of not being shed
    session: bool = False
    skip: Skip | None = None  # if it is not whole: what its scorers say instead
    is_genai: bool = False  # known from a part that is not here
    human: Values = {}  # people's feedback, for rules
    # Of a trace that has left, and is looked at again for the rules that ask for that feedback: its results so far
    earlier: Sequence[Result] | None = None


class Update(msgspec.Struct, gc=False):
    """All that is known so far of one request. The last update is final."""

    request: Request
    results: Sequence[Result]
    summary: TraceSummary | None  # once the trace has been read
    is_final: bool
    delivered: Sequence[tuple[str, bytes]] = ()  # the scorer and target of each result that an earlier run sent
