"""The collector's side of the store. Callers only append to lists, and a thread does the rest, in batches."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeVar

from tracegrade.annotation import Result
from tracegrade_collector.results import Label, Root, Row
from tracegrade_collector.results.batch import Batch, Notice, batches_of
from tracegrade_collector.results.file import DAY, ResultFile
from tracegrade_collector.results.rows import Scored, row_of
from tracegrade_collector.results.vocabulary import Vocabulary
from tracegrade_collector.results.writer import Writer
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import Unavailable
from tracegrade_collector.supervision import contained, report
from tracegrade_collector.telemetry.metrics import Counter, Labels, Metrics
from tracegrade_collector.workers.protocol import TraceSummary

T = TypeVar("T")
_GATHER_SECONDS = 0.05  # the least time between two writes
_BEHIND_SECONDS, _IDLE_SECONDS = 0.05, 0.25  # between looks at what other replicas have written
_BACKLOG = 100  # batches received at once, at which the next are read without a pause
_PATIENCE = 0.5  # for how long a write may hold up spans
_CATCH_UP_SECONDS, _CLOSE_SECONDS = 10, 0.8
_MAX_ROWS, _MAX_NOTES = 20_000, 200_000  # that wait for a store that hangs


@dataclass(slots=True)
class _Pending:
    rows: list[Scored] = field(default_factory=list)
    roots: list[Root] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    waiting: list[Callable[[], object]] = field(default_factory=list)  # for the write, or until patience runs out
    then: list[Callable[[], object]] = field(default_factory=list)  # for the write, and for the follower

    def release(self) -> None:
        waiting, self.waiting = self.waiting, []
        for then in waiting:
            with contained("results"):
                then()


class Follower(Protocol):
    """Something that is worked out from the results of the whole group, and outlives a restart."""

    def restore(self, state: bytes) -> None: ...

    def take(self, batch: Batch) -> None: ...

    def state(self, *, is_last: bool) -> bytes | None:
        """None unless it should be saved now."""


class Keeper:
    """Whatever goes wrong in here costs only results."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.keeps = settings.results_days > 0
        self.is_on = settings.reads_results
        self.follower: Follower | None = None
        self._settings, self._metrics = settings, metrics
        self._seconds = settings.results_days * DAY
        self._loop = asyncio.get_running_loop()
        on_lost = partial(self._count, metrics.results_lost, ())
        self._writer = Writer(settings, on_lost, partial(self._count, metrics.damaged, ("results",), 1))
        self._vocabulary = Vocabulary()
        self._thread = ThreadPoolExecutor(1, "results")
        self._pending, self._has_work = _Pending(), asyncio.Event()
        self._is_stalled = False
        metrics.gauge("results_bytes", "The size of the file of results.", lambda: self._writer.size)

    def _count(self, counter: Counter, labels: Labels, amount: int) -> None:
        """From the thread."""

        def add() -> None:
            counter[labels] += amount

        if amount:
            self._loop.call_soon_threadsafe(add)

    def keep(self, results: Sequence[Result], root: Root, summary: TraceSummary) -> None:
        if self._is_stalled and len(self._pending.rows) >= _MAX_ROWS:
            self._metrics.results_lost[()] += 1
        else:
            self._pending.rows.append(Scored(root, tuple(results), summary))
            self._has_work.set()

    def note_roots(self, roots: Iterable[Root]) -> None:
        if self.keeps and len(self._pending.roots) < _MAX_NOTES:
            self._pending.roots += roots
            self._has_work.set()

    def note_label(self, label: Label) -> None:
        if self.keeps and len(self._pending.labels) < _MAX_NOTES:
            self._pending.labels.append(label)
            self._has_work.set()

    def note_notice(self, notice: Notice) -> None:
        self._pending.notices.append(notice)
        self._has_work.set()

    def after_write(self, then: Callable[[], object]) -> None:
        """Calls `then` once all that has been noted is written, or at once if the store is slow."""
        if self._is_stalled or not self.is_on:
            then()
        else:
            self._pending.waiting.append(then)
            self._has_work.set()

    @property
    def behind(self) -> bool:
        """Whether the group has written something that this collector has not read yet."""
        return self._writer.behind

    async def find(self, trace_ids: Collection[bytes]) -> dict[bytes, tuple[Root | None, list[Label]]]:
        """Each trace's root and labels, with all that was noted before this call. A broken store knows none."""
        if self.keeps and await self.catch_up():
            with contextlib.suppress(Unavailable):
                return await self.with_file(lambda file: file.find(trace_ids))
        return {trace_id: (None, []) for trace_id in trace_ids}

    async def catch_up(self) -> bool:
        """Wait until all that any replica has written by now is stored here, and say whether it is."""
        with contextlib.suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                await self._call(self._writer.look_ahead)
                while True:
                    written = asyncio.Event()
                    self._pending.then.append(written.set)
                    self._has_work.set()
                    await written.wait()
                    if self._writer.is_broken or not self._writer.behind:
                        return not self._writer.is_broken
        return False

    async def with_file(self, work: Callable[[ResultFile], T]) -> T:
        """Raises `Unavailable`. Spans wait while the work runs, so it must be short."""
        return await self._call(partial(self._writer.with_file, work))

    def _call(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return self._loop.run_in_executor(self._thread, work)

    async def run(self) -> None:
        if not self.is_on:
            await self._call(self._writer.remove_files)
            return
        try:
            while True:
                had_work = self._has_work.is_set()
                self._has_work.clear()
                with contained("results"):
                    if await self._write() >= _BACKLOG and self.behind:
                        continue
                if had_work:
                    await asyncio.sleep(_GATHER_SECONDS)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_BEHIND_SECONDS if self.behind else _IDLE_SECONDS):
                        await self._has_work.wait()
        finally:
            last = partial(self._store, self._pending, self._state(is_last=True))
            self._thread.submit(last)
            await asyncio.wait([self._call(self._writer.close)], timeout=_CLOSE_SECONDS)

    async def _write(self) -> int:
        """Gives the number of batches that were stored."""
        pending, self._pending, follower = self._pending, _Pending(), self.follower
        writing = self._call(partial(self._store, pending, self._state(is_last=False)))
        self._is_stalled = not (await asyncio.wait([writing], timeout=_PATIENCE))[0]
        pending.release()
        if self._is_stalled:
            self._pending.release()
        batches = await writing
        if follower:
            if state := self._writer.take_first_state():
                follower.restore(state)
            for batch in batches:
                follower.take(batch)
        for then in pending.then:
            then()
        return len(batches)

    def _state(self, *, is_last: bool) -> bytes | None:
        return self.follower.state(is_last=is_last) if self.follower else None

    def _store(self, pending: _Pending, state: bytes | None) -> list[Batch]:
        """On the thread."""
        rows = self._rows_of(pending.rows)
        batches = batches_of(
            rows, self._vocabulary, roots=pending.roots, labels=pending.labels, notices=pending.notices
        )
        return self._writer.write(list(batches), state)

    def _rows_of(self, traces: list[Scored]) -> Iterator[Row]:
        """As they are needed, so that rows are still in the CPU's cache when they go into columns."""
        labels = self._settings.metric_labels
        for scored in traces:
            try:
                yield row_of(scored, labels, self._seconds)
            except Exception as error:  # which costs only its own row
                self._loop.call_soon_threadsafe(report, "results", error)
