"""The unit that is stored, and that replicas pass to each other."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TypeVar

import msgspec

from tracegrade_collector.results import Draw, Label, Root, Row, Verdict
from tracegrade_collector.results.columns import Columns
from tracegrade_collector.results.frame import Block
from tracegrade_collector.results.roots import PackedRoots, pack_roots
from tracegrade_collector.results.vocabulary import Vocabulary

T = TypeVar("T")
FORMAT = 1
MAX_RATIONALE = 500  # characters
_ITEMS = 400  # so that a batch fits in a Kafka record of the usual megabyte
_FEW = 40  # rows, whose objects fit in the CPU's cache


class Notice(msgspec.Struct, array_like=True):
    """A webhook has taken the news of a rise, or of its end."""

    service: str
    scorer: str
    rose_at: float
    ended: bool


class Batch(msgspec.Struct, omit_defaults=True):
    """It has one kind of content. Rationales are kept apart from their rows, since they expire sooner."""

    time: float
    format: int
    block: Block | None = None
    rationales: list[tuple[int, str, str]] = []  # with the row's key and the scorer
    roots: PackedRoots | None = None
    labels: list[Label] = []
    draws: list[Draw] = []
    notices: list[Notice] = []


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Batch).decode


def batches_of(
    rows: Iterable[Row],
    vocabulary: Vocabulary,
    *,
    roots: Sequence[Root] = (),
    labels: Sequence[Label] = (),
    draws: Sequence[Draw] = (),
    notices: Sequence[Notice] = (),
) -> Iterator[Batch]:
    now, few_rows = time.time(), _in_parts(rows, _FEW)
    for first in few_rows:
        columns, rationales = Columns(), []
        for few in chain([first], islice(few_rows, _ITEMS // _FEW - 1)):
            columns.add(few)
            rationales += [
                (row.key, score.name, score.rationale[:MAX_RATIONALE])
                for row in few
                for score in row.scores
                if score.rationale and score.verdict == Verdict.FAILED
            ]
        # Whoever reads a row then finds its rationales too.
        yield from (Batch(now, FORMAT, rationales=some) for some in _in_parts(rationales))
        yield Batch(now, FORMAT, block=columns.block(vocabulary))
    yield from (Batch(now, FORMAT, roots=pack_roots(some)) for some in _in_parts(roots))
    yield from (Batch(now, FORMAT, labels=some) for some in _in_parts(labels))
    yield from (Batch(now, FORMAT, draws=[draw]) for draw in draws)
    yield from (Batch(now, FORMAT, notices=some) for some in _in_parts(notices))


def _in_parts(items: Iterable[T], size: int = _ITEMS) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])
