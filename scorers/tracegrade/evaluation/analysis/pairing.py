"""Matches the rows of two runs."""

import hashlib
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any, NamedTuple

import msgspec

from tracegrade.assessments import as_number
from tracegrade.evaluation.runs.records import Row


class Cell(NamedTuple):
    """What a row's Feedbacks of one name come to."""

    number: float | None  # their mean
    passed: bool | None
    value: Any  # to show


class Side(NamedTuple):
    """What a comparison needs of one row."""

    position: int
    trace_id: str
    request_id: str | None
    inputs_key: bytes | None
    cells: dict[str, Cell]
    errors: frozenset[str] | tuple[()]  # the scorers that broke
    unseen: frozenset[str] | tuple[()]  # the scorers that skipped it because they could not see it
    failure: str | None  # how the application crashed or gave no answer

    @classmethod
    def of(cls, row: Row) -> "Side":
        cells = {}
        for grade in row.grades:
            for name in dict.fromkeys(score.name for score in grade.scores if score.value is not None):
                scores = [score for score in grade.scores if score.name == name and score.value is not None]
                numbers = [number for score in scores if (number := as_number(score.value)) is not None]
                mean = fmean(numbers) if numbers else None
                if len(scores) == 1:
                    cells[name] = Cell(mean, scores[0].passed, scores[0].value)
                else:
                    cells[name] = Cell(mean, grade.passed, scores[-1].value if mean is None else mean)
        errors = frozenset(grade.scorer for grade in row.grades if grade.error) or ()
        calls = ((grade.scorer, call) for grade in row.grades for call in grade.each_call)
        unseen = frozenset(scorer for scorer, call in calls if call.why_skipped == "unseen") or ()
        return cls(row.position, row.trace_id, row.request_id, _key(row.inputs), cells, errors, unseen, row.failure)


def _key(inputs: Any) -> bytes | None:
    if inputs is None:
        return None
    text = msgspec.json.encode(inputs, order="sorted").decode()
    return hashlib.blake2b(unicodedata.normalize("NFC", text).encode(), digest_size=16).digest()


def pair(baseline: Iterable[Row], candidate: Iterable[Row]) -> tuple[list[tuple[Side, Side]], list[Side], list[Side]]:
    """The pairs, and what is left of each run. Rows that share a key pair up in their order."""
    before, after = [Side.of(row) for row in baseline], [Side.of(row) for row in candidate]
    pairs = []
    keys: tuple[Callable[[Side], Any], ...] = (lambda side: side.request_id, lambda side: side.inputs_key)
    for key in keys:
        waiting: dict[Any, deque[Side]] = {}
        for side in before:
            waiting.setdefault(key(side), deque()).append(side)
        left = []
        for side in after:
            if key(side) is not None and (match := waiting.get(key(side))):
                pairs.append((match.popleft(), side))
            else:
                left.append(side)
        before, after = sorted(side for sides in waiting.values() for side in sides), left
    return sorted(pairs, key=lambda both: both[1].position), before, after
