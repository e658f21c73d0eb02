"""Users' own regular expressions, which can take any time.

Where time is rationed, each value has an allowance in proportion to its length, and the values of one request share
some spare time on top. A value may take half of what is left of that, so many bad ones wait no longer than a few, and
the good ones among them still get their allowance. A value that is not finished in its time is masked whole.
"""

import os
import pickle
import re
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial

import tracegrade.pii as pii
from tracegrade.errors import ConfigError
from tracegrade_collector.system.cpu_limit import (
    INTERRUPTIBLE_LENGTH,
    Overrun,
    check_interruptible,
    die_after,
    within,
)

# CPU seconds. A character is also allowed some multiple of what the patterns take on ordinary text.
_FOR_A_VALUE, _FOR_A_CHARACTER, _TIMES_ORDINARY = 300e-6, 0.3e-6, 5
_ORDINARY_TEXT = "Order 48213 left on 2 May, said Ms Lee (see https://example.com/a_b?id=7).\nIt weighs 1.5 kg! " * 4
_SPARE = 0.5
# As unfinished values waste a request's time, first its long values and then all the rest are masked untried.
_WASTE_OF_ONE, _WASTE_FOR_LONG, _WASTE_FOR_ALL = 0.25, 1, 2


class OwnPatterns:
    """Finds what the patterns match, however long it takes."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [_compiled(pattern) for pattern in patterns]

    def find(self, text: str) -> list[pii.Found]:
        check_interruptible(text)
        found = list(self._matches(text))
        return found + pii.search_unescaped(text, self._matches) if "\\" in text else found

    def _matches(self, text: str) -> Iterator[pii.Found]:
        for pattern in self._patterns:
            yield from (pii.Found(*match.span(), "custom") for match in pattern.finditer(text) if match[0])


class RationedPatterns(OwnPatterns):
    """The patterns, with the time for one request. It may fork, so it is for a helper process."""

    def __init__(self, patterns: Sequence[str]) -> None:
        super().__init__(patterns)
        self.unfinished: set[str] = set()
        self._spare, self._wasted = _SPARE, 0.0
        self._for_a_character = _FOR_A_CHARACTER + _TIMES_ORDINARY * sum(map(_ordinary_cost, self._patterns))

    def find(self, text: str) -> list[pii.Found]:
        is_long = len(text) > INTERRUPTIBLE_LENGTH
        if text and (self._wasted > (_WASTE_FOR_LONG if is_long else _WASTE_FOR_ALL) or text in self.unfinished):
            return self._whole(text)
        allowance = _FOR_A_VALUE + self._for_a_character * len(text)
        attempt = self._in_a_fork if is_long else self._here
        found, seconds = attempt(text, allowance + self._spare / 2)
        self._spare = max(self._spare - max(seconds - allowance, 0), 0)
        if found is None:
            self._wasted += min(seconds, _WASTE_OF_ONE)
            return self._whole(text)
        return found

    def _whole(self, text: str) -> list[pii.Found]:
        self.unfinished.add(text)
        return [pii.Found(0, len(text), "custom")]

    def _here(self, text: str, seconds: float) -> tuple[list[pii.Found] | None, float]:
        started = time.thread_time()
        try:
            found = within(seconds, partial(super().find, text))
        except Overrun:
            found = None
        return found, time.thread_time() - started

    def _in_a_fork(self, text: str, seconds: float) -> tuple[list[pii.Found] | None, float]:
        ours, theirs = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.close(ours)
                die_after(seconds)
                found = super().find(text)
                die_after(0)
                with open(theirs, "wb") as pipe:
                    pickle.dump(found, pipe)
                os._exit(0)
            finally:
                os._exit(1)
        os.close(theirs)
        with open(ours, "rb") as pipe:
            answer = pipe.read()
        _, status, usage = os.wait4(child, 0)
        return None if status else pickle.loads(answer), usage.ru_utime + usage.ru_stime


@cache
def _ordinary_cost(pattern: re.Pattern[str]) -> float:
    """Seconds a character. A list of a thousand names is slow on any text, and that is no reason to mask it."""
    started = time.thread_time()
    try:
        within(0.05, partial(pattern.findall, _ORDINARY_TEXT))
    except Overrun:
        return 0
    return (time.thread_time() - started) / len(_ORDINARY_TEXT)


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ConfigError(f"TRACEGRADE_REDACT_PATTERNS: {pattern!r} is not a regular expression: {error}.") from None
