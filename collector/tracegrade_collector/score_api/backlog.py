"""The scores that have been read from the journal, and which of them to write when. Nothing here does I/O."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from tracegrade_collector.exporter.transport import Down, ExportError, Misconfigured, Refused, Unavailable
from tracegrade_collector.score_api.product import Missing
from tracegrade_collector.score_api.scores import Score
from tracegrade_collector.store import Record

_ROOM = 8 * 2**20
_SCORE_BYTES = 1500  # in memory, beyond its text
_BATCH_BYTES = 250_000  # JSON may triple them, and Langfuse takes 1 MB
_FIRST_WAIT = 0.5  # its span is still on the way
_LONGEST_WAIT, _LONGEST_PAUSE = 120, 10
_STRIKES = 8
# How long one score may fail while others need not. The second applies while others wait for its room.
PATIENCE, CROWDED_PATIENCE = 3600, 60


@dataclass(slots=True, eq=False)
class Waiting:
    """A score that has yet to be written, and the records that wait for it."""

    score: Score
    size: int
    since: float
    due: float
    records: list[Record] = field(default_factory=list)
    alone: bool = False  # a request with it has failed, perhaps because of it
    failed_at: float = math.inf
    strikes: int = 0  # how often it failed again although others were written since its last failure


# Each with the score that was sent, since a newer one may take its place meanwhile.
Batch = list[tuple[Waiting, Score]]


class Backlog:
    """Has one score for each id, so that an old value is never written over a newer one."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._waiting: dict[str, Waiting] = {}  # oldest first
        self._left: dict[Record, int] = {}  # how many scores each record waits for
        self._size = 0
        self._paused_until = self._written_at = self._spans_late_at = -math.inf
        self._failing_since = math.inf
        self.settled: list[Record] = []  # for the caller to take

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def full(self) -> bool:
        return self._size > _ROOM

    def oldest_age(self, now: float) -> float:
        return next((now - each.since for each in self._waiting.values()), 0.0)

    def add(self, record: Record, scores: Sequence[Score], now: float) -> None:
        if not scores:
            self.settled.append(record)
            return
        self._left[record] = len(scores)
        size = _SCORE_BYTES + record.size // len(scores)
        for score in scores:
            waiting = self._waiting.setdefault(score.id, Waiting(score, 0, now, now + _FIRST_WAIT))
            waiting.score = score
            waiting.records.append(record)
            waiting.size += size
            self._size += size

    def forget(self, partitions: Collection[int]) -> None:
        """Their next owner reads these records again."""
        for waiting in [each for each in self._waiting.values() if each.records[0].partition in partitions]:
            self._remove(waiting)
        self._left = {record: left for record, left in self._left.items() if record.partition not in partitions}

    def spans_are_late(self, now: float) -> None:
        """A trace that we have yet to deliver is not missing."""
        self._spans_late_at = now

    def due(self, now: float) -> Iterator[Batch]:
        """Ask again only when each batch that was taken has been answered."""
        batch: Batch = []
        size = 0
        for waiting in self._waiting.values() if now >= self._paused_until else ():
            if waiting.due > now:
                continue
            if waiting.alone:
                yield [(waiting, waiting.score)]
                continue
            if batch and (len(batch) == self._batch or size + waiting.size > _BATCH_BYTES):
                yield batch
                batch, size = [], 0
            batch.append((waiting, waiting.score))
            size += waiting.size
        if batch:
            yield batch

    def written(self, batch: Batch, now: float) -> None:
        self._written_at, self._failing_since = now, math.inf
        for waiting, score in batch:
            self._finish(waiting, score)

    def failed(self, batch: Batch, error: ExportError, now: float) -> int:
        """Gives the number of scores that are given up."""
        if isinstance(error, Missing):
            return sum(self._put_off(*each, now, hopeless=True) for each in batch if each[1].id in error.ids)
        if isinstance(error, Refused):
            for waiting, score in batch:
                if waiting.alone:
                    return self._finish(waiting, score)
                waiting.alone = True
            return 0
        is_outage = isinstance(error, Down | Unavailable) and not isinstance(error, Misconfigured)
        if is_outage or not any(self._written_at > waiting.failed_at for waiting, _ in batch):
            self._failing_since = min(self._failing_since, now)
            pause = max(_wait(now - self._failing_since, _LONGEST_PAUSE), min(error.after, PATIENCE))
            self._paused_until = max(self._paused_until, now + pause)
        if is_outage:
            return 0
        # Either the product is broken or one of these breaks it, as when a firewall answers 403 to its rationale.
        # Whether others get through tells which.
        given_up = 0
        for waiting, score in batch:
            waiting.strikes += self._written_at > waiting.failed_at
            waiting.alone, waiting.failed_at = True, now
            given_up += self._put_off(waiting, score, now, hopeless=waiting.strikes >= _STRIKES)
        return given_up

    def _put_off(self, waiting: Waiting, score: Score, now: float, *, hopeless: bool) -> bool:
        is_in_the_way = self.full and self._written_at > waiting.since
        tried = now - max(waiting.since, self._spans_late_at)
        if hopeless and tried > (CROWDED_PATIENCE if is_in_the_way else PATIENCE):
            return self._finish(waiting, score)
        waiting.due = now + _wait(now - waiting.since, _LONGEST_WAIT)
        return False

    def _finish(self, waiting: Waiting, score: Score) -> bool:
        if waiting.score is not score or self._waiting.get(score.id) is not waiting:
            return False
        self._remove(waiting)
        for record in filter(self._left.__contains__, waiting.records):
            self._left[record] -= 1
            if not self._left[record]:
                del self._left[record]
                self.settled.append(record)
        return True

    def _remove(self, waiting: Waiting) -> None:
        del self._waiting[waiting.score.id]
        self._size -= waiting.size


def _wait(failing_seconds: float, longest: float) -> float:
    return min(max(failing_seconds / 2, _FIRST_WAIT), longest)
