"""The one runner. The collector and `evaluate()` both use it, so their results cannot drift apart."""

import asyncio
from collections import deque
from collections.abc import Awaitable
from concurrent.futures import wait
from time import monotonic
from typing import TYPE_CHECKING, Any

from tracegrade import keys
from tracegrade.assessments import Feedback
from tracegrade.environment import current_settings
from tracegrade.errors import Skip
from tracegrade.scoring.case import Case
from tracegrade.scoring.limits import time_limit
from tracegrade.scoring.outcome import Outcome, as_feedbacks, timeout_message
from tracegrade.scoring.parts import Parts, parts_of
from tracegrade.scoring.threads import in_thread, on_own_loop, progress
from tracegrade.scoring.usage import Meter, ModelCall

if TYPE_CHECKING:
    from tracegrade.scoring.base import Scorer


class Runner:
    """Runs one scorer on many cases. Whatever the scorer does, `score` and `ascore` give an `Outcome`.

    Under `on_spans` each matching span gets a call, with a time limit of its own.
    """

    def __init__(self, scorer: "Scorer", default_timeout: float | None = None) -> None:
        self.scorer = scorer
        self.name, self._on_spans = scorer.name, scorer.on_spans
        limit = scorer.timeout if scorer.timeout is not None else default_timeout
        self.timeout = (current_settings().scorer_timeout_seconds if limit is None else limit) or None
        self._invoke, self.is_async = scorer._entry_point()
        self._late_calls: deque[ModelCall] = deque()

    def parts_of(self, case: Case) -> Parts | None:
        """The calls that the case takes under `on_spans`, or None if it takes one as it is."""
        return parts_of(self._on_spans, case)

    def turns(self, case: Case) -> int:
        """How many calls `ascore` makes one after another, each of which may take `timeout`."""
        parts = None if self.is_async else self.parts_of(case)
        return len(parts.cases) if parts and parts.cases else 1

    def score(self, case: Case) -> Outcome:
        """Score on this thread. The caller enforces `timeout`, since a thread cannot stop itself."""
        if self._on_spans and (parts := self.parts_of(case)):
            return parts.joined(self.name, [self.score(part) for part in parts.cases.values()])
        with Meter(self._late_calls) as meter:
            try:
                outcome = self._scored(self._finish(self._start(case)), case)
            except (KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as error:  # also sys.exit(), and a panic in a Rust extension
                outcome = self._unscored(error, case)
        outcome.calls = meter.read()
        return outcome

    async def ascore(self, case: Case) -> Outcome:
        """Score within `timeout`, without blocking the event loop: a sync scorer gets a thread."""
        if self._on_spans and (parts := self.parts_of(case)):
            return parts.joined(self.name, await self._ascore_each(parts))
        with Meter(self._late_calls) as meter:
            outcome = await self._ascore(case)
        outcome.calls = meter.read()
        return outcome

    async def _ascore_each(self, parts: Parts) -> list[Outcome]:
        if self.is_async:
            return await asyncio.gather(*map(self.ascore, parts.cases.values()))
        # In turn: side by side, calls that compute would use up each other's time.
        outcomes = []
        for case in parts.cases.values():
            if self.timeout and (live := progress.get()):
                live.deadline = monotonic() + self.timeout
            outcomes.append(await self.ascore(case))
        return outcomes

    async def _ascore(self, case: Case) -> Outcome:
        limit = time_limit(self.timeout)
        try:
            async with limit:
                if not self.is_async:
                    return await limit.on_thread(lambda: self.score(case))
                returned = await limit.on_loop(self._start(case))
                if self.scorer.pass_if is None:
                    return self._scored(returned, case)
                # `pass_if` may block, and other scorers share this loop.
                return await limit.on_thread(lambda: self._scored(returned, case))
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:  # also sys.exit(), and a panic in a Rust extension
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            return self._unscored(timeout_message(self.timeout or 0) if limit.expired() else error, case)

    def call(self, case: Case) -> Any:
        """`Scorer.run`: the scorer's own return value, checked and named. Exceptions get through."""
        if self.parts_of(case):
            return on_own_loop(self.results(case))
        if self.timeout is None and not self.is_async:
            returned = self._finish(self._start(case))
        else:
            future = in_thread(lambda: self._finish(self._start(case)))
            if not wait([future], self.timeout).done:
                raise TimeoutError(f"Scorer {self.name!r} {timeout_message(self.timeout or 0)}")
            returned = future.result()
        feedbacks = as_feedbacks(returned, self.name)
        if isinstance(returned, list):
            return feedbacks
        return feedbacks[0] if isinstance(returned, Feedback) or (feedbacks and feedbacks[0].error) else returned

    async def results(self, case: Case) -> list[Feedback]:
        """What a direct call gives under `on_spans`. Raises `Skip` if no span was scored."""
        outcome = await self.ascore(case)
        if outcome.skip:
            raise outcome.skip
        return list(outcome.feedbacks)

    def _start(self, case: Case) -> Any:
        case.check_whole()
        return self._invoke(case)

    @staticmethod
    def _finish(returned: Any) -> Any:
        # A sync wrapper around an async function hides that it is one.
        return asyncio.run(_awaited(returned)) if hasattr(returned, "__await__") else returned

    def _scored(self, returned: Any, case: Case) -> Outcome:
        feedbacks = as_feedbacks(returned, self.name)
        return _placed(Outcome(self.name, feedbacks, self.scorer.passes_overall(feedbacks)), case)

    def _unscored(self, cause: BaseException | str, case: Case) -> Outcome:
        if isinstance(cause, Skip):
            return Outcome(self.name, skip=cause.with_traceback(None))
        return _placed(Outcome.failed(self.name, cause, getattr(self.scorer, "assessment_source", None)), case)


def _placed(outcome: Outcome, case: Case) -> Outcome:
    if (trace := case.subject) is not None:
        for feedback in outcome.feedbacks:
            feedback.trace_id = trace.trace_id
            if case.session and trace.session_id:
                feedback.metadata = (feedback.metadata or {}) | {keys.SESSION: trace.session_id}
    return outcome


async def _awaited(pending: Awaitable[Any]) -> Any:
    return await pending
