"""`trace.info` and `trace.data`, as MLflow has them. Each field is worked out on first use, and can be set."""

from enum import StrEnum
from typing import TYPE_CHECKING, Any

from tracegrade import keys
from tracegrade.assessments import Assessment
from tracegrade.text import as_text, to_json
from tracegrade.traces.lazy import lazy
from tracegrade.traces.reading.calls import total
from tracegrade.traces.span import Span

if TYPE_CHECKING:
    from tracegrade.traces.trace import Trace

USER = "mlflow.trace.user"
TRACE_NAME = "mlflow.traceName"
_PREVIEW_LENGTH = 1000


class TraceState(StrEnum):
    """How a trace ended."""

    STATE_UNSPECIFIED = "STATE_UNSPECIFIED"
    OK = "OK"
    ERROR = "ERROR"
    IN_PROGRESS = "IN_PROGRESS"


class TraceInfo:
    """What is known of a trace as a whole: times, state, labels, assessments and costs."""

    def __init__(self, trace: "Trace") -> None:
        self._trace = trace

    @property
    def trace_id(self) -> str:
        return self._trace.trace_id

    @lazy
    def request_time(self) -> int:
        """When the trace began, in milliseconds since the epoch."""
        return self._trace._times[0] // 1_000_000

    @lazy
    def execution_duration(self) -> int:
        """In milliseconds."""
        start, end = self._trace._times
        return max(end - start, 0) // 1_000_000

    @lazy
    def state(self) -> TraceState:
        return TraceState.ERROR if self._trace._failed else TraceState.OK

    @lazy
    def tags(self) -> dict[str, str]:
        return self._trace._tags()

    @lazy
    def trace_metadata(self) -> dict[str, str]:
        trace = self._trace
        known = {keys.SESSION: trace.session_id, USER: trace.user_id}
        return trace._metadata() | {key: value for key, value in known.items() if value}

    @lazy
    def assessments(self) -> list[Assessment]:
        return self._trace._recorded_assessments()

    @lazy
    def request_preview(self) -> str | None:
        return _preview(self._trace.question)

    @lazy
    def response_preview(self) -> str | None:
        return _preview(self._trace.answer)

    @lazy
    def client_request_id(self) -> str | None:
        return self.trace_metadata.get("client_request_id")

    @lazy
    def experiment_id(self) -> str | None:
        """An experiment is a service."""
        return self._trace.service

    @lazy
    def token_usage(self) -> dict[str, int] | None:
        return total(self._trace._graph, self._trace._main_path.calls, "token_usage")

    @lazy
    def cost(self) -> dict[str, float] | None:
        return total(self._trace._graph, self._trace._main_path.calls, "llm_cost")

    # MLflow's older names
    request_id = trace_id
    timestamp_ms = property(lambda self: self.request_time)
    execution_time_ms = property(lambda self: self.execution_duration)
    status = property(lambda self: self.state)
    request_metadata = property(lambda self: self.trace_metadata)

    def to_dict(self) -> dict[str, Any]:
        return {
            "trace_id": self.trace_id,
            "request_time": self.request_time,
            "execution_duration": self.execution_duration,
            "state": str(self.state),
            "request_preview": self.request_preview,
            "response_preview": self.response_preview,
            "client_request_id": self.client_request_id,
            "experiment_id": self.experiment_id,
            "tags": dict(self.tags),
            "trace_metadata": dict(self.trace_metadata),
            "assessments": [assessment.to_dict() for assessment in self.assessments],
        }

    def __repr__(self) -> str:
        return f"TraceInfo(trace_id={self.trace_id!r}, state={str(self.state)!r})"


class TraceData:
    """A trace's spans, with its inputs and outputs as JSON."""

    def __init__(self, trace: "Trace") -> None:
        self._trace = trace

    @property
    def spans(self) -> list[Span]:
        """In start order, the root first."""
        return self._trace._graph.spans

    @property
    def request(self) -> str | None:
        """The trace's inputs as JSON text."""
        return _json(self._trace.inputs)

    @property
    def response(self) -> str | None:
        return _json(self._trace.outputs)

    def to_dict(self) -> dict[str, Any]:
        return {"spans": [span.to_dict() for span in self.spans]}


def _json(value: Any) -> str | None:
    return None if value is None else to_json(value) if isinstance(value, str) else as_text(value)


def _preview(text: str | None) -> str | None:
    return text if text is None or len(text) <= _PREVIEW_LENGTH else text[: _PREVIEW_LENGTH - 3] + "..."
