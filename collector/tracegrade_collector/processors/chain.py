"""The processors in their order, and the way from them to the exporter."""

import asyncio
from collections.abc import Callable
from functools import partial

from tracegrade_collector.exporter.outbox import Outbox
from tracegrade_collector.processors import Departure, Processor
from tracegrade_collector.processors.annotate import annotate
from tracegrade_collector.processors.log_events import log_events
from tracegrade_collector.results.keeper import Keeper
from tracegrade_collector.settings import Settings
from tracegrade_collector.supervision import report
from tracegrade_collector.workers.protocol import TraceSummary

KeepScores = Callable[[Departure], asyncio.Task[None] | None]


class Chain:
    """The one way out for assembled traces and for sessions' results."""

    def __init__(self, settings: Settings, outbox: Outbox, keeper: Keeper, keep_scores: KeepScores | None) -> None:
        self._outbox, self._keeper, self._keep_scores = outbox, keeper, keep_scores
        processors: list[Processor | None] = [
            annotate,
            partial(log_events, outbox) if settings.export_log_events else None,
        ]
        self._processors = list(filter(None, processors))

    def send(
        self, departure: Departure, done: Callable[[], None], progress: Callable[[range], None] | None = None
    ) -> None:
        """`done` is called later, once all of `departure.spans` have left, and `progress` if only some have."""
        as_they_came = departure.spans.copy()
        try:
            for process in self._processors:
                process(departure)
            if self._keep_scores and (stored := self._keep_scores(departure)):
                # The spans leave meanwhile, but the journal must not forget them before it has their scores.
                done, progress = partial(_after, stored, done), progress and partial(_after, stored, progress)
        except Exception as error:  # which costs the trace its results, and not its spans
            report("processors", error)
            departure.spans = as_they_came
        leave = partial(self._leave, departure, done, progress)
        if departure.results and departure.root and self._keeper.is_on:
            try:
                self._keeper.keep(departure.results, departure.root, departure.summary or TraceSummary())
            except Exception as error:
                report("results", error)
            # Not before its row is written. A crash then either replays the trace or finds the row.
            self._keeper.after_write(leave)
        else:
            leave()

    def _leave(self, departure: Departure, done: Callable[[], None], progress: Callable[[range], None] | None) -> None:
        if departure.spans:
            self._outbox.add_spans(departure.spans, done, progress)
        else:
            asyncio.get_running_loop().call_soon(done)


def _after(task: asyncio.Task[None], callback: Callable[..., None], *arguments: object) -> None:
    task.add_done_callback(lambda _: None if task.cancelled() else callback(*arguments))
