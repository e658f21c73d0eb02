"""Groups rows into conversations, and gives each turn of a `predict_fn` what came before it."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from tracegrade import keys
from tracegrade.errors import Skip
from tracegrade.evaluation.data import DataRow
from tracegrade.evaluation.datasets.columns import HISTORY, SESSION_ID
from tracegrade.scoring.case import Case
from tracegrade.text import as_text, to_json
from tracegrade.traces import Trace

_LATER_TURN = "the trace is a later turn of a conversation"
_Turn = tuple[str, str]  # a role and its text


@dataclass(slots=True)
class Conversation:
    """The rows of one session, which run one after another. A row with no session is a conversation of its own."""

    session_id: str | None
    positions: list[int]
    examples: int = 0  # how many messages of a recorded prompt are few-shot examples, and no earlier turns
    traces: list[Trace] = field(default_factory=list)  # of the rows that have an answer
    _history: list[_Turn] = field(default_factory=list)
    _recorded_question: str | None = None  # of the turn before, if that was replayed from a trace
    _unanswered_row: int | None = None

    def begin_turn(self, given: DataRow, wanted: Mapping[str, bool]) -> dict[str, Any]:
        """The arguments for the `wanted` parameters, each of which is required or not.

        Raises `Skip` if the row would run without its earlier turns.
        """
        remembers = SESSION_ID in wanted or bool(self._session_keys(given.application_inputs))
        if self._unanswered_row and (remembers or HISTORY in wanted):
            raise Skip(f"an earlier turn of its session, row {self._unanswered_row}, has no answer", "incomplete")
        if given.trace and given.inputs is None:
            self._begin_replay(given.trace, remembers, HISTORY in wanted)
        arguments: dict[str, Any] = {}
        # A row that is in no conversation leaves the function its defaults.
        if SESSION_ID in wanted and (self.session_id or wanted[SESSION_ID]):
            arguments[SESSION_ID] = self.session_id or uuid.uuid4().hex
        if HISTORY in wanted and (self.session_id or wanted[HISTORY] or self._history):
            arguments[HISTORY] = [{"role": role, "content": text} for role, text in self._history]
        return arguments

    def end_turn(self, position: int, case: Case, *, has_answer: bool) -> None:
        if not has_answer:
            self._unanswered_row = self._unanswered_row or position + 1
        elif self.session_id and case.trace:
            self.traces.append(case.trace)
            self._history += [("user", self._question(case)), ("assistant", case.answer or as_text(case.outputs))]

    def _question(self, case: Case) -> str:
        """Without the session's id, which would make a lone question into JSON."""
        inputs = case.inputs
        if left_out := self._session_keys(inputs):
            inputs = {key: value for key, value in inputs.items() if key not in left_out}
        return Case(inputs=inputs).question or ""

    def _session_keys(self, inputs: Any) -> list[str]:
        """An application may take its session's id under any name, such as LangGraph's `thread_id`."""
        named = inputs.items() if self.session_id and isinstance(inputs, dict) else ()
        return [key for key, value in named if isinstance(value, str | int) and str(value) == self.session_id]

    def _begin_replay(self, trace: Trace, remembers: bool, takes_history: bool) -> None:
        recorded = _recorded_turns(trace)[self.examples :]
        asked = [text for role, text in recorded if role == "user"]
        before, self._recorded_question = self._recorded_question, trace.question
        clues = [text for text in (before, *asked[-1:]) if text]
        if not clues or any(_inputs_hold(trace, text) for text in clues):
            return
        lacks_a_turn = len(asked) > len(self._history) // 2
        if takes_history:
            self._history = recorded if lacks_a_turn else self._history
        elif not remembers:
            fix = f"Give it a `{HISTORY}` or `{SESSION_ID}` parameter"
            raise Skip(f"{_LATER_TURN}, and predict_fn would not get the earlier ones. {fix}", "incomplete")
        elif lacks_a_turn:
            fix = f"Replay the whole session, or give predict_fn a `{HISTORY}` parameter"
            raise Skip(f"{_LATER_TURN}, and an earlier one is not in the data. {fix}", "incomplete")


def conversations_of(given_rows: Sequence[DataRow]) -> list[Conversation]:
    """Rows keep the data's order. Recorded traces go by their times, since a search gives the newest first."""
    grouped: dict[object, Conversation] = {}
    for position, given in enumerate(given_rows):
        session_id = _session_of(given)
        # Two services may use one session id.
        key = position if session_id is None else (given.trace and given.trace.service, session_id)
        grouped.setdefault(key, Conversation(session_id, [])).positions.append(position)
    openings = []
    for conversation in grouped.values():
        traces = {trace: position for position in conversation.positions if (trace := given_rows[position].trace)}
        if len(traces) == len(conversation.positions):
            in_order = Case(session=list(traces)).session or []
            conversation.positions = [traces[trace] for trace in in_order]
            openings.append(_recorded_turns(in_order[0]))
    if len(openings) > 1:
        examples = len(list(takewhile(lambda alike: len(set(alike)) == 1, zip(*openings, strict=False))))
        for conversation in grouped.values():
            conversation.examples = examples - examples % 2  # an example is a question with its answer
    return list(grouped.values())


def _session_of(given: DataRow) -> str | None:
    in_inputs = given.inputs.get(SESSION_ID) if isinstance(given.inputs, dict) else None
    found = given.session_id or given.tags.get(keys.SESSION) or in_inputs or (given.trace and given.trace.session_id)
    return str(found) if found else None


def _recorded_turns(trace: Trace) -> list[_Turn]:
    return [(each.role, each.content) for each in trace.history if each.content and each.role in ("user", "assistant")]


def _inputs_hold(trace: Trace, text: str) -> bool:
    """Whether the trace's inputs have this text outside its question, in whatever shape the application takes."""
    question, text = (to_json(each)[1:-1] for each in (trace.question or "", text))
    return text in to_json(trace.inputs).replace(question, "", 1)
