"""A session scorer, so that the collector keeps sessions."""

from tracegrade import Trace, scorer


@scorer
def turns(session: list[Trace]) -> int:
    return len(session)
