"""A time limit on a scorer's filter, which may hold the user's regular expression."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS = 0.2


class SlowFilter(Exception):
    pass


def has_pattern(filter_string: str | None) -> bool:
    return filter_string is not None and "RLIKE" in filter_string.upper()


@contextmanager
def limited() -> Iterator[None]:
    """For the main thread of a worker. It counts CPU time, so a busy machine does not trip it."""
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _interrupt(*_: object) -> None:
    raise SlowFilter(f"its filter took over {_SECONDS} s on this trace. Simplify the RLIKE pattern.")
