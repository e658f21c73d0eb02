"""The collector's side of the store. Callers only append to lists, and a thread does the rest, in batches."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from tracegrade.annotation import Result
from tracegrade.otlp.groups import Origin
from tracegrade_collector.results import Label, Root
from tracegrade_collector.results.batch import Batch, Notice, batches_of
from tracegrade_collector.results.file import DAY, ResultFile
from tracegrade_collector.results.rows import row_of
from tracegrade_collector.results.vocabulary import Vocabulary
from tracegrade_collector.results.writer import Writer
from tracegrade_collector.settings import Settings
from tracegrade_collector.store import Unavailable
from tracegrade_collector.supervision import contained
from tracegrade_collector.telemetry.metrics import Counter, Labels, Metrics
from tracegrade_collector.workers.protocol import TraceSummary

T = TypeVar("T")
_GATHER_SECONDS = 0.05  # the least time between two writes
_IDLE_SECONDS = 0.25
_BACKLOG = 100  # batches received at once, at which the next are read without a pause
_PATIENCE = 0.5  # for how long a write may hold up spans
_FIND_SECONDS, _CLOSE_SECONDS = 10, 2
_MAX_ROWS, _MAX_NOTES = 10_000, 200_000  # that wait for a store that hangs


@dataclass(slots=True)
class _Pending:
    scored: list[tuple[Sequence[Result], tuple[Origin, bytes], TraceSummary]] = field(default_factory=list)
    roots: list[Root] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    waiting: list[Callable[[], object]] = field(default_factory=list)

    def release(self) -> None:
        waiting, self.waiting = self.waiting, []
        for then in waiting:
            with contained("results"):
                then()


class Keeper:
    """Whatever goes wrong in here costs only results."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.keeps = settings.results_days > 0
        self.is_on = settings.reads_results
        self.followers: list[Callable[[Batch], None]] = []  # are given each batch of the group, once it is stored
        self._settings, self._metrics = settings, metrics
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

    def keep(
        self, results: Sequence[Result], root: tuple[Origin, bytes], summary: TraceSummary, then: Callable[[], object]
    ) -> None:
        """Calls `then` once the row is written, or at once if the store is slow.

        Let the trace leave only then. A crash at any point then makes the journal replay it, or finds its row stored.
        """
        if len(self._pending.scored) < _MAX_ROWS:
            self._pending.scored.append((results, root, summary))
        else:
            self._metrics.results_lost[()] += 1
        self.after_write(then)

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
        with contextlib.suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(_FIND_SECONDS if self.keeps else 0):
                written = asyncio.Event()
                self._pending.waiting.append(written.set)
                self._has_work.set()
                await written.wait()
                await self._call(self._writer.look_ahead)
                while self._writer.behind and not self._writer.is_broken:
                    await asyncio.sleep(_GATHER_SECONDS)
                return await self.with_file(lambda file: file.find(trace_ids))
        return {trace_id: (None, []) for trace_id in trace_ids}

    async def with_file(self, work: Callable[[ResultFile], T]) -> T:
        """Raises `Unavailable`. Spans wait while the work runs, so it must be short."""
        return await self._call(partial(self._writer.with_file, work))

    def _call(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return self._loop.run_in_executor(self._thread, work)

    async def run(self) -> None:
        while self.is_on:
            self._has_work.clear()
            received = await self._write()
            await asyncio.sleep(0 if received >= _BACKLOG and self._writer.behind else _GATHER_SECONDS)
            if not self._writer.behind or self._writer.is_broken:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_SECONDS):
                        await self._has_work.wait()

    async def _write(self) -> int:
        pending, self._pending = self._pending, _Pending()
        writing = self._call(partial(self._store, pending))
        try:
            self._is_stalled = not (await asyncio.wait([writing], timeout=_PATIENCE))[0]
        finally:
            pending.release()
        if self._is_stalled:
            self._pending.release()
        with contained("results"):
            batches = await writing
            for follower in self.followers:
                for batch in batches:
                    follower(batch)
            return len(batches)
        return 0

    def _store(self, pending: _Pending) -> list[Batch]:
        """On the thread."""
        labels, seconds = self._settings.metric_labels, self._settings.results_days * DAY
        rows = [row_of(*each, labels, seconds) for each in pending.scored]
        notes = batches_of(rows, self._vocabulary, roots=pending.roots, labels=pending.labels, notices=pending.notices)
        return self._writer.write(list(notes))

    async def close(self) -> None:
        if self.is_on:
            last = self._call(partial(self._store, self._pending)), self._call(self._writer.close)
            await asyncio.wait(last, timeout=_CLOSE_SECONDS)
        self._thread.shutdown(wait=False, cancel_futures=True)
