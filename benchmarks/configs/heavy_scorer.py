"""A scorer that needs a few milliseconds of pure Python for each trace."""

from difflib import SequenceMatcher

from tracegrade import Trace, scorer


@scorer
def copied(trace: Trace, outputs: str) -> float:
    return SequenceMatcher(None, outputs[:250], trace.documents[0].page_content[:400], autojunk=False).ratio()
