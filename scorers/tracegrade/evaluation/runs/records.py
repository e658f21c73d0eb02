"""What is stored of a run. These types are the format of the run store and of run files."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field

from tracegrade.assessments import AssessmentError, AssessmentSource, Feedback
from tracegrade.evaluation.runs.unseen import SkipKind, kind_of_reason
from tracegrade.text import as_text, encodable, to_json

FORMAT_VERSION = 1


def encode(value: Any) -> bytes:
    """JSON, whatever users' code put in it."""
    return to_json(value).encode()


def text_of(value: Any) -> str:
    """Inputs or outputs for people to read."""
    if isinstance(value, dict) and value:
        if len(value) == 1 and isinstance(lone := next(iter(value.values())), str):
            return lone
        return "\n".join(f"{key}: {as_text(item)}" for key, item in value.items())
    return "" if value is None else as_text(value)


class StoredFeedback(Struct, omit_defaults=True, gc=False):
    """One Feedback, and whether its scorer counts it as a pass."""

    name: str
    source_id: str
    source_type: str = "CODE"
    value: Any = None
    passed: bool | None = None
    rationale: str | None = None
    error: AssessmentError | None = None
    span_id: str | None = None
    metadata: dict[str, Any] | None = None

    @classmethod
    def of(cls, feedback: Feedback, passed: bool | None) -> "StoredFeedback":
        source, error = feedback.source, feedback.error
        if error is not None:  # users' code may have put anything in these fields
            texts = (text and encodable(str(text)) for text in (error.error_message, error.stack_trace))
            error = AssessmentError(encodable(str(error.error_code)), *texts)
        span_id = None if feedback.span_id is None else str(feedback.span_id)
        return cls(
            feedback.name,
            str(source.source_id),
            source.source_type,
            feedback.value,
            passed,
            feedback.rationale,
            error,
            span_id,
            feedback.metadata or None,
        )

    def feedback(self, row: "Row") -> Feedback:
        source = AssessmentSource(self.source_type, self.source_id)
        return Feedback(
            self.name,
            self.value,
            self.error,
            source,
            row.trace_id,
            self.metadata,
            self.span_id,
            create_time_ms=row.time_ns // 1_000_000,
            rationale=self.rationale,
        )


class SpanCall(Struct, omit_defaults=True, gc=False):
    """How a scorer's call on one span ended. Its Feedback is among those of the `Grade`."""

    span_id: str
    has_scores: bool = False
    skip: str | None = None
    why_skipped: SkipKind | None = None
    error: AssessmentError | None = None


class Grade(Struct, omit_defaults=True, gc=False):
    """One scorer's outcome on one row."""

    scorer: str
    scores: list[StoredFeedback] = []
    passed: bool | None = None
    skip: str | None = None
    tokens: tuple[int, int, int] | None = None  # model calls, and their input and output tokens
    # What it adds to each span, by span id in hex. Kept only where that takes the scorer's own rule for roll-ups.
    additions: dict[str, bytes] | None = field(default=None, name="marks")
    skip_kind: SkipKind | None = None
    parts: list[SpanCall] = []  # under `on_spans`
    left_out: int = 0  # the matching spans that got no call

    @property
    def each_call(self) -> "Sequence[Grade | SpanCall]":
        return self.parts or (self,)

    @property
    def has_scores(self) -> bool:
        return bool(self.scores)

    @property
    def why_skipped(self) -> SkipKind | None:
        return None if self.skip is None else self.skip_kind or kind_of_reason(self.skip)

    @property
    def error(self) -> AssessmentError | None:
        for score in self.scores:
            if score.error:
                return score.error
        return None


class Row(Struct, omit_defaults=True, gc=False):
    """One row of a run: its data, its trace and what each scorer made of it."""

    position: int  # in the data, from 0
    trace_id: str
    time_ns: int
    origin: Literal["values", "predicted", "trace"]  # a "trace" was made outside this run
    inputs: Any = None
    outputs: Any = None
    expectations: dict[str, Any] = {}
    tags: dict[str, str] = {}
    metadata: dict[str, str] = {}
    service: str | None = None
    session_id: str | None = None
    request_id: str | None = None
    predict_error: str | None = None
    grades: list[Grade] = []
    earlier: list[dict[str, Any]] = []  # the assessments that the trace came with
    spans: bytes = b""  # an OTLP export request; a row of values needs one only for its documents and tool calls
    logs: bytes = b""
    sent: bool = False  # whether the application's own exporter may have sent these spans
    no_answer: str | None = None  # what the application gave in place of an answer

    @property
    def failure(self) -> str | None:
        """How the application let this row down, if it did."""
        return self.no_answer if self.predict_error is None else self.predict_error


class BlindReview(Struct):
    """What a person is asked about each row of a run, before they see its verdict."""

    label: str  # the name under which an answer is kept
    answers: list[tuple[Any, bool]]  # each value that they may give, and whether it passes


class Run(Struct, omit_defaults=True):
    """One call of `evaluate()` or one draw of `tracegrade review`, without its rows."""

    run_id: str
    time_ms: int
    scorers: list[str]
    size: int  # rows in the data; fewer are stored unless it finished
    status: Literal["unfinished", "interrupted", "finished"]
    name: str | None = None
    experiment: str | None = None
    model_id: str | None = None
    criteria: str | None = None
    max_error_rate: float = 0.05
    seconds: float = 0.0
    metrics: dict[str, Any] | None = None
    # The scorers that judge safety. A run that does not list them has them under their usual names.
    safety_scorers: tuple[str, ...] = ("safety", "conversational_safety")
    choices: dict[str, list[Any]] = {}  # the values that a judge may give, where it lists them
    greater_is_better: dict[str, bool] = {}  # for each scorer that knows
    review: BlindReview | None = None

    @property
    def label(self) -> str:
        return f"{self.name} ({self.run_id[:8]})" if self.name else self.run_id[:8]
