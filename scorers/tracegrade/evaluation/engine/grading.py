"""Takes one row of the data to a stored row: its trace, each scorer's call, and the record of the outcomes."""

import asyncio
import copy
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tracegrade import keys
from tracegrade.annotation import encode
from tracegrade.assessments import Expectation, Feedback
from tracegrade.errors import Skip
from tracegrade.evaluation.data import DataRow
from tracegrade.evaluation.datasets.steps import calls_of_row, with_steps
from tracegrade.evaluation.engine.conversations import Conversation, conversations_of
from tracegrade.evaluation.engine.scheduler import Scheduler
from tracegrade.evaluation.experiments import service_name
from tracegrade.evaluation.runs.records import Grade, Row, SpanCall, StoredFeedback
from tracegrade.evaluation.runs.unseen import kind_of, why_no_answer
from tracegrade.otlp.groups import join
from tracegrade.scoring import Scorer
from tracegrade.scoring.case import Case
from tracegrade.scoring.outcome import NameOwners, Outcome
from tracegrade.scoring.runner import Runner
from tracegrade.traces import Trace

if TYPE_CHECKING:
    from tracegrade.evaluation.engine.predict import Predictor

_HAS_RESULT = Skip("the trace has this result already")
_LACKS_A_TURN = Skip("a turn of the session was not run, or has no answer", "incomplete")


class RowGrader:
    """Makes the stored `Row` for each position of one run's data."""

    def __init__(
        self,
        given_rows: Sequence[DataRow],
        scorers: Sequence[Scorer],
        predictor: "Predictor | None",
        only_missing: bool,
    ) -> None:
        self._given_rows = given_rows
        self._predictor = predictor
        self._only_missing = only_missing
        self._scorers = {scorer.name: scorer for scorer in scorers}
        self._runners = [(Runner(scorer), scorer.is_session_level_scorer) for scorer in scorers]
        self._has_parts = any(scorer.on_spans for scorer in scorers)
        self._owners = NameOwners(self._scorers)
        self._service = service_name()
        self._started = time.time_ns()
        self._prepared: dict[int, tuple[Row, Trace, Case]] = {}
        self._sessions: dict[int, Case | Skip] = {}  # by the position of each one's last turn
        self._conversations: dict[int, Conversation] = {}  # by the position of each row that is still to predict
        self._unstarted: Iterator[Sequence[int]] = ((position,) for position in range(len(given_rows)))
        if predictor:
            conversations = conversations_of(given_rows)
            self._conversations = {position: each for each in conversations for position in each.positions}
            self._unstarted = iter([each.positions for each in conversations])
        elif any(by_session for _, by_session in self._runners):
            self._prepare_sessions()

    def positions(self) -> Iterator[int]:
        """The rows for one of the tasks that share the run. Each takes a whole conversation, to run it in order."""
        for positions in self._unstarted:
            yield from positions

    def _prepare_sessions(self) -> None:
        self._prepared = {position: self._as_given(position, given) for position, given in enumerate(self._given_rows)}
        for conversation in conversations_of(self._given_rows):
            if conversation.session_id:
                positions = {}
                for position in conversation.positions:
                    row, trace, _ = self._prepared[position]
                    row.session_id = trace.session_id = conversation.session_id
                    positions[trace] = position
                if (case := Case(session=list(positions))).subject:
                    self._sessions[positions[case.subject]] = case

    async def grade(self, position: int, scheduler: Scheduler) -> Row:
        case: Case | Skip
        if self._predictor:
            row, trace, case = await self._predicted(position, self._predictor)
        else:
            row, trace, case = (
                self._prepared.pop(position) if self._prepared else self._as_given(position, self._given_rows[position])
            )
        session = self._sessions.pop(position, None)
        if row.predict_error is not None:
            return row
        known = trace.scored_by if self._only_missing else ()
        due, skipped = [], []
        for runner, by_session in self._runners:
            subject = session if by_session else case
            if subject and runner.name in known:
                subject = _HAS_RESULT
            if isinstance(subject, Skip):
                skipped.append(Outcome(runner.name, skip=subject))
            elif subject:
                due.append((runner, subject))
        row.grades = [self._record(outcome, trace) for outcome in await self._score(due, scheduler) + skipped]
        return row

    async def _score(self, due: list[tuple[Runner, Case]], scheduler: Scheduler) -> list[Outcome]:
        """Each span's call goes to the scheduler on its own, so that it counts in the limits on time and on calls."""
        if not self._has_parts:
            return await scheduler.score(due)
        split = [runner.parts_of(case) for runner, case in due]
        work: dict[str | None, list[tuple[Runner, Case]]] = {}  # by span, whose judges share a prompt's prefix
        for (runner, case), parts in zip(due, split, strict=True):
            for span_id, each in parts.cases.items() if parts else [(None, case)]:
                work.setdefault(span_id, []).append((runner, each))
        scored = zip(work, await asyncio.gather(*map(scheduler.score, work.values())), strict=True)
        done = {(outcome.scorer, span_id): outcome for span_id, outcomes in scored for outcome in outcomes}
        names = (runner.name for runner, _ in due)
        return [
            parts.joined(name, [done[name, span_id] for span_id in parts.cases]) if parts else done[name, None]
            for name, parts in zip(names, split, strict=True)
        ]

    def _as_given(self, position: int, given: DataRow) -> tuple[Row, Trace, Case]:
        if given.trace is not None:
            return self._of_trace(position, given, given.trace)
        # Times follow the order of the data, which is then the order of a session's turns.
        started = self._started + position * 1000
        session_id = given.session_id or given.tags.get(keys.SESSION)
        trace = Trace.from_values(
            given.inputs,
            given.outputs,
            service=self._service,
            session_id=session_id,
            tags=given.tags,
            start_time_ns=started,
        )
        row = Row(position, trace.trace_id, started, "values", given.inputs, given.outputs, given.expectations)
        row.tags, row.service = given.tags, self._service
        row.session_id, row.request_id = session_id, given.request_id
        calls = calls_of_row(given.tool_calls, given.outputs)
        if calls or given.documents is not None or given.available_tools:
            trace = with_steps(trace, given.documents, calls, given.available_tools)
            row.spans = join(trace.groups())
        if given.outputs is not None:  # a sheet may hold no answers, for scorers that need none
            row.no_answer = why_no_answer(given.outputs, given.expectations)
        _add_expectations(trace, given.expectations)
        return row, trace, Case(trace)

    def _of_trace(self, position: int, given: DataRow, original: Trace) -> tuple[Row, Trace, Case]:
        trace = copy.copy(original)  # the caller's stays as it is
        trace.session_id = original.session_id
        row = self._row_of(position, trace, "trace", given.application_inputs, given.outputs, given.expectations)
        # The caller may have given the trace labels that its spans do not hold.
        row.tags, row.metadata = _as_strings(trace.info.tags), _as_strings(trace.info.trace_metadata)
        row.session_id = trace.session_id
        row.outputs = trace.outputs if given.outputs is None else given.outputs
        case = Case(trace, inputs=given.inputs, outputs=given.outputs)
        if (answer := case.answer) is not None:
            row.no_answer = why_no_answer(answer, given.expectations)
        return row, trace, case

    async def _predicted(self, position: int, predictor: "Predictor") -> tuple[Row, Trace, Case | Skip]:
        given, conversation = self._given_rows[position], self._conversations.pop(position)
        inputs = given.application_inputs
        expectations = (Case(given.trace).expectations or {}) | given.expectations
        case: Case | Skip
        try:
            arguments = conversation.begin_turn(given, predictor.wanted(inputs))
        except Skip as skip:
            unrun = DataRow(inputs, None, expectations, given.tags, request_id=_request_id(given))
            (row, trace, _), case = self._as_given(position, unrun), skip
        else:
            trace, outputs, error = await predictor.predict(inputs, arguments)
            row = self._row_of(position, trace, "predicted", inputs, outputs, expectations)
            row.predict_error, row.sent = error, predictor.recorder.may_export
            row.no_answer = why_no_answer(outputs, expectations) if error is None else None
            case = _PredictedCase(trace, inputs=inputs, outputs=outputs)
            conversation.end_turn(position, case, has_answer=row.failure is None)
        if conversation.session_id:
            row.session_id = trace.session_id = conversation.session_id
            if position == conversation.positions[-1]:
                is_whole = len(conversation.traces) == len(conversation.positions)
                self._sessions[position] = Case(session=conversation.traces) if is_whole else _LACKS_A_TURN
        return row, trace, case

    def _row_of(
        self, position: int, trace: Trace, origin: Any, inputs: Any, outputs: Any, expectations: dict[str, Any]
    ) -> Row:
        given, info = self._given_rows[position], trace.info
        if given.session_id:
            trace.session_id = given.session_id
        if given.tags:
            info.tags = info.tags | given.tags
        earlier = [assessment.to_dict() for assessment in info.assessments]
        _add_expectations(trace, expectations)
        return Row(
            position,
            trace.trace_id,
            time.time_ns(),
            origin,
            inputs,
            outputs,
            expectations,
            given.tags,
            session_id=given.session_id,
            request_id=_request_id(given),
            earlier=earlier,
            spans=join(trace.groups()),
            logs=join(trace.log_groups()),
        )

    def _record(self, outcome: Outcome, trace: Trace) -> Grade:
        name, calls = outcome.scorer, outcome.calls
        grade = Grade(name)
        if calls:
            requests = sum(not call.shared for call in calls)
            grade.tokens = requests, sum(call.input_tokens for call in calls), sum(c.output_tokens for c in calls)
        if outcome.skip is not None:
            grade.skip, grade.skip_kind = str(outcome.skip.reason), kind_of(outcome.skip)
        elif len(outcome.feedbacks) != 1 or outcome.feedbacks[0].name != name:  # a scorer always owns its own name
            outcome = self._owners.claim(name, [feedback.name for feedback in outcome.feedbacks]) or outcome
        feedbacks, grade.passed = outcome.feedbacks, outcome.passed
        if len(feedbacks) == 1 and not outcome.parts:
            grade.scores = [StoredFeedback.of(feedbacks[0], outcome.passed)]
            return grade
        scorer = self._scorers[name]
        grade.scores = [StoredFeedback.of(feedback, _passes(scorer, feedback)) for feedback in feedbacks]
        if outcome.parts:
            grade.parts = [_span_call(span_id, call) for span_id, call in outcome.parts.items()]
            grade.left_out = outcome.left_out
        if outcome.parts or len({feedback.name for feedback in feedbacks}) < len(feedbacks):
            grade.additions = {span.hex(): raw for span, raw in encode(outcome, trace, scorer).additions.items()}
        return grade


def _request_id(given: DataRow) -> str | None:
    return given.request_id or (given.trace.info.client_request_id or given.trace.trace_id if given.trace else None)


def _span_call(span_id: str, outcome: Outcome) -> SpanCall:
    if outcome.skip is not None:
        return SpanCall(span_id, skip=str(outcome.skip.reason), why_skipped=kind_of(outcome.skip))
    broken = next((feedback for feedback in outcome.feedbacks if feedback.error), None)
    return SpanCall(span_id, bool(outcome.feedbacks), error=StoredFeedback.of(broken, None).error if broken else None)


def _as_strings(labels: dict[Any, Any]) -> dict[str, str]:
    return {str(key): str(value) for key, value in labels.items()}


def _passes(scorer: Scorer, feedback: Feedback) -> bool | None:
    try:
        return scorer.passes(feedback)
    except Exception:  # a scorer with its own rule for the whole trace may not expect each value here
        return None


def _add_expectations(trace: Trace, expectations: dict[str, Any]) -> None:
    if expectations:
        labels = [Expectation(name, value, trace_id=trace.trace_id) for name, value in expectations.items()]
        trace.info.assessments = [*trace.info.assessments, *labels]


class _PredictedCase(Case):
    """Where the application returned a value that cannot be read, its trace may still have the text."""

    __slots__ = ()

    @property
    def answer(self) -> str | None:
        returned = super().answer
        return self.trace.answer if returned is None and self.trace else returned

    def need(self, what: str) -> Any:
        if what in ("outputs", "answer") and self._outputs is None and getattr(self, what) is None:
            raise Skip("the application returned None", "no_answer")  # its trace would blame the instrumentation
        return super().need(what)
