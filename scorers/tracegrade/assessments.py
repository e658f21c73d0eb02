"""What is said about a trace: `Feedback` from a scorer or a person, and `Expectation` as ground truth."""

import time
import traceback
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, NamedTuple, Self

from tracegrade.errors import ConfigError

__all__ = [
    "Assessment",
    "AssessmentError",
    "AssessmentSource",
    "AssessmentSourceType",
    "CategoricalRating",
    "Expectation",
    "Feedback",
]

DEFAULT_NAME = "feedback"
MAX_STACK_TRACE = 10_000
MAX_CATEGORY = 80  # characters
OTHER = "other"  # the category of free text, and of whatever is over a limit on categories
_VERDICTS = {"yes": 1.0, "pass": 1.0, "no": 0.0, "fail": 0.0}


class CategoricalRating(StrEnum):
    """The value of a yes/no judge. Each member equals its text."""

    YES = "yes"
    NO = "no"
    UNKNOWN = "unknown"


class AssessmentSourceType:
    """The kinds of author that an assessment can have."""

    HUMAN = "HUMAN"
    CODE = "CODE"
    LLM_JUDGE = "LLM_JUDGE"
    AI_JUDGE = LLM_JUDGE
    SOURCE_TYPE_UNSPECIFIED = "SOURCE_TYPE_UNSPECIFIED"


_SOURCE_TYPES = {name: value for name, value in vars(AssessmentSourceType).items() if name.isupper()}


@dataclass(slots=True)
class AssessmentSource:
    """Who made an assessment: the kind, and the name of the person, scorer or model."""

    source_type: str
    source_id: str = "default"

    def __post_init__(self) -> None:
        try:
            self.source_type = _SOURCE_TYPES[self.source_type.upper()]
        except KeyError:
            raise ConfigError(f"Unknown source type {self.source_type!r}. Use HUMAN, CODE or LLM_JUDGE.") from None


@dataclass(slots=True)
class AssessmentError:
    """Why a Feedback has no value."""

    error_code: str
    error_message: str | None = None
    stack_trace: str | None = None

    def __post_init__(self) -> None:
        if self.stack_trace:
            self.stack_trace = self.stack_trace[-MAX_STACK_TRACE:]

    @classmethod
    def from_exception(cls, error: BaseException, code: str | None = None) -> Self:
        try:
            message = str(error)
        except Exception:  # users' exceptions can be broken too
            message = "its message could not be read"
        return cls(code or type(error).__name__, message, "".join(traceback.format_exception(error)))


class FeedbackValue(NamedTuple):
    """What `assessment.feedback` gives, as in MLflow."""

    value: Any
    error: AssessmentError | None


class ExpectationValue(NamedTuple):
    """What `assessment.expectation` gives, as in MLflow."""

    value: Any


class Assessment:
    """What `Feedback` and `Expectation` share. Every field is writable."""

    assessment_id: str | None = None
    run_id: str | None = None

    def __init__(
        self,
        name: str,
        value: Any,
        source: AssessmentSource,
        trace_id: str | None,
        metadata: dict[str, Any] | None,
        span_id: str | None,
        create_time_ms: int | None,
        last_update_time_ms: int | None,
        rationale: str | None,
        overrides: str | None,
        valid: bool,
    ) -> None:
        self.name = name
        self.value = value
        self.source = source
        self.trace_id = trace_id
        self.metadata = metadata
        self.span_id = span_id
        self.create_time_ms = time.time_ns() // 1_000_000 if create_time_ms is None else create_time_ms
        self.last_update_time_ms = self.create_time_ms if last_update_time_ms is None else last_update_time_ms
        self.rationale = rationale
        self.overrides = overrides
        self.valid = valid

    @property
    def feedback(self) -> FeedbackValue | None:
        return None

    @property
    def expectation(self) -> ExpectationValue | None:
        return None

    def to_dict(self) -> dict[str, Any]:
        """The form in `search_traces`' `assessments` column. Unset fields are left out."""
        fields: dict[str, Any] = {
            "assessment_id": self.assessment_id,
            "assessment_name": self.name,
            "trace_id": self.trace_id,
            "span_id": self.span_id,
            "source": {"source_type": self.source.source_type, "source_id": self.source.source_id},
            "create_time": _rfc3339(self.create_time_ms),
            "last_update_time": _rfc3339(self.last_update_time_ms),
            "rationale": self.rationale,
            "metadata": {key: str(value) for key, value in self.metadata.items()} if self.metadata else None,
            "overrides": self.overrides,
            "valid": self.valid,
        }
        if self.feedback is None:
            fields["expectation"] = {"value": self.value}
        else:
            error = self.feedback.error
            fields["feedback"] = {"value": self.value} | ({"error": _set_fields(asdict(error))} if error else {})
        return _set_fields(fields)

    @staticmethod
    def from_dict(data: dict[str, Any]) -> "Feedback | Expectation":
        common: dict[str, Any] = {key: data.get(key) for key in ("trace_id", "span_id", "rationale", "metadata")}
        common |= {
            "name": data["assessment_name"],
            "source": AssessmentSource(**data["source"]) if "source" in data else None,
            "create_time_ms": _epoch_ms(data.get("create_time")),
            "last_update_time_ms": _epoch_ms(data.get("last_update_time")),
            "overrides": data.get("overrides"),
            "valid": data.get("valid", True),
        }
        assessment: Feedback | Expectation
        if "expectation" in data:
            assessment = Expectation(value=data["expectation"]["value"], **common)
        else:
            error = data["feedback"].get("error")
            assessment = Feedback(
                value=data["feedback"].get("value"), error=error and AssessmentError(**error), **common
            )
        assessment.assessment_id = data.get("assessment_id")
        return assessment

    to_dictionary = to_dict
    from_dictionary = from_dict

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Assessment) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        error = self.feedback.error if self.feedback else None
        shown = _set_fields({"rationale": self.rationale, "error": error and error.error_message})
        extras = "".join(f", {key}={value!r}" for key, value in shown.items())
        return f"{type(self).__name__}(name={self.name!r}, value={self.value!r}{extras})"


class Feedback(Assessment):
    """A score, a verdict or a label for a trace, or for one of its spans."""

    def __init__(
        self,
        name: str = DEFAULT_NAME,
        value: Any = None,
        error: AssessmentError | BaseException | str | None = None,
        source: AssessmentSource | None = None,
        trace_id: str | None = None,
        metadata: dict[str, Any] | None = None,
        span_id: str | None = None,
        create_time_ms: int | None = None,
        last_update_time_ms: int | None = None,
        rationale: str | None = None,
        overrides: str | None = None,
        valid: bool = True,
    ) -> None:
        super().__init__(
            name,
            value,
            source or AssessmentSource("CODE"),
            trace_id,
            metadata,
            span_id,
            create_time_ms,
            last_update_time_ms,
            rationale,
            overrides,
            valid,
        )
        self._error = None if error is None else _as_error(error)

    @property
    def error(self) -> AssessmentError | None:
        return self._error

    @error.setter
    def error(self, error: AssessmentError | BaseException | str | None) -> None:
        self._error = None if error is None else _as_error(error)

    @property
    def error_code(self) -> str | None:
        return self._error.error_code if self._error else None

    @property
    def error_message(self) -> str | None:
        return self._error.error_message if self._error else None

    @property
    def feedback(self) -> FeedbackValue:
        return FeedbackValue(self.value, self._error)


class Expectation(Assessment):
    """A ground-truth label for a trace."""

    def __init__(
        self,
        name: str,
        value: Any,
        source: AssessmentSource | None = None,
        trace_id: str | None = None,
        metadata: dict[str, Any] | None = None,
        span_id: str | None = None,
        create_time_ms: int | None = None,
        last_update_time_ms: int | None = None,
        rationale: str | None = None,
        overrides: str | None = None,
        valid: bool = True,
    ) -> None:
        if value is None:
            raise ConfigError(f"The expectation {name!r} has no value. Give it any JSON value other than None.")
        source = source or AssessmentSource("HUMAN")
        times = create_time_ms, last_update_time_ms
        super().__init__(name, value, source, trace_id, metadata, span_id, *times, rationale, overrides, valid)

    @property
    def expectation(self) -> ExpectationValue:
        return ExpectationValue(self.value)


def as_number(value: Any) -> float | None:
    """The number that a value counts as in a mean: yes, pass and true are 1; no, fail and false are 0."""
    if isinstance(value, str):
        return _VERDICTS.get(value.lower())
    return float(value) if isinstance(value, (int, float)) else None


def as_category(value: Any) -> str | None:
    """The category that a value is counted under. Only text that is no verdict has one."""
    if not isinstance(value, str) or value.lower() in _VERDICTS:
        return None
    text = value.strip()
    return text if 0 < len(text) <= MAX_CATEGORY and text.isprintable() else OTHER


def _as_error(error: AssessmentError | BaseException | str) -> AssessmentError:
    if isinstance(error, AssessmentError):
        return error
    if isinstance(error, BaseException):
        return AssessmentError.from_exception(error)
    if isinstance(error, str):
        return AssessmentError("ASSESSMENT_ERROR", error)
    raise TypeError(f"`error` takes an AssessmentError, an exception or a string, not {type(error).__name__}.")


def _set_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _rfc3339(epoch_ms: int) -> str:
    return datetime.fromtimestamp(epoch_ms / 1000, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _epoch_ms(text: str | None) -> int | None:
    return round(datetime.fromisoformat(text).timestamp() * 1000) if text else None
