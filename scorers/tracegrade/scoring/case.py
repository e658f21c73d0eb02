"""What one scorer call is about."""

from typing import Any, TypedDict

from tracegrade.assessments import Expectation
from tracegrade.errors import Skip
from tracegrade.scoring.foreign import converted
from tracegrade.traces import Span, Trace
from tracegrade.traces.part import Part
from tracegrade.traces.reading.answer import row_answer
from tracegrade.traces.reading.missing import without_answer
from tracegrade.traces.reading.question import row_question


class Arguments(TypedDict, total=False):
    """What a direct call of a scorer takes."""

    inputs: Any
    outputs: Any
    expectations: dict[str, Any] | None
    trace: Trace | None
    span: Span | None
    session: list[Trace] | None


class Case:
    """A trace, one span's part of it, a row or a session. Values that were given win over the trace's own."""

    __slots__ = ("_expectations", "_inputs", "_outputs", "session", "subject", "trace")

    def __init__(
        self,
        trace: Trace | None = None,
        *,
        inputs: Any = None,
        outputs: Any = None,
        expectations: dict[str, Any] | None = None,
        span: Span | None = None,
        session: list[Trace] | None = None,
    ) -> None:
        if span is not None:
            trace = Part(span)
        elif trace is not None and not isinstance(trace, Trace):
            trace = converted(trace)
        self.trace = trace
        self._inputs = inputs
        self._outputs = outputs
        self._expectations = expectations
        self.session = session and sorted(map(converted, session), key=_start_time)
        # The trace that the results go on: of a session, its last turn.
        self.subject = self.session[-1] if self.session else trace

    @property
    def span(self) -> Span | None:
        """The span whose part `trace` is. None for a whole trace."""
        return self.trace.span if isinstance(self.trace, Part) else None

    def of_span(self, span: Span) -> "Case":
        """The case of one of its spans. Inputs and outputs that were given are the root's alone."""
        if self.trace is not None and span is self.trace.root:
            return type(self)(span=span, inputs=self._inputs, outputs=self._outputs, expectations=self._expectations)
        return Case(span=span, expectations=self._expectations)

    @property
    def inputs(self) -> Any:
        return self.trace.inputs if self._inputs is None and self.trace is not None else self._inputs

    @property
    def outputs(self) -> Any:
        return self.trace.outputs if self._outputs is None and self.trace is not None else self._outputs

    @property
    def question(self) -> str | None:
        if self._inputs is not None:
            return row_question(self._inputs)
        return None if self.trace is None else self.trace.question

    @property
    def answer(self) -> str | None:
        if self._outputs is not None:
            return row_answer(self._outputs)
        return None if self.trace is None else self.trace.answer

    @property
    def expectations(self) -> dict[str, Any] | None:
        if self._expectations is not None or self.session:
            return self._expectations
        recorded = () if self.trace is None else self.trace.info.assessments
        return {label.name: label.value for label in recorded if isinstance(label, Expectation) and label.valid}

    def check_whole(self) -> None:
        """A part of a trace is never scored as if it were all of it."""
        if self.trace is None or self.trace.is_complete:
            return
        if self.span is not None:
            raise Skip("incomplete trace: a step whose parent never arrived may belong to this span", "incomplete")
        raise Skip("incomplete trace: its root never arrived, and it has several topmost spans", "incomplete")

    def need(self, what: str) -> Any:
        """The named value, or a `Skip` that says why there is none."""
        value = getattr(self, what)
        if value is not None:
            return value
        if what == "answer" and self._outputs is not None:
            raise without_answer(self._outputs, "the row")
        what = {"question": "inputs", "answer": "outputs"}.get(what, what)
        if self.trace is not None and what in ("inputs", "outputs"):
            raise self.trace.why_missing(what)  # type: ignore[arg-type,unused-ignore]
        raise Skip(f"no {what} to score: pass `{what}=`")


def _start_time(trace: Trace) -> tuple[int, str]:
    return trace.root.start_time_ns if trace.root else 0, trace.trace_id
