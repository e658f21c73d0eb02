"""What a reader of the store gets: a column for each thing that is known of the traces, all of one length."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tracegrade_collector.results import Draw, Label, Verdict
from tracegrade_collector.results.batch import Batch
from tracegrade_collector.results.frame import Field, Frame


class Column(NamedTuple):
    """Texts. A row's code is 0 if it has none, and otherwise it has `values[code - 1]`. A value may be unused."""

    values: list[str]
    codes: "array[int]"

    def at(self, row: int) -> str | None:
        return self.values[code - 1] if (code := self.codes[row]) else None


class Scores(NamedTuple):
    """One scorer's results."""

    verdicts: bytes  # each a `Verdict`
    sampled: bytes  # 1 in the random sample, which alone may give a rate
    rates: "array[float]"  # of that sample
    numbers: "array[float]"  # NaN for none. Yes, pass and true are 1
    categories: Column
    versions: Column
    rationales: dict[int, str]  # of failures, by row


@dataclass
class Results:
    """A row for each scored trace, in the order in which they were stored."""

    trace_ids: bytes  # 16 bytes each
    times: "array[float]"
    attributes: dict[str, Column]
    scorers: dict[str, Scores]
    labels: list[Label] = field(default_factory=list)  # those that count, oldest first, on any trace, scored or not
    draws: list[Draw] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.times)

    def trace_id(self, row: int) -> bytes:
        return self.trace_ids[16 * row : 16 * row + 16]

    def rows_of(self, trace_ids: Iterable[bytes]) -> dict[bytes, int]:
        """The row of each of these traces that has one."""
        wanted, ids = set(trace_ids), self.trace_ids
        starts = range(0, len(ids), 16) if wanted else ()
        return {trace_id: start // 16 for start in starts if (trace_id := ids[start : start + 16]) in wanted}

    def attributes_of(self, row: int) -> dict[str, str]:
        return {key: text for key, column in self.attributes.items() if (text := column.at(row))}

    @classmethod
    def of(
        cls, batches: Iterable[Batch], service: str | None = None, since: float = 0, until: float = math.inf
    ) -> "Results":
        frame = Frame(service=service)
        rationales: dict[tuple[int, str], str] = {}
        labels: list[Label] = []
        draws: dict[str, Draw] = {}
        for batch in batches:
            if batch.block:
                frame.add(batch.block)
            rationales.update(((key, name), text) for key, name, text in batch.rationales)
            labels += batch.labels
            draws.update((draw.id, draw) for draw in batch.draws if service in (None, draw.service))
        frame.complete()
        frame.keep_between(since, until)

        def column(field: Field, name: str) -> Column:
            return Column(frame.texts(field, name), frame.cells(field, name))

        attributes = {name: column(Field.ATTRIBUTE, name) for name in frame.names(Field.ATTRIBUTE)}
        scorers = {
            name: Scores(
                frame.cells(Field.VERDICT, name).tobytes(),
                frame.cells(Field.SAMPLED, name).tobytes(),
                frame.cells(Field.RATE, name),
                frame.cells(Field.NUMBER, name),
                column(Field.CATEGORY, name),
                column(Field.VERSION, name),
                {},
            )
            for name in frame.names(Field.VERDICT)
            if any(frame.cells(Field.VERDICT, name))
        }
        rows = frame.rows_of({key for key, _ in rationales})
        for (key, name), text in rationales.items():
            if key in rows and name in scorers and scorers[name].verdicts[rows[key]] == Verdict.FAILED:
                scorers[name].rationales[rows[key]] = text
        attributes = {name: each for name, each in attributes.items() if any(each.codes)}
        times = frame.cells(Field.TIME)
        return cls(bytes(frame.trace_ids), times, attributes, scorers, latest(labels), list(draws.values()))


def latest(labels: Iterable[Label]) -> list[Label]:
    """Each person's last word, oldest first."""
    last = {(each.trace_id, each.name, each.who): each for each in sorted(labels, key=lambda each: each.time)}
    return sorted(last.values(), key=lambda each: each.time)
