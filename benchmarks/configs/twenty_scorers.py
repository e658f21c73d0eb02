"""Twenty code scorers, each of which reads the answer."""

from tracegrade import Scorer, scorer


def _at_most(limit: int) -> Scorer:
    @scorer(name=f"at_most_{limit}_words")
    def check(outputs: str) -> bool:
        return len(outputs.split()) <= limit

    return check


globals().update({f"at_most_{limit}_words": _at_most(limit) for limit in range(10, 210, 10)})
