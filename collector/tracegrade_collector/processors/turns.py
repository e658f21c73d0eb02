"""Sends a copy of each trace of a sampled session to the journal's stream of turns. The trace does not wait."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import msgspec

from tracegrade.otlp.views_pb2 import SpanHead
from tracegrade.scoring.sampling import sample_point
from tracegrade_collector.assembler import LiveTrace
from tracegrade_collector.grading.plan import Plan
from tracegrade_collector.journal import TURNS, Journal, Unavailable
from tracegrade_collector.sessions.turn import Turn


class RecordTurn:
    def __init__(
        self, plan: Plan, journal: Journal, before_finish: Callable[[LiveTrace, Coroutine[Any, Any, None]], None]
    ) -> None:
        self._plan, self._journal, self._before_finish = plan, journal, before_finish

    def process(self, trace: LiveTrace) -> None:
        if (grading := trace.grading) is None or (facts := grading.facts) is None:
            return
        if not (facts.session_id and trace.root) or trace.keep is None or self in trace.seen_by:
            return
        trace.seen_by += (self,)
        if sample_point(facts.session_id.encode()) < self._plan.session_rate:
            start = SpanHead.FromString(trace.root.raw).start_time_unix_nano
            turn = Turn(facts.service, facts.session_id, trace.trace_id, start, trace.keep, grading.traces[0])
            self._before_finish(trace, self._append(turn))

    async def _append(self, turn: Turn) -> None:
        while True:
            try:
                return await self._journal.append(TURNS, msgspec.msgpack.encode(turn), key=turn.session_key)
            except Unavailable:
                await asyncio.sleep(1)
